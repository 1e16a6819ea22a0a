"""What is left of a stage's input, when its elements are not finished in order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from headrace.data.blocks import Block
from headrace.graph.context.run import Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.node import ENDLESS, Node
from headrace.graph.state.columns import State
from headrace.graph.state.cursor import Cursor


class Span(NamedTuple):
    """The inputs from `start` up to `stop`, or for None to the end."""

    start: int
    stop: int | None = None
    given: int = 0
    """How many elements the first of them has been expanded into so far."""

    inner: State = None
    """The state of that expansion."""

    @property
    def end(self) -> int:
        return ENDLESS if self.stop is None else self.stop


class CycleState(NamedTuple):
    """The turns of an interleave, as they stood when its count was `count`."""

    count: int  # type: ignore[assignment]
    slots: tuple[int | None, ...]
    """The input that each slot has open."""

    turn: int
    needed: int
    """How many more elements the slot whose turn it is gives."""

    run_length: int

    def in_line(self) -> list[int]:
        """The open slots, starting with the one whose turn it is."""
        order = [*range(self.turn, len(self.slots)), *range(self.turn)]
        return [slot for slot in order if self.slots[slot] is not None]

    def given_since(self, counts: Any, rank: int, open_slots: int) -> Any:
        """What the slot at `rank` in line has given by `counts`, if none has opened or closed."""
        before = self.run_length - self.needed
        rounds, rest = divmod(counts - self.count + before, open_slots * self.run_length)
        within = np.clip(rest - rank * self.run_length, 0, self.run_length)
        return rounds * self.run_length + within - (0 if rank else before)


class Remainder(NamedTuple):
    """As a state: the input's place at or before the first span, the spans, and the cycle_state."""

    count: int = 0  # type: ignore[assignment]
    state: State = None
    spans: tuple[Span, ...] = (Span(0),)
    cycle_state: CycleState | None = None

    @classmethod
    def at(cls, count: int, state: State) -> Remainder:
        """From the place of the stage itself."""
        if state is None:
            return cls()
        spans = [Span(*span) for span in state[2] if span[0] != span[1]]
        cycle_state = CycleState(*state[3]) if isinstance(state[3], tuple) else None
        if cycle_state is not None and count > cycle_state.count:
            line = cycle_state.in_line()
            ranks = {cycle_state.slots[slot]: rank for rank, slot in enumerate(line)}
            for i, span in enumerate(spans[: len(line)]):
                since = int(cycle_state.given_since(count, ranks[span.start], len(line)))
                spans[i] = span._replace(given=span.given + since)
            last = count - cycle_state.count + cycle_state.run_length - cycle_state.needed - 1
            rank, done = divmod(last % (len(line) * cycle_state.run_length), cycle_state.run_length)
            cycle_state = cycle_state._replace(
                count=count, turn=line[rank], needed=cycle_state.run_length - 1 - done
            )
        return cls(state[0], state[1], tuple(spans), cycle_state)

    def plain(self) -> State:
        return (
            self.count,
            self.state,
            plain_spans(self.spans),
            self.cycle_state and tuple(self.cycle_state),
        )

    def read(self, node: Node, run: Run, source: Cursor) -> Iterator[tuple[int, Block]]:
        """The blocks of `node` that are in the spans, each with the count before it."""
        if len(self.spans) > 1 and node.indexed and not node.sequential:
            if source.kept:
                source.state = None
            for span in self.spans:
                yield from numbered(node.read_range(span.start, span.end, run), span.start)
            return
        blocks, spans = node.stream(run, source), list(self.spans[::-1])
        try:
            for first, block in numbered(blocks, source.count):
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


def plain_spans(spans: tuple[Span, ...]) -> State:
    return tuple(map(tuple, spans))


def from_input(spans: tuple[Span, ...], count: int) -> tuple[Span, ...]:
    """The part of `spans` from input `count` on."""
    return tuple(
        span if span.start >= count else Span(count, span.stop)
        for span in spans
        if span.end > count
    )


def numbered(blocks: Iterator[Block], count: int) -> Iterator[tuple[int, Block]]:
    for block in blocks:
        count += len(block)
        yield count - len(block), block
