"""Threads that wait for a time which others keep putting off.

A thread that wants the GIL is woken whenever user code lets go of it, and each time it interrupts
another core. So putting a time off never wakes the thread that waits for it.
"""

import math
import threading
import time
from collections.abc import Callable


class Alarm:
    """One thread waits for it, and any may set it. It starts unset."""

    def __init__(self) -> None:
        self._due = math.inf
        self._changed = threading.Condition()

    def set(self, seconds: float, *, only_sooner: bool = False) -> None:
        due = time.monotonic() + seconds
        with self._changed:
            if due < self._due:
                self._changed.notify()
            self._due = min(due, self._due) if only_sooner else due

    def wait(self, *, unsets: bool = False) -> None:
        """Returns once its time has come."""
        with self._changed:
            while (left := self._due - time.monotonic()) > 0:
                self._changed.wait(min(left, threading.TIMEOUT_MAX))
            if unsets:
                self._due = math.inf


class Watchdog:
    """Calls `check` once when the time that it was armed for has come. `check` may arm it again."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check
        self._alarm = Alarm()
        self.arm = self._alarm.set
        self._stopped = False
        threading.Thread(target=self._watch, name="headrace-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True
        self._alarm.set(0)

    def _watch(self) -> None:
        while not self._stopped:
            self._alarm.wait(unsets=True)
            if not self._stopped:
                self._check()
