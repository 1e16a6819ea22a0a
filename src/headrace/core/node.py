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
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self

import numpy as np

from headrace.core.blocks import Block, Failure
from headrace.core.errors import PipelineError
from headrace.core.keys import Positions
from headrace.core.live import Live
from headrace.core.passes import HiddenPass
from headrace.core.run import Run

ENDLESS = 2**62
"""The length of data that never ends. No position reaches it."""

FIRST_READ = 128
POSITIONS_PER_READ = 4096
MAX_DEPTH = 100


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

    endless = False
    """Whether the data is known never to end. Unlike `length`, this needs no hidden pass."""

    hidden: HiddenPass[Any] | None = None
    """The pass that this node itself needs: always, or if `sequential` only for random access."""

    in_memory = False
    """Whether reading an element again costs no more than copying it."""

    order_free = False
    """Whether input in another order gives the same elements, in another order."""

    concurrency = 1
    """How many calls this stage keeps in flight."""

    random_stages = 0
    """How many stages draw random numbers, this one and all upstream."""

    unpinned: str | None = None
    """A stage, here or upstream, whose output changes with the epoch."""

    repeats = 0
    """How many stages repeat their input, this one and all upstream."""

    depth = 1

    def __init__(self, name: str, *inputs: Node) -> None:
        self.name = name
        self.inputs = inputs
        for node in inputs:
            self.random_stages += node.random_stages
            self.repeats += node.repeats
            self.unpinned = self.unpinned or node.unpinned
            self.depth = max(self.depth, node.depth + 1)
        if self.depth > MAX_DEPTH:
            raise PipelineError(
                f"Expected a chain of at most {MAX_DEPTH} stages, but {name} makes it longer. "
                "Join many datasets with one call of hr.concat, and many functions in one map."
            )

    @property
    def sequential(self) -> bool:
        """Whether `stream` saves work that `read` must do, such as indexing files."""
        return False

    def draws_random_numbers(self) -> None:
        self.random_stages += 1
        self.unpinned = self.name

    def with_inputs(self, *inputs: Node) -> Self:
        """The same stage, with the same randomness, reading from other nodes."""
        clone = copy.copy(self)
        clone.inputs = inputs
        clone.indexed = self.indexed and all(node.indexed for node in inputs)
        return clone

    def with_pieces_permuted(self, permute: Callable[[Node], Node]) -> Node:
        """This stream with `permute` applied to the files or other pieces that it is read from.

        Only a node whose elements do not depend on the order of those pieces passes this on.
        """
        if not self.order_free:
            return self
        return self.with_inputs(*(node.with_pieces_permuted(permute) for node in self.inputs))

    def demand(self, count: int) -> int | None:
        """How many elements of an input make `count` of this node's, if that is known."""
        return None

    def length(self) -> int:
        """The number of elements of an indexed node, or `ENDLESS`."""
        raise NotImplementedError

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        """Exactly one element for each of `positions`, which are in range, in their order."""
        raise NotImplementedError

    def stream(self, run: Run) -> Iterator[Block]:
        length, start, count = self.length(), 0, FIRST_READ
        while start < length:
            stop = min(length, start + run.whole_wants(count))
            yield from self.read(np.arange(start, stop), run)
            start, count = stop, min(4 * count, POSITIONS_PER_READ)

    def splitter(self) -> Splitter | None:
        """A way to share this node's stream among workers, where there is one."""
        return RangeSplitter(self.length()) if self.indexed and not self.sequential else None

    def read_unit(self, unit: Any, run: Run) -> Iterator[Block]:
        return self.read(np.arange(unit.start, unit.stop), run)

    def task(self, unit: Any, run: Run) -> Iterator[Block | Live]:
        """What a worker reads when this node ends its segment: a unit, or for None everything."""
        return self.stream(run) if unit is None else self.read_unit(unit, run)

    def walk(self) -> Iterator[Node]:
        """This node and all upstream, sources first."""
        for node in self.inputs:
            yield from node.walk()
        yield self


class Stage(Node):
    """A node with one input. Unless it says otherwise, it has that input's length."""

    def __init__(self, name: str, parent: Node) -> None:
        super().__init__(name, parent)
        self.indexed = parent.indexed
        self.endless = parent.endless

    @property
    def parent(self) -> Node:
        return self.inputs[0]

    def length(self) -> int:
        return self.parent.length()


class Streaming(Stage):
    """A stage that works on a stream too, and so can follow its input's preference for that."""

    @property
    def sequential(self) -> bool:
        return self.parent.sequential


class ElementWise(Streaming):
    """A stage that treats each element on its own, so any worker can take any of them."""

    order_free = True

    one_to_one = True

    def apply(self, blocks: Iterator[Block], run: Run) -> Iterator[Block]:
        for block in blocks:
            block = block.opened()
            if isinstance(block, Failure):
                yield block
            else:
                yield from self.apply_block(block, run)

    def apply_block(self, block: Block, run: Run) -> Iterator[Block]:
        raise NotImplementedError

    def demand(self, count: int) -> int | None:
        return count if self.one_to_one else None

    def fused(self) -> list[ElementWise]:
        """The stages whose work `apply` does, of which this is the last."""
        return [self]

    def stream(self, run: Run) -> Iterator[Block]:
        stages = self.fused()
        one_to_one = all(stage.one_to_one for stage in stages)
        return self.apply(stages[0].parent.stream(run if one_to_one else run.wanting(1)), run)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        return self.apply(self.fused()[0].parent.read(positions, run), run)

    def splitter(self) -> Splitter | None:
        return self.parent.splitter()

    def read_unit(self, unit: Any, run: Run) -> Iterator[Block]:
        return self.apply(self.fused()[0].parent.read_unit(unit, run), run)


class Recipe:
    """The base of `Dataset`, by which operators know one when a user's function returns it."""

    __slots__ = ("_node",)

    def __init__(self, node: Node) -> None:
        self._node = node

    def __deepcopy__(self, memo: object) -> Self:
        return self
