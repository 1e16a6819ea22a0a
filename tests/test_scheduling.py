"""Which worker gets what."""

import collections
import os
import sys
import time

import pytest
from support import Log, load, wait_until

import headrace as hr

# Python has no name for CLOCK_MONOTONIC_COARSE.
COARSE_CLOCK = 6 if sys.platform == "linux" else time.CLOCK_MONOTONIC


def test_a_generator_runs_once_and_its_map_on_all_workers(tmp_path):
    log = Log(tmp_path / "log")

    def numbers():
        log.add("started")
        yield from range(120)

    def heavy(x):
        time.sleep(0.01)
        return x, os.getpid()

    with hr.generate(numbers).map(heavy).prefetch(workers=4) as loader:
        values, pids = zip(*loader, strict=True)
        assert set(pids) == set(loader.stats().worker_pids)
    assert (values, len(set(pids)), log.lines()) == (tuple(range(120)), 4, ["started"])


@pytest.mark.parametrize("operator", ["interleave", "flat_map"])
def test_expansions_run_side_by_side(operator, mode, tmp_path):
    log = Log(tmp_path / "log")

    def meeting(i):
        log.add(i)
        wait_until(lambda: len(log.lines()) == 3)
        yield i

    assert load(getattr(hr.range(3), operator)(meeting), workers=3, mode=mode) == [0, 1, 2]


def test_flat_map_has_one_generator_open_on_a_worker(mode):
    simulator = hr.per_worker(collections.Counter)

    def episode(seed):
        simulator()["seed"] = seed
        for _ in range(50):
            yield simulator()["seed"]

    got = load(hr.range(20).flat_map(episode), size=8, workers=2, mode=mode)
    assert got == [seed for seed in range(20) for _ in range(50)]


def outlast_a_block():
    """A stage goes by the coarse clock, which can stand still through a sleep on a busy machine."""
    end = time.clock_gettime(COARSE_CLOCK) + 0.005
    wait_until(lambda: time.clock_gettime(COARSE_CLOCK) > end)


@pytest.mark.parametrize("first_block", [0, 7, 9])
def test_a_slow_map_goes_no_further_than_the_batch_that_is_due(first_block):
    numbers, calls = hr.concat([hr.range(first_block), hr.range(first_block, 100)]), []
    stream = numbers.filter(lambda rows: rows >= 0, batched=True)
    for rows in (numbers, stream):
        calls.clear()
        slow = rows.map(lambda i: calls.append(i) or outlast_a_block() or i)
        batches = iter(slow.batch(8))
        for count in (8, 16, 24):
            assert (next(batches)[-1], len(calls)) == (count - 1, count)


def test_a_batch_may_be_larger_than_any_count():
    [batch] = hr.range(5).filter(bool).map(abs).batch(10**20)
    assert batch.tolist() == [1, 2, 3, 4]


def test_the_pool_grows_while_the_consumer_waits(mode, own_machine):
    own_machine.set_cores(6)
    with hr.range(10**6).map(lambda _: time.sleep(0.02)).prefetch(mode=mode) as loader:
        elements = iter(loader)
        wait_until(lambda: [next(elements) for _ in range(9)] and loader.stats().workers == 6)
        assert loader.stats().workers == 6
    with hr.generate(lambda: range(9)).batch(2).prefetch(mode=mode) as loader:
        assert (len(list(loader)), loader.stats().workers) == (5, 1)
