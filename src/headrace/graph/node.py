"""The nodes that a pipeline is made of.

A node is an immutable description of a source or a stage. Every node can be read as a `stream`,
which gives non-empty blocks in order. An element that could not be made takes its place in that
order as a `Failure` block, and an exception is raised only when the stream cannot go on.

Whatever else a node can do, it declares by deriving from the classes in `access.py` and
`interfaces.py`, and by its `traits`.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

from headrace.data.blocks import Block
from headrace.graph.context.run import Run
from headrace.graph.context.scope import IDLE
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.traits import OutputTraits, SourceWatch, Traits, fold
from headrace.support.errors import PipelineError
from headrace.support.tags import fields_of

ENDLESS = 2**62
"""The length of data that never ends. No position reaches it."""

MAX_DEPTH = 100


class Node:
    traits = Traits()
    """A node whose traits depend on its arguments sets its own, before `Node.__init__` runs."""

    number = IDLE
    """Its row in a loader's statistics."""

    _can_read: ClassVar[bool] = False

    def __init__(self, name: str, *inputs: Node) -> None:
        self.name = name
        """How errors and statistics call this stage, such as `map(decode)`."""

        self.inputs = inputs
        outputs = [node.output for node in inputs]
        self.output: OutputTraits = fold(self.traits, outputs, can_read=self._can_read)
        if self.output.depth > MAX_DEPTH:
            raise PipelineError(
                f"Expected a chain of at most {MAX_DEPTH} stages, but {name} makes it longer. "
                "Join many datasets with one call of hr.concat, and many functions in one map."
            )

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        """Every element from the cursor on, in order."""
        raise NotImplementedError

    def length(self) -> int:
        """The number of elements, or `ENDLESS`. It is asked only if `output.has_length`."""
        raise NotImplementedError

    def demand(self, count: int) -> int | None:
        """How many elements of an input make `count` of this node's, if that is known."""
        return count if self.traits.one_to_one else None

    def arguments(self) -> dict[str, Any]:
        """The plain arguments that shape the output. A saved state must have the same."""
        return {}

    def size(self) -> dict[str, Any]:
        """How much data a source has. A saved state must have the same."""
        return {"length": self.length()} if self.output.indexed and not self.inputs else {}

    def made_from(self) -> object:
        """All that the output depends on, by which a cache on disk knows that it is stale.

        These are its inputs and the fields that its tag lists, or all its attributes if it has no
        tag. Each `FileRef` among them counts with its version. A source that names files in another
        way, or that fills an attribute as it is read, overrides this.
        """
        fields = fields_of(self)
        return fields | {"inputs": self.inputs} if fields else dict(vars(self))

    def with_inputs(self, *inputs: Node) -> Self:
        """The same stage, with the same randomness, reading from other nodes."""
        clone = copy.copy(self)
        clone.inputs = inputs
        if self.output.indexed and not all(node.output.indexed for node in inputs):
            clone.output = self.output._replace(indexed=False)
        return clone

    def with_pieces_permuted(self, permute: Callable[[Node], Node]) -> Node:
        """This stream with `permute` applied to the files or other pieces that it is read from."""
        return self.with_inputs_permuted(permute) if self.traits.order_free else self

    def with_inputs_permuted(self, permute: Callable[[Node], Node]) -> Node:
        """Permuted files are a stream, which cannot tell its length."""
        clone = self.with_inputs(*(node.with_pieces_permuted(permute) for node in self.inputs))
        if not all(node.output.has_length for node in clone.inputs):
            clone.output = clone.output._replace(has_length=False)
        return clone

    def with_keys_in_runs(self) -> Node | None:
        """This stream with keys that rise by one just where elements were neighbours in their
        source. None leaves it to the general rules in `operators/adjacency.py`."""
        return None

    def walk(self) -> Iterator[Node]:
        """This node and all upstream, sources first."""
        for node in self.inputs:
            yield from node.walk()
        yield self


class Stage(Node):
    """A node with one input. Unless it says otherwise, it has that input's length."""

    def __init__(self, name: str, parent: Node) -> None:
        super().__init__(name, parent)

    @property
    def parent(self) -> Node:
        return self.inputs[0]

    def length(self) -> int:
        return self.parent.length()


def numbered(node: Node, numbers: Iterator[int] | None = None) -> Node:
    """A copy in which each stage's `number` is its index in `walk`. Its own copies keep that."""
    numbers = numbers or itertools.count()
    clone = node.with_inputs(*[numbered(parent, numbers) for parent in node.inputs])
    clone.number = next(numbers)
    return clone


def on_top(chain: Sequence[Node], base: Node) -> Node:
    """Copies of the stages of `chain`, which is given last first, reading from `base`."""
    for stage in reversed(chain):
        base = stage.with_inputs(base)
    return base


def position_of(index: int, length: int) -> int:
    if not (0 if length == ENDLESS else -length) <= index < length:
        raise IndexError(
            f"Index {index} is outside the data, whose length is {describe_length(length)}."
        )
    return index % length


def describe_length(length: int) -> str:
    return "endless" if length == ENDLESS else f"{length:,}"


def draw_random_numbers(node: Node) -> None:
    """A stage calls this as it is built, if its output is random and new in each epoch."""
    stages = node.output.random_stages + 1
    node.output = node.output._replace(random_stages=stages, epoch_dependent=node.name)


def watch(node: Node, sources: SourceWatch) -> None:
    """A stage calls this as it is built, if it has to know when its sources change."""
    node.output = node.output._replace(watches=(*node.output.watches, sources))


class Recipe:
    """The base of `Dataset`, by which operators know one when a user's function returns it."""

    __slots__ = ("_node",)

    def __init__(self, node: Node) -> None:
        self._node = node

    def __deepcopy__(self, memo: object) -> Self:
        return self
