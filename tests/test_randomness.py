"""Epochs and keyed randomness. The pinned values are what saved states will rely on."""

import collections
import itertools
import random

import numpy as np
import pytest
from support import load

import headrace as hr
from headrace.data.keys import counted_keys, extend, hash_ints


def draws(dataset, seed=0):
    return list(dataset.random_map(lambda _, rng: int(rng.bit_generator.random_raw()), seed))


def test_pinned_values():
    assert [hash_ints(0), hash_ints(1, 2), hash_ints(-1), hash_ints(2**70, -5)] == [
        12035550249420947055,
        14557509173690941684,
        12035550249420947053,
        14546087913278508236,
    ]
    assert extend(7, counted_keys(0, 2)).tolist() == [13309476754707697221, 11984929618412882174]
    assert list(hr.range(10).shuffle()) == [8, 7, 0, 5, 1, 2, 4, 3, 6, 9]
    assert list(hr.range(10**9).shuffle(5).epoch(2).take(4)) == [
        610774518,
        145601845,
        928335894,
        416877750,
    ]
    assert list(hr.range(10).shuffle(buffer=4)) == [0, 4, 2, 1, 5, 7, 6, 3, 8, 9]
    assert list(hr.range(10).shuffle(buffer="500B")) == [0, 4, 2, 1, 5, 7, 6, 3, 8, 9]
    assert [list(part) for part in hr.range(6).split([0.5, 0.5])] == [[4, 5, 1], [3, 2, 0]]
    assert draws(hr.range(2)) == [5542591265767199935, 17708064559177754898]


@pytest.mark.parametrize("size", sorted({2**k + d for k in range(18) for d in (-1, 0, 1)}))
def test_a_shuffle_is_a_bijection(size):
    assert sorted(hr.range(size).shuffle(size)) == list(range(size))


def test_small_shuffles_are_uniform():
    counts = collections.Counter(tuple(hr.range(4).shuffle(seed)) for seed in range(12_000))
    chi_squared = sum((count - 500) ** 2 / 500 for count in counts.values())
    assert len(counts) == 24
    assert chi_squared < 60  # 23 degrees of freedom


@pytest.mark.parametrize("size", [1025, 5000])
def test_large_shuffles_have_no_pattern(size):
    orders = np.array([list(hr.range(size).shuffle().epoch(k).take(2)) for k in range(4000)])
    cells = np.bincount(orders[:, 0] * 8 // size * 8 + orders[:, 1] * 8 // size, minlength=64)
    assert ((cells - 62.5) ** 2 / 62.5).sum() < 120  # 63 degrees of freedom
    whole = np.array(list(hr.range(size).shuffle()))
    assert abs(np.corrcoef(whole[1:], whole[:-1])[0, 1]) < 0.1


def test_seeds_and_epochs_do_not_add_up():
    orders = {
        tuple(hr.range(30).shuffle(seed).epoch(epoch))
        for seed, epoch in itertools.product([-1, 0, 1, 2, 2**64], [0, 1, 2, 2**64])
    }
    assert len(orders) == 20


def test_draws_differ_by_element_epoch_stage_and_share():
    data = hr.range(50)
    noisy = data.random_map(lambda _, rng: int(rng.bit_generator.random_raw()))
    everything = [*noisy, *noisy.epoch(1), *draws(noisy), *draws(data, seed=1)]
    everything += [*draws(hr.concat([data, data])), *draws(data.repeat(2).repeat(2))[50:]]
    assert len(set(draws(data[[0, 0]]))) == 2
    assert len(set(everything)) == len(everything)
    assert [*draws(data[0::2]), *draws(data[1::2])] == draws(data)[0::2] + draws(data)[1::2]


def test_an_element_keeps_its_draws_wherever_it_goes():
    tagged = hr.range(40).random_map(lambda x, rng: (x, rng.random(), rng.spawn(1)[0].random()))
    assert sorted(tagged.shuffle()) == list(tagged)
    assert draws(hr.range(40).filter(lambda x: x % 2)) == draws(hr.range(40))[1::2]
    assert draws(hr.range(40).batch(4)) == draws(hr.range(40))[::4]
    assert draws(hr.range(40).skip(3).cache()) == draws(hr.generate(lambda: range(40)))[3:]


def test_draws_are_the_same_on_any_worker_count():
    dataset = hr.range(200).shuffle().random_map(lambda x, rng: x + rng.normal()).repeat(2)
    assert all(load(dataset, workers=workers) == list(dataset) for workers in (0, 1, 3))


def test_the_epochs_of_repeat():
    data = hr.range(20).shuffle()
    assert list(data.repeat(3).epoch(2)) == [x for k in (6, 7, 8) for x in data.epoch(k)]
    assert list(data.repeat().take(40)) == [*data, *data.epoch(1)]
    assert data.repeat()[20 * 10**9] == data.epoch(10**9)[0]
    passes = [data.repeat().epoch(k).batch(20).take(30) for k in range(3)]
    assert len({tuple(order) for each in passes for order in each}) == 90


def test_an_endless_repeat_of_nothing_ends_or_raises():
    assert list(hr.range(0).repeat()) == list(hr.range(5).filter(lambda _: False).repeat()) == []
    rare = hr.range(1).random_map(lambda _, rng: rng.random()).filter(lambda x: x < 0.2)
    assert len(list(rare.repeat().take(20))) == 20
    once = iter(range(3))
    with pytest.raises(hr.PipelineError, match="a new one at each call"):
        list(hr.generate(lambda: once).repeat())


def test_inner_datasets_differ_by_outer_element_and_epoch():
    nested = hr.range(3).flat_map(lambda _: hr.range(20).shuffle()).batch(20)
    assert len({tuple(order) for order in nested.repeat(2)}) == 6


def test_split_is_disjoint_and_the_same_in_every_epoch():
    parts = (
        hr.range(101).shuffle().random_map(lambda x, rng: (x, rng.random())).split([0.5, 0.3, 0.2])
    )
    members = [[x for x, _ in part] for part in parts]
    assert list(map(len, members)) == [50, 31, 20]
    assert sorted(itertools.chain(*members)) == list(range(101))
    assert [[x for x, _ in part.epoch(3)] for part in parts] == members
    assert list(parts[0].epoch(3)) != list(parts[0])


def test_a_buffered_shuffle_permutes_pieces_and_reads_each_in_order():
    pieces = hr.range(8).flat_map(lambda i: [(i, j) for j in range(3)]).shuffle(buffer=1)
    first, second = list(pieces), list(pieces.epoch(1))
    assert sorted(first) == sorted(second) != first != second
    assert [j for _, j in first] == [0, 1, 2] * 8
    assert all(x < i + 10 for i, x in enumerate(hr.range(500).shuffle(buffer=10)))


def test_cache_refuses_randomness_that_is_not_pinned(executor):
    for data in (hr.range(9).shuffle(), hr.range(9).random_map(lambda x, rng: x).batch(2)):
        with pytest.raises(hr.PipelineError, match=r"\.epoch\(0\)"):
            data.cache()
    with pytest.raises(hr.PipelineError, match=r"\.epoch\(0\)"):
        load(hr.range(3).flat_map(lambda n: hr.range(n).shuffle()).cache(), **executor)


def test_global_generators_differ_between_workers():
    def first_draws(_):
        yield random.random(), np.random.random()

    np.random.seed(0)
    got = load(hr.range(3).interleave(first_draws), workers=3)
    assert len(set(itertools.chain(*got))) == 6
