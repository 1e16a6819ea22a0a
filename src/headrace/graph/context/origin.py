"""Which start of which actors the data at hand comes from.

Actors that start again have new environments, and their old episodes will never be finished. A
`Replay` looks here, so that it does not take a new episode for the rest of an old one.
"""

from contextvars import ContextVar

ORIGIN: ContextVar[object] = ContextVar("origin", default=None)
"""Within an actor, it stands for that one's start. In the trainer, it stands for the start of those
that have last given it data. Only its identity counts."""
