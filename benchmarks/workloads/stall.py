"""`stall`: whether the buffer carries a steady consumer over the long gaps in `series`."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from time import perf_counter, sleep
from typing import NamedTuple

from benchmarks.harness.checks import require_next
from benchmarks.harness.timing import WARM_UP_SECONDS, pass_rate
from benchmarks.harness.workload import Figures, Target, Workload
from benchmarks.workloads.series import headrace_per_row, tf_vectorised
from benchmarks.workloads.series_data import Batch, Series, generate_series


class Running(NamedTuple):
    batches: Iterator[Batch]
    empty_seconds: Callable[[], float] | None = None
    """How long the consumer has found the buffer empty so far, if the library can tell."""


Feed = Callable[[Series, bool], AbstractContextManager[Running]]
"""Starts a new pipeline of endless batches; if told to, it lets the buffer fill first."""

PACE = 0.7


@contextmanager
def headrace(series: Series, fill: bool, memory: str | None = None) -> Iterator[Running]:
    with headrace_per_row(series.paths).repeat().prefetch(memory=memory) as loader:
        if fill:
            loader.fill()
        yield Running(iter(loader), lambda: loader.stats().wait_seconds)


@contextmanager
def tf_data(series: Series, fill: bool) -> Iterator[Running]:
    batches = iter(tf_vectorised(series.paths).repeat().prefetch(256))
    if fill:
        sleep(1)  # It has no way to wait for a full buffer.
    yield Running(batches)


@dataclass(frozen=True)
class Paced:
    """The feed that is measured, and the feed whose mean rate sets the pace."""

    feed: Feed
    pacemaker: Feed


def mean_rate(batches: Iterator[Batch], per_pass: int, seconds: float) -> float:
    def run_pass() -> None:
        deque(islice(batches, per_pass), maxlen=0)

    return per_pass * pass_rate(run_pass, run_pass, seconds)


def waiting_share(batches: Iterator[Batch], period: float, seconds: float) -> tuple[float, int]:
    """Returns the share of time spent inside `next`, and the number of batches taken.

    The consumer sleeps through each step, like a trainer that waits for its accelerator. It makes
    up for oversleeping, to hold the pace, but never for a wait.
    """
    waited, taken = 0.0, 0
    start = perf_counter()
    while (asked := perf_counter()) - start < seconds:
        batch = next(batches)
        waited += perf_counter() - asked
        taken += 1
        if (rest := start + waited + taken * period - perf_counter()) > 0:
            sleep(rest)
        del batch
    return waited / (asked - start), taken


def measure(contender: Paced, series: Series, seconds: float) -> Figures:
    expected = series.expected_batches()
    others = {}
    # Two pipelines, so that running flat out cannot teach the measured one how deep to buffer.
    with contender.pacemaker(series, False) as (batches, _):
        period = 1 / (PACE * mean_rate(batches, len(expected), seconds / 2))
    with contender.feed(series, True) as (batches, empty_seconds):
        _, early = waiting_share(batches, period, WARM_UP_SECONDS)
        empty_before = empty_seconds() if empty_seconds else 0.0
        share, timed = waiting_share(batches, period, seconds)
        if empty_seconds:
            others["% with the buffer empty"] = 100 * (empty_seconds() - empty_before) / seconds
        require_next(batches, lambda i: expected[i % len(expected)], start=early + timed)
    return Figures(100 * share, others)


_headrace_1gb = partial(headrace, memory="1GB")

STALL: Workload[Paced] = Workload(
    name="stall",
    summary=f"`series`, repeated, with a full buffer and a steady consumer at {PACE:.0%} of "
    "Headrace's mean rate (per-row lambdas). Vectorised tf.data gets the same pace. "
    "Waiting is all the time inside `next`, the handing over of a ready batch included.",
    unit="% of time waiting",
    prepare=generate_series,
    contenders={
        "headrace": Paced(headrace, pacemaker=headrace),
        "headrace-1GB": Paced(_headrace_1gb, pacemaker=_headrace_1gb),
        "tf.data": Paced(tf_data, pacemaker=headrace),
    },
    measure=measure,
    targets=[Target("headrace", must=1)],
    lower_is_better=True,
)
