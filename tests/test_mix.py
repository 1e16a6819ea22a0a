"""`mix`: its proportions and its order, and restores with other weights and inputs."""

import collections
import itertools
import json
import random
from fractions import Fraction

import numpy as np
import pytest
from resuming import saved, states_and_elements
from support import until_error

import headrace as hr
from headrace.operators.mixing.order import Order


def letters(names, weights=None, **options):
    return hr.mix([hr.source([name]) for name in names], weights, **options)


def test_the_order_is_pinned():
    assert "".join(letters("ab").take(24)) == "abbaabbabaababbaababbaab"
    assert "".join(letters("abc", [0.5, 0.3, 0.2], seed=7).take(24)) == "caababcaabbaabcabaacabab"
    far = letters("abcd", [2**0.5, 1, 3, 1])[10**18 :]
    assert "".join(far.take(24)) == "cbccabdcaccbcdaccbcaadcb"
    named = hr.mix({"web": hr.range(3), "code": hr.range(10, 13)}, {"web": 2, "code": 1})
    drawn = named.random_map(lambda x, rng: (x, int(rng.integers(100))))
    assert list(drawn.take(5)) == [(0, 59), (1, 31), (10, 95), (11, 93), (2, 81)]


@pytest.mark.parametrize("seed", range(12))
def test_counts_stay_within_a_constant_of_the_weights(seed):
    rng = random.Random(seed)
    weights = [rng.choice([1, rng.random(), rng.random() ** 6]) + 1e-6 for _ in range(2 + seed**2)]
    order, positions = Order(weights, seed), np.arange(5000)
    inputs, before = order.route(positions)
    counts = order.counts(positions)
    for number, weight in enumerate(weights):
        own = inputs == number
        assert np.array_equal(counts[number], own.cumsum() - own)
        assert np.array_equal(before[own], np.arange(own.sum()))
        assert abs(counts[number] - positions * weight / sum(weights)).max() < 3.4
    total = sum(map(Fraction, weights))
    for count, weight in zip(order.counts(np.array([10**13]))[:, 0].tolist(), weights, strict=True):
        assert abs(count - 10**13 * Fraction(weight) / total) < 3.4


def test_each_input_runs_through_its_epochs():
    short, long = hr.range(5).shuffle(), hr.range(10, 30).shuffle().filter(bool)
    mixed = list(hr.mix([short, long], [1, 2]).take(90))
    assert [x for x in mixed if x < 10] == list(short.repeat().take(30))
    assert [x for x in mixed if x >= 10] == list(long.repeat().take(60))


def test_streams_and_indexed_inputs_mix_alike():
    parts = [hr.range(7).shuffle(), hr.arrays(np.arange(10, 400)), hr.range(500, 503)]
    indexed, streams = (hr.mix(p, [1, 5, 2]) for p in (parts, [d.filter(np.isreal) for d in parts]))
    assert isinstance(indexed, hr.Indexed)
    assert not isinstance(streams, hr.Indexed)
    assert list(indexed.take(3000)) == list(streams.take(3000))
    with pytest.raises(TypeError, match="no len"):
        len(indexed)


def test_every_rank_gets_every_input():
    for rank in range(2):
        assert 400 < list(letters("ab").shard(rank, 2).take(1000)).count("a") < 600


def test_the_order_of_a_dict_does_not_matter():
    a, b = hr.source(["a"]), hr.source(["b"])
    one, other = hr.mix({"a": a, "b": b}, [1, 3]), hr.mix({"b": b, "a": a}, {"a": 1, "b": 3})
    assert list(one.take(50)) == list(other.take(50))


def test_an_input_of_weight_0_is_never_read():
    assert list(hr.mix([hr.generate(lambda: 1 / 0), hr.range(2)], [0, 1]).take(3)) == [0, 1, 0]


@pytest.mark.parametrize("empty", [hr.range(0), hr.range(1).filter(bool)])
def test_an_empty_input_is_an_error(empty, executor):
    with hr.mix({"full": hr.range(5), "void": empty}).prefetch(**executor) as loader:
        _, error = until_error(loader)
    assert isinstance(error, hr.DataError)
    assert "input 'void', but that has none" in str(error)


@pytest.mark.parametrize(
    ("weights", "says"),
    [
        ([1], "a weight for each of 2"),
        ({"a": 1, "c": 1}, r"weights for \['a', 'b'\]"),
        ([1, -1], "0 or more for input 'b'"),
        ([1, float("nan")], "finite"),
        ([0, 0], "all are 0"),
        ([1, 1e-12], "at least 1e-09"),
        ([1, "2"], "a number"),
        (0.5, "list or dict"),
    ],
)
def test_bad_weights(weights, says):
    with pytest.raises((TypeError, ValueError), match=says):
        hr.mix({"a": hr.range(1), "b": hr.range(1)}, weights)


# An element is a multiple of 1000 that tells its input, plus its position in that.
INPUTS = {
    "a": hr.range(1000, 2000),
    "b": hr.range(2000, 3000),
    "c": hr.range(3000, 4000),
    "s": hr.range(4000, 5000).filter(bool),
    "t": hr.generate(lambda: iter(range(5000, 6000))),
}


def mixed(**weights):
    return hr.mix({name: INPUTS[name] for name in weights}, weights)


def packed(dataset, **options):
    return dataset.map(lambda x: {"x": [x] * (1 + x * 5 % 7)}).pack(9, **options)


def numbers_in(element):
    if isinstance(element, dict):
        return element["x"][(element["positions"] == 0) & (element["x"] > 0)].tolist()
    return np.ravel(element).tolist()


AFTER = {
    "nothing": lambda d: d,
    "batch": lambda d: d.map(int).batch(3),
    "filter": lambda d: d.filter(bool).filter(bool).batch(2),
    "unbatch": lambda d: d.batch(3).unbatch(),
    "flat_map": lambda d: d.batch(2).flat_map(list),
    "shuffle": lambda d: d.filter(bool).shuffle(buffer=4).batch(2),
    "shuffle by bytes": lambda d: d.shuffle(buffer="500B"),
    "bucket": lambda d: d.bucket(lambda x: x % 3, [1, 2], [2, 3, 4]),
    "pack": lambda d: packed(d).batch(2),
    "filter and pack": lambda d: packed(d.filter(bool)).take(10**6),
    "pack and shuffle": lambda d: packed(d.skip_errors(0)).shuffle(buffer=3),
}


def stretch(dataset, state, count, **options):
    with dataset.prefetch(**options) as loader:
        if state is not None:
            loader.load_state_dict(state)
        taken = [x for element in itertools.islice(loader, count) for x in numbers_in(element)]
        return taken, saved(loader)


def assert_each_goes_on(numbers, removed="", slack=40):
    """Only the last few of an input may be missing, as a stage still holds them."""
    assert len(set(numbers)) == len(numbers)
    for number, name in enumerate(INPUTS, 1):
        own = sorted(x % 1000 for x in numbers if x // 1000 == number)
        settled = own[:-slack]
        assert name in removed or settled == list(range(len(settled))), name


@pytest.mark.parametrize("after", AFTER)
@pytest.mark.parametrize("inputs", ["abs", "sbt"])
def test_weights_change_and_inputs_join_at_any_step(after, inputs):
    rng, (x, y, z) = random.Random(after + inputs), inputs
    kinds = [{"workers": 0}, {"workers": 0}, {"mode": "thread", "workers": 2, "size": 8}]
    numbers, state = stretch(AFTER[after](mixed(**{x: 1, y: 2})), None, 5, workers=0)
    for _ in range(15):
        weights = {x: rng.randint(0, 3), y: rng.randint(1, 3), z: rng.randint(0, 3)}
        dataset = AFTER[after](mixed(**weights))
        for _ in range(rng.randint(1, 2)):
            taken, state = stretch(dataset, state, rng.randint(0, 3), **rng.choice(kinds))
            numbers += taken
    taken, state = stretch(AFTER[after](mixed(**{x: 1, y: 1, z: 1})), state, 200, workers=0)
    assert_each_goes_on(numbers + taken)
    _, state = stretch(AFTER[after](mixed(**{x: 1, y: 1, z: 2})), state, 0, workers=0)
    assert len(json.loads(state["mixed"])) <= 2


def test_the_new_weights_hold_from_the_restore_and_in_the_next_epoch():
    changed = mixed(a=1, c=3).take(10**6)
    first, state = stretch(mixed(a=1, b=1).take(10**6), None, 100, workers=0)
    with changed.prefetch(workers=2) as loader:
        loader.load_state_dict(state)
        states, later = states_and_elements(loader, 400)
        assert [x for x in first + later if x < 2000] == list(range(1000, 1150))
        assert [x for x in later if x >= 2000] == list(range(3000, 3300))
        loader.load_state_dict(states[77])
        assert list(itertools.islice(loader, 50)) == later[77:127]
        assert list(itertools.islice(loader, 50)) == list(changed.epoch(1).take(50))
        assert saved(loader)["mixed"] == ""


@pytest.mark.parametrize("after", ["batch", "filter", "bucket", "pack"])
@pytest.mark.parametrize(("kept", "gone"), ["ab", "sb", "as"])
def test_an_input_can_be_removed(after, kept, gone):
    # Processes take long to start, so they get each stage and each pair, but not all crossed.
    in_processes = {"batch": "ab", "filter": "as", "bucket": "sb", "pack": "sb"}[
        after
    ] == kept + gone
    for count in [*range(0, 12, 2), *[5] * in_processes]:
        mode = "process" if count == 5 else "thread"
        before, state = stretch(AFTER[after](mixed(**{kept: 1, gone: 1})), None, count, workers=0)
        dataset = AFTER[after](mixed(c=1, **{kept: 1}))
        later, state = stretch(dataset, state, 1, mode=mode, workers=1, size=8)
        later += stretch(AFTER[after](mixed(c=1, t=1, **{kept: 1})), state, 100, workers=0)[0]
        assert_each_goes_on(before + later, removed=gone)
        assert not [x for x in later if x // 1000 == 1 + list(INPUTS).index(gone)]


def test_an_input_that_is_still_held_goes_by_way_of_weight_0():
    before, state = stretch(mixed(a=1, b=1).shuffle(buffer=9), None, 20, workers=0)
    with pytest.raises(hr.StateError, match=r"input 'b'.*weight 0"):
        stretch(mixed(a=1).shuffle(buffer=9), state, 1, workers=0)
    between, state = stretch(mixed(a=1, b=0).shuffle(buffer=9), state, 150, workers=0)
    later, _ = stretch(mixed(a=1).shuffle(buffer=9), state, 100, workers=0)
    assert_each_goes_on(before + between + later)


def test_ranks_and_weights_change_together():
    def rank(index, count, **weights):
        return mixed(**weights).shard(index, count).batch(2)

    saves = [stretch(rank(i, 4, a=1, b=1), None, 5, workers=0) for i in range(4)]
    later = [stretch(rank(i, 3, a=1, b=2, c=1), saves[0][1], 10, workers=0) for i in range(3)]
    numbers = [x for taken, _ in saves + later for x in taken]
    assert collections.Counter(x // 1000 for x in numbers) == {1: 35, 2: 50, 3: 15}
    assert_each_goes_on(numbers, slack=1)


def test_a_mix_changes_under_a_loader_in_any_order():
    options = {"mode": "thread", "workers": 3, "ordered": False}
    numbers, state = [], None
    for weight in range(1, 9):
        taken, state = stretch(mixed(a=weight, b=4).map(int), state, 15, **options)
        numbers += taken
    taken, _ = stretch(mixed(a=1, b=1).map(int), state, 600, workers=0)
    assert_each_goes_on(numbers + taken)


@pytest.mark.parametrize(
    ("before", "now", "says"),
    [
        (letters("ab"), letters("ab", [1, 2]), r"stage 5 is mix\(seed=0, weights=\[1.0, 1.0\]"),
        (mixed(a=1), hr.mix({"a": INPUTS["a"]}, seed=1), "seed=1"),
        (mixed(a=1, b=1), hr.mix({"b": hr.range(9)}), r"stage 3 is range.*'b' a new name"),
        (mixed(a=1).batch(2), mixed(a=1, b=1).batch(3), "n=3"),
        (mixed(a=1).transform(iter), mixed(a=1, b=1).transform(iter), "past transform"),
        (*(packed(d.shard(0, 2)) for d in (mixed(a=1), mixed(a=1, b=1))), "sharded before"),
    ],
)
def test_other_changes_are_refused(before, now, says):
    with before.prefetch(workers=0) as loader:
        states, _ = states_and_elements(loader, 3)
    with pytest.raises(hr.StateError, match=says):
        now.prefetch(workers=0).load_state_dict(states[-1])


@pytest.mark.parametrize(("names", "warns"), [("aB", True), ("abc", False), ("a", False)])
def test_an_input_that_may_only_be_misspelt_at_a_restore_is_reported(names, warns, caplog):
    def loader(names):
        return hr.mix({name: hr.range(9) for name in names}).take(8).prefetch(workers=0)

    with loader("ab") as first, loader(names) as second:
        list(zip(range(4), first, strict=False))
        second.load_state_dict(first.state_dict())
    assert ("had 'b', which this one lacks, and not 'B'" in caplog.text) == warns
