"""`statistics`: the cost of timing every stage. `advice`: whether following the verdict helps."""

import itertools
import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import Any
from unittest import mock

from benchmarks.harness.checks import require
from benchmarks.harness.timing import WARM_UP_SECONDS
from benchmarks.harness.workload import Figures, Target, Workload
from benchmarks.workloads import rows, series, stall, transport
from benchmarks.workloads.series_data import BATCH, WINDOW, Series, generate_series

Pipeline = Callable[[Series], Any]

SLICE_SECONDS = 0.02
PACE = 1.3
CALIBRATIONS = 3
LEAST_WAIT_SHARE = 0.1


def shuffled_rows(_: Series) -> Any:
    return rows.headrace(rows.make_table())


def per_row(data: Series) -> Any:
    return series.headrace_per_row(data.paths).repeat()


def batched(data: Series) -> Any:
    return series.headrace_batched(data.paths).repeat()


def small(_: Series) -> Any:
    import headrace as hr

    return hr.generate(lambda: transport.fresh_elements((32,))).batch(64)


def measure_cost(pipeline: Pipeline, data: Series, seconds: float) -> float:
    """Two loaders take turns at the same elements, in the caller, as the difference is small."""
    with mock.patch("headrace.api.loading.driver.numbered", lambda node: node):
        plain = pipeline(data).prefetch(workers=0)
    with mock.patch("headrace.executors.inline.metered", lambda node: node):
        unmetered = iter(plain)
    pair = unmetered, iter(pipeline(data).prefetch(workers=0))
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < WARM_UP_SECONDS:
        count += bool([next(each) for each in pair])
    count = max(1, int(2 * count * SLICE_SECONDS / WARM_UP_SECONDS))
    ratios, start = [], time.perf_counter()
    for turn in itertools.count():
        spent = [0.0, 0.0]
        for which in (turn % 2, 1 - turn % 2):
            began = time.thread_time()
            deque(itertools.islice(pair[which], count), maxlen=0)
            spent[which] = time.thread_time() - began
        ratios.append(spent[1] / spent[0])
        if time.perf_counter() - start > 2 * seconds:
            break
    return 100 * (statistics.median(ratios) - 1)


_METERED: dict[str, Pipeline] = {
    "rows": shuffled_rows,
    "series": per_row,
    "series-batched": batched,
    "small": small,
}

STATISTICS: Workload[Pipeline] = Workload(
    name="statistics",
    summary="The processor time that counting and timing each stage adds to the cheapest "
    "pipelines, with workers=0.",
    unit="% more time",
    prepare=generate_series,
    contenders=_METERED,
    measure=measure_cost,
    targets=[Target(name, must=2) for name in _METERED],
    lower_is_better=True,
)


def cached(data: Series) -> Any:
    wanted = series.headrace_rows(data.paths).cache()
    return wanted.window(WINDOW, shift=1, drop_remainder=True).batch(BATCH).repeat()


_ADVISED: dict[str, Pipeline] = {
    "batched=True": batched,
    "cache()": cached,
}


def paced(dataset: Any, period: float, seconds: float) -> Any:
    with dataset.prefetch() as loader:
        loader.fill()
        stall.consume_steadily(iter(loader), period, WARM_UP_SECONDS + seconds)
        return loader.stats()


def measure_advice(advice: str, data: Series, seconds: float) -> Figures:
    slow = per_row(data)
    # If the machine speeds up after the rate was taken, the consumer no longer outruns the
    # pipeline, and there is rightly nothing to advise.
    for _ in range(CALIBRATIONS):
        with slow.prefetch() as loader:
            rate = stall.mean_rate(iter(loader), len(data.expected_batches()), seconds / 2)
        before = paced(slow, 1 / (PACE * rate), seconds)
        if before.wait_share > LEAST_WAIT_SHARE:
            break
    require(advice in " ".join(before.advice), f"the verdict was {before}")
    after = paced(_ADVISED[advice](data), 1 / (PACE * rate), seconds)
    return Figures(100 * after.wait_share, {"% before": 100 * before.wait_share})


ADVICE: Workload[str] = Workload(
    name="advice",
    summary=f"`series` with per-row lambdas, under a consumer at {PACE:.0%} of its rate; then "
    "with each change that its verdict advises, at the same pace.",
    unit="% of time with the buffer empty",
    prepare=generate_series,
    contenders={advice: advice for advice in _ADVISED},
    measure=measure_advice,
    in_turns=False,
    targets=[Target(advice, must=3) for advice in _ADVISED],
    lower_is_better=True,
)
