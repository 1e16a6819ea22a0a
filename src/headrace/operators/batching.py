"""`batch` and `unbatch`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NamedTuple

import numpy as np

from headrace.data import trees
from headrace.data.blocks import Block, Column, Columns, Failure, Rows, join
from headrace.data.keys import FILLER, Keys, Positions, counted_keys
from headrace.data.results import detach
from headrace.data.stacking import collate, stack_block
from headrace.graph.access import (
    POSITIONS_PER_READ,
    ElementWise,
    Stateful,
    Streaming,
    is_read_by_position,
    open_input,
)
from headrace.graph.context.run import Run
from headrace.graph.interfaces import Grouping
from headrace.graph.node import ENDLESS, Node
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.logs import Marks, Tally
from headrace.graph.state.records import (
    UNKNOWN,
    InputState,
    State,
    States,
    StreamPosition,
    as_record,
    by_column,
    input_of,
)
from headrace.graph.state.rereading import Removed, check_held, replaying
from headrace.graph.traits import Role, Traits
from headrace.operators.adjacency import Rekeying, unknown_neighbours
from headrace.operators.calls.calling import call_rows
from headrace.operators.calls.seeding import Seeded, refuse_idle_seed
from headrace.operators.mapping import as_column, has_rows
from headrace.support.arguments import stage_name, type_name, whole_number
from headrace.support.errors import DataError
from headrace.support.tags import STAGE, tagged


class Stacking(Seeded, Grouping, Stateful, Streaming):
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
        self._mask: str | None = None

    def demand(self, count: int) -> int | None:
        return (count - 1) * self._shift + self._span if count else 0

    def length(self) -> int:
        length = self.parent.length()
        return ENDLESS if length == ENDLESS else self._count(length, self._drop_remainder)

    def _count(self, inputs: int, whole_only: bool) -> int:
        return max(0, (inputs - (self._span if whole_only else 1)) // self._shift + 1)

    def members(self, position: int) -> Positions:
        """The positions of the inputs that one element stacks."""
        start = position * self._shift
        return np.arange(start, min(start + self._span, self.parent.length()), self._stride)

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
                size = len(members) if self._mask is None else self._size
                yield from self._read_groups(members, size, run)
            start = stop + 1

    def _read_groups(self, members: Positions, size: int, run: Run) -> Iterator[Block]:
        want = min(size * run.want, len(members))
        blocks = self.parent.read(members, run.wanting(want))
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
            short = join(held)
            if self._mask is not None:
                short, count = _filled_up(short, size), size
            yield from self._stack(short, count, run)

    def _stack(self, block: Block, size: int, run: Run) -> Iterator[Block]:
        block = block.opened()
        keys = block.keys[::size]
        if self._mask is None:
            return self._stack_members(block, keys, size, run)
        valid = block.keys.reshape(-1, size) != FILLER
        return self._with_mask(self._stack_members(block, keys, size, run), valid)

    def _with_mask(self, blocks: Iterator[Block], valid: Any) -> Iterator[Block]:
        for block in blocks:
            own, valid = valid[: len(block)], valid[len(block) :]
            if isinstance(block, Failure):
                yield block
                continue
            batches = block.rows()
            for i, (batch, mask) in enumerate(zip(batches, own, strict=True)):
                batches[i] = with_mask(batch, self._mask, mask.copy(), "batch")
            yield Rows(batches, block.keys)

    def _stack_members(self, block: Block, keys: Keys, size: int, run: Run) -> Iterator[Block]:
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
        if self._collate is not None:
            return self._call_rows(self._collate, Rows(groups, keys), run)
        return call_rows(self.name, self._collate_one, Rows(groups, keys), run)

    def _collate_one(self, rows: list[Any]) -> Any:
        return collate(rows, self._pad, optional=True)


def check_mask(mask: object, parent: Node, operator: str) -> None:
    if not isinstance(mask, str | None):
        raise TypeError(
            f"Expected a field's name as {operator}'s mask, such as \"valid\", but got "
            f"{type_name(mask)}."
        )
    if mask is not None and parent.output.hides_filler:
        raise ValueError(
            f"{operator} cannot mask shard's filler, since {parent.output.hides_filler} comes "
            "between and gives elements of its own. Shard after that stage."
        )


def with_mask(batch: Any, name: str | None, mask: Any, operator: str) -> Any:
    """A dict gets the field `name`, and a tuple one more item."""
    if type(batch) is tuple:
        return *batch, mask
    if not isinstance(batch, MutableMapping):
        raise DataError(
            f"{operator} expected dicts or tuples, to add {name!r} to, but got a batch that is "
            f"{type_name(batch)}. Name the parts first, as in .map(lambda x: {{'x': x}})."
        )
    if name in batch:
        raise DataError(
            f"{operator} would add the field {name!r} as its mask, but the elements already "
            "have one of that name. Choose another."
        )
    batch[name] = mask
    return batch


def _filled_up(block: Block, size: int) -> Block:
    """Copies of a real element are safe in any model, where zeros may give a NaN."""
    count = len(block)
    filled = block.select(np.minimum(np.arange(size), count - 1))
    filled.keys[count:] = FILLER
    if isinstance(filled, Rows):  # A `collate` may edit its rows.
        filled.items[count:] = detach(filled.items[count:])
    return filled


@tagged(
    "operators.batching.Batch",
    f"{STAGE} _size _shift _stride _span _drop_remainder _pad _collate _mask "
    "_seed _upstream_stages",
)
class Batch(Stacking):
    traits = Traits(Role.BATCH, keeps_length=True)

    def __init__(
        self,
        parent: Node,
        size: int,
        *,
        drop_remainder: bool,
        pad: Any,
        mask: str | None,
        collate: Callable[[list[Any]], Any] | None,
        seed: int | None = None,
    ) -> None:
        size = whole_number(size, "the batch size", 1)
        name = "batch" if collate is None else stage_name("batch", collate)
        super().__init__(name, parent, size, size, 1, drop_remainder)
        if pad is not None and collate is not None:
            raise ValueError("batch got both pad and collate, but collate does all the stacking.")
        check_mask(mask, parent, "batch")
        self._pad = pad
        self._mask = mask
        self._collate = collate
        refuse_idle_seed(seed, collate, "batch", "collate")
        self._take_seed(seed, "batch")

    def arguments(self) -> dict[str, Any]:
        options = {"drop_remainder": self._drop_remainder, "pad": self._pad, "mask": self._mask}
        return {"n": self._size, **options, **super().arguments()}

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        """The state is the input's position. It lies within the last batch if that has failed."""
        if self._drop_remainder and is_read_by_position(self):
            return super().stream(run, cursor)  # the remainder is then never read, as in workers
        size, wanted = self._size, run.wanting(self._size * run.want)
        start = cursor.count * size
        blocks, source = self.open_input(wanted, cursor, self.input_position(cursor.position))
        read = Tally(source)

        def states(counts: Positions) -> States:
            if self.output.indexed and source.is_stateless:
                return None
            return by_column(InputState, **source.as_input(np.minimum(counts * size, read.count)))

        cursor.track(states)
        blocks = replaying(read.of(blocks), start - source.count, run.scope)
        return self._groups(blocks, size, run)


class UnbatchState(NamedTuple):
    input_count: int = 0
    """The batches before the current one."""

    input_state: State = None
    rows_given: int = 0
    """Of the current batch."""

    digest: int | None = None
    """Tells that batch from another, and from a failure. A state of version 1 has none."""


@tagged("operators.batching.Unbatch", f"{STAGE} _in_runs")
class Unbatch(Rekeying, Stateful, ElementWise):
    traits = Traits(order_free=True, streams_only=True, reads_again=True)

    def __init__(self, parent: Node) -> None:
        super().__init__("unbatch", parent)

    def with_keys_in_runs(self) -> Node:
        """The rows of one element are a run, unless we stacked them ourselves."""
        for node in self.parent.walk():
            if isinstance(node, Grouping) or node.traits.regroups:
                raise unknown_neighbours(
                    node, "does not keep track of that", "For speed, use map(fn, batched=True)."
                )
        return self._keeping_runs(self.parent)

    def furthest_read(self, position: StreamPosition) -> StreamPosition | None:
        saved = as_record(UnbatchState, position.state)
        if saved.rows_given:
            return StreamPosition(saved.input_count + 1, UNKNOWN)
        return self.input_position(position)

    def read_split(self, split: Any, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        position, saved = input_of(cursor.state), as_record(UnbatchState, cursor.state)
        before, expected = saved.rows_given, saved.digest if saved.rows_given else None
        blocks, source = open_input(self.parent, split, run.wanting(1), cursor, position)
        marks = Marks(cursor.count, (source.count, cursor.count - before, expected or 0))

        def states(counts: Positions) -> States:
            numbers, starts, digests = marks.numbers(counts)
            own = {"rows_given": counts - starts, "digest": digests}
            return by_column(UnbatchState, **source.as_input(numbers), **own)

        def rows() -> Iterator[Block]:
            given, number = cursor.count - before, source.count
            for block in blocks:
                # A worker may wait long at a `yield`, so no name here holds what it has given.
                parts = self._blocks_of(block.opened())[::-1]
                while parts:
                    if length := len(parts[-1]):
                        is_resumed = given == cursor.count - before
                        if expected and is_resumed and not _is_removed(parts[-1]):
                            check_held(self.name, expected, _digest(parts[-1]))
                        if cursor.tracked and given >= cursor.count:
                            marks.note(given + 1, (number, given, _digest(parts[-1])))
                        given += length
                        yield parts.pop()
                    else:
                        parts.pop()
                    number += 1

        cursor.track(states)
        return replaying(rows(), before, run.scope)

    def _blocks_of(self, block: Block) -> list[Block]:
        """Uses up `block`, and gives one for each of its batches, of which some may be empty."""
        if isinstance(block, Failure):
            return [block]
        batches = block.rows()
        parts = list(map(self._block_of, block.keys.tolist(), batches))
        (block.columns if isinstance(block, Columns) else batches).clear()
        return parts

    def _block_of(self, key: int, batch: Any) -> Block:
        try:
            leaves, structure = trees.flatten(batch)
            count = _batch_length(leaves, structure)
        except DataError as error:
            return Failure.at(self.name, key, error)
        keys = self._within(key, counted_keys(0, count))
        return Columns(structure, list(map(as_column, leaves)), keys)


def _digest(rows: Block) -> int:
    """It is never 0, which stands for none."""
    return (rows.keys.item(0) % 2**30 + 1) * 2 + isinstance(rows, Failure)


def _is_removed(rows: Block) -> bool:
    return isinstance(rows, Failure) and rows.kind is Removed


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
