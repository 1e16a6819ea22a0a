"""A thread that looks in on work that may be stuck, and sleeps while there is none."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable


class Watchdog:
    """Once armed, calls `check` every `seconds` for as long as that returns true."""

    def __init__(self, seconds: float, check: Callable[[], bool]) -> None:
        self._seconds = seconds
        self._check = check
        self._armed = threading.Event()
        self._stopped = False
        threading.Thread(target=self._watch, name="headrace-watchdog", daemon=True).start()

    def arm(self) -> None:
        if not self._armed.is_set():
            self._armed.set()

    def stop(self) -> None:
        self._stopped = True
        self._armed.set()

    def _watch(self) -> None:
        while not self._stopped:
            self._armed.wait()
            time.sleep(self._seconds)
            self._armed.clear()
            if not self._stopped and self._check():
                self._armed.set()
