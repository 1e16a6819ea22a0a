"""Reads with a fixed cost grow until they are worth it. Reads of slow or large rows stay small."""

import threading
import time

import pytest
from support import MB, load

import headrace as hr
from headrace.support.fixed_cost import TRIAL_ROWS, FixedCost


def sizes_of(seconds_for, reads, row_bytes=1, cost=None):
    cost, sizes = cost or FixedCost(), []
    for _ in range(reads):
        sizes.append(rows := cost.least_rows(4 * MB))
        cost.record(rows, seconds_for(rows), rows * row_bytes)
    return sizes


def test_reads_grow_until_the_fixed_cost_is_a_small_part():
    assert sizes_of(lambda rows: 0.03 + rows * 0.0003, 20)[-1] == pytest.approx(700, abs=30)


def test_a_long_fixed_cost_does_not_make_reads_many_times_as_long():
    assert 10 < sizes_of(lambda rows: 2 + rows * 0.01, 50)[-1] <= 100


def test_slow_rows_are_read_singly_but_for_ever_rarer_trials():
    sizes = sizes_of(lambda rows: rows * 0.03, 1000)
    assert [size for size in sizes if size > 1] == [TRIAL_ROWS] * 3


def test_reads_grow_after_the_fixed_cost_has_risen():
    cost = FixedCost()
    cost.record(1, 0.005, 1)
    assert sizes_of(lambda _: 0.03, 25, cost=cost)[-1] > 100


def test_large_rows_bound_a_read():
    assert max(sizes_of(lambda _: 0.03, 20, row_bytes=1.5 * MB)) == 2


def test_reads_shrink_when_rows_turn_slow_but_not_after_a_short_one():
    cost = FixedCost()
    assert sizes_of(lambda _: 0.03, 6, cost=cost)[-1] > 100
    cost.record(1, 0.03, 1)
    assert cost.least_rows(4 * MB) > 100
    assert sizes_of(lambda rows: 0.03 + rows * 0.1, 2, cost=cost)[-1] == 1


SPENT = {}


def spend(seconds):
    """Moves this thread's clock on, and gives its time."""
    thread = threading.get_ident()
    SPENT[thread] = SPENT.get(thread, 0.0) + seconds
    return SPENT[thread]


def simulated_clock():
    return spend(1e-6)


@pytest.fixture
def simulated_time(monkeypatch):
    """Reads take only the time that they `spend`. The patch reaches workers with the program."""
    monkeypatch.setattr(time, "perf_counter", simulated_clock)


class Table:
    """Each row tells how many were read with it."""

    def __init__(self, length, call_seconds=0.0, row_seconds=0.0):
        self.length, self.call_seconds, self.row_seconds = length, call_seconds, row_seconds

    def __len__(self):
        return self.length

    def __getitem__(self, i):
        raise NotImplementedError

    def __getitems__(self, indices):
        spend(self.call_seconds + self.row_seconds * len(indices))
        return [(i, len(indices)) for i in indices]


@pytest.mark.parametrize("stage", ["filter", "map"])
def test_getitems_with_a_fixed_cost_is_called_in_bulk(stage, executor, simulated_time):
    rows = hr.source(Table(500, call_seconds=0.03))
    got = load(rows.filter(bool) if stage == "filter" else rows.map(tuple), **executor)
    assert [i for i, _ in got] == list(range(500))
    assert sum(1 / together for _, together in got) < 60


def test_getitems_with_slow_rows_is_called_for_few(simulated_time):
    got = list(hr.source(Table(30, row_seconds=0.01)).filter(bool))
    assert max(together for _, together in got[8:]) <= TRIAL_ROWS
