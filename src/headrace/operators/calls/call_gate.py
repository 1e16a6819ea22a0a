"""Counts the calls and the results of one pass of a concurrent stage against its worker's room."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from headrace.graph.context.room import Line, Room
from headrace.graph.context.scope import Scope
from headrace.graph.context.waits import Waits

T = TypeVar("T")


class Weighed(NamedTuple):
    value: Any
    nbytes: int


class PutOff(NamedTuple):
    """In place of the result of a call that found no room, and so has not run."""

    argument: Any


class CallGate:
    """Outside a loader's concurrent task, it lets every call start."""

    def __init__(self, scope: Scope, concurrency: int, weigh: Callable[[Any], int]) -> None:
        line = scope.room and scope.room.running.line
        self._room = scope.room if scope.room and line else Room()
        self._line = line or Line(self._room)
        self._limit = scope.calls_allowed(concurrency)
        self._weigh = weigh
        self._lock = self._room.lock
        self._queued = self._nbytes = 0
        self._closed = False
        self.waits = Waits()
        self.put_off = 0
        """How many calls have been, and are not yet taken back."""

    @property
    def has_room(self) -> bool:
        return self._room.is_left

    def queued(self, argument: T) -> T:
        self._count_queued(1)
        return argument

    def all_queued(self) -> None:
        self._line.opened()

    def lets_start(self, needed: bool) -> bool:
        self._count_queued(-1)
        if needed or self.has_room:
            return True
        with self._lock:
            self.put_off += 1
        return False

    def take_back(self, call: PutOff) -> Any:
        with self._lock:
            self.put_off -= 1
        return call.argument

    def hold(self, result: Any) -> Weighed:
        nbytes = self._weigh(result)
        self._count_bytes(nbytes)
        return Weighed(result, nbytes)

    def hand_on(self, nbytes: int) -> None:
        self._count_bytes(-nbytes)

    def close(self) -> None:
        """Calls that start or finish after this do not count, as nobody keeps their results."""
        self.waits.call_off()
        with self._lock:
            self._closed = True
            self._room.hold(-self._nbytes)
            self._line.queue(-self._queued, self._limit)

    def _count_queued(self, calls: int) -> None:
        with self._lock:
            if not self._closed:
                self._queued += calls
                self._line.queue(calls, self._limit)

    def _count_bytes(self, nbytes: int) -> None:
        with self._lock:
            if not self._closed:
                self._nbytes += nbytes
                self._room.hold(nbytes)
