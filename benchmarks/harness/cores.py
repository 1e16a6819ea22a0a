"""Gives each contender its share of each core, as one of them can be slow for many seconds."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def occupying_a_core(turn: int) -> Iterator[None]:
    """A process that is woken meanwhile goes to another, and no contender is ever pinned."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[turn % len(cores)]])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
