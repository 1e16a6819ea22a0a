"""The scheduler against 16 to 256 simulated workers. No real time passes, so nothing is noisy."""

import random

import pytest
from simulation import COSTS, PIPELINES, Simulation

from headrace.protocol.losses import Lost

MB = 10**6


def check_whole(run):
    """It has ended, with every element once and in order, and no block is left anywhere."""
    assert run.ended_at is not None, "It is deadlocked."
    keeps_order = run.ordered and run.pipeline != "interleave"
    assert (run.taken if keeps_order else sorted(run.taken)) == list(range(run.count))
    assert not run.live_blocks


@pytest.mark.parametrize("costs", ["uneven", "bursty", "stragglers"])
@pytest.mark.parametrize(
    ("pipeline", "workers"),
    [("map", 16), ("map", 256), ("filter, batch, map", 32), ("flat_map", 128)],
)
def test_workers_stay_busy(pipeline, workers, costs):
    """The depth takes a few bursts to grow, so that epoch is longer."""
    run = Simulation(pipeline, workers, costs, seconds=20 if costs == "bursty" else 8).run()
    check_whole(run)
    assert run.steady_share > 0.9


@pytest.mark.parametrize(
    ("costs", "workers", "seconds", "ordered"),
    [
        ("uneven", 64, 5, True),
        ("stragglers", 16, 20, True),
        ("bursty", 16, 30, True),
        ("bursty", 64, 20, False),
    ],
)
def test_an_interleave_keeps_them_busy(costs, workers, seconds, ordered):
    run = Simulation("interleave", workers, costs, seconds, ordered=ordered).run()
    check_whole(run)
    assert run.steady_share > 0.9


def test_the_pool_grows_to_all_cores_within_two_seconds():
    run = Simulation("map", 256, is_pool_fixed=False).run()
    check_whole(run)
    assert run.report().workers == 256
    assert run.busy_share(2, 4) > 0.9


def test_the_pool_stays_small_for_a_slow_consumer():
    run = Simulation("map", 256, seconds=0.2, is_pool_fixed=False, consumer_seconds=0.004).run()
    check_whole(run)
    assert run.report().workers <= 4


@pytest.mark.parametrize(
    ("pipeline", "workers"), [*((name, 64) for name in PIPELINES), ("map", 16), ("map", 256)]
)
def test_the_buffer_fills_its_memory_and_stays_within_it(pipeline, workers):
    memory = workers * 40 * MB
    options = {"element_bytes": MB // 2, "memory": memory, "consumer_seconds": 0.05 / workers}
    run = Simulation(pipeline, workers, "uneven", seconds=1, **options).run()
    check_whole(run)
    # Earlier segments have an eighth on top, and the steps in flight another.
    assert 0.7 * memory < run.most_bytes < 1.25 * memory


@pytest.mark.parametrize("workers", [16, 256])
def test_size_is_never_exceeded(workers):
    run = Simulation(
        "map", workers, "uneven", 16 / workers, size=1000, consumer_seconds=0.001
    ).run()
    check_whole(run)
    assert 900 < run.most_bytes / run.element_bytes <= 1000


@pytest.mark.parametrize("seed", range(40))
def test_no_bound_can_cause_a_deadlock(seed):
    rng = random.Random(seed)
    workers = rng.choice([16, 50, 256])
    run = Simulation(
        rng.choice(list(PIPELINES)),
        workers,
        rng.choice(list(COSTS)),
        seconds=4 / workers,
        size=rng.choice([None, 1, 7, 500]),
        memory=rng.choice([None, 1, 50_000, 10 * MB]),
        is_pool_fixed=rng.random() < 0.5,
        ordered=rng.random() < 0.7,
        consumer_seconds=rng.choice([0, 0.001]),
        seed=seed,
    )
    check_whole(run.run())


@pytest.mark.parametrize("pipeline", ["map", "flat_map"])
def test_a_death_comes_at_its_place_in_the_order(pipeline):
    run = Simulation(pipeline, 64, "uneven", seconds=2)
    run.after(1.0, lambda: run.kill(17))
    run.run()
    assert isinstance(run.error, Lost)
    assert 0 < len(run.taken) < run.count
    assert run.taken == list(range(len(run.taken)))
    redone = run.error.bisect_ranges[0, None]
    inputs_taken = len(run.taken) // (200 if pipeline == "flat_map" else 1)
    assert redone.start <= inputs_taken < redone.stop
    assert not run.live_blocks
