"""`complete`, `seams` and `limit`, and that flat columns give what episodes do."""

import collections

import numpy as np
import pytest
from support import assert_same, load

import headrace as hr
from headrace.episodes.sampling import flat


def episodes_of(rng):
    def one(length):
        x = rng.integers(1000, size=(length, 2))
        episode = hr.Episode(
            {"g": {"x": x, "y": x[:, 0] / 2}, "text": list(map(str, x[:, 0])) or x[:, 0]}
        )
        return episode.replace({"id": int(rng.integers(99)), "task": "lift"})

    def stitched():
        return hr.stitch([one(int(rng.integers(1, 7)))[::-1] for _ in range(rng.integers(1, 4))])

    return [stitched(), stitched()[:0], stitched()[1:], stitched()]


def by_hand(episodes, offsets, *, complete, seams, where):
    for episode in episodes:
        segments = episode["segment"].tolist()
        for t in range(len(episode)):
            own = [s for s, number in enumerate(segments) if seams or number == segments[t]]
            wanted = {path: t + np.asarray(each) for path, each in offsets.items()}
            valid = {path: np.isin(each, own) for path, each in wanted.items()}
            if (not where or t % 3) and (not complete or all(map(np.all, valid.values()))):
                values = {p: episode[p][np.clip(w, own[0], own[-1])] for p, w in wanted.items()}
                yield values, valid


@pytest.mark.parametrize("is_flat", [True, False])
@pytest.mark.parametrize("complete", [True, False])
@pytest.mark.parametrize("seams", [True, False])
@pytest.mark.parametrize("where", [None, lambda episode: np.arange(len(episode)) % 3 > 0])
def test_samples_are_those_of_a_plain_loop(monkeypatch, is_flat, complete, seams, where):
    monkeypatch.setattr(flat, "MEMORY_SHARE", 0.1 * is_flat)
    for rng in map(np.random.default_rng, range(12)):
        episodes, options = episodes_of(rng), {"complete": complete, "seams": seams, "where": where}
        paths = ["g/x", "g/y", "id", "task", "text"][: rng.integers(1, 6)]
        offsets = {
            path: rng.integers(-2, 3, rng.integers(1, 3, rng.integers(1, 3))) for path in paths
        }
        samples = hr.steps(episodes, offsets, **options)
        assert_same(list(samples), list(by_hand(episodes, offsets, **options)))


@pytest.mark.parametrize("paths", [["g", "id", "task"], ["g", "text"]])
def test_steps_without_offsets_are_the_episodes_own(paths, executor):
    episodes = [episode.keep(paths) for episode in episodes_of(np.random.default_rng(0))]
    steps = hr.steps(episodes)
    assert_same(load(steps, **executor), [step for episode in episodes for step in episode])
    assert not steps[0]["g"]["x"].flags.writeable


def test_episodes_with_other_columns_or_dtypes_are_not_mixed_up():
    episodes = [hr.Episode({"x": [1]}), hr.Episode({"x": [0.5]}), hr.Episode({"y": [0], "x": [2]})]
    for some in episodes[:2], episodes[::2]:
        got = [values["x"] for values, _ in hr.steps(some, {"x": 0})]
        assert_same(got, [episode["x"][0] for episode in some])


def test_a_list_that_changes_is_gathered_anew():
    episodes = [hr.Episode({"x": [1, 2]})]
    with hr.steps(episodes, {"x": 0}).batch(9).prefetch(workers=1) as loader:
        assert [values["x"].tolist() for values, _ in loader] == [[1, 2]]
        episodes[0] = hr.Episode({"x": [3, 4]})
        assert [values["x"].tolist() for values, _ in loader] == [[3, 4]]


LENGTHS = [2, 0, 4, 7, 30]
NUMBERED = [
    hr.Episode({"n": np.full(length, n), "t": np.arange(length)})
    for n, length in enumerate(LENGTHS)
]


def pairs(samples):
    return [(int(step["n"]), int(step["t"])) for step in samples]


def test_a_limit_gives_every_step_the_same_chance():
    samples, seen = hr.steps(NUMBERED, limit=4), collections.Counter()
    assert len(samples) == 2 + 4 + 4 + 4
    for epoch in range(600):
        chosen = pairs(samples.epoch(epoch))
        assert len(set(chosen)) == len(samples)
        seen.update(chosen)
    for n, length in enumerate(LENGTHS):
        for t in range(length):
            assert seen[n, t] / 600 == pytest.approx(min(1, 4 / length), abs=0.07)
    assert pairs(samples) != pairs(hr.steps(NUMBERED, limit=4, seed=1))


def test_a_limit_counts_what_the_other_options_leave(executor):
    def is_even(episode):
        return episode["t"] % 2 == 0

    samples = hr.steps(NUMBERED, {"n": 0, "t": [0, 2]}, where=is_even, complete=True, limit=3)
    plain = sorted((v["n"], *v["t"]) for v, _ in samples.epoch(2))
    assert plain[:4] == [(2, 0, 2), (3, 0, 2), (3, 2, 4), (3, 4, 6)] and len(plain) == 7
    pooled = load(samples.shuffle(buffer=4).epoch(2), **executor)
    assert sorted((v["n"], *v["t"]) for v, _ in pooled) == plain


def test_a_limit_cannot_be_cut_into_parts_or_cached_unpinned():
    samples = hr.steps(NUMBERED, limit=4)
    for cut in lambda: samples.split([0.5, 0.5]), lambda: samples.skip(3), samples.cache:
        with pytest.raises(hr.PipelineError, match=r"each epoch|every epoch"):
            cut()
    first, second = samples.epoch(0).split([0.5, 0.5])
    assert not set(pairs(first.epoch(1))) & set(pairs(second.epoch(2)))
    with pytest.raises(ValueError, match="1 or more"):
        hr.steps(NUMBERED, limit=0)
