"""`many-workers`: the cost of the parts that run once, which bounds what many cores can give.

Workers that sleep stand in for cores. Each batch is a unit of work of its own, the worst case.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.harness.checks import require_next
from benchmarks.harness.timing import steady_rate
from benchmarks.harness.workload import Figures, Target, Workload

BATCH = 32
BATCH_SECONDS = 0.05
_COUNTS = (16, 32)


def sleepy_rows() -> Any:
    import headrace as hr

    # A local function travels by value, which spares each worker the import of this package.
    def make_row(index: int) -> dict[str, Any]:
        if index % BATCH == 0:
            time.sleep(BATCH_SECONDS)
        return {"x": np.full(32, index, np.float32), "id": index}

    return hr.range(10**9).map(make_row)


def make_batch(number: int) -> dict[str, Any]:
    ids = np.arange(number * BATCH, (number + 1) * BATCH)
    return {"x": ids[:, None].repeat(32, 1).astype(np.float32), "id": ids}


def indexed(rows: Any) -> Any:
    """Workers make whole batches, so the coordinator only hands out work."""
    return rows.batch(BATCH)


def serial(rows: Any) -> Any:
    """After a filter, `batch` is a serial segment, in the coordinator's process."""
    return rows.filter(lambda row: row["id"] >= 0).batch(BATCH)


def processor_seconds(pid: int) -> float:
    """The scheduler's own count, in nanoseconds where `cpu_times` has ticks."""
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def run(finish: Callable[[Any], Any], workers: int, seconds: float) -> Figures:
    with finish(sleepy_rows()).prefetch(workers=workers) as loader:
        batches = iter(loader)
        early = steady_rate(batches, 0).taken
        pids = loader.stats().worker_pids
        family = psutil.Process(pids[0]).parent().children()
        [coordinator] = [each.pid for each in family if each.pid not in pids]
        before = processor_seconds(coordinator), time.process_time()
        rate, taken = steady_rate(batches, seconds)
        after = processor_seconds(coordinator), time.process_time()
        require_next(batches, make_batch, start=early + taken)
    coordinating, consuming = (1e6 * (b - a) / taken for a, b in zip(before, after, strict=True))
    busy = 100 * rate * BATCH_SECONDS / workers
    return Figures(coordinating, {"µs in the consumer": consuming, "% of workers busy": busy})


def measure(job: Callable[[float], Figures], _: None, seconds: float) -> Figures:
    return job(seconds)


MANY_WORKERS: Workload[Callable[[float], Figures]] = Workload(
    name="many-workers",
    summary=f"Workers sleep {BATCH_SECONDS * 1000:g} ms for each batch of {BATCH} rows. indexed: "
    "they make whole batches, and the coordinator hands out work. serial: it also runs `batch`. "
    "A cost counts as flat up to 1.15 times.",
    unit="µs a batch in the coordinator",
    contenders={
        f"{finish.__name__}-{workers}": partial(run, finish, workers)
        for finish in (indexed, serial)
        for workers in _COUNTS
    },
    measure=measure,
    in_turns=False,
    targets=[
        Target(f"{kind}-32{part}", (f"{kind}-16{part}",), must=1.15)
        for kind in ("indexed", "serial")
        for part in ("", " (µs in the consumer)")
    ],
    lower_is_better=True,
)
