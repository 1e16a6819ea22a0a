"""`sample`, and `split` by key, by counts and in order."""

import collections
import datetime
import itertools
from pathlib import Path

import numpy as np
import pytest
from support import Log, load

import headrace as hr

WEIGHTS = np.array([0, 1, 5, 0, 2, 2, 0])
LABELS = ["a"] * 20 + ["b"] * 3 + ["c"]


def shares(draws, count):
    return np.bincount(list(draws), minlength=count) / len(draws)


@pytest.mark.parametrize("weights", [WEIGHTS, 1e308 / 5 * WEIGHTS, lambda i: WEIGHTS[i], None])
def test_draws_follow_their_weights(weights):
    expected = np.ones(7) / 7 if weights is None else WEIGHTS / 10
    found = shares(hr.range(7).sample(40_000, weights=weights), 7)
    assert np.abs(found - expected).max() < 0.01 and not found[expected == 0].any()


def test_draws_without_replacement_are_as_numpys():
    draws, rng = hr.range(7).sample(2, weights=WEIGHTS, replace=False), np.random.default_rng(0)
    ours = collections.Counter(tuple(draws.epoch(epoch)) for epoch in range(3000))
    theirs = collections.Counter(tuple(rng.choice(7, 2, False, WEIGHTS / 10)) for _ in range(3000))
    assert ours.keys() == theirs.keys() == set(itertools.permutations([1, 2, 4, 5], 2))
    assert max(abs(ours[pair] - theirs[pair]) for pair in ours) < 110
    assert sorted(hr.range(7).sample(weights=WEIGHTS, replace=False)) == [1, 2, 4, 5]
    assert sorted(hr.range(7).sample(replace=False)) == list(range(7))


@pytest.mark.parametrize(
    "balance", [LABELS, LABELS.__getitem__, lambda i: np.array([min(i, 23) // 20 + i // 23])]
)
def test_classes_come_equally_often_and_so_do_their_members(balance):
    draws = list(hr.range(24).sample(60, balance=balance))
    counts = np.bincount(draws)
    assert counts[:20].tolist() == [1] * 20 and sorted(counts[20:]) == [6, 7, 7, 20]
    assert len({LABELS[i] for i in draws[:9]}) > 1 and draws[:3] != draws[3:6]


def test_no_class_or_member_is_always_the_one_left_out():
    short = hr.range(24).sample(2, balance=LABELS)
    assert (
        np.abs(
            shares(short.repeat(3000), 24)[[0, 19, 20, 23]] - [1 / 60, 1 / 60, 1 / 9, 1 / 3]
        ).max()
        < 0.02
    )
    distinct = list(hr.range(24).sample(balance=LABELS, replace=False))
    assert sorted(LABELS[i] for i in distinct) == ["a", "b", "c"]


@pytest.mark.framework
def test_tensors_are_balanced_by_their_values():
    torch = pytest.importorskip("torch")
    draws = hr.range(50).sample(balance=lambda i: torch.tensor(int(i < 5)))
    assert sum(i < 5 for i in draws) == 25


def test_each_epoch_rank_and_copy_has_its_own_draws():
    draws = hr.range(1000).sample(100)
    assert list(draws) != list(draws.epoch(1)) != list(hr.range(1000).sample(100, seed=1).epoch(1))
    ranks = [list(draws.shard(rank, 2)) for rank in range(2)]
    assert list(itertools.chain(*zip(*ranks, strict=True))) == list(draws)
    assert len(set(hr.range(1).sample(9).random_map(lambda _, rng: rng.random()))) == 9


def test_a_function_is_evaluated_once_and_again_for_a_list_that_changes(tmp_path):
    log, items = Log(tmp_path / "log"), [0, 1, 2]
    draws = hr.source(items).sample(6, weights=lambda item: log.add(item) or item == max(items))
    with draws.prefetch(workers=2) as loader:
        assert list(loader) == list(loader) == [2] * 6 and len(log.lines()) == 3
        items.append(7)
        assert list(loader) == [7] * 6


def test_a_state_knows_the_weights():
    first, other = (
        hr.range(7).sample(weights=w).prefetch(workers=0) for w in (WEIGHTS, WEIGHTS + 1)
    )
    with pytest.raises(hr.StateError, match="weights"):
        other.load_state_dict(first.state_dict())


THREE = hr.range(3)
BAD_SAMPLES = {
    "negative": (lambda: THREE.sample(weights=[1, -2, 1]), r"element 1 has -2"),
    "NaN": (lambda: THREE.sample(weights=lambda i: [1, 1, np.nan][i]), r"element 2 has nan"),
    "all zero": (lambda: THREE.sample(weights=[0, 0, 0]), "a weight above 0"),
    "by class": (lambda: THREE.sample(weights=[1, 9]), r"3 elements, but got 2.*weights\[labels\]"),
    "a name": (lambda: THREE.sample(weights="w"), r"lambda row: row\[name\]"),
    "both": (lambda: THREE.sample(weights=abs, balance=abs), "both"),
    "too many": (lambda: THREE.sample(3, weights=[1, 0, 1], replace=False), "at most 2"),
    "nothing": (lambda: hr.range(0).sample(1), "at most 0"),
    "no class": (lambda: THREE.sample(balance=lambda i: np.nan), "NaN"),
    "a stream": (lambda: THREE.filter(bool).sample(), "cache"),
    "after a shuffle": (lambda: THREE.shuffle().sample(weights=[1, 2, 3]), "another order"),
    "split after": (lambda: THREE.sample(replace=False).split([0.5, 0.5]), "Split before sample"),
    "split of repeats": (lambda: THREE.sample().epoch(0).split([0.5, 0.5]), "Split first"),
    "skip after": (lambda: THREE.sample().skip(1), "held-out"),
    "alike in a zip": (lambda: hr.zip([THREE.sample(), THREE.sample()]), "different seeds"),
}


@pytest.mark.parametrize("case", BAD_SAMPLES)
def test_bad_samples_are_refused(case):
    make, message = BAD_SAMPLES[case]
    with pytest.raises((hr.HeadraceError, ValueError, TypeError), match=message):
        len(make())


def test_counts_and_consecutive_parts():
    data = hr.range(10)
    assert [list(part) for part in data.split([7, 0, 3], shuffle=False)] == [
        [*range(7)],
        [],
        [7, 8, 9],
    ]
    assert [list(part) for part in data.split([0.8, 0.2], shuffle=False)] == [[*range(8)], [8, 9]]
    assert list(map(list, data.split(np.array([8, 2])))) == list(map(list, data.split([0.8, 0.2])))
    assert list(map(len, data.split([1, 0]))) == [10, 0]
    assert list(map(len, data.split([1, 9]))) == [1, 9]
    for slip, message in (
        ([80, 20], "length, 10, but they sum to 100"),
        ([0.5, 5], "or counts"),
        (0.8, "0.8"),
    ):
        with pytest.raises(ValueError, match=message):
            data.split(slip)


@pytest.mark.parametrize("is_a_stream", [False, True])
def test_a_group_stays_together_and_on_its_side(is_a_stream, executor):
    def parts(count, seed=0):
        data = hr.range(count).filter(lambda _: True) if is_a_stream else hr.range(count)
        return data.split([0.7, 0.2, 0.1], seed, key=lambda i: f"user {i // 3}")

    small, large = (list(map(list, parts(count))) for count in (600, 3000))
    assert sorted(itertools.chain(*large)) == list(range(3000))
    assert [len(part) / 3000 for part in large] == pytest.approx([0.7, 0.2, 0.1], abs=0.04)
    assert small == [[i for i in part if i < 600] for part in large]
    assert all(set(collections.Counter(i // 3 for i in part).values()) == {3} for part in large)
    assert load(parts(600)[1], **executor) == small[1] != list(parts(600, seed=1)[1])
    assert isinstance(parts(9)[0], hr.Indexed) != is_a_stream


def side_of(key):
    return next(
        n
        for n, part in enumerate(hr.source([key]).split([0.02] * 50, key=lambda k: k))
        if len(part)
    )


def test_equal_keys_of_any_type_have_one_side_which_never_changes():
    day = datetime.datetime(2024, 1, 31)
    alike = [
        (7, 7.0, np.int32(7), np.array(7), "7"),
        ("a/b", np.str_("a/b"), Path("a/b"), b"a/b"),
        ((1, "x"), [np.int64(1), "x"]),
        (day, day.date(), np.datetime64(day, "ns"), day.replace(tzinfo=datetime.UTC)),
    ]
    assert [set(map(side_of, keys)) for keys in alike] == [{18}, {6}, {36}, {33}]
    for key in None, np.nan, object():
        with pytest.raises(hr.DataError, match="a text, a number"):
            side_of(key)


def test_slips_with_keys_and_streams():
    for call, message in (
        (lambda: THREE.split([2, 1], key=abs), "neither counts"),
        (lambda: THREE.split([0.5, 0.5], key=abs, shuffle=False), "neither counts"),
        (lambda: THREE.filter(bool).split([0.5, 0.5]), "key="),
    ):
        with pytest.raises(ValueError, match=message):
            call()
