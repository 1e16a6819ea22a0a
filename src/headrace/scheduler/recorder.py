"""A bounded history of the buffer's level and of the workers' steps, for reports and traces."""

from collections import deque

from headrace.protocol.reports import MOST_LEVELS, MOST_STEPS, History

FIRST_INTERVAL_SECONDS = 0.002


class Recorder:
    """When it has too many levels, it keeps every other one."""

    def __init__(self) -> None:
        self._levels: list[tuple[float, int, int]] = []
        self._interval = FIRST_INTERVAL_SECONDS
        self._due = 0.0
        self.steps: deque[tuple[float, float, int, str]] = deque(maxlen=MOST_STEPS)

    def level(self, now: float, elements: int, nbytes: int) -> None:
        if now < self._due:
            self._levels[-1] = now, elements, nbytes  # it may stay at this level for long
            return
        if len(self._levels) >= MOST_LEVELS:
            del self._levels[1::2]
            self._interval = max(2 * self._interval, 2 * (now - self._levels[0][0]) / MOST_LEVELS)
        self._levels += [(now, elements, nbytes)] * 2
        self._due = now + self._interval

    def history(self) -> History:
        return History(tuple(self._levels), tuple(self.steps))
