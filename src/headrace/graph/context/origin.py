"""Which actor is running, and which actors the trainer's data has come from.

Actors that start again have new environments, and their old episodes will never be finished. A
`Replay` looks here, so that it does not take a new episode for the rest of an old one.
"""

import itertools
import os
import weakref
from contextvars import ContextVar
from typing import Any


class Actor:
    """One actor, from its start until it ends or starts again."""

    def __init__(self, identity: int) -> None:
        self.writer = int.from_bytes(os.urandom(4)) << 32 | identity % (1 << 31)
        """Names it to a `Replay`. The lower half is the same at each of its starts."""

        self.values: weakref.WeakKeyDictionary[Any, tuple[int, Any]] = weakref.WeakKeyDictionary()
        """Its own copy of each `Shared` value that it has read, with the version of that."""


ACTOR: ContextVar[Actor | None] = ContextVar("actor", default=None)


class Start:
    """One start of a pipeline's actors, as the trainer sees it."""

    def __init__(self) -> None:
        self.is_over = False
        self.gave_at = 0

    def note_data(self) -> None:
        global latest
        self.gave_at = latest = next(_clock)
        _starts[id(self)] = self


latest = 0
"""Counts the times that any actors have given this process data."""

_clock = itertools.count(1)
_starts: weakref.WeakValueDictionary[int, Start] = weakref.WeakValueDictionary()


def givers_since(time: int) -> list[Start]:
    """Those that have given data since `latest` had that value, and may give more."""
    starts = (reference() for reference in _starts.valuerefs())
    return [start for start in starts if start and start.gave_at > time and not start.is_over]
