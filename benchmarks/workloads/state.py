"""`state`: what it costs to call `state_dict()` after every batch."""

import os
import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.harness.checks import require_equal
from benchmarks.harness.timing import WARM_UP_SECONDS
from benchmarks.harness.workload import Figures, Target, Workload

Pipeline = Callable[[], Any]

BATCH = 64
SLICE_SECONDS = 0.25


def make_row(index: int) -> dict[str, Any]:
    return {"x": np.full(32, index, np.float32), "id": index}


def indexed() -> Any:
    import headrace as hr

    return hr.range(10**9).shuffle().map(make_row).batch(BATCH)


def buffered() -> Any:
    import headrace as hr

    rows = hr.range(10**9).map(make_row).filter(lambda row: row["id"] % 8)
    return rows.shuffle(buffer=100_000).batch(BATCH)


def interleaved() -> Any:
    import headrace as hr

    return hr.range(10**6).interleave(lambda _: map(make_row, range(5000)), 4).batch(BATCH)


def measure(pipeline: Pipeline, _: None, seconds: float) -> Figures:
    """Slices with and without the call alternate on one loader, as the difference is small."""
    taken, spent = [0, 0], [0.0, 0.0]
    calls = []
    with pipeline().prefetch() as loader:
        batches, save = iter(loader), loader.state_dict
        next(batches)
        start = perf_counter()
        while perf_counter() - start < WARM_UP_SECONDS:
            next(batches)
        # In a strict alternation, one side could keep meeting the slow part of a producer's cycle.
        pairs = np.tile([0, 1], (max(1, round(4 * seconds / SLICE_SECONDS)), 1))
        for saving in np.random.default_rng(os.getpid()).permuted(pairs, axis=1).ravel().tolist():
            start = perf_counter()
            while (now := perf_counter()) - start < SLICE_SECONDS:
                next(batches)
                taken[saving] += 1
                if saving:
                    asked = perf_counter()
                    save()
                    calls.append(perf_counter() - asked)
            spent[saving] += now - start
        state, expected = save(), next(batches)
    with pipeline().prefetch() as loader:
        loader.load_state_dict(state)
        require_equal(next(iter(loader)), expected, "the batch after the state")
    others = {
        "batches/s": taken[0] / spent[0],
        "µs a call": 1e6 * statistics.fmean(calls),
        "% of time in the call": 100 * sum(calls) / spent[1],
    }
    return Figures((taken[1] / spent[1]) / (taken[0] / spent[0]), others)


_PIPELINES = {"indexed": indexed, "buffer-100k": buffered, "interleave": interleaved}

STATE: Workload[Pipeline] = Workload(
    name="state",
    summary=f"Cheap rows in batches of {BATCH}, taken flat out, with `state_dict()` after each "
    "batch and without: a full shuffle; a filter and a shuffle buffer of 100,000; four generators.",
    unit="of the rate without it",
    contenders=_PIPELINES,
    measure=measure,
    targets=[Target(name, must=0.95) for name in _PIPELINES],
)
