"""What a worker notes for `stats()` beside its meter: skipped errors, and its calls' waits."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import NamedTuple

from headrace.graph.context.pacing import Pace

MOST_ERRORS = 10

# So a common error leaves room for a rare one, which may be a bug.
MOST_ERRORS_OF_A_TYPE = 3


class SkippedError(NamedTuple):
    """An error that `skip_errors` has dropped. It holds only text, and no credentials of a URL."""

    type: str
    message: str
    stage: str | None
    """The stage that raised it, if that is known."""

    element: int | None
    """The element's index in its source, if it has one."""

    def __str__(self) -> str:
        element = "an element" if self.element is None else f"element {self.element} of its source"
        stage = f" in {self.stage}" if self.stage else ""
        return f"{element}, which failed{stage} with {self.type}: {self.message}".removesuffix(": ")


class Waited(NamedTuple):
    """The calls of one `Pace`."""

    permits: int = 0
    seconds: float = 0.0
    """For permits and during holds. Waits that overlap add up."""

    held: float = 0.0
    """How long the holds lasted that any of them had to wait for."""


class Totals(NamedTuple):
    errors: tuple[SkippedError, ...] = ()
    waits: tuple[tuple[Pace, Waited], ...] = ()


class Tally:
    """Any thread may add to it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._errors: list[SkippedError] = []
        self._waits: dict[Pace, Waited] = {}
        self._held_until: dict[Pace, float] = {}

    def wants_error(self, type_name: str) -> bool:
        return _has_room(self._errors, type_name)

    def add_error(self, error: SkippedError) -> None:
        self._errors.append(error)

    def add_wait(self, pace: Pace, start: float, end: float, *, for_permit: bool) -> None:
        with self._lock:
            permits, seconds, held = self._waits.get(pace, Waited())
            if not for_permit:
                counted = self._held_until.get(pace, start)
                held += max(0.0, end - max(start, counted))
                self._held_until[pace] = max(end, counted)
            self._waits[pace] = Waited(permits + for_permit, seconds + end - start, held)

    def totals(self) -> Totals | None:
        """None if there is nothing to tell, as is usual, since that costs a message nothing."""
        if not (self._errors or self._waits):
            return None
        with self._lock:
            return Totals(tuple(self._errors), tuple(self._waits.items()))


def combined(parts: Iterable[Totals | None]) -> Totals:
    """Those of several workers, which all wait during the same holds."""
    errors: list[SkippedError] = []
    waits: dict[Pace, Waited] = {}
    for part in filter(None, parts):
        for error in part.errors:
            if _has_room(errors, error.type):
                errors.append(error)
        for pace, new in part.waits:
            old = waits.get(pace, Waited())
            sums = old.permits + new.permits, old.seconds + new.seconds
            waits[pace] = Waited(*sums, max(old.held, new.held))
    return Totals(tuple(errors), tuple(waits.items()))


def _has_room(errors: list[SkippedError], type_name: str) -> bool:
    alike = sum(error.type == type_name for error in errors)
    return len(errors) < MOST_ERRORS and alike < MOST_ERRORS_OF_A_TYPE
