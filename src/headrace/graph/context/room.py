"""What keeps a worker's concurrent calls within the buffer's `memory`.

Nobody knows the size of a result when its call starts. So results count as they finish, and once
they have used up the worker's `Room`, queued calls are put off. A task that has begun must still
finish its batch, so tasks wait in a `Line` and begin only when their calls will soon be needed.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator

from headrace.support import _native


class _Running(threading.local):
    line: Line | None = None


class Room:
    """How many bytes a worker may still make."""

    def __init__(self) -> None:
        self.sent = 0
        self.until = math.inf
        """What `sent` may come to, going by the coordinator's latest word."""

        self.running = _Running()
        """Has the `line` of the task that the calling thread runs."""

        self.lock = threading.RLock()
        """Also guards its lines. The collector may close a pass on a thread that holds it."""

        self._unsent = self._most_unsent = 0

    @property
    def is_left(self) -> bool:
        return self.sent + self._unsent < self.until

    def hold(self, nbytes: int) -> None:
        """Counts bytes that are made and not yet sent. A negative number lets go of them."""
        with self.lock:
            self._unsent += nbytes
            self._most_unsent = max(self._most_unsent, self._unsent)

    def free_the_heap(self) -> None:
        """Results are copied to be sent, and the heap keeps their pages until that is too much."""
        if self.sent + self._most_unsent >= self.until:
            self._most_unsent = self._unsent
            _native.release_freed_memory()


class Line:
    """Begins the tasks of one segment in order, whenever less than a round of calls is queued."""

    def __init__(self, room: Room) -> None:
        self._room = room
        self._waiting: deque[Callable[[], None]] = deque()
        self._opening = False  # whether a task has begun, and has yet to queue its calls
        self._steps = 0
        self._queued: dict[int, int] = {}

    def join(self, begin: Callable[[], None]) -> None:
        with self._room.lock:
            self._waiting.append(begin)
            self._begin_next()

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Around each step of the segment's tasks, on the thread that takes it."""
        self._room.running.line = self
        with self._room.lock:
            self._steps += 1
        try:
            yield
        finally:
            with self._room.lock:
                self._steps -= 1
                self.opened()

    def opened(self) -> None:
        """A task has queued all the calls that it can for now."""
        with self._room.lock:
            self._opening = False
            self._begin_next()

    def queue(self, calls: int, limit: int) -> None:
        """Counts calls that wait for one of `limit` places. A negative number have got theirs."""
        with self._room.lock:
            self._queued[limit] = self._queued.get(limit, 0) + calls
            self._begin_next()

    def _begin_next(self) -> None:
        # With no step under way, nothing would make room, and the next task may be the one due.
        if not self._waiting or self._opening or (self._steps and not self._room.is_left):
            return
        if all(calls < limit for limit, calls in self._queued.items()):
            self._opening = True
            self._waiting.popleft()()
