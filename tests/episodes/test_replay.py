"""`Replay` in one process: against a plain list, and with bad input."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
from support import assert_same

import headrace as hr


@dataclasses.dataclass
class Run:
    """An episode of the model, which has all its ids for ever."""

    ids: list
    end: str | None = None


class Model:
    def __init__(self, capacity, exponent):
        self.capacity, self.exponent = capacity, exponent
        self.runs, self.priorities, self.highest, self.open = [], [], 1.0, {}

    def held(self):
        return range(max(0, len(self.runs) - self.capacity), len(self.runs))

    def fits(self, stream, first, last):
        length = len(self.open[stream].ids) if stream in self.open else 0
        for starts, ends in zip(first, last, strict=True):
            length = 1 if starts else length + 1
            if length > self.capacity:
                return False
            length *= not ends
        return True

    def add(self, stream, first, last):
        for starts, ends in zip(first, last, strict=True):
            if starts:
                self.cut_off(stream)
            run = self.open.setdefault(stream, Run([]))
            run.ids.append(len(self.runs))
            self.runs.append(run)
            self.priorities.append(self.highest)
            if ends:
                self.open.pop(stream).end = "last"

    def cut_off(self, stream):
        if stream in self.open:
            self.open.pop(stream).end = "cut"

    def update(self, ids, priorities):
        for id, priority in zip(ids, priorities, strict=True):
            if id in self.held():
                self.priorities[id], self.highest = priority, max(self.highest, priority)

    def windows(self, offsets):
        """The ids and the mask of each step that may be drawn."""
        found = {}
        for id in self.held():
            run = self.runs[id]
            wanted = run.ids.index(id) + np.array(offsets)
            clamped = wanted.clip(0, len(run.ids) - 1)
            ids = np.array(run.ids)[clamped]
            is_early = run.end is None and wanted.max() >= len(run.ids)
            if not is_early and ids.min() in self.held() and self.priorities[id]:
                found[id] = ids.tolist(), (wanted == clamped).tolist()
        return found

    def episodes(self):
        runs = (self.runs[id] for id in self.held() if self.runs[id].ids[0] == id)
        return [run.ids for run in runs if run.end == "last"]


def check_samples(replay, model, offsets):
    expected = model.windows(offsets)
    request = {"n": 0, "seen/near": offsets}
    if not expected:
        with pytest.raises(hr.DataError, match="expected a step to draw"):
            replay.sample(1, request)
        return
    values, valid = replay.sample(600, request)
    drawn = values["n"].tolist()
    assert set(drawn) <= expected.keys()
    assert values["seen/near"][..., 2].tolist() == [expected[id][0] for id in drawn]
    assert valid["seen/near"].tolist() == [expected[id][1] for id in drawn]
    weights = {id: model.priorities[id] ** (model.exponent or 0) for id in expected}
    total = sum(weights.values())
    assert {id for id, weight in weights.items() if weight > total / 30} <= set(drawn)
    if model.exponent is not None:
        assert values["id"].tolist() == drawn
        assert np.allclose(values["probability"], [weights[id] / total for id in drawn], 1e-9, 0)


@pytest.mark.parametrize("seed", range(24))
def test_it_agrees_with_a_list(seed, tmp_path):
    rng = np.random.default_rng(seed)
    capacity, exponent = int(rng.choice([1, 5, 8, 23, 70])), [None, 0.6][seed % 2]
    flags = [["is_last"], ["is_first", "is_last"], ["is_last"], []][seed // 2 % 4]
    replay, model = hr.Replay(capacity, priority=exponent), Model(capacity, exponent)
    for _ in range(150):
        added, action = len(model.runs), rng.random()
        if action < 0.65:
            n, stream = added + np.arange(rng.choice([1, 1, 2, 4, 9])), int(rng.choice([0, 1, 7]))
            first = (rng.random(len(n)) < 0.1) & ("is_first" in flags)
            last = rng.random(len(n)) < 0.2 if flags else n == n[-1]
            steps = {"n": n, "seen/near": np.stack([n] * 3, 1).astype(np.int16)}
            steps |= {flag: first if flag == "is_first" else last for flag in flags}
            if model.fits(stream, first, last):
                replay.add(hr.Episode(steps) if action < 0.1 else steps, stream=stream)
                model.add(stream, first, last)
            else:
                with pytest.raises(hr.DataError, match="Raise the capacity"):
                    replay.add(steps, stream=stream)
        elif action < 0.8 and exponent:
            ids, priorities = rng.integers(-1, added, 5), rng.choice([0, 0.3, 1, 2, 1e4], 5)
            replay.update(ids, priorities)
            model.update(ids.tolist(), priorities.tolist())
        elif action < 0.98:
            check_samples(replay, model, rng.integers(-4, 5, rng.integers(1, 4)).tolist())
            assert [episode["n"].tolist() for episode in replay.episodes()] == model.episodes()
        else:
            replay.save(tmp_path)
            replay = hr.Replay.load(tmp_path)
            for stream in [] if "is_first" in flags else list(model.open):
                model.cut_off(stream)
        assert len(replay) == len(model.held())


def test_samples_are_those_of_steps():
    rng, replay, episodes = np.random.default_rng(0), hr.Replay(100), []
    for start, stop in (0, 1), (1, 7), (7, 20):
        seen = {"image": rng.integers(0, 255, (stop - start, 3, 2), np.uint8)}
        seen["time"] = np.arange(start, stop).astype("M8[s]")
        episodes.append(hr.Episode({"n": np.arange(start, stop), "seen": seen}))
        replay.add(episodes[-1])
    offsets = {"seen/time": [[-9, 10**12], [1, 1]], "seen": range(-2, 1), "n": 0}
    expected = hr.steps(episodes, offsets)
    for sample in replay.steps(offsets).take(100):
        assert_same(sample, expected[int(sample[0]["n"])])
    assert_same(list(replay.episodes()), episodes)


@pytest.mark.parametrize("priority", [None, 0.5])
def test_draws_follow_the_priorities(priority):
    replay, weights = hr.Replay(100, priority=priority), np.ones(100)
    replay.add({"n": np.arange(70)})
    replay.add({"n": np.arange(70, 130)})
    if priority:
        weights = np.arange(1.0, 101)
        replay.update(np.arange(30, 130), weights**2)
    counts = np.bincount(replay.sample(200_000, {"n": 0})[0]["n"])[30:]
    expected = 200_000 * weights / weights.sum()
    assert ((counts - expected) ** 2 / expected).sum() < 160  # 99 degrees of freedom


def test_the_one_step_that_fits_is_found_among_many():
    replay = hr.Replay(5000)
    replay.add({"n": np.arange(3000), "is_last": np.zeros(3000, bool)})
    assert replay.sample(3, {"n": [0, 2999]})[0]["n"].tolist() == [[0, 2999]] * 3


def test_the_seed_and_the_rank_decide_the_draws(monkeypatch):
    def draws(seed):
        replay = hr.Replay(1000, seed=seed)
        replay.add({"n": np.arange(1000)})
        return [replay.sample(8, {"n": 0})[0]["n"].tolist() for _ in range(2)]

    first = draws(0)
    assert first == draws(0) != draws(1)
    assert first[0] != first[1]
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert draws(0) != first


def test_offsets_that_are_changed_in_place_count():
    replay, offsets = hr.Replay(9), {"n": np.array([0, 0])}
    replay.add({"n": [1, 2], "is_last": [False, False]})
    replay.sample(1, offsets)
    offsets["n"][1] = 1
    assert replay.sample(1, offsets)[0]["n"].tolist() == [[1, 2]]


def test_it_takes_lists_views_and_no_steps():
    replay, grid = hr.Replay(9), np.arange(12.0).reshape(3, 4)
    replay.add({"x": []})
    replay.add({"x": grid[:, ::2]})
    replay.add({"x": grid[::-1, :2]}, stream=np.int64(1))
    replay.add({"x": [[0.5, 1.5]]})
    got = [episode["x"].tolist() for episode in replay.episodes()]
    assert got == [grid[:, ::2].tolist(), grid[::-1, :2].tolist(), [[0.5, 1.5]]]


def test_its_episodes_feed_the_writers(tmp_path):
    pytest.importorskip("pyarrow")
    pytest.importorskip("av")
    replay = hr.Replay(20)
    for t in range(8):
        for stream in range(2):
            action = np.full((1, 2), 10 * stream + t, np.float32)
            replay.add({"action": action, "is_last": [t % 3 == 2]}, stream=stream)
    episodes = replay.episodes().map(lambda episode: episode.replace({"task": "reach"}))
    written = hr.lerobot(hr.write_lerobot(episodes, tmp_path / "out", fps=10, workers=0))
    got = [episode["action"][:, 0].tolist() for episode in written]
    assert got == [[0, 1, 2], [10, 11, 12], [3, 4, 5], [13, 14, 15]]


X = np.zeros((2, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (lambda r: r.add({"x": X[:, :2]}), hr.DataError, r"\(3,\) .* 'x'.* shape \(2,\)"),
        (lambda r: r.add({"x": X[0]}), hr.DataError, r"as \[value\]"),
        (lambda r: r.add({"x": X.astype(float)}), hr.DataError, "float32.* got float64"),
        (lambda r: r.add({"y": X}), hr.DataError, "columns x .* got y"),
        (lambda r: r.add({"x": X, "y": X}), hr.DataError, "got x, y"),
        (lambda r: r.add({"x": X.repeat(6, 0)}), hr.DataError, "10 steps.* would have 12"),
        (lambda r: r.add({"x": 1.0}), TypeError, "a value for each step"),
        (lambda r: r.add([{"x": X[0]}]), TypeError, r"hr.Episode\(steps\)"),
        (lambda r: r.add({"x": X}, stream=-1), ValueError, "0 or more as the stream"),
        (lambda r: r.add({"x": X}, stream=2**16), ValueError, "below 65,536"),
        (lambda r: r.add({"x": X}, stream="a"), TypeError, "whole number as the stream"),
        (lambda r: r.update([0, 1], [5, np.nan]), ValueError, "got nan at index 1"),
        (lambda r: r.update([0, 1], [5, np.inf]), ValueError, "got inf at index 1"),
        (lambda r: r.update([0, 1], [5, -1]), ValueError, r"got -1 .* abs\(error\)"),
        (lambda r: r.update([0, 2], [5, 1]), ValueError, "has given, but got 2"),
        (lambda r: r.update([0, 1], [5]), ValueError, "each of 2 ids"),
        (lambda r: r.update([0.0], [5]), TypeError, "whole numbers as the ids"),
        (lambda r: r.update([0], ["5"]), TypeError, "numbers as the priorities"),
        (lambda r: r.sample(0, {"x": 0}), ValueError, "1 or more"),
        (lambda r: r.sample(1, {}), TypeError, "offsets by path"),
        (lambda r: r.sample(1, {"x": [0.0]}), TypeError, "whole numbers as the offsets"),
        (lambda r: r.sample(1, {"xx": 0}), KeyError, "Did you mean 'x'"),
        (lambda r: r.sample(1, {"id": 0}), ValueError, "gets its own 'id'"),
        (lambda r: r.steps({"y": 0}), KeyError, "There is no 'y'"),
        (lambda r: r.steps({"x": 0}, minimum=11), ValueError, "at most the capacity"),
        (lambda r: r.steps({"x": 0}).take(3).cache(), hr.PipelineError, "replay"),
        (pickle.dumps, hr.PipelineError, 'mode="ray" cannot reach it'),
        (copy.deepcopy, hr.PipelineError, "use save"),
    ],
)
def test_a_bad_call_is_refused_and_changes_nothing(call, error, says):
    replay = hr.Replay(10, priority=1)
    replay.add({"x": X})
    with pytest.raises(error, match=says):
        call(replay)
    assert len(replay) == 2
    assert set(replay.sample(20, {"x": [0]})[0]["probability"]) == {0.5}


@pytest.mark.parametrize(
    ("call", "error", "says"),
    [
        (lambda: hr.Replay(0), ValueError, "1 or more as the capacity"),
        (lambda: hr.Replay(1e6), TypeError, "whole number as the capacity"),
        (lambda: hr.Replay(10**12), ValueError, "at most 2,147,483,647"),
        (lambda: hr.Replay(9, priority=True), TypeError, "such as 0.6"),
        (lambda: hr.Replay(9, priority=np.nan), ValueError, "exponent of 0 or more"),
        (lambda: hr.Replay(9).sample(1, {"x": 0}), hr.DataError, "is empty"),
        (lambda: hr.Replay(9).update([0], [1]), TypeError, "priority=0.6"),
        (lambda: hr.Replay(9).add({}), hr.DataError, "at least one column"),
        (lambda: hr.Replay(9).add({"task": ["go"]}), hr.DataError, "'task' has text"),
        (lambda: hr.Replay(9).add({"is_last": [0.0]}), hr.DataError, "one bool for each step"),
        (lambda: hr.Replay(9).add({"x": X, "y": [1]}), ValueError, "one value a step"),
        (
            lambda: hr.Replay(10**7).add({"x": np.zeros((1, 10**6))}),
            MemoryError,
            "10,000,000 steps needs 80.0 TB, at 8 MB a step",
        ),
    ],
)
def test_a_bad_start_is_refused(call, error, says):
    with pytest.raises(error, match=says):
        call()


def test_trimmed_episodes_do_not_join_but_the_parts_of_one_do():
    replay, flags = hr.Replay(100), {"is_first": np.arange(9) == 0, "is_last": np.arange(9) == 8}
    for number in range(3):
        episode = hr.Episode({"n": np.arange(9) + 100 * number} | flags, {"file": f"{number}.npy"})
        replay.add(episode[2:4])
        replay.add(episode[4:7])
    values, valid = replay.sample(1000, {"n": [0, 1]})
    assert (np.diff(values["n"])[:, 0] == valid["n"][:, 1]).all()
    assert set(values["n"][~valid["n"][:, 1], 0]) == {6, 106}
