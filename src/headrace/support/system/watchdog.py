"""A thread that looks in on another at times, and costs next to nothing in between."""

import math
import threading
import time
from collections.abc import Callable


class Watchdog:
    """Calls `check` once when the time that it was armed for has come. `check` may arm it again."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check
        self._due = math.inf
        self._stopped = False
        self._changed = threading.Condition()
        threading.Thread(target=self._watch, name="headrace-watchdog", daemon=True).start()

    def arm(self, seconds: float, *, only_sooner: bool = False) -> None:
        """Putting the time off does not wake the thread, which would then want the GIL."""
        due = time.monotonic() + seconds
        with self._changed:
            if due < self._due:
                self._changed.notify()
            self._due = min(due, self._due) if only_sooner else due

    def stop(self) -> None:
        self._stopped = True
        self.arm(0)

    def _watch(self) -> None:
        while True:
            with self._changed:
                while not self._stopped and (left := self._due - time.monotonic()) > 0:
                    self._changed.wait(min(left, threading.TIMEOUT_MAX))
                self._due = math.inf
            if self._stopped:
                return
            self._check()
