"""`batch` and `unbatch`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from headrace.core import trees
from headrace.core.arguments import stage_name, type_name, whole_number
from headrace.core.blocks import Block, Column, Columns, Failure, Rows, join
from headrace.core.errors import DataError
from headrace.core.keys import Positions, counted_keys, extend
from headrace.core.node import ENDLESS, POSITIONS_PER_READ, ElementWise, Node, Streaming
from headrace.core.run import Run
from headrace.core.stacking import collate, stack_block
from headrace.operators.calling import call_rows
from headrace.operators.mapping import as_column, has_rows


class Grouping(Streaming):
    """A stage whose element `i` stacks `size` inputs, `stride` apart, from input `i * shift` on."""

    def __init__(
        self, name: str, parent: Node, size: int, shift: int, stride: int, drop_remainder: bool
    ) -> None:
        super().__init__(name, parent)
        self._size = size
        self._shift = shift
        self._stride = stride
        self._span = (size - 1) * stride + 1
        self._drop_remainder = drop_remainder
        self._pad: Any = None
        self._collate: Callable[[list[Any]], Any] | None = None

    def demand(self, count: int) -> int | None:
        return (count - 1) * self._shift + self._span if count else 0

    def length(self) -> int:
        length = self.parent.length()
        return ENDLESS if length == ENDLESS else self._count(length, self._drop_remainder)

    def _count(self, inputs: int, whole_only: bool) -> int:
        return max(0, (inputs - (self._span if whole_only else 1)) // self._shift + 1)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        length = self.parent.length()
        short = np.flatnonzero(positions >= self._count(length, whole_only=True)).tolist()
        step, start = max(1, POSITIONS_PER_READ // self._size), 0
        for stop in [*short, len(positions)]:
            for first in range(start, stop, step):
                starts = positions[first : min(first + step, stop), None] * self._shift
                members = starts + np.arange(0, self._span, self._stride)
                yield from self._read_groups(members.ravel(), self._size, run)
            if stop < len(positions):
                members = np.arange(int(positions[stop]) * self._shift, length, self._stride)
                yield from self._read_groups(members, len(members), run)
            start = stop + 1

    def _read_groups(self, members: Positions, size: int, run: Run) -> Iterator[Block]:
        blocks = self.parent.read(members, run.wanting(size * min(run.want, len(members) // size)))
        return self._groups(blocks, size, run)

    def _groups(self, blocks: Iterator[Block], size: int, run: Run) -> Iterator[Block]:
        """Each `size` elements in a row, stacked. A group with a failed member fails as a whole."""
        held: list[Block] = []
        count, failed = 0, False
        for block in blocks:
            rest: Block | None = block
            if isinstance(block, Failure) and not failed:
                yield block.with_keys(held[0].keys[:1] if held else block.keys)
                held, failed = [], True
            if count or failed:
                head, rest = block.split(size - count)
                count += len(head)
                if not failed:
                    held.append(head)
                del head
                if count < size:
                    continue
                if not failed:
                    yield from self._stack(join(held), size, run)
                held, count, failed = [], 0, False
            if rest is not None and len(rest) >= size:
                whole, rest = rest.split(len(rest) // size * size)
                yield from self._stack(whole, size, run)
            if rest is not None:
                held, count = [rest], len(rest)
        if held and not self._drop_remainder:
            yield from self._stack(join(held), count, run)

    def _stack(self, block: Block, size: int, run: Run) -> Iterator[Block]:
        block = block.opened()
        keys = block.keys[::size]
        if isinstance(block, Columns) and self._collate is None:
            stacked = stack_block(block)
            if stacked is not None:
                arrays: list[Any] = stacked.columns
                columns: list[Column] = [a.reshape(len(keys), size, *a.shape[1:]) for a in arrays]
                block.columns.clear()
                return iter([Columns(stacked.structure, columns, keys, borrowed=True)])
        rows = block.rows()
        groups = [rows[start : start + size] for start in range(0, len(rows), size)]
        rows.clear()
        return call_rows(self.name, self._collate_one, Rows(groups, keys), run)

    def _collate_one(self, rows: list[Any]) -> Any:
        return collate(rows, self._pad) if self._collate is None else self._collate(rows)


class Batch(Grouping):
    def __init__(
        self,
        parent: Node,
        size: int,
        *,
        drop_remainder: bool,
        pad: Any,
        collate: Callable[[list[Any]], Any] | None,
    ) -> None:
        size = whole_number(size, "the batch size", 1)
        name = "batch" if collate is None else stage_name("batch", collate)
        super().__init__(name, parent, size, size, 1, drop_remainder)
        if pad is not None and collate is not None:
            raise ValueError("batch got both pad and collate, but collate does all the stacking.")
        self._pad = pad
        self._collate = collate

    def stream(self, run: Run) -> Iterator[Block]:
        if self._drop_remainder and self.indexed and not self.sequential:
            return super().stream(run)  # the remainder is then never read, as in workers
        return self._groups(self.parent.stream(run.wanting(self._size * run.want)), self._size, run)


class Unbatch(ElementWise):
    one_to_one = False

    def __init__(self, parent: Node) -> None:
        super().__init__("unbatch", parent)
        self.indexed = False

    def apply_block(self, block: Block, run: Run) -> Iterator[Block]:
        for key, batch in zip(block.keys.tolist(), block.rows(), strict=True):
            try:
                leaves, structure = trees.flatten(batch)
                count = _batch_length(leaves, structure)
            except DataError as error:
                yield Failure.at(self.name, key, error)
                continue
            if count:
                keys = extend(key, counted_keys(0, count))
                yield Columns(structure, list(map(as_column, leaves)), keys)


def _batch_length(leaves: list[Any], structure: trees.Structure) -> int:
    for i, leaf in enumerate(leaves):
        if not has_rows(leaf) or len(leaf) != len(leaves[0]):
            where = list(map(trees.describe_path, trees.paths(structure)))
            got = (
                f"{len(leaves[0])} rows in {where[0]} and {len(leaf)} in {where[i]}"
                if has_rows(leaf)
                else f"{type_name(leaf)} in {where[i]}"
            )
            raise DataError(
                f"unbatch expected arrays or lists of one length, but got {got}. "
                "Drop or broadcast that field in a map first."
            )
    if not leaves:
        raise DataError("unbatch expected arrays or lists, but got an element with no fields.")
    return len(leaves[0])
