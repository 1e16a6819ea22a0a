"""The nodes that a pipeline is made of, and the ways to get blocks out of one.

A node is an immutable description. It can be read in up to three ways:

- `stream(run, cursor)`: every element from the cursor on, in order. All nodes can.
- `read(positions, run)`: the elements at any positions. Nodes that are `indexed` can.
- `read_split(split, run)`: one piece of the stream, as cut by `splitter()`. Workers do this.

Each gives an iterator of non-empty blocks. An element that could not be made takes its place in
the order as a `Failure` block; an exception is raised only when the stream cannot go on.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Self, cast

import numpy as np

from headrace.data.blocks import Block, Failure
from headrace.data.keys import Positions
from headrace.graph.context.run import Run
from headrace.graph.context.scope import IDLE
from headrace.graph.live import Live
from headrace.graph.prepass import PrePass
from headrace.graph.state.columns import State
from headrace.graph.state.cursor import START, Cursor
from headrace.support.errors import PipelineError
from headrace.support.tags import fields_of

ENDLESS = 2**62
"""The length of data that never ends. No position reaches it."""

FIRST_READ = 128
POSITIONS_PER_READ = 4096
MAX_DEPTH = 100


class Split(NamedTuple):
    split: Any
    length: int
    state: State = None
    """For each count from the split's start to its end."""


class Splitter(Protocol):
    """Cuts one pass over a node into splits of work, in order.

    It runs in the coordinator, so it can be pickled and holds no user code. Each pass works on a
    fresh copy.
    """

    def seek(self, count: int, state: State) -> None:
        """Goes on to a later place. `state` may be None."""

    def take(self, count: int) -> Split | None:
        """The next split, of at most `count` source elements; None at the end."""


class RangeSplitter:
    def __init__(self, length: int) -> None:
        self._length = length
        self._next = 0

    def seek(self, count: int, state: State) -> None:
        self._next = count

    def take(self, count: int) -> Split | None:
        split = range(self._next, min(self._next + count, self._length))
        self._next += len(split)
        return Split(split, len(split)) if split else None


class Node:
    name: str
    """How errors and statistics call this stage, such as `map(decode)`."""

    inputs: tuple[Node, ...] = ()

    indexed = False
    """Whether `length` and `read` work."""

    endless = False
    """Whether the data is known never to end. Unlike `length`, this needs no pre-pass."""

    prepass: PrePass[Any] | None = None
    """The pass that this node itself needs: always, or if `sequential` only for random access."""

    in_memory = False
    """Whether reading an element again costs no more than copying it."""

    only_chooses = False
    """Whether its elements are those of its one input, untouched."""

    order_free = False
    """Whether input in another order gives the same elements, in another order."""

    keeps_length = False
    """Whether `length` follows from that of its inputs, even where those are streams."""

    reads_again = False
    """Whether it resumes by reading some of its input again, which must be as it was."""

    concurrency = 1
    """How many calls this stage keeps in flight."""

    random_stages = 0
    """How many stages draw random numbers, this one and all upstream."""

    default_seed: object = None
    """If its seed was left at the default: a token that only this stage and its copies have."""

    epoch_dependent: str | None = None
    """A stage, here or upstream, whose output changes with the epoch."""

    repeats = 0
    """How many stages repeat their input, this one and all upstream."""

    sharded = False
    """Whether there is a `shard`, here or upstream."""

    recount: Any = None
    """A `Recount` or a `SameOrder`, if it has to know when a source changes."""

    recounts = False
    """Whether there is one, here or upstream."""

    padded = False
    """Whether a `shard`, here or upstream, may add filler."""

    hides_filler: str | None = None
    """A stage, here or upstream, after which that filler cannot be told from other elements."""

    number = IDLE
    """Its row in a loader's statistics."""

    depth = 1

    def __init__(self, name: str, *inputs: Node) -> None:
        self.name = name
        self.inputs = inputs
        for node in inputs:
            self.random_stages += node.random_stages
            self.repeats += node.repeats
            self.epoch_dependent = self.epoch_dependent or node.epoch_dependent
            self.sharded |= node.sharded
            self.padded |= node.padded
            if node.recounts:
                self.recounts = True
            self.hides_filler = self.hides_filler or node.hides_filler
            self.depth = max(self.depth, node.depth + 1)
        if self.depth > MAX_DEPTH:
            raise PipelineError(
                f"Expected a chain of at most {MAX_DEPTH} stages, but {name} makes it longer. "
                "Join many datasets with one call of hr.concat, and many functions in one map."
            )

    @property
    def has_length(self) -> bool:
        """Whether `length` works. It does for a stream too if its source states one."""
        return self.indexed or (self.keeps_length and all(node.has_length for node in self.inputs))

    @property
    def sequential(self) -> bool:
        """Whether `stream` saves work that `read` must do, such as indexing files."""
        return False

    @property
    def has_fixed_cost(self) -> bool:
        """Whether a read of one element may take about as long as a read of many."""
        return False

    @property
    def state_layers(self) -> int:
        """In a split of work: how many stages up to this one wrap the state of the split's source."""
        return 0

    @property
    def has_prepass(self) -> bool:
        """Here or upstream. If not, `length` reads nothing, and a stage can check it at once."""
        return any(node.prepass for node in self.walk())

    def arguments(self) -> dict[str, Any]:
        """The plain arguments that shape the output. A saved state must have the same."""
        return {}

    def size(self) -> dict[str, Any]:
        """The same for how much data a source has."""
        return {"length": self.length()} if self.indexed and not self.inputs else {}

    def file_paths(self) -> Sequence[object]:
        """Those that a source reads or gives, in its order. `str` of each is fit to be shown."""
        return ()

    def made_from(self) -> object:
        """All that the output depends on, by which a cache on disk knows that it is stale.

        These are the fields that its tag lists, or all its attributes if it has no tag. Each
        `FileRef` among them counts with its version. A source that names files in another way, or
        that fills an attribute as it is read, overrides this.
        """
        return fields_of(self) or dict(vars(self))

    def draws_random_numbers(self) -> None:
        self.random_stages += 1
        self.epoch_dependent = self.name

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

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        if cursor.kept:
            cursor.state = None
        return self.read_range(cursor.count, ENDLESS, run)

    def read_range(self, start: int, stop: int, run: Run) -> Iterator[Block]:
        length, count = min(stop, self.length()), FIRST_READ
        while start < length:
            stop = min(length, start + run.whole_wants(count))
            yield from self.read(np.arange(start, stop), run)
            start, count = stop, min(4 * count, POSITIONS_PER_READ)

    def splitter(self) -> Splitter | None:
        """A way to share this node's stream among workers, where there is one."""
        return RangeSplitter(self.length()) if self.indexed and not self.sequential else None

    def read_split(self, split: Any, run: Run) -> Iterator[Block]:
        return self.read(np.arange(split.start, split.stop), run)

    def task(self, split: Any, run: Run, cursor: Cursor) -> Iterator[Block | Live]:
        """What a worker reads when this node ends its segment: a split, or for None the stream."""
        return self.stream(run, cursor) if split is None else self.read_split(split, run)

    def input_for(
        self, split: Any, run: Run, cursor: Cursor, state: State
    ) -> tuple[Iterator[Block], Cursor]:
        """This node's blocks and cursor, for a stage whose `state` begins with their place."""
        own = cursor.upstream(*state[:2]) if state else cursor.upstream()
        if split is None:
            return self.stream(run, own), own
        inlet = own.inlet = cursor.inlet
        layers = self.state_layers
        blocks = cast(Iterator[Block], self.task(split, run, own))
        if cursor.state is not None:
            blocks = _feeding(blocks, inlet, layers + 1)
        return blocks, own if layers else inlet

    def walk(self) -> Iterator[Node]:
        """This node and all upstream, sources first."""
        for node in self.inputs:
            yield from node.walk()
        yield self


def numbered(node: Node, numbers: Iterator[int] | None = None) -> Node:
    """A copy in which each stage knows its place in `walk`. Its own copies keep that."""
    numbers = numbers or itertools.count()
    clone = node.with_inputs(*[numbered(parent, numbers) for parent in node.inputs])
    clone.number = next(numbers)
    return clone


def _feeding(blocks: Iterator[Block], inlet: Cursor, layer: int) -> Iterator[Block]:
    for block in blocks:
        inlet.fed = max(inlet.fed, layer)
        yield block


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

    keeps_length = True

    @property
    def sequential(self) -> bool:
        return self.parent.sequential


class ElementWise(Streaming):
    """A stage that treats each element on its own, so any worker can take any of them."""

    order_free = True

    one_to_one = True

    def apply(self, blocks: Iterator[Block], run: Run) -> Iterator[Block]:
        given = 0
        for block in blocks:
            block, length = block.opened(), len(block)
            if isinstance(block, Failure):
                yield block
            else:
                yield from self.apply_block(block, run.after(given))
            given += length

    def apply_block(self, block: Block, run: Run) -> Iterator[Block]:
        raise NotImplementedError

    def demand(self, count: int) -> int | None:
        return count if self.one_to_one else None

    def fused(self) -> list[ElementWise]:
        """The stages whose work `apply` does, of which this is the last."""
        return [self]

    @property
    def state_layers(self) -> int:
        return self.parent.state_layers + (not self.one_to_one)

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        return self.task(None, run, cursor)

    def task(self, split: Any, run: Run, cursor: Cursor) -> Iterator[Block]:
        """A stage that is not `one_to_one` has its own, which keeps a log."""
        parent = self.fused()[0].parent
        blocks = parent.stream(run, cursor) if split is None else parent.task(split, run, cursor)
        return self.apply(cast(Iterator[Block], blocks), run)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        return self.apply(self.fused()[0].parent.read(positions, run), run)

    def splitter(self) -> Splitter | None:
        return self.parent.splitter()

    def read_split(self, split: Any, run: Run) -> Iterator[Block]:
        return self.apply(self.fused()[0].parent.read_split(split, run), run)


class Recipe:
    """The base of `Dataset`, by which operators know one when a user's function returns it."""

    __slots__ = ("_node",)

    def __init__(self, node: Node) -> None:
        self._node = node

    def __deepcopy__(self, memo: object) -> Self:
        return self
