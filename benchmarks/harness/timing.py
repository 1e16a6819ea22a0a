"""The stopwatch: a second of warm-up, then the steady rate."""

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

from benchmarks.harness.checks import WrongOutput
from benchmarks.harness.clock import clock_of_this_trial

WARM_UP_SECONDS = 1.0

# Some peers take half a minute to shut down when their iterator is dropped. Kept here, it goes
# with the trial's process group instead.
_kept: list[Iterator[Any]] = []


class Steady(NamedTuple):
    rate: float
    """Elements a second, after the warm-up."""
    taken: int
    """Elements taken in all."""


def steady_rate(
    elements: Iterator[Any], seconds: float, consume: Callable[[Any], object] = id
) -> Steady:
    """Times an endless iterator, calling `consume` on each element."""
    _kept.append(elements)
    # Starting workers can take longer than the warm-up, so that begins at the first element.
    first = _take_for(0, elements, consume)
    warm_up = _take_for(WARM_UP_SECONDS, elements, consume)
    clock_of_this_trial().start_timing()
    timed = _take_for(seconds, elements, consume)
    return Steady(timed.rate, first.taken + warm_up.taken + timed.taken)


def pass_rate(
    run_pass: Callable[[], object], warm_up: Callable[[], object], seconds: float
) -> float:
    """Whole passes a second, for data whose cost varies along a pass."""
    _take_for(WARM_UP_SECONDS, _calls(warm_up), id)
    clock_of_this_trial().start_timing()
    return _take_for(seconds, _calls(run_pass), id).rate


def _calls(function: Callable[[], object]) -> Iterator[object]:
    while True:
        yield function()


def _take_for(seconds: float, elements: Iterator[Any], consume: Callable[[Any], object]) -> Steady:
    """Starts and stops on an element, so that slow or bursty ones are not rounded."""
    now = clock_of_this_trial().now
    taken, start, due = 0, now(), perf_counter() + seconds
    for element in elements:
        consume(element)
        taken += 1  # noqa: SIM113 (enumerate would keep an element alive for longer)
        # The plain clock is quicker to read, and never behind.
        if perf_counter() >= due:
            if (elapsed := now() - start) >= seconds:
                return Steady(taken / elapsed, taken)
            due = perf_counter() + seconds - elapsed
    raise WrongOutput("endless data came to an end")
