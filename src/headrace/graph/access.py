"""The ways to read a node besides its stream, which are what lets workers share it.

| A node that is | can be read |
|---|---|
| `Splittable` | one split at a time. A splitter cuts its stream into those |
| `RandomAccess` | at any positions, and so in splits that are ranges of positions |
| `ElementWise` | in whichever way its input can, as it treats each element on its own |
| `Generating` | as the user's iterators themselves, so that a worker can cut a block early |
| `Stateful` | as a stream only, but it can tell from its state where its input is |

Many stages have random access only while their input has. So derive from the class to offer it,
and ask `node.output.indexed` before you use it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, TypeGuard, cast

import numpy as np

from headrace.data.blocks import Block, Failure
from headrace.data.keys import Positions
from headrace.graph.context.run import Run
from headrace.graph.live import LiveIterator, read_live
from headrace.graph.node import ENDLESS, Node, Stage
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.records import State, StreamPosition, input_of
from headrace.graph.traits import Traits
from headrace.support.errors import StateError

# A stream over positions starts with a short read, so that its first element comes soon.
FIRST_READ = 128
POSITIONS_PER_READ = 4096
READ_GROWTH = 4


class Split(NamedTuple):
    """A stretch of a node's stream that one worker can read."""

    contents: Any
    """What `read_split` takes. Only the node knows what it means."""

    length: int
    state: State = None
    """The node's state for each count from the split's start to its end."""


class Splitter(Protocol):
    """Cuts one pass over a node into splits, in order.

    It runs in the coordinator, so it can be pickled and holds no user code. Each pass works on a
    fresh copy.
    """

    def seek(self, count: int, state: State) -> None:
        """Goes on to a later position. `state` may be None."""

    def take(self, count: int) -> Split | None:
        """The next split, of at most `count` source elements. It is None at the end."""


class RangeSplitter:
    def __init__(self, length: int) -> None:
        self._length = length
        self._next = 0

    def seek(self, count: int, state: State) -> None:
        self._next = count

    def take(self, count: int) -> Split | None:
        positions = range(self._next, min(self._next + count, self._length))
        self._next += len(positions)
        return Split(positions, len(positions)) if positions else None


class Splittable(Node):
    def splitter(self) -> Splitter | None:
        """A way to share this node's stream among workers, if there is one at present."""
        return None

    def read_split(self, split: Any, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        """The elements of one split. Only a node with `state_layers` needs the cursor."""
        raise NotImplementedError

    @property
    def state_layers(self) -> int:
        """Within a split: how many stages up to this one wrap its source's state in their own."""
        return 0


class RandomAccess(Splittable):
    _can_read = True

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        """Exactly one element for each of `positions`, which are in range, in their order."""
        raise NotImplementedError

    @property
    def sequential(self) -> bool:
        """Whether `stream` saves work that `read` must do, such as indexing files."""
        return False

    @property
    def has_fixed_cost(self) -> bool:
        """Whether a read of one element may take about as long as a read of many."""
        return False

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        cursor.track_nothing()
        return self.read_range(cursor.count, ENDLESS, run)

    def read_range(self, start: int, stop: int, run: Run) -> Iterator[Block]:
        length, count = min(stop, self.length()), FIRST_READ
        while start < length:
            stop = min(length, start + run.whole_wants(count))
            yield from self.read(np.arange(start, stop), run)
            start, count = stop, min(READ_GROWTH * count, POSITIONS_PER_READ)

    def splitter(self) -> Splitter | None:
        return RangeSplitter(self.length()) if is_read_by_position(self) else None

    def read_split(self, split: Any, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        return self.read(np.arange(split.start, split.stop), run)


class IndexedStage(Stage, RandomAccess):
    """A stage that has random access whenever its input has."""

    @property
    def parent(self) -> RandomAccess:
        """Only `read` and the reads of splits may rely on this type."""
        return self.inputs[0]  # type: ignore[return-value]


class Streaming(IndexedStage):
    """A stage that works on a stream too, and so can follow its input's preference for that."""

    @property
    def sequential(self) -> bool:
        return is_sequential(self.parent)


class ElementWise(Streaming):
    """A stage that treats each element on its own, so any worker can take any of them."""

    traits = Traits(one_to_one=True, order_free=True, keeps_length=True)

    def apply_block(self, block: Block, run: Run) -> Iterator[Block]:
        """What becomes of a block that is no `Failure`."""
        raise NotImplementedError

    def apply(self, blocks: Iterator[Block], run: Run) -> Iterator[Block]:
        given = 0
        for block in blocks:
            block, length = block.opened(), len(block)
            if isinstance(block, Failure):
                yield block
            else:
                yield from self.apply_block(block, run.after(given))
            given += length

    def fused(self) -> list[ElementWise]:
        """The stages whose work `apply` does, of which this is the last."""
        return [self]

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        return self.read_split(None, run, cursor)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        return self.apply(self.fused()[0].parent.read(positions, run), run)

    def splitter(self) -> Splitter | None:
        return splitter_of(self.parent)

    def read_split(self, split: Any, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        """None stands for the whole stream. A stage that is not one to one overrides this."""
        return self.apply(read_part(self.fused()[0].parent, split, run, cursor), run)

    @property
    def state_layers(self) -> int:
        return state_layers_of(self.parent) + (not self.traits.one_to_one)


class Generating(Node):
    """A node whose elements come from iterators of the user's, which may block at any call."""

    def iterate(self, split: Any, run: Run, cursor: Cursor) -> Iterator[Block | LiveIterator]:
        """Blocks, and iterators for the caller to read to their ends. None is the whole stream."""
        raise NotImplementedError

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        return read_live(self.iterate(None, run, cursor), run)


class Stateful(Stage):
    """A stage that reads its input at its own pace, so that its count does not tell the input's.

    Its `stream` starts from `open_input`, and tracks a record that begins with the input's
    position. The other methods serve a restore into a changed mix. They give None if they cannot
    tell, and that restore is then refused.
    """

    def open_input(
        self, run: Run, cursor: Cursor, position: StreamPosition | None = None
    ) -> tuple[Iterator[Block], Cursor]:
        """The input's blocks and its cursor, from `position` or else from the saved one."""
        if position is None and cursor.count and cursor.state is None:
            raise StateError(
                f"Expected a state of stage {self.name} after {cursor.count:,} elements, but it "
                "saved none. Its stream must call cursor.track."
            )
        return open_input(self.parent, None, run, cursor, position or input_of(cursor.state))

    @property
    def counted_input(self) -> Node:
        """The node whose position its state holds."""
        return self.parent

    def input_position(self, position: StreamPosition) -> StreamPosition | None:
        """Where the input starts, for this stage to start at `position`.

        A position has no state if it was reached by random access.
        """
        if position.state is not None or not position.count:
            return input_of(position.state)
        count = self.demand(position.count)
        return None if count is None else StreamPosition(count)

    def furthest_read(self, position: StreamPosition) -> StreamPosition | None:
        """A position of the input from which on nothing was used to get to `position`.

        A stage that `reads_again` has read beyond where it restarts, and only it can tell how far.
        """
        return None if self.traits.reads_again and position.count else self.input_position(position)

    def most_read(self, count: int) -> int | None:
        """The most inputs that can have been used for `count` elements, whatever the state."""
        return self.demand(count)


def is_indexed(node: Node) -> TypeGuard[RandomAccess]:
    return node.output.indexed


def is_generator(node: Node) -> bool:
    """Whether it is a source over an iterator of the user's."""
    return isinstance(node, Generating) and not node.inputs


def is_sequential(node: Node) -> bool:
    return isinstance(node, RandomAccess) and node.sequential


def is_read_by_position(node: Node) -> TypeGuard[RandomAccess]:
    """Whether its stream is its positions in order, and so needs no state."""
    return is_indexed(node) and not node.sequential


def splitter_of(node: Node) -> Splitter | None:
    return node.splitter() if isinstance(node, Splittable) else None


def state_layers_of(node: Node) -> int:
    return node.state_layers if isinstance(node, Splittable) else 0


def read_part(node: Node, split: Any, run: Run, cursor: Cursor) -> Iterator[Block]:
    """One split of `node`, or for None its stream."""
    if split is None:
        return node.stream(run, cursor)
    return cast(Splittable, node).read_split(split, run, cursor)


def open_task(node: Node, split: Any, run: Run, cursor: Cursor) -> Iterator[Block | LiveIterator]:
    """What a worker reads when `node` ends its segment."""
    if isinstance(node, Generating):
        return node.iterate(split, run, cursor)
    return read_part(node, split, run, cursor)


def open_input(
    node: Node, split: Any, run: Run, cursor: Cursor, position: StreamPosition
) -> tuple[Iterator[Block], Cursor]:
    """The blocks of `node` from `position` on, and their cursor, for the stage that has `cursor`.

    Within a split, the first stateful stage counts in the stream that the split was cut from. Its
    cursor is the `inlet`.

    After a resume, the first split gets the saved state of all stages in its segment. A stage needs
    its part of that for its first input. In `filter(f).unbatch()`, for example, `unbatch` must drop
    the rows of that batch which it gave before. If the filter passes nothing in this split, the
    next split has to carry that part again. So the inlet notes how many stages have got input.
    """
    own = cursor.upstream(*position)
    if split is None:
        return node.stream(run, own), own
    inlet = own.inlet = cursor.inlet
    layers = state_layers_of(node)
    blocks = read_part(node, split, run, own)
    if cursor.state is not None:
        blocks = _noting_use(blocks, inlet, layers + 1)
    return blocks, own if layers else inlet


def _noting_use(blocks: Iterator[Block], inlet: Cursor, layer: int) -> Iterator[Block]:
    for block in blocks:
        inlet.layers_used = max(inlet.layers_used, layer)
        yield block
