"""What is left of a stage's input, when its elements are not finished in order.

It is the state of `flat_map` and `interleave`, and of a stream whose elements may overtake each
other. The scheduler runs those on many workers, so it reads and writes this record too.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from headrace.graph.state.records import UNKNOWN, State, States, StreamPosition, as_record

NO_END = 2**62

ANY_ORDER = "any order"
"""In place of a cycle's state, it tells a remainder from the state of an ordered stream."""


class InputSpan(NamedTuple):
    """The inputs from `start` up to `stop`, or for None to the end."""

    start: int
    stop: int | None = None
    given: int = 0
    """How many elements the first of them has been expanded into so far."""

    inner: State = None
    """The state of that expansion."""

    @property
    def end(self) -> int:
        return NO_END if self.stop is None else self.stop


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
    input_count: int = 0
    """It lies at or before the first span."""

    input_state: State = None
    spans: tuple[InputSpan, ...] = (InputSpan(0),)
    cycle: CycleState | None = None

    @classmethod
    def at(cls, position: StreamPosition) -> Remainder:
        """From the position of the stage itself, whose state may have been noted a while before."""
        saved = as_record(cls, position.state)
        spans = [as_record(InputSpan, span) for span in saved.spans]
        spans = [span for span in spans if span.start != span.stop]
        cycle = as_record(CycleState, saved.cycle) if isinstance(saved.cycle, tuple) else None
        if cycle is not None and position.count > cycle.count:
            count, line = position.count, cycle.in_line()
            ranks = {cycle.slots[slot]: rank for rank, slot in enumerate(line)}
            for i, span in enumerate(spans[: len(line)]):
                since = int(cycle.given_since(count, ranks[span.start], len(line)))
                spans[i] = span._replace(given=span.given + since)
            last = count - cycle.count + cycle.run_length - cycle.needed - 1
            rank, done = divmod(last % (len(line) * cycle.run_length), cycle.run_length)
            cycle = cycle._replace(count=count, turn=line[rank], needed=cycle.run_length - 1 - done)
        return saved._replace(spans=tuple(spans), cycle=cycle)

    @classmethod
    def all_from(cls, position: StreamPosition) -> Remainder:
        """All of the input from that position of it on."""
        return cls(*position, (InputSpan(position.count),))

    @property
    def input_position(self) -> StreamPosition:
        return StreamPosition(self.input_count, self.input_state)

    @property
    def furthest_read(self) -> StreamPosition:
        count = self.spans[-1].start + bool(self.spans[-1].given)
        return StreamPosition(count, self.input_state if count == self.input_count else UNKNOWN)

    def spans_from(self, count: int) -> list[InputSpan]:
        """The part of its spans from input `count` on."""
        return [
            span if span.start >= count else InputSpan(count, span.stop)
            for span in self.spans
            if span.end > count
        ]

    def as_state(self) -> State:
        return remainders(self.input_count, self.input_state, self.spans, self.cycle)


def remainders(input_count: States, input_state: States, spans: Any, cycle: Any = None) -> States:
    """A `Remainder` for each of some counts. The fields of `spans` may be columns too."""
    plain_cycle = tuple(cycle) if isinstance(cycle, tuple) else cycle
    return input_count, input_state, tuple(map(tuple, spans)), plain_cycle


def first_span(states: States) -> InputSpan:
    """Of the states of a stream that expands one input at a time. Its fields may be columns."""
    return as_record(InputSpan, as_record(Remainder, states).spans[0])


def is_any_order(state: State) -> bool:
    return isinstance(state, tuple) and state[-1] == ANY_ORDER
