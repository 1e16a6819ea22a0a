"""`prefetch(ordered=False)`: where in a pipeline elements may overtake each other.

A state must tell which elements have been taken. It can if they are reordered at one point on their
way, so that all that is left is a few spans of a stream with a fixed order. That point is an
interleave if there is one, and otherwise the last run of maps and filters.
"""

from __future__ import annotations

from collections.abc import Iterator

from headrace.data.blocks import Block
from headrace.data.keys import Positions
from headrace.graph.access import ElementWise, Stateful, is_read_by_position
from headrace.graph.context.run import Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.interfaces import Expanding
from headrace.graph.node import Node, Stage, on_top
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.logs import Marks
from headrace.graph.state.records import States, StreamPosition, input_of
from headrace.graph.state.remainder import ANY_ORDER, Remainder, is_any_order, remainders
from headrace.graph.traits import Role


def reordered(node: Node) -> Node:
    """The pipeline with its one point of reordering marked."""
    if isinstance(node, Expanding):
        return node.in_any_order()
    if node.output.indexed:
        return Reordered(node)
    chain, base = split_chain(node)
    if chain:
        return on_top(chain, reordered(base)) if _has_better_point(base) else Reordered(node)
    return node.with_inputs(*map(reordered, node.inputs)) if _passes_on(node) else node


def _passes_on(node: Node) -> bool:
    """A stage that reads some of its input again would expect the same order."""
    return node.traits.order_free and not node.traits.reads_again


def _has_better_point(node: Node) -> bool:
    if isinstance(node, Expanding):
        return node.interleaves
    if node.traits.role is Role.SKIP_ERRORS:
        chain, _ = split_chain(node.inputs[0])
        if any(stage.traits.role is Role.MAP for stage in chain):
            return True  # A call that may fail, such as a GET, is the likeliest to be slow.
    return not node.output.indexed and _passes_on(node) and any(map(_has_better_point, node.inputs))


def split_chain(node: Node) -> tuple[list[ElementWise], Node]:
    """The maps and filters that end in `node`, last first, and what they read."""
    chain = []
    while isinstance(node, ElementWise) and not node.traits.reads_again:
        chain.append(node)
        node = node.parent
    return chain, node


def remainder_at(position: StreamPosition, layers: int) -> Remainder:
    """What is left of the input of a chain with `layers` filters, at the chain's position."""
    if is_any_order(position.state):
        return Remainder.at(position)
    for _ in range(layers):
        position = input_of(position.state)
    return Remainder.all_from(position)


def read_remainder(
    rest: Remainder, node: Node, run: Run, source: Cursor
) -> Iterator[tuple[int, Block]]:
    """The blocks of `node` that lie in the spans of `rest`, each with the count before it."""
    if len(rest.spans) > 1 and is_read_by_position(node):
        source.track_nothing()
        for span in rest.spans:
            yield from _with_counts(node.read_range(span.start, span.end, run), span.start)
        return
    blocks, spans = node.stream(run, source), list(rest.spans[::-1])
    try:
        for first, block in _with_counts(blocks, source.count):
            end = first + len(block)
            while spans and spans[-1].start < end:
                start, stop = max(first, spans[-1].start), min(end, spans[-1].end)
                part = slice(start - first, stop - first)
                yield start, block if stop - start == end - first else block.select(part)
                if spans[-1].end > end:
                    break
                spans.pop()
            if not spans:
                return
    finally:
        close_iterator(blocks)


def _with_counts(blocks: Iterator[Block], count: int) -> Iterator[tuple[int, Block]]:
    for block in blocks:
        count += len(block)
        yield count - len(block), block


class Reordered(Stateful):
    """The planner lets the splits of its parent overtake each other.

    Read by itself, it keeps the order, and leaves out what a loader has taken ahead. Its state is a
    `Remainder` of what the maps and filters before it read.
    """

    def __init__(self, parent: Node) -> None:
        super().__init__(parent.name, parent)

    @property
    def counted_input(self) -> Node:
        return split_chain(self.parent)[1]

    @property
    def _filters(self) -> int:
        return sum(not stage.traits.one_to_one for stage in split_chain(self.parent)[0])

    def demand(self, count: int) -> int:
        return count

    def input_position(self, position: StreamPosition) -> StreamPosition:
        return remainder_at(position, self._filters).input_position

    def furthest_read(self, position: StreamPosition) -> StreamPosition:
        return remainder_at(position, self._filters).furthest_read

    def most_read(self, count: int) -> None:
        return None

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        (chain, base), filters = split_chain(self.parent), self._filters
        inner = cursor.upstream()

        def states(counts: Positions) -> States:
            found = inner.states(counts - cursor.count)
            for _ in range(filters):
                found = input_of(found).state
            return found

        left = _Left(base, remainder_at(cursor.position, filters))
        blocks = on_top(chain, left).stream(run, inner)
        cursor.track(states)
        return blocks


class _Left(Stage):
    """The elements of its input that a remainder has left."""

    def __init__(self, parent: Node, rest: Remainder) -> None:
        super().__init__(parent.name, parent)
        self._rest = rest

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        rest = self._rest
        source = cursor.upstream(*rest.input_position)
        leads = Marks(0, rest.input_count)  # How far the input's count is ahead.

        def states(lead: int, counts: Positions) -> States:
            if not counts.item(-1):
                return remainders(*rest.input_position, rest.spans, ANY_ORDER)
            count, state = source.as_input(counts + lead).values()
            current, *later = rest.spans_from(counts.item(0) + lead - 1)
            return remainders(count, state, [(count, current.stop, 0, None), *later], ANY_ORDER)

        def blocks() -> Iterator[Block]:
            given = 0
            for first, block in read_remainder(rest, self.parent, run, source):
                if cursor.tracked:
                    leads.note(given + 1, first - given)
                given += len(block)
                yield block

        cursor.track(lambda counts: leads.states(counts, states))
        return blocks()
