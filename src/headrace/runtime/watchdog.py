"""A thread that looks in on work that may be stuck, and sleeps while there is none."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable


class Watchdog:
    """Calls `check` once, at the earliest time that it was armed for. `check` may arm it again."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check
        self._due = math.inf
        self._changed = threading.Condition(threading.Lock())
        self._stopped = False
        threading.Thread(target=self._watch, name="headrace-watchdog", daemon=True).start()

    def arm(self, seconds: float) -> None:
        due = time.perf_counter() + seconds
        with self._changed:
            if due < self._due:
                self._due = due
                self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def _watch(self) -> None:
        while self._wait_until_due():
            self._check()

    def _wait_until_due(self) -> bool:
        with self._changed:
            while not self._stopped and (left := self._due - time.perf_counter()) > 0:
                self._changed.wait(None if left == math.inf else left)
            self._due = math.inf
            return not self._stopped
