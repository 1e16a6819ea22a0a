"""The nodes that a pipeline is made of, and the ways to get blocks out of one.

A node is an immutable description. It can be read in up to three ways:

- `stream(run)`: every element, in order. All nodes can.
- `read(positions, run)`: the elements at any positions. Nodes that are `indexed` can.
- `read_unit(unit, run)`: one piece of the stream, as cut by `splitter()`. Workers do this.

Each gives an iterator of non-empty blocks. An element that could not be made takes its place in
the order as a `Failure` block; an exception is raised only when the stream cannot go on.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, Protocol, Self

import numpy as np

from headrace.core.blocks import Block
from headrace.core.keys import Positions
from headrace.core.passes import HiddenPass
from headrace.core.run import Run

ENDLESS = 2**62
"""The length of data that never ends. No position reaches it."""

POSITIONS_PER_READ = 4096


class Splitter(Protocol):
    """Cuts one pass over a node into units of work, in order.

    It runs in the coordinator, so it can be pickled and holds no user code. Each pass works on a
    fresh copy.
    """

    def take(self, count: int) -> tuple[Any, int] | None:
        """The next unit, of about `count` source elements, and its true count; None at the end."""


class RangeSplitter:
    def __init__(self, length: int) -> None:
        self._length = length
        self._next = 0

    def take(self, count: int) -> tuple[range, int] | None:
        unit = range(self._next, min(self._next + count, self._length))
        self._next = unit.stop
        return (unit, len(unit)) if unit else None


class Node:
    name: str
    """How errors and statistics call this stage, such as `map(decode)`."""

    inputs: tuple[Node, ...] = ()

    indexed = False
    """Whether `length` and `read` work."""

    sequential = False
    """Whether `stream` avoids a hidden pass that `length` and `read` would have to make first."""

    hidden: HiddenPass[Any] | None = None
    """The pass that this node itself needs: always, or if `sequential` only for random access."""

    endless = False
    """Whether the data is known never to end. Unlike `length`, this needs no hidden pass."""

    random_stages = 0
    """How many stages draw random numbers, this one and all upstream."""

    unpinned: str | None = None
    """A stage, here or upstream, whose output changes with the epoch."""

    def __init__(self, name: str, *inputs: Node) -> None:
        self.name = name
        self.inputs = inputs
        for node in inputs:
            self.random_stages += node.random_stages
            self.unpinned = self.unpinned or node.unpinned

    def with_inputs(self, *inputs: Node) -> Self:
        """The same stage, reading from other nodes that give the same elements."""
        clone = copy.copy(self)
        clone.inputs = inputs
        return clone

    def length(self) -> int:
        """The number of elements of an indexed node, or `ENDLESS`."""
        raise NotImplementedError

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        """Exactly one element for each of `positions`, which are in range, in their order."""
        raise NotImplementedError

    def stream(self, run: Run) -> Iterator[Block]:
        length = self.length()
        for start in range(0, length, POSITIONS_PER_READ):
            yield from self.read(np.arange(start, min(start + POSITIONS_PER_READ, length)), run)

    def splitter(self) -> Splitter | None:
        """A way to share this node's stream among workers, where there is one."""
        return RangeSplitter(self.length()) if self.indexed else None

    def read_unit(self, unit: Any, run: Run) -> Iterator[Block]:
        return self.read(np.arange(unit.start, unit.stop), run)
