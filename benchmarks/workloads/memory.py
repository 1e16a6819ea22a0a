"""`memory`: what a pipeline's processes hold, and whether that or the rate depends on the data."""

import shutil
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import psutil

from benchmarks.harness.checks import require_next
from benchmarks.harness.timing import pass_rate, steady_rate
from benchmarks.harness.workload import Figures, Target, Workload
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


Job = Callable[[Data, float], Figures]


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


def run_windows(sampler: windows.Sampler, scale: int, data: Data, seconds: float) -> Figures:
    batches = iter(sampler(data.robots[scale]))
    rate = steady_rate(batches, seconds).rate * windows.BATCH
    megabytes = total_megabytes()
    windows.require_samples(batches, data.robots[scale])
    return Figures(megabytes, {"samples/s": rate})


def run_series(scale: int, data: Data, seconds: float) -> Figures:
    series = data.series[scale]
    batches = iter(headrace_per_row(series.paths).repeat().prefetch())
    expected = data.series[1].expected_batches()
    require_next(batches, expected.__getitem__, start=0)
    count = SCALE * len(expected)  # the same work at either scale, as the peak grows with it
    del expected
    passes = pass_rate(lambda: deque(islice(batches, count), 0), batches.__next__, seconds)
    return Figures(total_megabytes(), {"records/s": passes * SCALE * data.series[1].records})


def measure(job: Job, data: Data, seconds: float) -> Figures:
    return job(data, seconds)


MEMORY: Workload[Job] = Workload(
    name="memory",
    summary="The PSS of all of a contender's processes at the end of a run, in `windows` and in "
    f"`series` (per-row lambdas), and at {SCALE} times the data. A rate within 20% is a ratio of "
    "at most 1.25; memory counts as flat up to 1.2, which leaves room for the index.",
    unit="MB",
    prepare=generate_data,
    contenders={
        "headrace": partial(run_windows, windows.headrace, 1),
        "tf.data": partial(run_windows, windows.tf_data, 1),
        "headrace-10x": partial(run_windows, windows.headrace, SCALE),
        "headrace-series": partial(run_series, 1),
        "headrace-series-10x": partial(run_series, SCALE),
    },
    measure=measure,
    targets=[
        Target("headrace", ("tf.data",), must=0.5),
        Target("headrace-10x", ("headrace",), must=1.2),
        Target("headrace (samples/s)", ("headrace-10x (samples/s)",), must=1.25),
        Target("headrace-series-10x", ("headrace-series",), must=1.2),
        Target("headrace-series (records/s)", ("headrace-series-10x (records/s)",), must=1.25),
    ],
    lower_is_better=True,
)
