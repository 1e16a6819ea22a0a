"""The order of `interleave`: a few elements in turn from each of the streams that are open.

A stream that ends gives its slot to the next input, as in tf.data. An interleave that is read in
place and one whose streams run on workers both use this, so the two cannot differ.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from headrace.data.blocks import Block, as_rows, separate_failures
from headrace.data.keys import Positions
from headrace.graph.context.run import Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.state.cursor import Cursor
from headrace.graph.state.logs import Marks
from headrace.graph.state.records import State, States
from headrace.graph.state.remainder import CycleState, InputSpan, Remainder, remainders
from headrace.support.errors import Breakdown


class OpenStream:
    """The inner stream of input `number`, with its next elements in reverse.

    `input_state` is the input's state before that element.
    """

    __slots__ = ("blocks", "cursor", "input_state", "items", "keys", "number", "read")

    def __init__(
        self, number: int, input_state: State, blocks: Iterator[Block], cursor: Cursor
    ) -> None:
        self.number = number
        self.input_state = input_state
        self.blocks = blocks
        self.cursor = cursor
        self.read = cursor.count
        self.items: list[Any] = []
        self.keys: list[int] = []

    def refill(self) -> bool:
        block = next(self.blocks, None)
        if block is None:
            return False
        rows = as_rows(block)
        self.read += len(rows)
        self.items, self.keys = rows.items, rows.keys[::-1].tolist()
        self.items.reverse()
        return True


class _Standing(NamedTuple):
    """It holds until a stream opens or closes, as the turns in between can be worked out."""

    cycle: CycleState
    streams: list[tuple[int, int, Cursor]]
    """Each open one's number, what it had given, and its cursor."""

    input_state: State
    unopened: int
    """The number of the next input."""


def round_robin(
    streams: Iterator[OpenStream],
    rest: Remainder,
    cycle: int,
    run_length: int,
    run: Run,
    cursor: Cursor,
) -> Iterator[Block]:
    """Takes `run_length` elements in turn from each of `cycle` open streams, which read `rest`."""
    slots: list[OpenStream | None] = [None] * cycle
    items: list[Any] = []
    keys: list[int] = []
    given, more, changed, unopened = 0, True, True, 0
    marks: Marks[_Standing | None] = Marks(cursor.count, None)

    def states(standing: _Standing | None, counts: Positions) -> States:
        return rest.as_state() if standing is None else _states(standing, rest, counts)

    def note(turn: int, needed: int) -> None:
        count = cursor.count + given + len(keys)
        numbers = tuple([slot.number if slot else None for slot in slots])
        opened = sorted(filter(None, slots), key=lambda each: each.number)
        counts = [(each.number, each.read - len(each.items), each.cursor) for each in opened]
        turns = CycleState(count, numbers, turn, needed, run_length)
        marks.note(count + 1, _Standing(turns, counts, opened[0].input_state, unopened))

    def flush() -> Iterator[Block]:
        nonlocal items, keys, given
        blocks = separate_failures(items, np.array(keys, np.uint64))
        given, items, keys = given + len(keys), [], []
        return blocks

    cursor.track(lambda counts: marks.states(counts, states))
    try:
        turn, needed = 0, run_length
        if rest.cycle is not None:
            turn, needed = rest.cycle.turn, rest.cycle.needed
            for _ in rest.cycle.in_line():
                if (slot := next(streams, None)) is not None:
                    slots[rest.cycle.slots.index(slot.number)], unopened = slot, slot.number + 1
        while more or any(slots):
            for i in range(turn, cycle):
                slot = slots[i]
                while needed and (slot or more):
                    # What is ready goes out before a call that may block, if it is of use alone.
                    if not (slot and slot.items) and given % run.want + len(keys) >= run.want:
                        yield from flush()
                    if slot is None:
                        slot = slots[i] = next(streams, None)
                        more, changed = slot is not None, True
                        unopened = slot.number + 1 if slot else unopened
                    elif slot.items:
                        if changed and cursor.tracked:
                            note(i, needed)
                            changed = False
                        items.append(slot.items.pop())
                        keys.append(slot.keys.pop())
                        needed -= 1
                    elif not slot.refill():
                        slots[i], changed = None, True
                        break
                needed = run_length
            turn = 0
        yield from flush()
    except (Exception, Breakdown):
        yield from flush()
        raise
    finally:
        for slot in filter(None, slots):
            close_iterator(slot.blocks)


def _states(standing: _Standing, rest: Remainder, counts: Positions) -> States:
    cycle, spans = standing.cycle, []
    for number, given, inner in standing.streams:
        states = inner.state
        if inner.tracker is not None:
            line = [cycle.slots[slot] for slot in cycle.in_line()]
            states = inner.tracker(given + cycle.given_since(counts, line.index(number), len(line)))
        spans.append(InputSpan(number, number + 1, given, states))
    spans += rest.spans_from(standing.unopened)
    return remainders(spans[0].start, standing.input_state, spans, cycle)
