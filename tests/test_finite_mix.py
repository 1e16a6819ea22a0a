"""`mix(stop=...)`, against a model that takes its turns from the endless mix."""

import functools
import random

import pytest
from pipelines import tfrecords
from resuming import check_every_step, saved, states_and_elements
from support import assert_same

import headrace as hr


def model(parts, weights, seed, stop):
    parts, weights, mixed = [part[::-1] for part in parts], list(weights), []
    while any(weights):
        for number in hr.mix([hr.source([n]) for n in range(len(parts))], weights, seed=seed):
            if not parts[number]:
                break
            mixed.append(parts[number].pop())
        if stop == "first":
            break
        weights[number] = 0
    return mixed


@pytest.mark.parametrize("stop", ["first", "all"])
def test_streams_and_positions_give_the_order_of_the_model(stop):
    rng = random.Random(stop)
    for seed in range(30):
        sizes = rng.choices([0, 1, 7, 40, 300], [1, 2, 4, 4, 2], k=rng.randint(1, 4))
        parts = [[(number, i) for i in range(size)] for number, size in enumerate(sizes)]
        weights = [0.7, *rng.choices([0, 0.01, 1, 3], k=len(parts) - 1)]
        expected = model(parts, weights, seed, stop)
        mixed = hr.mix(list(map(hr.source, parts)), weights, stop=stop, seed=seed)
        assert (len(mixed), list(mixed[::-1])) == (len(expected), expected[::-1])
        streams = [hr.source(part).filter(bool) for part in parts]
        assert list(hr.mix(streams, weights, stop=stop, seed=seed)) == expected
        if stop == "all":
            read = [part for part, weight in zip(parts, weights, strict=True) if weight]
            assert sorted(expected) == [each for part in read for each in part]


def test_a_long_mix_needs_no_walk_to_its_end():
    inputs = [hr.range(10**15), hr.range(-(10**12), 0)]
    assert hr.mix(inputs, stop="all")[-1] == 10**15 - 1
    assert abs(len(hr.mix(inputs, [3, 1], stop="first")) - 4 * 10**12) < 8


def test_shuffled_inputs_give_each_epoch_another_order_and_ranks_share_it():
    mixed = hr.mix([hr.range(30).shuffle(), hr.range(30, 35)], stop="all")
    assert list(mixed) != list(mixed.epoch(1))
    ranks = [mixed.shard(rank, 2, remainder="keep").epoch(1) for rank in range(2)]
    assert sorted(hr.concat(ranks)) == list(range(35))


def test_a_buffered_shuffle_keeps_the_elements_and_tells_no_wrong_length(tmp_path):
    ids = tfrecords(tmp_path).map(lambda row: int(row["id"]))
    for stop in "first", "all":
        mixed = hr.mix([ids, hr.range(20)], stop=stop)
        assert sorted(mixed.shuffle(buffer=4)) == sorted(mixed)
    for data in ids, mixed:
        with pytest.raises(TypeError, match="reads a stream"):
            len(data.shuffle(buffer=4).prefetch(workers=0))


@pytest.mark.parametrize("indexed_first", [False, True])
@pytest.mark.parametrize("join", [hr.concat, functools.partial(hr.mix, stop="all")])
def test_a_state_holds_whether_or_not_the_files_have_been_indexed(join, indexed_first, tmp_path):
    def loader_of(indexed):
        mixed = join([tfrecords(tmp_path), hr.range(3)])
        assert not indexed or len(mixed) == 123
        return mixed.prefetch(mode="thread", workers=2)

    with loader_of(indexed_first) as loader:
        elements = iter(loader)
        for _ in range(50):
            next(elements)
        state, rest = saved(loader), list(elements)
    with loader_of(not indexed_first) as loader:
        loader.load_state_dict(state)
        states, elements = states_and_elements(loader)
        assert_same(elements, rest)
        check_every_step(loader, states, rest, stride=30)


def test_it_is_endless_only_if_every_input_that_it_reads_is():
    endless = hr.range(3).repeat()
    assert len(hr.mix([endless, hr.range(5)], stop="first").shuffle()) in (10, 11)
    with pytest.raises(TypeError, match="without end"):
        len(hr.mix([endless, hr.range(5)], [1, 0], stop="first"))
    with pytest.raises(ValueError, match="'b' is endless"):
        hr.mix({"a": hr.range(5), "b": endless}, stop="all")
    with pytest.raises(ValueError, match='"first" or "all"'):
        hr.mix([endless], stop="last")


@pytest.mark.parametrize("change", [{"weights": [1, 2]}, {"stop": "first"}, {"stop": None}])
def test_a_named_one_cannot_change_at_a_restore(change):
    inputs = {"a": hr.range(5), "b": hr.range(5, 9)}
    state = hr.mix(inputs, stop="all").prefetch(workers=0).state_dict()
    with pytest.raises(hr.StateError):
        hr.mix(inputs, **{"stop": "all"} | change).prefetch(workers=0).load_state_dict(state)
