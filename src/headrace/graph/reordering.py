"""`prefetch(ordered=False)`: where in a pipeline elements may overtake each other.

A state must tell which elements have been taken. It can if they are reordered at one point on their
way, so that all that is left is a few spans of a stream with a fixed order. That point is an
interleave if there is one, and otherwise the last run of maps and filters.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from headrace.data.blocks import Block
from headrace.data.keys import Positions
from headrace.graph.context.run import Run
from headrace.graph.node import ElementWise, Node, Stage
from headrace.graph.state.columns import State, States
from headrace.graph.state.cursor import START, Cursor, Marks
from headrace.graph.state.remainder import Remainder, Span, from_input, plain_spans
from headrace.operators.batching import Unbatch
from headrace.operators.expand import Expand
from headrace.operators.filtering import SkipErrors
from headrace.operators.mapping import Map
from headrace.operators.shuffling.buffer import BufferShuffle

ANY_ORDER = "any order"
"""In place of a cycle_state, it tells a remainder from the state of a loader that kept the order."""


def reordered(node: Node) -> Node:
    if isinstance(node, Expand):
        return node.in_any_order()
    if node.indexed:
        return Reordered(node)
    chain, base = split_chain(node)
    if chain:
        return on_top(chain, reordered(base)) if _has_better_point(base) else Reordered(node)
    return node.with_inputs(*map(reordered, node.inputs)) if _passes_on(node) else node


def _passes_on(node: Node) -> bool:
    """These two would have to read some of their input again, and expect the same order."""
    return node.order_free and not isinstance(node, BufferShuffle | Unbatch)


def _has_better_point(node: Node) -> bool:
    if isinstance(node, Expand):
        return node.interleaves
    if isinstance(node, SkipErrors) and any(type(s) is Map for s in split_chain(node.parent)[0]):
        return True  # a call that may fail, such as a GET, is the likeliest to be slow
    return not node.indexed and _passes_on(node) and any(map(_has_better_point, node.inputs))


def split_chain(node: Node) -> tuple[list[ElementWise], Node]:
    """The maps and filters that end in `node`, last first, and what they read."""
    chain = []
    while isinstance(node, ElementWise) and not isinstance(node, Unbatch):
        chain.append(node)
        node = node.parent
    return chain, node


def on_top(chain: Sequence[Node], base: Node) -> Node:
    for stage in reversed(chain):
        base = stage.with_inputs(base)
    return base


def remainder_at(count: int, state: State, layers: int) -> Remainder:
    """What is left of the input of a chain with `layers` filters, at the chain's place."""
    if isinstance(state, tuple) and state[-1] == ANY_ORDER:
        return Remainder.at(count, state)
    for _ in range(layers):
        count, state = state or (0, None)
    return Remainder(count, state, (Span(count),))


class Reordered(Stage):
    """The planner lets the splits of its parent overtake each other. Read by itself, it keeps the
    order, and leaves out what a loader has taken ahead."""

    def __init__(self, parent: Node) -> None:
        super().__init__(parent.name, parent)
        self.indexed = False

    def demand(self, count: int) -> int:
        return count

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        chain, base = split_chain(self.parent)
        layers = sum(not stage.one_to_one for stage in chain)
        inner = cursor.upstream()

        def states(counts: Positions) -> States:
            found = inner.states(counts - cursor.count)
            for _ in range(layers):
                found = found[1]
            return found

        left = _Left(base, remainder_at(cursor.count, cursor.state, layers))
        blocks = on_top(chain, left).stream(run, inner)
        cursor.follow(states)
        return blocks


class _Left(Stage):
    def __init__(self, parent: Node, rest: Remainder) -> None:
        super().__init__(parent.name, parent)
        self.indexed = False
        self._rest = rest

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        rest = self._rest
        source = cursor.upstream(rest.count, rest.state)
        leads = Marks(0, rest.count)  # how far the input's count is ahead

        def states(lead: int, counts: Positions) -> States:
            if not counts.item(-1):
                return *rest.plain()[:3], ANY_ORDER
            count, state = source.places(counts + lead)
            current, *later = plain_spans(from_input(rest.spans, counts.item(0) + lead - 1))
            return count, state, ((count, current[1], 0, None), *later), ANY_ORDER

        def blocks() -> Iterator[Block]:
            given = 0
            for first, block in rest.read(self.parent, run, source):
                if cursor.kept:
                    leads.note(given + 1, first - given)
                given += len(block)
                yield block

        cursor.follow(lambda counts: leads.states(counts, states))
        return blocks()
