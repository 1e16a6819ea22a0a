"""A trial's clock, which stands still while the runner has the trial suspended."""

import mmap
import os
from functools import cache
from pathlib import Path
from time import perf_counter

CLOCK_VARIABLE = "HEADRACE_BENCHMARKS_CLOCK"

_TIMING, _SUSPENDED_SECONDS = range(2)


class Clock:
    """Two numbers in a file that the runner and the trial both map."""

    def __init__(self, path: Path) -> None:
        with path.open("a+b") as file:
            file.truncate(16)
            self._shared = memoryview(mmap.mmap(file.fileno(), 16)).cast("d")

    @property
    def timing(self) -> bool:
        """Whether the trial has come to the part that is timed."""
        return bool(self._shared[_TIMING])

    def start_timing(self) -> None:
        self._shared[_TIMING] = 1

    def leave_out(self, seconds: float) -> None:
        self._shared[_SUSPENDED_SECONDS] += seconds

    def now(self) -> float:
        while True:
            suspended, now = self._shared[_SUSPENDED_SECONDS], perf_counter()
            if suspended == self._shared[_SUSPENDED_SECONDS]:  # or the turn ended in between
                return now - suspended


@cache
def clock_of_this_trial() -> Clock:
    return Clock(Path(os.environ[CLOCK_VARIABLE]))
