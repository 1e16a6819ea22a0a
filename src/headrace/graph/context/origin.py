"""Which actor is running, and which actors the trainer's data has come from.

Actors that start again have new environments, and their old episodes will never be finished. A
`Replay` looks here, so that it does not take a new episode for the rest of an old one.
"""

import collections
import itertools
import os
import weakref
from contextvars import ContextVar
from typing import Any, Protocol


class Actor:
    """One actor, from its start until it ends or starts again."""

    def __init__(self, identity: int) -> None:
        self.writer = int.from_bytes(os.urandom(4)) << 32 | identity % (1 << 31)
        """Names it to a `Replay`. The lower half is the same at each of its starts."""

        self.values: weakref.WeakKeyDictionary[Any, tuple[int, Any]] = weakref.WeakKeyDictionary()
        """Its own copy of each `Shared` value that it has read, with the version of that."""


ACTOR: ContextVar[Actor | None] = ContextVar("actor", default=None)


class Reader(Protocol):
    @property
    def count(self) -> int:
        """How many elements the trainer has taken."""


class Pass:
    """One pass over a pipeline's actors, as the trainer sees it.

    After a death, the actors start again within the pass.
    """

    def __init__(self) -> None:
        self.gave_at = 0
        self.restarted_at = 0
        """How many elements had been taken at the latest death."""

        self._has_ended = False
        self._reader: weakref.ref[Reader] | None = None
        self._first = self._taken = 0

    def begin(self, reader: Reader) -> None:
        """For each start of its actors on workers."""
        if self._reader is None:
            self._reader, self._first = weakref.ref(reader), reader.count
        self.restarted_at, self._has_ended = self.taken(), False

    def taken(self) -> int:
        if self._reader and (reader := self._reader()):
            self._taken = reader.count - self._first
        return self._taken

    def note_data(self) -> None:
        global latest
        self.gave_at = latest = next(_clock)
        if self not in _recent:
            _recent.append(self)

    def end(self) -> None:
        self.taken()  # The reader may be gone when a Replay asks.
        self._has_ended = True

    @property
    def is_over(self) -> bool:
        return self._has_ended or (self._reader is not None and self._reader() is None)


latest = 0
"""Counts the times that any actors have given this process data."""

_clock = itertools.count(1)
_recent: collections.deque[Pass] = collections.deque(maxlen=16)


def passes_since(time: int) -> list[Pass]:
    """Those that have given data since `latest` had that value."""
    return [each for each in list(_recent) if each.gave_at > time]
