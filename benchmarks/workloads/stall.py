"""`stall`: whether the buffer carries a steady consumer over the long gaps in `series`."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from time import perf_counter, sleep, thread_time
from typing import NamedTuple

from benchmarks.harness.checks import require_next
from benchmarks.harness.timing import WARM_UP_SECONDS, pass_rate
from benchmarks.harness.workload import Figures, Target, Workload
from benchmarks.workloads.series import headrace_per_row, tf_vectorised
from benchmarks.workloads.series_data import Batch, Series, generate_series

Feed = Callable[[Series, bool], AbstractContextManager[Iterator[Batch]]]
"""Starts a new pipeline of endless batches; if told to, it lets the buffer fill first."""

PACE = 0.7


@contextmanager
def headrace(series: Series, fill: bool, memory: str | None = None) -> Iterator[Iterator[Batch]]:
    with headrace_per_row(series.paths).repeat().prefetch(memory=memory) as loader:
        if fill:
            loader.fill()
        yield iter(loader)


@contextmanager
def tf_data(series: Series, fill: bool) -> Iterator[Iterator[Batch]]:
    batches = iter(tf_vectorised(series.paths).repeat().prefetch(256))
    if fill:
        sleep(1)  # It has no way to wait for a full buffer.
    yield batches


@dataclass(frozen=True)
class Paced:
    """The feed that is measured, and the feed whose mean rate sets the pace."""

    feed: Feed
    pacemaker: Feed


def mean_rate(batches: Iterator[Batch], per_pass: int, seconds: float) -> float:
    def run_pass() -> None:
        deque(islice(batches, per_pass), maxlen=0)

    return per_pass * pass_rate(run_pass, run_pass, seconds)


class Shares(NamedTuple):
    inside: float
    """Of the time, inside `next`."""
    waiting: float
    """Inside `next` and not running: blocked, or kept from its core."""
    taken: int


def consume_steadily(batches: Iterator[Batch], period: float, seconds: float) -> Shares:
    """The consumer sleeps through each step, like a trainer that waits for its accelerator.

    It makes up for oversleeping, to hold the pace, but never for the time inside `next`.
    """
    inside, waited, taken = 0.0, 0.0, 0
    start = perf_counter()
    while (elapsed := perf_counter() - start) < seconds:
        ran, asked = thread_time(), perf_counter()
        batch = next(batches)
        took, ran = perf_counter() - asked, thread_time() - ran
        inside, waited, taken = inside + took, waited + max(0.0, took - ran), taken + 1
        if (rest := start + inside + taken * period - perf_counter()) > 0:
            sleep(rest)
        del batch
    return Shares(inside / elapsed, waited / elapsed, taken)


def measure(contender: Paced, series: Series, seconds: float) -> Figures:
    expected = series.expected_batches()
    # Two pipelines, so that running flat out cannot teach the measured one how deep to buffer.
    with contender.pacemaker(series, False) as batches:
        period = 1 / (PACE * mean_rate(batches, len(expected), seconds / 2))
    with contender.feed(series, True) as batches:
        early = consume_steadily(batches, period, WARM_UP_SECONDS)
        timed = consume_steadily(batches, period, seconds)
        start = early.taken + timed.taken
        require_next(batches, lambda i: expected[i % len(expected)], start=start)
    return Figures(100 * timed.waiting, {"% inside next": 100 * timed.inside})


_headrace_1gb = partial(headrace, memory="1GB")

STALL: Workload[Paced] = Workload(
    name="stall",
    summary=f"`series`, repeated, with a full buffer and a steady consumer at {PACE:.0%} of "
    "Headrace's mean rate (per-row lambdas). Vectorised tf.data gets the same pace. "
    "Waiting is the time inside `next` in which the consumer's thread does not run; the rest of "
    "that time is the work of handing over a ready batch.",
    unit="% of time waiting",
    prepare=generate_series,
    contenders={
        "headrace": Paced(headrace, pacemaker=headrace),
        "headrace-1GB": Paced(_headrace_1gb, pacemaker=_headrace_1gb),
        "tf.data": Paced(tf_data, pacemaker=headrace),
    },
    measure=measure,
    in_turns=False,
    targets=[Target("headrace", must=1)],
    lower_is_better=True,
)
