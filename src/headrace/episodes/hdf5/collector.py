"""Keeps the garbage collector still while h5py waits for a server.

h5py holds one lock through each call, reads included, and needs it to free any of its objects. If
the thread that does the fetching came to collect one, each would wait for the other for ever.
"""

import contextlib
import gc
import os
import threading
import time
import weakref
from collections.abc import Iterator


class _Pauses:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._count = 0
        self._was_enabled = False

    def begin(self) -> None:
        with self._lock:
            if not self._count:
                self._was_enabled = gc.isenabled()
                gc.disable()
            self._count += 1

    def end(self) -> None:
        with self._lock:
            self._count -= 1
            if not self._count and self._was_enabled:
                gc.enable()

    def forget(self) -> None:
        """Runs in a forked child, which has none of the threads that would end their pauses."""
        if self._count and self._was_enabled:
            gc.enable()
        self._lock, self._count = threading.Lock(), 0


_pauses = _Pauses()
os.register_at_fork(after_in_child=_pauses.forget)


class _Cycle:
    def __init__(self) -> None:
        self.itself = self


@contextlib.contextmanager
def paused() -> Iterator[None]:
    _pauses.begin()
    try:
        while _is_collecting():
            time.sleep(0.001)
        yield
    finally:
        _pauses.end()


def _is_collecting() -> bool:
    """While another thread collects, a call to do so does nothing."""
    garbage = weakref.ref(_Cycle())
    gc.collect(0)
    return garbage() is not None
