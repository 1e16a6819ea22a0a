"""`inner`: the cost of making a new dataset inside a loop."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness.checks import require, require_equal
from benchmarks.harness.timing import steady_rate
from benchmarks.harness.workload import Target, Workload

Step = dict[str, Any]
Shuffler = Callable[[list[Step], int], Iterable[Step]]

LISTS = 100
STEPS = 100


def make_lists() -> list[list[Step]]:
    values = np.random.default_rng(0).random((LISTS, STEPS, 2, 7), np.float32)
    return [
        [{"t": t, "state": state, "action": action} for t, (state, action) in enumerate(steps)]
        for steps in values
    ]


def headrace(steps: list[Step], seed: int) -> Iterable[Step]:
    import headrace as hr

    return hr.source(steps).shuffle(seed=seed)


def grain(steps: list[Step], seed: int) -> Iterable[Step]:
    import grain

    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return grain.MapDataset.source(steps).shuffle(seed=seed).to_iter_dataset(options)


def measure(shuffler: Shuffler, _: None, seconds: float) -> float:
    lists = make_lists()

    def loops() -> Iterator[list[Step]]:
        for seed, steps in enumerate(itertools.cycle(lists)):
            yield list(iter(shuffler(steps, seed)))

    orders = set()
    for steps, shuffled in zip(lists[:4], loops(), strict=False):
        require_equal(tuple(sorted(shuffled, key=lambda s: s["t"])), tuple(steps), "the steps")
        orders.add(tuple(step["t"] for step in shuffled))
    require(len(orders) == 4, "two seeds gave the same order")
    return steady_rate(loops(), seconds).rate * STEPS


INNER: Workload[Shuffler] = Workload(
    name="inner",
    summary=f"A new shuffled dataset for each list of {STEPS} steps, dicts with two small arrays.",
    unit="steps/s",
    contenders={"headrace": headrace, "grain": grain},
    measure=measure,
    targets=[Target("headrace", ("grain",), must=500, charted="a dataset for each episode")],
)
