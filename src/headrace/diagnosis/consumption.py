"""The consumer's own time: how long it has worked and waited, by `time.monotonic`."""

from __future__ import annotations

import contextlib
import copy
import math
import time
from collections import deque
from collections.abc import Iterator

MOST_STALLS = 4000

# A consumer that takes this many times its usual time for a block has left its loop.
OVERDUE = 3


class Consumption:
    """Its time runs from each epoch's first `next` to that epoch's end."""

    def __init__(self) -> None:
        self.stalls: deque[tuple[float, float, bool]] = deque(maxlen=MOST_STALLS)
        """The latest waits: when one began, its seconds, and whether it was an epoch's first."""

        self.first_asked: float | None = None
        self.wait_seconds = 0.0
        self.opening_seconds = 0.0
        """The part of the wait that was for the first element of an epoch."""

        self.turnover_seconds = 0.0
        """The part of that which came after the loader's very first element."""

        self.first_waited: float | None = None
        self.preparing_seconds = 0.0
        """Waited for pre-passes, on top of all that."""

        self.unpacking_seconds = 0.0
        self.earlier_elements = 0
        self._received = 0
        self._until = math.inf
        self._earlier_seconds = 0.0
        self._since: float | None = None

    @property
    def seconds(self) -> float:
        since = self._since
        if since is None:
            return self._earlier_seconds
        return self._earlier_seconds + min(time.monotonic(), self._until) - since

    def first_seconds(self, ready_at: float) -> float:
        """The wait for the very first element, from when the workers had started."""
        starting = max(0.0, ready_at - (self.first_waited or ready_at))
        return max(0.0, self.opening_seconds - self.turnover_seconds - starting)

    def begin(self) -> None:
        self._until = math.inf
        if self._since is None:
            self._since = time.monotonic()
            self.first_asked = self.first_asked or self._since

    def end(self) -> None:
        self._earlier_seconds, self._since = self.seconds, None

    def as_of_now(self) -> Consumption:
        stopped = copy.copy(self)
        stopped.end()
        return stopped

    def received(self, since: float, elements: int) -> None:
        """A consumer that is overdue for more has left its loop, and its time stops."""
        now = time.monotonic()
        self.unpacking_seconds += now - since
        if self._received:
            each = (self.seconds - self.wait_seconds) / self._received
            self._until = now + OVERDUE * elements * each
        self._received += elements

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        since = time.monotonic()
        self.first_asked = self.first_asked or since
        try:
            yield
        finally:
            seconds = time.monotonic() - since
            self.preparing_seconds += seconds
            self.stalls.append((since, seconds, True))

    def waited(self, since: float, *, opening: bool) -> None:
        seconds = time.monotonic() - since
        self.wait_seconds += seconds
        self.opening_seconds += seconds * opening
        self.turnover_seconds += seconds if opening and self._received else 0.0
        self.first_waited = self.first_waited or since
        self.stalls.append((since, seconds, opening))
