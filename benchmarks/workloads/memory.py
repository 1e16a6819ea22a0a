"""`memory` and `scaling`: what a pipeline holds, and whether that or its rate depends on size."""

import shutil
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import psutil

from benchmarks.harness.checks import require_next
from benchmarks.harness.timing import pass_rate, steady_rate
from benchmarks.harness.workload import Target, Workload
from benchmarks.workloads import windows
from benchmarks.workloads.robot_data import EPISODES, Robot, generate_robot
from benchmarks.workloads.series import headrace_per_row
from benchmarks.workloads.series_data import Series, generate_series

SCALE = 10


@dataclass(frozen=True)
class Data:
    """Each by its scale."""

    robots: dict[int, Robot]
    series: dict[int, Series]


@contextmanager
def generate_data() -> Iterator[Data]:
    with (
        generate_robot() as robot,
        generate_robot(SCALE * EPISODES) as large_robot,
        generate_series() as series,
    ):
        # Copies, not links, which would share their pages and hide any that a reader maps.
        copies = [shutil.copyfile(p, f"{p}.{i}") for i in range(1, SCALE) for p in series.paths]
        large_series = replace(series, paths=series.paths + copies)
        yield Data({1: robot, SCALE: large_robot}, {1: series, SCALE: large_series})


def total_megabytes() -> float:
    """The PSS of this process and its descendants, which counts a shared page once among them."""
    tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(process.memory_full_info().pss for process in tree) / 1e6


@contextmanager
def most_megabytes(every: float) -> Iterator[list[float]]:
    """A list that gets `total_megabytes()` every so many seconds."""
    seen, done = [total_megabytes()], threading.Event()

    def look() -> None:
        while not done.wait(every):
            with suppress(psutil.Error):  # A process has ended meanwhile.
                seen.append(total_megabytes())

    threading.Thread(target=look).start()
    try:
        yield seen
    finally:
        done.set()


class Outcome(NamedTuple):
    megabytes: float
    rate: float


def run_windows(sampler: windows.Sampler, scale: int, data: Data, seconds: float) -> Outcome:
    batches = iter(sampler(data.robots[scale]))
    rate = steady_rate(batches, seconds).rate * windows.BATCH
    megabytes = total_megabytes()
    windows.require_samples(batches, data.robots[scale])
    return Outcome(megabytes, rate)


def run_series(scale: int, data: Data, seconds: float) -> Outcome:
    series = data.series[scale]
    batches = iter(headrace_per_row(series.paths).repeat().prefetch())
    expected = data.series[1].expected_batches()
    require_next(batches, expected.__getitem__, start=0)
    count = SCALE * len(expected)  # the same work at either scale, as the peak grows with it
    del expected
    passes = pass_rate(lambda: deque(islice(batches, count), 0), batches.__next__, seconds)
    return Outcome(total_megabytes(), passes * SCALE * data.series[1].records)


Job = Callable[[Data, float], Outcome]


def measure(figure: str, job: Job, data: Data, seconds: float) -> float:
    return getattr(job(data, seconds), figure)


_HEADRACE: dict[str, Job] = {
    "windows": partial(run_windows, windows.headrace, 1),
    "windows-10x": partial(run_windows, windows.headrace, SCALE),
    "series": partial(run_series, 1),
    "series-10x": partial(run_series, SCALE),
}

MEMORY: Workload[Job] = Workload(
    name="memory",
    summary="The PSS of all of a contender's processes at the end of a run: Headrace in `windows` "
    f"and `series` (per-row lambdas), the same at {SCALE} times the data, and tf.data in "
    "`windows`. Memory counts as flat up to 1.2, which leaves room for the index.",
    unit="MB",
    prepare=generate_data,
    contenders={**_HEADRACE, "tf.data": partial(run_windows, windows.tf_data, 1)},
    measure=partial(measure, "megabytes"),
    in_turns=False,  # contenders that are alive together would share their libraries' pages
    targets=[
        Target("windows", ("tf.data",), must=0.5),
        Target("windows-10x", ("windows",), must=1.2),
        Target("series-10x", ("series",), must=1.2),
    ],
    lower_is_better=True,
)

SCALING: Workload[Job] = Workload(
    name="scaling",
    summary=f"Headrace's rate in `windows` and `series`, at once and at {SCALE} times the data.",
    unit="samples or records/s",
    prepare=generate_data,
    contenders=_HEADRACE,
    measure=partial(measure, "rate"),
    targets=[Target(f"{name}-10x", (name,), must=0.8) for name in ("windows", "series")],
)
