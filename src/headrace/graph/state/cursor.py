"""Where a stream starts, and how it could start again from any later element.

A stream's *place* is the count of the elements that it has given, and a state. An `Indexed` needs no
state. A stage whose count tells that of its input passes its input's state on. Any other stage keeps
a log, and its state begins with its input's place.

Nothing is worked out until a block leaves its worker. Then the last stage is asked for the states of
that block's counts, and asks the stages before it. Counts are asked for in ascending order, so each
answer lets a log forget all that came before.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np

from headrace.data.blocks import Block
from headrace.data.keys import Positions
from headrace.graph.context.scope import Scope, close_iterator
from headrace.graph.state.columns import State, States, end_to_end, pick, row

T = TypeVar("T")


class Cursor:
    __slots__ = ("count", "fed", "inlet", "kept", "state", "trail")

    def __init__(self, count: int = 0, state: State = None, kept: bool = False) -> None:
        self.count = count
        self.state = state
        self.kept = kept
        """Whether states will be asked for. If not, a stage keeps no log."""

        self.trail: Callable[[Positions], States] | None = None
        """Gives the states. Without it, `state` holds for all counts."""

        self.inlet: Cursor
        """In a split of work: the cursor of the stream that the split was cut from."""

        self.fed = 0
        """On an inlet: how many layers of the state have been used, as their stage got input."""

    def upstream(self, count: int = 0, state: State = None) -> Cursor:
        return Cursor(count, state, self.kept) if self.kept or count or state else START

    def follow(self, trail: Callable[[Positions], States]) -> None:
        if self.kept:
            self.trail = trail

    def states(self, counts: Positions) -> States:
        return self.state if self.trail is None else self.trail(counts)

    def state_at(self, count: int) -> State:
        return self.state if self.trail is None else row(self.trail(np.array([count])), 0)

    def states_after(self, count: int, length: int) -> States:
        """For each of the `length` elements that follow `count`."""
        if self.trail is None:
            return self.state
        return self.trail(np.arange(count + 1, count + length + 1))

    def places(self, counts: Positions) -> tuple[States, States]:
        """The counts and their states, as the stage downstream puts them first in its own."""
        first = counts.item(0)
        if first == counts.item(-1):
            return first, self.state_at(first)
        return counts, self.states(counts)


START = Cursor()
"""From the first element, with no log. It is shared, so nothing is ever set on it."""


class Tally:
    """The count that a cursor's stream has reached, if states are kept."""

    def __init__(self, cursor: Cursor) -> None:
        self.count = cursor.count
        self._kept = cursor.kept

    def of(self, blocks: Iterator[Block]) -> Iterator[Block]:
        return self._counted(blocks) if self._kept else blocks

    def _counted(self, blocks: Iterator[Block]) -> Iterator[Block]:
        try:
            for block in blocks:
                self.count += len(block)
                yield block
        finally:
            close_iterator(blocks)


class Log:
    """A row of states for each count."""

    def __init__(self, count: int, state: States) -> None:
        self._pieces: list[tuple[int, int, States]] = [(count, count + 1, state)]

    @property
    def last(self) -> int:
        return self._pieces[-1][1] - 1

    def add(self, length: int, states: States) -> None:
        first, end, last = self._pieces[-1]
        if states is last is None:
            self._pieces[-1] = first, end + length, last
        else:
            self._pieces.append((end, end + length, states))

    def states(self, counts: Positions) -> States:
        lengths, parts, done, number = [], [], 0, -1
        while done < len(counts):
            number += 1
            first, end, states = self._pieces[number]
            if counts.item(done) < end:
                stop = len(counts) if counts.item(-1) < end else int(counts.searchsorted(end))
                lengths.append(stop - done)
                parts.append(None if states is None else pick(states, counts[done:stop] - first))
                done = stop
        del self._pieces[:number]
        return end_to_end(lengths, parts)


class Marks(Generic[T]):
    """A value that changes now and then. One thread may note while another asks."""

    def __init__(self, count: int, value: T) -> None:
        self._counts = [count]
        self._values = [value]

    def note(self, count: int, value: T) -> None:
        """`value` holds from `count` on."""
        if count == self._counts[-1]:
            self._values[-1] = value
        else:
            self._values.append(value)
            self._counts.append(count)

    def spread(self, counts: Positions) -> tuple[list[T], Positions]:
        """The values around `counts`, and for each count the index of its own."""
        first = bisect_right(self._counts, counts.item(0)) - 1
        last = bisect_right(self._counts, counts.item(-1)) - 1
        values = self._values[first : last + 1]
        which = np.array(self._counts[first + 1 : last + 1], np.int64).searchsorted(counts, "right")
        del self._counts[:last], self._values[:last]
        return values, which

    def numbers(self, counts: Positions) -> list[Positions]:
        """For values that are tuples of ints: an array for each of their fields."""
        values, which = self.spread(counts)
        return list(np.array(values, np.int64).T[:, which])

    def states(self, counts: Positions, states_of: Callable[[T, Positions], States]) -> States:
        return by_value(*self.spread(counts), counts, states_of)

    def as_states(self, counts: Positions) -> States:
        """For values that are states already."""
        return self.states(counts, lambda state, _: state)


def by_value(
    values: list[T],
    which: Positions,
    counts: Positions,
    states_of: Callable[[T, Positions], States],
) -> States:
    if len(values) == 1:
        return states_of(values[0], counts)
    lengths, parts, done = [], [], 0
    for value, length in zip(values, np.bincount(which).tolist(), strict=False):
        if length:
            lengths.append(length)
            parts.append(states_of(value, counts[done : done + length]))
            done += length
    return end_to_end(lengths, parts)


class Succession:
    """Streams read one after the other. The state: which one, the count at its start, its state."""

    def __init__(self, cursor: Cursor, state: State) -> None:
        place: tuple[int, int, State] = state or (0, 0, None)
        self.first, self._start, self._hint = place
        self._cursor = cursor
        self._given = Tally(cursor)
        self._marks: Marks[Any] | None = None

    def stream(self, number: int, blocks: Callable[[Cursor], Iterator[Block]]) -> Iterator[Block]:
        cursor = self._cursor
        if number == self.first:
            start, part = self._start, cursor.upstream(cursor.count - self._start, self._hint)
        else:
            start, part = self._given.count, cursor.upstream()
        if self._marks is not None:
            self._marks.note(start + 1, (number, start, part))
        elif cursor.kept:
            marks = self._marks = Marks(cursor.count, (number, start, part))
            cursor.follow(lambda counts: marks.states(counts, _within_part))
        return self._given.of(blocks(part))


def _within_part(mark: tuple[int, int, Cursor], counts: Positions) -> States:
    number, start, part = mark
    return number, start, part.states(counts - start)


def replaying(blocks: Iterator[Block], count: int, scope: Scope) -> Iterator[Block]:
    """`blocks` less their first `count` elements, which were given before."""
    return _replaying(blocks, count, scope) if count > 0 else blocks


def _replaying(blocks: Iterator[Block], count: int, scope: Scope) -> Iterator[Block]:
    try:
        scope.replay.expect(count)
        for block in blocks:
            scope.replay.advance(min(count, len(block)))
            if len(block) >= count:
                if len(block) > count:
                    yield block.select(slice(count, None))
                del block
                yield from blocks
                return
            count -= len(block)
        scope.replay.advance(count)
    finally:
        close_iterator(blocks)
