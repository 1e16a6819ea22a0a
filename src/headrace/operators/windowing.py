"""`window`: stacked runs of elements that may overlap."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from headrace.core.arguments import stage_name, whole_number
from headrace.core.blocks import Block, Column, Columns, Failure, as_rows, join
from headrace.core.node import Node
from headrace.core.run import Run
from headrace.core.stacking import stack_block
from headrace.operators.batching import Grouping


class Window(Grouping):
    def __init__(
        self,
        parent: Node,
        size: int,
        shift: int | None,
        stride: int,
        drop_remainder: bool,
        key: Callable[[Any], Any] | None,
    ) -> None:
        size = whole_number(size, "the window size", 1)
        super().__init__(
            "window" if key is None else stage_name("window", key),
            parent,
            size,
            size if shift is None else whole_number(shift, "window's shift", 1),
            whole_number(stride, "window's stride", 1),
            drop_remainder,
        )
        self._key = key
        self.indexed = parent.indexed and key is None

    @property
    def sequential(self) -> bool:
        # By position, an element is made again for each window that it is in.
        overlapping = self._shift < self._span
        return self.parent.sequential or (overlapping and not self.parent.in_memory)

    def demand(self, count: int) -> int | None:
        return super().demand(count) if self._key is None else None

    def stream(self, run: Run) -> Iterator[Block]:
        if self.indexed and not self.sequential and self._shift >= self._span:
            yield from super().stream(run)
            return
        want = math.gcd(self._span, self._shift) if self._key is None else 1
        slide = _Slide(self, run)
        for block in self._runs(self.parent.stream(run.wanting(want))):
            if block is None:
                yield from slide.finish()
                slide = _Slide(self, run)
            else:
                yield from slide.add(block)
        yield from slide.finish()

    def _runs(self, blocks: Iterator[Block]) -> Iterator[Block | None]:
        """The blocks, with None wherever the key changes."""
        if self._key is None:
            yield from blocks
            return
        last: list[Any] = []
        for block in blocks:
            block, start = block.opened(), 0
            for i, row in enumerate([] if isinstance(block, Failure) else block.rows()):
                try:
                    key = self._key(row)
                    changed = bool(last) and bool(np.any(key != last[0]))
                except Exception as error:
                    if start < i:
                        yield block.select(slice(start, i))
                    yield Failure.at(self.name, int(block.keys[i]), error)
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


class _Slide:
    """The elements that windows are still to be cut from, starting with the next window's first.

    A failed element keeps its place and fails each window that it is in. If it is in none, it is
    passed on by itself.
    """

    def __init__(self, window: Window, run: Run) -> None:
        self._window = window
        self._run = run
        self._given = 0
        self._held: list[Block] = []
        self._count = 0  # negative while elements between two windows are to be dropped
        self._failures: dict[Failure, bool] = {}  # those held, and whether each was passed on

    def add(self, block: Block) -> Iterator[Block]:
        skip, self._count = -self._count, self._count + len(block)
        if self._count <= 0:
            if isinstance(block, Failure):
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
        yield from (failure for failure, passed in self._failures.items() if not passed)

    def _cut(self, windows: int) -> Iterator[Block]:
        window, block = self._window, join(self._held).opened()
        whole = self._count >= window._span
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
        for row in rows.items[:used]:
            if isinstance(row, Failure) and not self._failures.pop(row):
                yield row

    def _views(self, block: Columns, windows: int) -> Iterator[Block]:
        """The windows as views. They are copied once, by whichever stage first needs them whole."""
        size, shift, stride = self._window._size, self._window._shift, self._window._stride
        arrays: list[Any] = block.columns
        columns: list[Column] = [
            as_strided(
                array,
                (windows, size, *array.shape[1:]),
                (shift * array.strides[0], stride * array.strides[0], *array.strides[1:]),
                writeable=False,
            )
            for array in arrays
        ]
        views = Columns(block.structure, columns, block.keys[::shift][:windows], borrowed=True)
        step = self._run.whole_wants(windows * self._run.block_bytes // (views.nbytes() + 1))
        # Blocks end where the next stage's groups do, or it would have to join them.
        first = -self._given % self._run.want
        self._given += windows
        for start, stop in pairwise([0, *range(first or step, windows, step), windows]):
            yield views.select(slice(start, stop))
