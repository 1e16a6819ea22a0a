"""Stages that go by position: `take`, `skip`, slices, lists of indices and `enumerate`."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.data.blocks import Block, Columns, Failure, Rows
from headrace.data.keys import Positions, extend, source_keys
from headrace.graph.access import (
    IndexedStage,
    Stateful,
    Streaming,
    is_read_by_position,
    is_sequential,
)
from headrace.graph.context.run import Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.node import ENDLESS, Node, describe_length, position_of
from headrace.graph.prepass import has_prepass
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.logs import Marks
from headrace.graph.state.records import (
    InputState,
    States,
    StreamPosition,
    by_column,
    input_of,
)
from headrace.graph.traits import Traits
from headrace.operators.adjacency import Rekeying, in_run, in_runs, keeping_keys, unknown_neighbours
from headrace.operators.checks.same_lengths import SameLengths
from headrace.support.arguments import refuse_numbers_as_mask, type_name, whole_number
from headrace.support.tags import IN_MEMORY, STAGE, tagged


class Selection(IndexedStage):
    """A stage that keeps the elements at some positions of its input."""

    traits = Traits(only_chooses=True)
    same_lengths: SameLengths | None = None

    @property
    def keeps_order(self) -> bool:
        return True

    def first_position(self) -> tuple[int | None, bool]:
        """The lowest that it keeps, if any, and whether it keeps all from there to its highest."""
        raise NotImplementedError

    def with_keys_in_runs(self) -> Node:
        return keeping_keys(self)

    def _input_length(self) -> int:
        if self.same_lengths is not None:
            self.same_lengths.check(self.parent)
        return self.parent.length()

    def _length_or_guess(self) -> int:
        """That of the input if it takes no reading, and else more than any data has."""
        known = self.parent.output.indexed and not has_prepass(self.parent)
        return self.parent.length() if known else ENDLESS


@tagged("operators.selecting.Span", f"{STAGE} _start _stop {IN_MEMORY}")
class TakeOrSkip(Stateful, Selection):
    """The elements from `start` up to `stop`. This is both `take` and `skip`."""

    traits = Traits(only_chooses=True, keeps_length=True)

    def __init__(self, name: str, parent: Node, start: int, stop: int | None) -> None:
        super().__init__(name, parent)
        self._start = min(start, ENDLESS)
        self._stop = ENDLESS if stop is None else min(stop, ENDLESS - 1)
        if stop is not None:
            self.output = self.output._replace(endless=False)

    @property
    def sequential(self) -> bool:
        # Skipping by position reads nothing, which a stream cannot match.
        return not self._start and is_sequential(self.parent)

    def demand(self, count: int) -> int:
        return min(self._start + count, self._stop)

    def first_position(self) -> tuple[int | None, bool]:
        skips_all = self._start and self._start >= self._length_or_guess()
        return None if skips_all else self._start, True

    def length(self) -> int:
        length = min(self._input_length(), self._stop)
        return length if length == ENDLESS else max(0, length - self._start)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        return self.parent.read(positions + self._start, run)

    def arguments(self) -> dict[str, Any]:
        return {"n": self._start if self._stop == ENDLESS else self._stop}

    def input_position(self, position: StreamPosition) -> StreamPosition | None:
        if position.count and position.state is None and self._start and not self.output.indexed:
            return None  # Failures among the skipped elements count as its own.
        return super().input_position(position)

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        """The state is the input's position."""
        if is_read_by_position(self):
            return super().stream(run, cursor)
        start = input_of(cursor.state) if cursor.state else StreamPosition(cursor.count)
        return self._cut(start, run, cursor) if start.count < self._stop else iter(())

    def _cut(self, start: StreamPosition, run: Run, cursor: Cursor) -> Iterator[Block]:
        blocks, source = self.open_input(run.wanting(1), cursor, start)
        seen, given = source.count, cursor.count
        leads: Marks[int | None] = Marks(given, None)  # How far the input's count is ahead.

        def states(lead: int | None, counts: Positions) -> States:
            if lead is None:
                return tuple(start)
            return by_column(InputState, **source.as_input(counts + lead))

        cursor.track(lambda counts: leads.states(counts, states))
        leads.note(given + 1, seen - given)
        try:
            for block in blocks:
                first, seen = seen, seen + len(block)
                if first <= self._start and cursor.tracked:
                    failed = seen <= self._start and isinstance(block, Failure)
                    leads.note(given + 1, (first if failed else self._start) - given)
                    if given == cursor.count:
                        source.state_at(first)  # lets the input forget what is skipped
                if self._start <= first and seen <= self._stop:
                    yield block
                elif seen > self._start:
                    yield block.select(slice(max(0, self._start - first), self._stop - first))
                elif isinstance(block, Failure):
                    given += 1
                    yield block  # even among skipped elements, nothing fails silently
                if seen >= self._stop:
                    return
        finally:
            close_iterator(blocks)


@tagged("operators.selecting.Slice", f"{STAGE} _slice {IN_MEMORY}")
class Slice(Selection):
    def __init__(self, parent: Node, which: slice) -> None:
        super().__init__("slice", parent)
        start, stop, step = (
            None if part is None else whole_number(part, "part of a slice")
            for part in (which.start, which.stop, which.step)
        )
        if step == 0:
            raise ValueError("Expected a slice with a step other than 0.")
        if parent.output.endless and (
            min(start or 0, stop or 0) < 0 or ((step or 1) < 0 and start is None)
        ):
            raise IndexError("Endless data has no end to count from. Use indices of 0 or more.")
        self._slice = slice(start, stop, step)
        if stop is not None or (step or 1) < 0:
            self.output = self.output._replace(endless=False)

    def arguments(self) -> dict[str, Any]:
        return {"start": self._slice.start, "stop": self._slice.stop, "step": self._slice.step}

    def first_position(self) -> tuple[int | None, bool]:
        if not self._slice.start and (self._slice.step or 1) > 0:
            return 0, True
        chosen = range(self._length_or_guess())[self._slice]
        return min(chosen[0], chosen[-1]) if chosen else None, abs(chosen.step) == 1

    @property
    def keeps_order(self) -> bool:
        return (self._slice.step or 1) > 0

    def with_keys_in_runs(self) -> Node:
        if self._slice.step not in (None, 1):
            raise unknown_neighbours(
                self,
                f"has the step {self._slice.step}, which parts them all",
                "Use window's stride.",
            )
        return super().with_keys_in_runs()

    def _range(self) -> range:
        return range(self._input_length())[self._slice]

    def length(self) -> int:
        chosen = self._range()
        return ENDLESS if self.output.endless and chosen else len(chosen)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        chosen = self._range()
        return self.parent.read(chosen.start + positions * min(chosen.step, ENDLESS), run)


@tagged("operators.selecting.Pick", f"{STAGE} _mask_length _indices _extremes {IN_MEMORY} _in_runs")
class Pick(Rekeying, Selection):
    """The elements at a list of indices, or where a mask is true."""

    def __init__(self, parent: Node, which: Any) -> None:
        super().__init__("indices", parent)
        given = np.array(which)
        if given.ndim != 1 or (given.dtype.kind not in "biu" and given.size):
            got = f"{given.dtype} of shape {given.shape}" if given.ndim else type_name(which)
            raise TypeError(
                f"Expected an index, a slice, a list of indices or a mask in [], but got {got}. "
                "To take a field of each element, use map."
            )
        self._mask_length = len(given) if given.dtype == bool else None
        self._indices = given.nonzero()[0] if given.dtype == bool else given.astype(np.int64)
        self._extremes = (
            (int(given.min()), int(given.max())) if self._mask_length is None and given.size else ()
        )
        self.output = self.output._replace(endless=False)
        if not has_prepass(parent):
            refuse_numbers_as_mask(given, parent.length())
            self.length()

    def arguments(self) -> dict[str, Any]:
        digest = zlib.crc32(self._indices.astype("<i8").data)
        return {"count": len(self._indices), "digest": digest}

    @property
    def keeps_order(self) -> bool:
        return bool((np.diff(self._indices % self._length_or_guess()) >= 0).all())

    def first_position(self) -> tuple[int | None, bool]:
        if not len(self._indices):
            return None, False
        return int((self._indices % self._length_or_guess()).min()), False

    def length(self) -> int:
        length = self._input_length()
        if self._mask_length not in (None, length):
            raise IndexError(
                f"Expected a mask as long as the data, {describe_length(length)}, "
                f"but got one of {self._mask_length}."
            )
        for index in self._extremes:
            position_of(index, length)
        return len(self._indices)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        chosen = self._indices[positions]
        chosen[chosen < 0] += self.parent.length()
        # Along consecutive indices, the distance from a position to its index stays the same.
        parts, keys_of = (chosen - positions, in_run) if self._in_runs else (positions, extend)
        for block, part in with_positions(self.parent.read(chosen, run), parts):
            yield block.with_keys(keys_of(block.keys, source_keys(part)))

    def with_keys_in_runs(self) -> Node:
        return self._keeping_runs(in_runs(self.parent))


def with_positions(
    blocks: Iterator[Block], positions: Positions
) -> Iterator[tuple[Block, Positions]]:
    done = 0
    for block in blocks:
        done += len(block)
        yield block, positions[done - len(block) : done]


@tagged("operators.selecting.Enumerate", STAGE)
class Enumerate(Streaming):
    traits = Traits(one_to_one=True, keeps_length=True)

    def __init__(self, parent: Node) -> None:
        super().__init__("enumerate", parent)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        for block, part in with_positions(self.parent.read(positions, run), positions):
            yield _numbered(block, part.tolist())

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        done = cursor.count
        for block in self.parent.stream(run, cursor):
            done += len(block)
            yield _numbered(block, list(range(done - len(block), done)))


def _numbered(block: Block, numbers: list[int]) -> Block:
    block = block.opened()
    if isinstance(block, Failure):
        return block
    if isinstance(block, Columns):
        structure = None, (None, block.structure)
        return Columns(structure, [numbers, *block.columns], block.keys, borrowed=block.borrowed)
    rows = block.rows()
    rows[:] = zip(numbers, rows, strict=True)
    return Rows(rows, block.keys)
