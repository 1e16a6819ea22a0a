"""An epoch of too few batches keeps all workers busy, and nothing else about it shows."""

import itertools
import os
import threading

import numpy as np
import pytest
from support import Log, assert_same, full_text, load, until_error, wait_until

import headrace as hr
from headrace.scheduler.planning.planner import make_plan

WORKERS = 4


def meeting(log):
    """Its calls return only once each worker has made one."""

    def meet(i):
        log.add((os.getpid(), threading.get_ident()))
        wait_until(lambda: len(set(log.lines())) >= WORKERS)
        return i

    return meet


def rows(count):
    return hr.range(count).shuffle().random_map(lambda i, rng: {"i": i, "x": rng.random(3)})


SHAPES = {
    "batch": lambda d: d.batch(12),
    "uneven": lambda d: d.batch(5, mask="valid"),
    "remainder": lambda d: d.batch(5, drop_remainder=True),
    "collate": lambda d: d.batch(7, collate=lambda rows: [row["i"] for row in rows]),
    "window": lambda d: d.window(3, shift=6, stride=2),
    "nested": lambda d: d.window(2).map(lambda w: w["x"].sum(0)).batch(4),
    "chosen": lambda d: d.batch(2).shuffle().random_map(lambda b, rng: (b, rng.random()))[:3],
    "epochs": lambda d: d.batch(12).repeat(2).enumerate(),
    "padded": lambda d: d.batch(4).shard(1, 2, remainder="pad"),
    "filtered": lambda d: d.batch(4).filter(lambda b: 5 not in b["i"]).unbatch(),
    "expanded": lambda d: d.batch(6).flat_map(lambda b: b["x"]),
    "interleaved": lambda d: d.batch(6).interleave(lambda b: b["x"], cycle=2),
}


@pytest.mark.parametrize("shape", ["batch", "window", "nested", "chosen", "expanded"])
def test_all_workers_make_the_members(shape, tmp_path):
    dataset = SHAPES[shape](rows(12).map(meeting(Log(tmp_path / "log"))))
    assert_same(load(dataset, workers=WORKERS, mode="thread"), list(SHAPES[shape](rows(12))))


def test_all_processes_make_the_members_of_one_batch(tmp_path):
    log = Log(tmp_path / "log")
    [batch] = load(hr.range(4).map(meeting(log)).batch(4), workers=WORKERS)
    assert (batch.tolist(), len(log.lines())) == ([0, 1, 2, 3], 4)


def test_all_calls_of_a_concurrent_map_overlap(mode, tmp_path):
    dataset = hr.range(4).map(meeting(Log(tmp_path / "log")), concurrency=4).batch(4)
    assert_same(load(dataset, workers=2, mode=mode), [np.arange(4)])


def elements_and_states(loader):
    steps = [(element, loader.state_dict()) for element in loader]
    return [element for element, _ in steps], [state for _, state in steps]


@pytest.mark.parametrize("shape", SHAPES)
def test_output_states_and_counts_are_those_of_one_worker(shape, mode):
    dataset = SHAPES[shape](rows(12))
    with (
        dataset.prefetch(workers=1, mode="thread") as alone,
        dataset.prefetch(workers=WORKERS, mode=mode) as spread,
    ):
        for _ in range(2):
            expected, expected_states = elements_and_states(alone)
            elements, states = elements_and_states(spread)
            assert_same(elements, expected)
            # An interleave words the same place in several ways, by how its blocks arrive.
            assert states == expected_states or shape == "interleaved"
        counts = [[s.elements_out for s in each.stats().stages] for each in (alone, spread)]
        assert counts[0] == counts[1]
        for taken, state in enumerate(states[:-1], 1):
            for loader in (alone, spread):
                loader.load_state_dict(state)
                assert_same(list(loader), expected[taken:])


def test_in_any_order_each_batch_comes_once_across_a_restore(mode):
    dataset = hr.range(12).map(abs).batch(4).map(np.ndarray.tolist)
    with dataset.prefetch(workers=WORKERS, mode=mode, ordered=False) as loader:
        first = list(itertools.islice(loader, 2))
        loader.load_state_dict(loader.state_dict())
        assert sorted(first + list(loader)) == list(dataset)


def test_a_failed_member_fails_its_own_batch(mode):
    dataset = hr.range(12).map(lambda i: 12 // (i - 6)).batch(4)
    before, error = until_error(dataset.prefetch(workers=WORKERS, mode=mode))
    assert_same(before, [dataset[0]])
    assert type(error) is ZeroDivisionError
    assert full_text(error).count("Raised in stage map(<lambda>)") == 1
    assert_same(load(dataset.skip_errors(1), workers=WORKERS, mode=mode), [dataset[0], dataset[2]])


def test_members_need_not_be_picklable():
    def total(members):
        return sum(i for i, _ in members)

    dataset = hr.range(8).map(lambda i: (i, threading.Lock() if i % 3 else None))
    assert load(dataset.batch(4, collate=total), workers=WORKERS) == [6, 22]


def test_large_members_arrive_whole_and_writable():
    dataset = hr.range(4).map(lambda i: np.full((300, 300), i).T).batch(4)
    [batch] = load(dataset, workers=WORKERS)
    assert_same(batch, dataset[0])
    assert batch.flags.writeable


@pytest.mark.parametrize(
    ("dataset", "segments"),
    [
        (hr.range(20).map(abs).batch(4), 2),
        (hr.range(16).map(abs).batch(4), 1),
        (hr.range(4001).map(abs).batch(4), 1),
        (hr.range(4).map(abs).batch(4).repeat(), 1),
        (hr.range(4).shuffle().batch(4), 1),
        (hr.range(2).map(abs).batch(1), 1),
    ],
    ids=["five", "one each", "long", "endless", "no work", "lone members"],
)
def test_members_travel_only_where_workers_would_idle(dataset, segments):
    assert len(make_plan(dataset._node, WORKERS, ordered=True).programs) == segments
