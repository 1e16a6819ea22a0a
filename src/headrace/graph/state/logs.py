"""Tools with which a stage notes, as it runs, what it needs to tell its states later.

Each is asked for counts in ascending order, and forgets what lies before them. So its memory is
bounded by the elements that are still on their way out of the worker.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from headrace.data.blocks import Block
from headrace.data.keys import Positions
from headrace.graph.context.scope import close_iterator
from headrace.graph.state.columns import end_to_end, pick
from headrace.graph.state.cursor import Cursor
from headrace.graph.state.records import State, States, by_column

T = TypeVar("T")


class Tally:
    """The count that a cursor's stream has reached, if it is tracked."""

    def __init__(self, cursor: Cursor) -> None:
        self.count = cursor.count
        self._tracked = cursor.tracked

    def of(self, blocks: Iterator[Block]) -> Iterator[Block]:
        return self._counted(blocks) if self._tracked else blocks

    def _counted(self, blocks: Iterator[Block]) -> Iterator[Block]:
        try:
            for block in blocks:
                self.count += len(block)
                yield block
        finally:
            close_iterator(blocks)


class StateLog:
    """A state for every count, for a stage whose state changes with each element."""

    def __init__(self, count: int, state: States) -> None:
        self._pieces: list[tuple[int, int, States]] = [(count, count + 1, state)]

    @property
    def last(self) -> int:
        return self._pieces[-1][1] - 1

    def add(self, length: int, states: States) -> None:
        """Appends the states of the next `length` counts."""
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
        """What `states_of` makes of each value and the counts for which it holds."""
        return by_value(*self.spread(counts), counts, states_of)

    def as_states(self, counts: Positions) -> States:
        """For values that are whole states already."""
        return self.states(counts, lambda mark, _: mark[:] if isinstance(mark, tuple) else mark)


def by_value(
    values: list[T],
    which: Positions,
    counts: Positions,
    states_of: Callable[[T, Positions], States],
) -> States:
    """`Marks.states`, for a caller that has the result of `Marks.spread` already."""
    if len(values) == 1:
        return states_of(values[0], counts)
    lengths, parts, done = [], [], 0
    for value, length in zip(values, np.bincount(which).tolist(), strict=False):
        if length:
            lengths.append(length)
            parts.append(states_of(value, counts[done : done + length]))
            done += length
    return end_to_end(lengths, parts)


class SuccessionState(NamedTuple):
    part: int = 0
    start: int = 0
    """The count at which that part began."""

    part_state: State = None


class Succession:
    """Tracks a stream that is made of other streams, read one after the other."""

    def __init__(self, cursor: Cursor, saved: SuccessionState) -> None:
        self._saved = saved
        self._cursor = cursor
        self._given = Tally(cursor)
        self._marks: Marks[tuple[int, int, Cursor]] | None = None

    def stream(self, number: int, blocks: Callable[[Cursor], Iterator[Block]]) -> Iterator[Block]:
        """Part `number`, which `blocks` opens at a cursor."""
        cursor, saved = self._cursor, self._saved
        if number == saved.part:
            start, part = saved.start, cursor.upstream(cursor.count - saved.start, saved.part_state)
        else:
            start, part = self._given.count, cursor.upstream()
        if self._marks is not None:
            self._marks.note(start + 1, (number, start, part))
        elif cursor.tracked:
            marks = self._marks = Marks(cursor.count, (number, start, part))
            cursor.track(lambda counts: marks.states(counts, _within_part))
        return self._given.of(blocks(part))


def _within_part(mark: tuple[int, int, Cursor], counts: Positions) -> States:
    number, start, part = mark
    states = part.states(counts - start)
    return by_column(SuccessionState, part=number, start=start, part_state=states)
