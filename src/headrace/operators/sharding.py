"""`shard`: one rank's part of the data."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from headrace.data.blocks import Block
from headrace.data.keys import FILLER, Positions
from headrace.graph.access import IndexedStage, Stateful, is_read_by_position, is_sequential
from headrace.graph.context.run import Run
from headrace.graph.interfaces import Grouping, Sharding
from headrace.graph.node import ENDLESS, Node
from headrace.graph.prepass import has_prepass
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.records import InputState, States, StreamPosition, by_column, input_of
from headrace.graph.traits import Traits
from headrace.operators.file_sharding import by_files
from headrace.operators.selecting import with_positions
from headrace.support.arguments import whole_number
from headrace.support.system.ranks import rank_and_count
from headrace.support.tags import IN_MEMORY, STAGE, tagged

REMAINDERS = "drop", "pad", "keep"


@tagged("operators.sharding.Shard", f"{STAGE} count index remainder {IN_MEMORY}")
class Shard(Sharding, Stateful, IndexedStage):
    """Every `count`-th element from `index` on. A filler is a copy of the data's last element."""

    traits = Traits(only_chooses=True, keeps_length=True)

    offset = 0
    """How many elements all ranks had taken when their number changed within an epoch."""

    def __init__(self, parent: Node, index: int, count: int, remainder: str | None) -> None:
        super().__init__("shard", parent)
        self.index = index
        self.count = count
        self.remainder = remainder
        padded = self.output.padded or remainder == "pad"
        self.output = self.output._replace(sharded=True, padded=padded)
        if self.output.indexed and not has_prepass(parent):
            self.length()

    @property
    def sequential(self) -> bool:
        """Reading by position skips the other ranks' records, but makes overlaps many times."""
        return is_sequential(self.parent) and any(
            isinstance(node, Grouping) and node.rereads for node in self.parent.walk()
        )

    def after(self, offset: int) -> Self:
        clone = copy.copy(self)
        clone.offset = offset
        return clone

    def arguments(self) -> dict[str, Any]:
        return {"index": self.index, "count": self.count, "remainder": self.remainder}

    def demand(self, count: int) -> int:
        return self.offset + count * self.count

    def input_position(self, position: StreamPosition) -> StreamPosition:
        if position.state is None:
            return StreamPosition(self.demand(position.count))
        return input_of(position.state)

    def length(self) -> int:
        total = self.parent.length()
        if total == ENDLESS:
            return ENDLESS
        rounds, over = divmod(max(0, total - self.offset), self.count)
        return rounds + self._has_last_round(total, over)

    def _has_last_round(self, total: int, over: int) -> bool:
        """Whether this rank gives an element for the `over` that are left at the end."""
        if over and self.remainder is None:
            raise ValueError(
                f"shard cannot divide {total - self.offset:,} elements evenly among {self.count} "
                f'ranks. Choose what becomes of the last {over}: remainder="drop" or "pad" for '
                'equal lengths, which training in step needs, or "keep".'
            )
        if self.remainder == "keep":
            return self.index < over
        return self.remainder == "pad" and over > 0

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        chosen = positions * self.count + (self.offset + self.index)
        last = self.parent.length() - 1
        if self.remainder != "pad" or chosen.max(initial=0) <= last:
            return self.parent.read(chosen, run)
        blocks = with_positions(self.parent.read(np.minimum(chosen, last), run), chosen)
        return (b.with_keys(np.where(at > last, np.uint64(FILLER), b.keys)) for b, at in blocks)

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        if is_read_by_position(self):
            return super().stream(run, cursor)
        return self._picked(run, cursor)

    def _picked(self, run: Run, cursor: Cursor) -> Iterator[Block]:
        """An element waits until its round is complete, as the last one may be dropped."""
        start = self.input_position(cursor.position)
        blocks, source = self.open_input(run.wanting(self.count), cursor, start)
        seen = source.count

        def states(counts: Positions) -> States:
            inputs = np.minimum(counts * self.count + self.offset, seen)
            return by_column(InputState, **source.as_input(inputs))

        cursor.track(states)
        waiting: Block | None = None
        last: Block | None = None
        for block in blocks:
            first, seen = seen - self.offset, seen + len(block)
            whole = (seen - self.offset) // self.count * self.count - first
            if waiting is not None and whole > 0:
                yield waiting
                waiting = None
            own = np.arange((self.index - first) % self.count, len(block), self.count)
            ready = int(own.searchsorted(whole))
            if ready < len(own):
                waiting = block.select(own[ready:])
            if self.remainder == "pad":
                last = block.select(np.array([len(block) - 1]))
            if ready:
                yield block.select(own[:ready])
        over = (seen - self.offset) % self.count
        if self._has_last_round(seen, over):
            if waiting is not None:
                yield waiting
            elif last is not None:
                yield last.with_keys(np.array([FILLER], np.uint64))


def shard(
    parent: Node, index: int | None, count: int | None, remainder: str | None, by: str
) -> Node:
    if by not in ("elements", "files"):
        raise ValueError(f'Expected "elements" or "files" as shard\'s by, but got {by!r:.60}.')
    if (index is None) != (count is None):
        raise TypeError(
            "shard expected both an index and a count, as in shard(rank, world_size), or "
            "neither, to find them it"
        )
    if index is None or count is None:
        index, count = rank_and_count()
    count = whole_number(count, "shard's count", 1)
    index = whole_number(index, "shard's index", 0)
    if index >= count:
        raise ValueError(
            f"Expected shard's index to be below its count, {count}, but got {index}. "
            "The index comes first, and starts at 0."
        )
    if remainder is not None and remainder not in REMAINDERS:
        raise ValueError(
            f'Expected "drop", "pad" or "keep" as shard\'s remainder, but got {remainder!r}.'
        )
    return (by_files if by == "files" else Shard)(parent, index, count, remainder)
