"""`window`: stacked runs of elements that may overlap.

A stream is slid over once, so each input is made once however many windows it is in. The windows
are strided views of the stacked inputs, and are copied by the first stage that needs them whole.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from headrace.data.blocks import Block, Column, Columns, Failure, as_rows, join
from headrace.data.keys import Positions
from headrace.data.stacking import stack_block
from headrace.graph.access import is_read_by_position, is_sequential
from headrace.graph.context.run import Run
from headrace.graph.node import ENDLESS, Node
from headrace.graph.state.columns import uniform
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.logs import Marks
from headrace.graph.state.records import (
    UNKNOWN,
    State,
    States,
    StreamPosition,
    as_record,
    by_column,
    input_of,
)
from headrace.graph.state.rereading import replaying
from headrace.graph.traits import Traits
from headrace.operators.adjacency import in_runs, split_at_gaps
from headrace.operators.batching import Stacking
from headrace.operators.calls.seeding import refuse_idle_seed
from headrace.operators.checks.file_order import refuse_unpadded_numbers
from headrace.operators.checks.short_runs import GAP_ADVICE, KEY_ADVICE, ShortRuns
from headrace.support.arguments import stage_name, whole_number
from headrace.support.tags import STAGE, tagged


class WindowState(NamedTuple):
    """A point from which the input can be slid over afresh."""

    input_count: int = 0
    input_state: State = None
    gap: int = 0
    """The inputs from there to the start of the next window."""

    given: int = 0
    """The elements that have been given since that point."""


@tagged(
    "operators.windowing.Window",
    f"{STAGE} _size _shift _stride _span _drop_remainder _pad _collate _mask _key "
    "_seed _upstream_stages _contiguous",
)
class Window(Stacking):
    traits = Traits(keeps_length=True, reads_again=True)

    _contiguous = False

    def __init__(
        self,
        parent: Node,
        size: int,
        shift: int | None,
        stride: int,
        drop_remainder: bool,
        key: Callable[[Any], Any] | None,
        seed: int | None = None,
        *,
        contiguous: bool = False,
    ) -> None:
        size = whole_number(size, "the window size", 1)
        if contiguous:
            self._contiguous, parent = True, in_runs(parent)
        if key is not None or contiguous:
            self.traits = Traits(streams_only=True, reads_again=True)
        super().__init__(
            "window" if key is None else stage_name("window", key),
            parent,
            size,
            size if shift is None else whole_number(shift, "window's shift", 1),
            whole_number(stride, "window's stride", 1),
            drop_remainder,
        )
        self._key = key
        self.traits = self.traits._replace(
            overlaps=math.lcm(self._shift, self._stride) < self._span
        )
        refuse_idle_seed(seed, key, "window", "key")
        self._take_seed(seed, "window")
        if not self._has_runs and size > 1:
            refuse_unpadded_numbers(parent)

    @property
    def _has_runs(self) -> bool:
        """Whether the data says where windows start afresh."""
        return self._key is not None or self._contiguous

    @property
    def sequential(self) -> bool:
        return is_sequential(self.parent) or self.rereads

    @property
    def rereads(self) -> bool:
        return self._shift < self._span and not self.parent.output.in_memory

    def arguments(self) -> dict[str, Any]:
        names = "size", "shift", "stride", "drop_remainder"
        sizes = {name: getattr(self, f"_{name}") for name in names}
        contiguous = {"contiguous": True} if self._contiguous else {}
        return {**sizes, "key": bool(self._key), **contiguous, **super().arguments()}

    def demand(self, count: int) -> int | None:
        return None if self._has_runs else super().demand(count)

    def input_position(self, position: StreamPosition) -> StreamPosition:
        if position.state is None:
            return StreamPosition(position.count * self._shift)
        return input_of(position.state)

    def furthest_read(self, position: StreamPosition) -> StreamPosition | None:
        if position.state is None and not position.count:
            return position
        needed = self.demand(position.count)
        return None if needed is None else StreamPosition(needed, UNKNOWN)

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        if is_read_by_position(self) and self._shift >= self._span and not cursor.state:
            return super().stream(run, cursor)
        saved, start = as_record(WindowState, cursor.state), self.input_position(cursor.position)
        want = 1 if self._has_runs else math.gcd(self._span, self._shift)
        blocks, source = self.open_input(run.wanting(want), cursor, start)
        restarts = _Restarts(cursor, source, saved.gap, saved.given, lookback=self._has_runs)
        cursor.track(restarts.states)
        return replaying(self._slid(blocks, restarts, saved.gap, run), saved.given, run.scope)

    def _slid(
        self, blocks: Iterator[Block], restarts: _Restarts, gap: int, run: Run
    ) -> Iterator[Block]:
        slide = _Slide(self, run, restarts, gap)
        advice = GAP_ADVICE if self._key is None else KEY_ADVICE
        short = ShortRuns(self.name, self._span if self._drop_remainder else 0, advice, run.scope)
        first = start = restarts.read
        for block in self._runs(split_at_gaps(blocks) if self._contiguous else blocks, run):
            if block is None:
                short.add(restarts.read - start)
                start = restarts.read
                yield from slide.finish()
                slide = _Slide(self, run, restarts, 0)
            else:
                restarts.read += len(block)
                yield from slide.add(block)
        if not first:
            short.add(restarts.read - start)
            short.judge()
        yield from slide.finish()

    def _runs(self, blocks: Iterator[Block | None], run: Run) -> Iterator[Block | None]:
        """The blocks, with None also wherever the key changes."""
        if self._key is None:
            yield from blocks
            return
        last: list[Any] = []
        key_of = self._keyed(self._key, run)
        for block in blocks:
            if block is None:
                last = []
                yield None
                continue
            block, start = block.opened(), 0
            keys = block.keys.tolist()
            for i, row in enumerate([] if isinstance(block, Failure) else block.rows()):
                try:
                    key = key_of(row, keys[i])
                    changed = bool(last) and bool(np.any(key != last[0]))
                except Exception as error:
                    if start < i:
                        yield block.select(slice(start, i))
                    yield Failure.at(self.name, keys[i], error)
                    start = i + 1
                    continue
                if changed:
                    if start < i:
                        yield block.select(slice(start, i))
                    yield None
                    start = i
                last = [key]
            if start < len(block):
                yield block.select(slice(start, None))


class _Restarts:
    """After a window that was cut with no failure near, a slide can start afresh at the next one.

    Where there are runs it starts one element earlier, which tells whether a run has ended since.
    """

    def __init__(self, cursor: Cursor, source: Cursor, gap: int, replayed: int, *, lookback: bool):
        self._cursor, self._source, self._lookback = cursor, source, lookback
        self.read = source.count
        self.given = cursor.count - replayed
        # From a count on: the first and last count with a restart, and for the first of them the
        # next window's start; the shift; how far before that start the input is read; its end.
        self._marks = Marks(0, (self.given, self.given, self.read + gap, 0, gap, ENDLESS))

    def after_windows(self, windows: int, start: int, shift: int, span: int) -> None:
        if self._cursor.tracked:
            first, last, back = self.given + 1, self.given + windows, max(0, shift - span)
            mark = (
                first,
                last,
                start + shift,
                shift,
                back + self._lookback,
                self.read - self._lookback,
            )
            self._marks.note(first, mark)

    def states(self, counts: Positions) -> States:
        first, last, start, shift, back, end = self._marks.numbers(counts)
        restart = np.minimum(counts, last)
        start = start + (restart - first) * shift
        inputs = np.minimum(start - back, end)
        gap, given = uniform(start - inputs), uniform(counts - restart)
        return by_column(WindowState, **self._source.as_input(inputs), gap=gap, given=given)


class _Slide:
    """The elements that windows are still to be cut from, starting with the next window's first.

    A failed element keeps its place and fails each window that it is in. If it is in none, it is
    passed on by itself.
    """

    def __init__(self, window: Window, run: Run, restarts: _Restarts, gap: int) -> None:
        self._window = window
        self._restarts = restarts
        self._run = run
        self._given = 0
        self._held: list[Block] = []
        self._count = -gap  # negative while elements between two windows are to be dropped
        self._failures: dict[Failure, bool] = {}  # those held, and whether each was passed on

    def add(self, block: Block) -> Iterator[Block]:
        skip, self._count = -self._count, self._count + len(block)
        if self._count <= 0:
            if isinstance(block, Failure):
                self._restarts.given += 1
                yield block
            return
        if isinstance(block, Failure):
            self._failures[block] = False
            block = as_rows(block)
        self._held.append(block.select(slice(skip, None)) if skip > 0 else block)
        if self._count >= self._window._span:
            yield from self._cut(self._window._count(self._count, whole_only=True))

    def finish(self) -> Iterator[Block]:
        if self._count > 0 and not self._window._drop_remainder:
            yield from self._cut(self._window._count(self._count, whole_only=False))
        for failure in [failure for failure, passed in self._failures.items() if not passed]:
            self._restarts.given += 1
            yield failure

    def _cut(self, windows: int) -> Iterator[Block]:
        window, block, restarts = self._window, join(self._held).opened(), self._restarts
        whole = self._count >= window._span
        if not self._failures:
            restarts.after_windows(
                windows, restarts.read - self._count, window._shift, window._span
            )
        restarts.given += windows
        stacked = stack_block(block) if whole and not self._failures else None
        used = windows * window._shift
        self._count -= used
        self._held = [block.select(slice(used, None))] if self._count > 0 else []
        if stacked is not None:
            yield from self._views(stacked, windows)
            return
        rows = as_rows(block)
        for start in range(0, used, window._shift):
            members = rows.select(slice(start, start + window._span, window._stride))
            failures = [row for row in members.items if isinstance(row, Failure)]
            self._failures.update(dict.fromkeys(failures, True))
            if failures:
                yield failures[0].with_keys(members.keys[:1])
            else:
                yield from window._stack(members, len(members), self._run)
            for row in rows.items[start : start + window._shift] if self._failures else ():
                if isinstance(row, Failure) and not self._failures.pop(row):
                    restarts.given += 1
                    yield row

    def _views(self, block: Columns, windows: int) -> Iterator[Block]:
        """The windows as views. They are copied once, by whichever stage first needs them whole."""
        size, shift, stride = self._window._size, self._window._shift, self._window._stride
        arrays: list[Any] = block.columns
        columns: list[Column] = [_slid_over(each, windows, size, shift, stride) for each in arrays]
        views = Columns(block.structure, columns, block.keys[::shift][:windows], borrowed=True)
        step = self._run.whole_wants(windows * self._run.block_bytes // (views.nbytes() + 1))
        # Blocks end where the next stage's groups do, or it would have to join them.
        first = -self._given % self._run.want
        self._given += windows
        for start, stop in pairwise([0, *range(first or step, windows, step), windows]):
            yield views.select(slice(start, stop))


def _slid_over(array: Any, windows: int, size: int, shift: int, stride: int) -> Column:
    if array.dtype.kind == "T":  # NumPy makes no strided views of `StringDType`
        copies: Column = array[np.arange(windows)[:, None] * shift + np.arange(size) * stride]
        return copies
    return np.lib.stride_tricks.as_strided(
        array,
        (windows, size, *array.shape[1:]),
        (shift * array.strides[0], stride * array.strides[0], *array.strides[1:]),
        writeable=False,
    )
