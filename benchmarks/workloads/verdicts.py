"""`verdicts`: whether a loader finds planted delays by the real clock, and its advice helps.

The tests check the same verdicts on given times, since a busy machine adds delays of its own.
"""

import itertools
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from benchmarks.harness.workload import Target, Workload

# Gives, for each verdict that it asks for, whether that was right.
Scenario = Callable[[str], Iterator[bool]]

STEP_SECONDS = 0.04
QUICK_STEP_SECONDS = 0.004
GAP_SECONDS = 0.25
BURST_ELEMENTS = 150
EPOCHS, EPOCH_ELEMENTS = 4, 3


def slow(element: Any, seconds: float = 0.008) -> Any:
    time.sleep(seconds)
    return element


def consume(elements: Iterable[Any], step: float, most: int | None = None) -> None:
    for _ in itertools.islice(elements, most):
        time.sleep(step)


def slow_stage(mode: str) -> Iterator[bool]:
    import headrace as hr

    rows = hr.range(60).map(abs)
    for dataset in (
        rows.map(slow).filter(bool).batch(2),
        rows.filter(slow).map(abs).window(2),
        rows.map(slow, concurrency=2).batch(2),
        rows.filter(bool).batch(1, collate=slow).map(len),
        rows.map(slow).cache().map(abs),
        rows.filter(slow, indexed=True),
    ):
        with dataset.prefetch(workers=2, mode=mode) as loader:
            consume(loader, 0)
            stats = loader.stats()
        yield stats.slow_side == "producer" and "(slow)" in stats.bottleneck.name


def slow_consumer(mode: str) -> Iterator[bool]:
    import headrace as hr

    with hr.range(30).map(lambda i: slow(i, 0.001)).prefetch(workers=2, mode=mode) as loader:
        consume(loader, STEP_SECONDS)
        yield loader.stats().slow_side == "consumer"


def bursts(mode: str) -> Iterator[bool]:
    import headrace as hr

    def in_bursts() -> Iterator[int]:
        return (slow(i, GAP_SECONDS * (i % BURST_ELEMENTS == 0)) for i in itertools.count(1))

    dataset, count = hr.generate(in_bursts), 3 * BURST_ELEMENTS + 10
    with dataset.prefetch(4, mode=mode) as loader:
        consume(loader, QUICK_STEP_SECONDS, count)
        stats = loader.stats()
    yield stats.slow_side == "bursts"
    if advised := re.search(r"about (\d+) elements", " ".join(stats.advice)):
        with dataset.prefetch(int(advised[1]), mode=mode) as loader:
            loader.fill()
            consume(loader, QUICK_STEP_SECONDS, count)
            yield loader.stats().slow_side == "consumer"


def short_epochs(mode: str) -> Iterator[bool]:
    """The wait at each epoch's start, and the two ways that its advice gives to end it."""
    import headrace as hr

    dataset = hr.range(EPOCH_ELEMENTS).map(lambda i: slow(i, STEP_SECONDS))
    for between, expected in ((0, "epochs"), (2 * STEP_SECONDS, "consumer")):
        with dataset.prefetch(workers=EPOCH_ELEMENTS, mode=mode) as loader:
            loader.fill()
            for _ in range(EPOCHS):
                elements = iter(loader)
                time.sleep(between)
                consume(elements, STEP_SECONDS)
            yield loader.stats().slow_side == expected
    with dataset.repeat().prefetch(workers=EPOCH_ELEMENTS, mode=mode) as loader:
        loader.fill()
        consume(loader, STEP_SECONDS, EPOCHS * EPOCH_ELEMENTS)
        yield loader.stats().slow_side == "consumer"


def measure(scenario: Scenario, _inputs: None, _seconds: float) -> float:
    right = [*scenario("thread"), *scenario("process")]
    return 100 * sum(right) / len(right)


_SCENARIOS: dict[str, Scenario] = {
    "slow-stage": slow_stage,
    "slow-consumer": slow_consumer,
    "bursts": bursts,
    "short-epochs": short_epochs,
}

VERDICTS: Workload[Scenario] = Workload(
    name="verdicts",
    summary="Pipelines and consumers with planted delays, on threads and on processes; then with "
    "the buffer or the loop that the verdict advises.",
    unit="% of verdicts right",
    contenders=_SCENARIOS,
    measure=measure,
    in_turns=False,
    targets=[Target(name, must=100) for name in _SCENARIOS],
)
