"""The life of one worker, or of one plain iteration: what it has opened, and closes at its end.

Each thread has a current scope, by which user code finds its worker's objects without being handed
them. A worker's threads also share a turn: they take it to run stages, and give it up while they
wait for calls. So stages never run side by side within one worker.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self, TypeVar

from headrace.graph.context.room import Room
from headrace.graph.context.skips import Skips
from headrace.graph.context.tally import Tally
from headrace.support import _native

T = TypeVar("T")

IDLE = -1
"""In place of a stage's number, for time that counts for none."""


class _Current(threading.local):
    scope: Scope | None = None
    turn: threading.Lock | None = None


_current = _Current()


class Replay:
    """How many elements have been made again only to get past them, and how many will be."""

    def __init__(self) -> None:
        self.done = self.total = 0
        self.watcher: Callable[[], object] | None = None

    def expect(self, count: int) -> None:
        self.total += count

    def advance(self, count: int) -> None:
        self.done += count
        if self.watcher is not None:
            self.watcher()


class Scope:
    """Making one costs next to nothing; all that it holds is made at first use."""

    tracer: Callable[[str, int], None] | None = None
    """Told of the stage and the key before each call, while the loader looks for a crash."""

    wanted = 1
    """How many more elements a worker's step may give, for a source that must not run ahead."""

    epoch = 0
    """In a worker, that of its latest task."""

    skips = Skips()
    """The current job's, where that runs its serial stages."""

    room: Room | None = None
    """In a worker that runs concurrent tasks, how many bytes their calls may still make."""

    def __init__(self, worker: int = 0) -> None:
        self._worker = worker
        self.sharers = 1
        self.skipped = 0
        self._objects: dict[Hashable, Any] = {}
        self._closers: list[Callable[[], object]] = []
        self._lock = threading.RLock()

    @functools.cached_property
    def meter(self) -> _native.Meter:
        return _native.Meter()

    @functools.cached_property
    def tally(self) -> Tally:
        return Tally()

    @contextlib.contextmanager
    def idling(self) -> Iterator[None]:
        """For a wait that is not the current stage's own."""
        outer = self.meter.enter(IDLE)
        try:
            yield
        finally:
            self.meter.enter(outer)

    @functools.cached_property
    def replay(self) -> Replay:
        return Replay()

    def once(self, key: Hashable, make: Callable[[], T], close: Callable[[T], object]) -> T:
        """The object under `key`, made at the first call and closed when the scope ends."""
        try:
            found: T = self._objects[key]
        except KeyError:
            with self._lock:
                if key not in self._objects:
                    made = self._objects[key] = make()
                    self._closers.append(lambda: close(made))
                found = self._objects[key]
        return found

    def calls_allowed(self, concurrency: int) -> int:
        """This worker's part of `concurrency` calls."""
        each, spare = divmod(concurrency, self.sharers)
        return max(1, each + (self._worker < spare))

    def adopt_thread(self) -> None:
        """Makes this the scope of all user code that the calling thread runs from now on."""
        _current.scope = self

    def entering(self, iterator: Iterator[T]) -> Iterator[T]:
        """`iterator`, with this as the current scope while it runs and not in between."""
        try:
            while True:
                outer, _current.scope = _current.scope, self
                try:
                    item = next(iterator)
                except StopIteration:
                    return
                finally:
                    _current.scope = outer
                yield item
        finally:
            close_iterator(iterator)

    def close(self) -> None:
        if self._closers:
            with contextlib.ExitStack() as stack:
                stack.callback(self._objects.clear)
                for closer in self._closers:
                    stack.callback(closer)
                self._closers = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_process_scope = Scope()
atexit.register(_process_scope.close)


def active_scope() -> Scope | None:
    return _current.scope


def current_scope() -> Scope:
    """The scope of the running stage. Outside any, one that lasts as long as the process."""
    return _current.scope or _process_scope


def set_process_scope(scope: Scope) -> None:
    """In a worker process, threads that user code starts belong to the worker too."""
    global _process_scope
    _process_scope = scope


@contextlib.contextmanager
def taking_turn(turn: threading.Lock) -> Iterator[None]:
    """Of the threads that share `turn`, one runs at a time; the others wait for theirs."""
    with turn:
        _current.turn = turn
        try:
            yield
        finally:
            _current.turn = None


@contextlib.contextmanager
def giving_up_turn() -> Iterator[None]:
    """Lets the worker's other tasks run while this one waits for its calls."""
    turn = _current.turn
    if turn is not None:
        turn.release()
    try:
        yield
    finally:
        if turn is not None:
            turn.acquire()


def close_iterator(iterator: object) -> None:
    """Runs a generator's `finally` now, not whenever it is collected."""
    close = getattr(iterator, "close", None)
    if close is not None:
        close()
