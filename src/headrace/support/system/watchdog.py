"""A thread that looks in on another at times, and costs nothing in between."""

import threading
from collections.abc import Callable

from headrace.support import _native


class Watchdog:
    """Calls `check` once when the time that it was armed for has come. `check` may arm it again."""

    def __init__(self, check: Callable[[], None]) -> None:
        self._check = check
        self._alarm = _native.Alarm()
        self._stopped = False
        threading.Thread(target=self._watch, name="headrace-watchdog", daemon=True).start()

    def arm(self, seconds: float, *, only_sooner: bool = False) -> None:
        self._alarm.set(seconds, only_sooner)

    def stop(self) -> None:
        self._stopped = True
        self._alarm.set(0)

    def _watch(self) -> None:
        while not self._stopped:
            self._alarm.wait()
            if not self._stopped:
                self._check()
