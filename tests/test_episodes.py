"""Episodes, stitching and sampling, against NumPy."""

import pickle
import random

import numpy as np
import pytest
from support import Log, assert_same, full_text, load, until_error

import headrace as hr
from headrace.episodes.columns import LazyColumn, StepLayout


class Frames(LazyColumn):
    """Media that notes each decode. Frame `t` is filled with `t`."""

    is_media = True
    layout = StepLayout(np.dtype(np.uint8), (2, 2, 3))

    def __init__(self, length, log=None, broken=None):
        self.length, self.log, self.broken = length, log, broken

    def __len__(self):
        return self.length

    def take(self, steps):
        for step in steps:
            if step == self.broken:
                raise hr.DataError(f"frame {step} is broken")
            if self.log:
                self.log.add(step)
        return np.stack([np.full((2, 2, 3), step, np.uint8) for step in steps])

    def encoded(self, step):
        return bytes([step])


def episode(length, start=0, **frames):
    t = start + np.arange(length)
    observation = {"image": Frames(length, **frames), "state": np.stack([t, -t], 1).astype("f4")}
    text = np.array([f"say {i}" for i in t], str)
    return hr.Episode({"observation": observation, "t": t, "text": text}, {"start": start})


def test_steps_and_columns():
    ep = episode(5)
    assert ep.paths == ("observation/image", "observation/state", "t", "text")
    observation = {"image": np.full((2, 2, 3), 4, np.uint8), "state": np.array([4, -4], "f4")}
    assert_same(ep[-1], {"observation": observation, "t": np.int64(4), "text": "say 4"})
    assert_same(list(ep), [ep[t] for t in range(5)])
    assert_same(list(hr.source(ep)), list(ep))
    assert list(ep["observation"]) == ["image", "state"]
    assert ("observation" in ep, "t" in ep, "obs" in ep, ep.meta) == (
        True,
        True,
        False,
        {"start": 0},
    )


def test_media_decodes_only_what_is_indexed(tmp_path):
    log = Log(tmp_path / "log")
    frames = episode(9, log=log)[2:][[5, 0, 3]].keep("observation")["observation/image"]
    assert (frames.shape, list(frames.encoded), log.lines()) == (
        (3, 2, 2, 3),
        [b"\7", b"\2", b"\5"],
        [],
    )
    assert (frames[-1].max(), frames[:2].shape, log.lines()) == (5, (2, 2, 2, 3), ["5", "7", "2"])
    assert np.asarray(frames)[:, 0, 0, 0].tolist() == [7, 2, 5]


def test_arrays_are_read_only_in_every_mode(executor):
    def writable(ep):
        arrays = [ep["t"], ep[[1, 0]]["t"], ep[0]["observation"]["state"], ep.at([0], "t")[0]["t"]]
        arrays += [next(iter(ep))["observation"]["image"], hr.stitch([ep, ep])["t"]]
        return any(array.flags.writeable for array in arrays)

    with (
        hr.generate(lambda: [episode(3)])
        .map(lambda e: (e, writable(e)))
        .prefetch(**executor) as loader
    ):
        [(delivered, in_worker)] = loader
    assert not in_worker
    assert not writable(delivered)


def test_views_copy_nothing_and_the_constructor_copies_what_may_change():
    buffer = np.zeros((100, 3))
    ep = hr.Episode({"x": buffer})
    buffer += 1
    assert not ep["x"].any()
    for view in (ep[10:20], ep.keep(["x"]), ep.replace({"y": range(100)}), hr.stitch([ep])):
        assert np.shares_memory(view["x"], ep["x"])


def test_an_episode_of_live_steps(executor):
    def play(seed):
        import gymnasium

        env = gymnasium.make("CartPole-v1")
        observation, _ = env.reset(seed=seed)
        for _ in range(2):
            steps, done = [], False
            while not done:
                steps.append({"observation": {"state": observation}, "action": 1})
                observation, _, done, _, _ = env.step(1)
            yield hr.Episode(steps, {"seed": seed})
            observation, _ = env.reset()

    episodes = hr.range(2).interleave(play)
    assert [ep.meta["seed"] for ep in load(episodes, **executor)] == [0, 1, 0, 1]
    states = np.concatenate([ep["observation/state"] for ep in episodes])
    [(values, _)] = load(hr.steps(episodes, {"observation": 0}).batch(999), **executor)
    assert_same(values["observation/state"], states)


def test_replace():
    ep = episode(3).replace({"observation": {"goal": [[1]] * 3}, "text": None})
    assert ep.paths == ("observation/image", "observation/state", "observation/goal", "t")
    shifted = episode(4)[:-1].replace({"next": episode(4)[1:]["observation/image"]}, meta={"a": 1})
    assert (shifted[0]["next"].max(), shifted["next"].encoded[2], shifted.meta) == (
        1,
        b"\3",
        episode(4).meta | {"a": 1},
    )
    ragged = hr.Episode({"points": [np.ones(1), np.ones(2)]})
    assert [step["points"].shape for step in ragged] == [(1,), (2,)]


@pytest.mark.parametrize("seed", range(40))
def test_random_cuts_and_stitches_match_numpy(seed):
    rng = random.Random(seed)

    def build(depth):
        if not depth:
            length, start = rng.choice([0, 1, 2, 9]), rng.randrange(100)
            return episode(length, start), start + np.arange(length), np.arange(length)
        if rng.random() < 0.4:
            eps, times, frames = zip(
                *(build(depth - 1) for _ in range(rng.randint(1, 3))), strict=True
            )
            stitched = hr.stitch(eps).replace({"segment": None, "segment_step": None})
            return stitched, np.concatenate(times), np.concatenate(frames)
        ep, times, frames = build(depth - 1)
        ends = [rng.choice([None, rng.randint(-6, 9)]) for _ in range(2)]
        picks = [rng.randrange(-len(ep), len(ep)) for _ in range(5 * bool(len(ep)))]
        which = rng.choice([slice(*ends, rng.choice([None, 2, -1])), picks, times % 2 == 0])
        return pickle.loads(pickle.dumps(ep[which])), times[which], frames[which]

    ep, times, frames = build(4)
    assert_same(ep["t"], times)
    assert [(step["text"], step["observation"]["image"].max()) for step in ep] == [
        (f"say {t}", frame) for t, frame in zip(times, frames, strict=True)
    ]
    assert [data[0] for data in ep["observation/image"].encoded] == frames.tolist()
    offsets = np.array([[-2, 0], [3, 1]])
    samples = hr.steps([ep, episode(0)], {"observation": offsets, "t": -1})
    assert len(samples) == len(times)
    for t, (values, valid) in enumerate(samples):
        clamped = np.clip(t + offsets, 0, len(times) - 1)
        assert values["observation/state"][..., 0].tolist() == times[clamped].tolist()
        assert values["observation/image"][..., 0, 0, 0].tolist() == frames[clamped].tolist()
        assert_same(valid["observation/state"], clamped == t + offsets)
        assert_same((values["t"], valid["t"]), (times[max(0, t - 1)], np.bool_(t > 0)))
        assert_same(ep.at(t + offsets, "observation")[0], {p: values[p] for p in list(values)[:2]})


def test_at_within_stops_at_the_seams():
    stitched = hr.stitch([episode(3), episode(0), episode(2, 10), episode(4, 20)])
    assert stitched["segment"].tolist() == [0, 0, 0, 2, 2, 3, 3, 3, 3]
    assert [meta["start"] for meta in stitched.meta["segments"]] == [0, 0, 10, 20]
    values, valid = stitched.at(np.arange(2, 7), ["t"], within=3)
    assert (values["t"].tolist(), valid.tolist()) == ([10, 10, 11, 11, 11], [0, 1, 1, 0, 0])
    anchors = np.array([[1], [5]])
    values, _ = stitched[1:].at(anchors + np.arange(3), "t", within=anchors)
    assert values["t"].tolist() == [[2, 2, 2], [21, 22, 23]]
    assert hr.stitch([stitched, stitched[:1]])["segment"].tolist() == [0] * 9 + [1]


def test_samples_of_unlike_episodes_are_each_right():
    small, wide = (
        hr.Episode({"x": np.ones((2, 1))}),
        hr.Episode({"y": [0], "x": np.ones((1, 3), "i1")}),
    )
    got = [
        values["x"]
        for values, _ in hr.steps([small, wide, small.replace({"x": [5, 6]})], {"x": [0]})
    ]
    assert [(x.shape, x.dtype.kind) for x in got[1:4]] == [
        ((1, 1), "f"),
        ((1, 3), "i"),
        ((1,), "i"),
    ]


def test_a_map_of_episodes_runs_once_for_each(executor, tmp_path):
    log = Log(tmp_path / "log")
    episodes = hr.range(6).map(episode).map(lambda ep: log.add(len(ep)) or ep[1:])
    samples = hr.steps(episodes, {"t": [0, 1]}).shuffle().repeat(3).batch(4)
    assert sum(len(values["t"]) for values, _ in load(samples, **executor)) == 30
    assert sorted(log.lines()) == list("012345")


def test_100_actions_and_one_frame_decode_one_image(executor, tmp_path):
    log = Log(tmp_path / "log")
    samples = hr.steps([episode(200, log=log)], {"t": range(100), "observation/image": [0]})
    [(values, _)] = load(samples[7:8], **executor)
    assert (values["t"].tolist(), log.lines()) == (list(range(7, 107)), ["7"])


def test_where_takes_a_mask_or_indices():
    episodes = [episode(4), episode(0), episode(3, 10)]
    for where in (lambda ep: ep["t"] % 2 == 0, lambda ep: np.flatnonzero(ep["t"] % 2 == 0)):
        assert [step["t"] for step in hr.steps(episodes, where=where)] == [0, 2, 10, 12]
    assert [t for _, t in hr.anchors(episodes, where=lambda ep: [-1])] == [3, 2]


def test_an_anchor_keeps_its_draws_whichever_others_are_used():
    def draws(**options):
        anchors = hr.anchors([episode(4), episode(4)], **options)
        return list(anchors.random_map(lambda _, rng: rng.random()))

    assert len(set(draws())) == 8
    assert draws(where=lambda _: [1, 3]) == draws()[1::2]


def test_a_broken_frame_fails_only_its_samples(executor):
    samples = hr.steps([episode(20, broken=6)], {"observation/image": [-1, 0], "t": 0})
    with samples.skip_errors(2).prefetch(**executor) as loader:
        assert [values["t"] for values, _ in loader] == [t for t in range(20) if t not in (6, 7)]
    assert len(until_error(episode(20, broken=6))[0]) == 6


def test_indexed_filter_is_evaluated_once(executor, tmp_path):
    log = Log(tmp_path / "log")
    long = hr.range(8).map(episode).filter(lambda ep: log.add(1) or len(ep) > 4, indexed=True)
    assert sorted(map(len, load(long.shuffle().repeat(2), **executor))) == [5, 5, 6, 6, 7, 7]
    assert (len(long), len(long[0]), len(log.lines())) == (3, 5, 8)


EP = episode(3)

SLIPS = [
    (lambda: EP["observation/imgae"], KeyError, ["Did you mean 'observation/image'?"]),
    (lambda: EP.keep(["state"]), hr.DataError, ["Did you mean 'observation/state'?"]),
    (lambda: len(hr.steps([EP], {"txet": [0]})), hr.DataError, ["'text'?", "element 0"]),
    (lambda: EP[3], IndexError, ["Step 3", "3 steps"]),
    (lambda: EP[["t", "text"]], TypeError, ["keep(paths)"]),
    (lambda: EP.at([0.5], "t"), TypeError, ["whole numbers"]),
    (lambda: episode(0).at([0], "t"), IndexError, ["0 steps"]),
    (lambda: hr.Episode({"a": [1], "b": [1, 2]}), ValueError, ["'b' has 2", "'a' has 1"]),
    (lambda: hr.Episode({"task": "pick"}), TypeError, ["'task'", "meta"]),
    (lambda: hr.Episode([{"a": 1}, {"b": 1}]), hr.DataError, ["step 1", "['b']"]),
    (lambda: EP.replace({"t": [1]}), ValueError, ["slice the episode"]),
    (lambda: EP.replace({"observation": [1, 2, 3]}), ValueError, ["clashes"]),
    (lambda: hr.stitch([EP, EP.keep("t")]), hr.DataError, ["only input 0 has", "'text'"]),
    (
        lambda: hr.stitch([EP, EP.replace({"observation/state": np.ones((3, 5), "f4")})]),
        hr.DataError,
        ["'observation/state'", "(2,) in input 0", "(5,) in input 1"],
    ),
    (lambda: hr.stitch([EP.replace({"segment": [1, 2, 3]})]), hr.DataError, ["Rename"]),
    (lambda: hr.steps(hr.source([EP]).shuffle()), hr.PipelineError, [".epoch(0)"]),
    (lambda: hr.steps(hr.source([EP]).repeat()), ValueError, ["Repeat after"]),
    (lambda: len(hr.steps([{"t": [1]}])), hr.DataError, ["dict", ".map(hr.Episode)"]),
    (lambda: hr.steps([EP], [0, 1]), TypeError, ["offsets by path"]),
    (lambda: hr.range(3).filter(bool).filter(bool, indexed=True), ValueError, ["cache()"]),
    (lambda: hr.range(3).shuffle().filter(bool, indexed=True), hr.PipelineError, [".epoch(0)"]),
]


@pytest.mark.parametrize(("slip", "kind", "parts"), SLIPS, ids=[parts[0] for *_, parts in SLIPS])
def test_the_error_shows_the_fix(slip, kind, parts):
    with pytest.raises(kind) as caught:
        slip()
    for part in parts:
        assert part in full_text(caught.value)


def test_evenly_spaced_steps_have_a_lower_rate():
    episode = hr.Episode({"x": np.arange(12)}, {"fps": 30, "robot": "arm"})
    assert episode[::2].meta == {"fps": 15, "robot": "arm"}
    cuts = {
        30: [episode[3:], episode[::-1], episode[[0, 1, 5]], episode[[0, 6]], episode[[2] * 3]],
        10: [episode[::-3], episode[[1, 4, 7]], episode[episode["x"] % 3 == 0]],
        7.5: [episode[::2][::2], episode[::2].replace({}, meta={"fps": 15})[::2]],
    }
    for fps, episodes in cuts.items():
        assert {each.meta["fps"] for each in episodes} == {fps}
    assert hr.stitch([episode[:3], episode[5:]]).meta["fps"] == 30
    assert "fps" not in hr.stitch([episode, episode[::2]]).meta


def test_replace_merges_meta():
    episode = hr.Episode({"x": [1]}, {"fps": 30, "robot": None, "draft": True})
    edited = episode.replace({}, meta={"fps": 15}).replace({}, meta={"draft": None, "new": 1})
    assert edited.meta == {"fps": 15, "robot": None, "new": 1}
    assert episode.meta["fps"] == 30


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int64"])
def test_zeros_and_ones_are_not_taken_for_indices(dtype):
    keep = np.array([0, 1, 0, 1, 1], dtype)
    episode = hr.Episode({"keep": keep})
    uses = [
        lambda: episode[keep],
        lambda: hr.range(5)[keep],
        lambda: len(hr.steps([episode], where=lambda each: each["keep"])),
        lambda: len(hr.anchors([episode], where=lambda each: np.sort(each["keep"]))),
    ]
    for use in uses:
        with pytest.raises(TypeError, match=r"mask or indices.*astype\(bool\)"):
            use()
    assert len(episode[[0, 0, 0, 0, 1]]) == 5
    assert len(hr.steps([episode[:2]], where=lambda each: range(len(each)))) == 2


def test_a_masked_column_is_refused():
    masked = np.ma.masked_less([[1.0], [-1.0]], 0)
    for column in (masked, list(masked)):
        with pytest.raises(TypeError, match=r"'x', but got a masked one"):
            hr.Episode({"x": column})
    with pytest.raises(hr.DataError, match=r"'x', but got a masked one"):
        hr.statistics([{"x": row} for row in masked], "x", workers=0)
