"""Tells reads that are slow for each row from reads that are slow however few rows they have.

Reads are usually cut by time. If each has a fixed cost above that time, such as a round trip to a
database, they shrink to one row and stay there. Only a larger read can show that it would be free.
"""

import math
from typing import Any

# A read may take this many times its fixed cost, but no more than so many seconds beyond it.
TIMES_FIXED_COST = 8
MOST_EXTRA_SECONDS = 1.0

# A trial follows a few reads of one row, and comes more rarely each time that it gains nothing.
TRIAL_ROWS = 4
SINGLES_BEFORE_TRIAL = 2
TRIAL_BACK_OFF = 8


class FixedCost:
    """What the reads so far say about the rows that a read needs to be worth its fixed cost."""

    def __init__(self) -> None:
        self._quickest = self._last_seconds = self._row_seconds = self._fewest_rows = math.inf
        self._row_bytes = 0.0
        self._rows = self._singles = 0
        self._trial_after = SINGLES_BEFORE_TRIAL

    def record(self, rows: int, seconds: float, nbytes: int) -> None:
        seconds = max(seconds, 1e-9)
        # Two single reads in a row also tell of a cost that has risen, as on a machine under load.
        before = self._last_seconds if rows == 1 and self._singles else self._quickest
        self._quickest, self._last_seconds = min(before, seconds), seconds
        self._fewest_rows = min(self._fewest_rows, rows)
        self._row_bytes = nbytes / rows
        # A read that is nearly all fixed cost, as a short last one is, does not make rows dearer.
        known = self._row_seconds if self._rows > 1 and seconds < 2 * self._quickest else math.inf
        self._row_seconds = row_seconds = min(known, seconds / rows)
        fixed = self._quickest - self._fewest_rows * row_seconds
        allowed = min(TIMES_FIXED_COST * fixed, self._quickest + MOST_EXTRA_SECONDS)
        self._rows = int(allowed / row_seconds)
        if self._rows > 1:
            self._trial_after = SINGLES_BEFORE_TRIAL
        elif rows > 1 and self._singles >= self._trial_after:
            self._trial_after *= TRIAL_BACK_OFF
        self._singles = self._singles + 1 if rows == 1 else 0

    def least_rows(self, most_bytes: float) -> int:
        """How many the next read should have, even if that takes longer than reads usually may."""
        trial = TRIAL_ROWS if self._singles >= self._trial_after else 1
        return max(1, min(max(self._rows, trial), int(most_bytes / (self._row_bytes + 1))))

    def __reduce__(self) -> tuple[Any, ...]:
        """Timings are no part of a pipeline, so each process makes its own."""
        return FixedCost, ()
