"""`concat` and `zip`: stages with several inputs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from headrace.data.blocks import Block, Columns, Failure, Rows, as_rows, join, separate_failures
from headrace.data.keys import FILLER, Positions
from headrace.graph.access import RandomAccess, is_read_by_position, is_sequential
from headrace.graph.context.run import Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.node import ENDLESS, Node, describe_length
from headrace.graph.prepass import has_prepass
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.logs import Succession, SuccessionState
from headrace.graph.state.records import as_record
from headrace.graph.state.rereading import replaying
from headrace.graph.traits import Role, Traits
from headrace.operators.adjacency import Rekeying, in_run, in_runs
from headrace.operators.calls.calling import ReadSizer
from headrace.support import _native
from headrace.support.errors import DataError
from headrace.support.tags import IN_MEMORY, NODE, tagged

# Reading and joining the rows of a wide table has a cost for each column, however few they are.
WIDE_PART_SECONDS = 0.25


class Combination(RandomAccess):
    """A stage with several inputs, which has random access if all of them have."""

    traits = Traits(keeps_length=True)
    inputs: tuple[RandomAccess, ...]

    def __init__(self, name: str, inputs: Sequence[Node]) -> None:
        super().__init__(name, *inputs)
        self.output = self.output._replace(in_memory=all(n.output.in_memory for n in inputs))

    @property
    def sequential(self) -> bool:
        return any(map(is_sequential, self.inputs))

    def demand(self, count: int) -> int:
        return count

    def arguments(self) -> dict[str, Any]:
        return {"inputs": len(self.inputs)}


@tagged(
    "operators.combining.Concat",
    f"{NODE} indexed=output.indexed {IN_MEMORY} endless=output.endless _in_runs",
)
class Concat(Rekeying, Combination):
    traits = Traits(Role.CONCAT, order_free=True, keeps_length=True)

    def __init__(self, inputs: Sequence[Node]) -> None:
        super().__init__("concat", inputs)
        for number, node in enumerate(inputs[:-1]):
            if node.output.endless:
                raise ValueError(
                    f"concat would never get past its input {number}, which is endless. "
                    "Repeat after concat, or end that input with take."
                )
        self.output = self.output._replace(endless=inputs[-1].output.endless)

    def length(self) -> int:
        return min(ENDLESS, sum(node.length() for node in self.inputs))

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        if has_lost_its_place(self, cursor):
            yield from replayed(self, run, cursor)
            return
        saved = as_record(SuccessionState, cursor.state)
        if cursor.count and cursor.state is None:
            starts = self._starts()
            number = int(starts.searchsorted(cursor.count)) - 1
            saved = SuccessionState(number, starts.item(number))
        parts = Succession(cursor, saved)
        for number in range(saved.part, len(self.inputs)):
            blocks = parts.stream(number, partial(self.inputs[number].stream, run.wanting(1)))
            yield from self._from_input(number, blocks)

    def _starts(self) -> Positions:
        return np.cumsum([0, *(node.length() for node in self.inputs[:-1])])

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        starts = self._starts()
        numbers = np.searchsorted(starts, positions, "right") - 1

        def read_input(number: int, within: Positions) -> Iterator[Block]:
            return self._from_input(number, self.inputs[number].read(within, run))

        return read_routed(numbers, positions - starts[numbers], read_input, run)

    def _from_input(self, number: int, blocks: Iterator[Block]) -> Iterator[Block]:
        return (block.with_keys(self._of_part(block.keys, number)) for block in blocks)

    def with_keys_in_runs(self) -> Node:
        return self._keeping_runs(*map(in_runs, self.inputs))


def has_lost_its_place(node: Node, cursor: Cursor) -> bool:
    """Whether a stage that finds its place by its inputs' lengths now reads them as streams.

    Files are read by position, and so save no state, only once they have been indexed.
    """
    return bool(cursor.count) and cursor.state is None and not node.output.indexed


def replayed(node: Node, run: Run, cursor: Cursor) -> Iterator[Block]:
    afresh = cursor.upstream()
    cursor.track(afresh.states)
    return replaying(node.stream(run, afresh), cursor.count, run.scope)


def read_routed(
    routes: Positions,
    positions: Positions,
    read: Callable[[int, Positions], Iterator[Block]],
    run: Run,
    *,
    wide: bool = False,
) -> Iterator[Block]:
    """Element `i` is that at `positions[i]` of the input `routes[i]`."""
    if (routes[1:] >= routes[:-1]).all():
        yield from _read_runs(routes, positions, read)
        return
    sizer = ReadSizer(run, seconds=WIDE_PART_SECONDS) if wide else ReadSizer(run)
    for part in sizer.parts(np.arange(len(routes))):
        order = np.argsort(routes[part], kind="stable")
        blocks = list(_read_runs(routes[part][order], positions[part][order], read))
        merged = list(join_in_order(blocks, np.argsort(order)))
        sizer.measure(merged)
        while merged:
            yield merged.pop(0)


def join_in_order(blocks: list[Block], order: Positions) -> Iterator[Block]:
    """The elements at `order` among those of all `blocks`, which may be failures."""
    if not any(isinstance(block, Failure) for block in blocks):
        return iter([join(blocks).select(order)])
    rows = as_rows(join(list(map(as_rows, blocks))).select(order))
    return separate_failures(rows.items, rows.keys)


def _read_runs(
    routes: Positions, positions: Positions, read: Callable[[int, Positions], Iterator[Block]]
) -> Iterator[Block]:
    changes = (np.flatnonzero(routes[1:] != routes[:-1]) + 1).tolist()
    for start, stop in itertools.pairwise([0, *changes, len(routes)]):
        yield from read(int(routes[start]), positions[start:stop])


@tagged(
    "operators.combining.Zip",
    f"{NODE} indexed=output.indexed {IN_MEMORY} _names _strict endless=output.endless _in_runs",
)
class Zip(Rekeying, Combination):
    """`names` makes each element a dict; without, it is a tuple."""

    def __init__(self, inputs: Sequence[Node], names: tuple[Any, ...] | None, strict: bool) -> None:
        super().__init__("zip", inputs)
        self._names = names
        self._strict = strict
        if self.output.indexed and not has_prepass(self):
            self.length()

    def length(self) -> int:
        lengths = [node.length() for node in self.inputs]
        if self._strict and len(set(lengths)) > 1:
            raise _unequal(f"their lengths are {', '.join(map(describe_length, lengths))}")
        return min(lengths)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        return self._zip([node.read(positions, run) for node in self.inputs])

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "names": self._names, "strict": self._strict}

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        if is_read_by_position(self):
            return super().stream(run, cursor)
        # Its state is that of each input, whose counts are all its own.
        states = cursor.state if isinstance(cursor.state, tuple) else [None] * len(self.inputs)
        sources = [cursor.upstream(cursor.count, state) for state in states]
        cursor.track(lambda counts: tuple([source.states(counts) for source in sources]))
        streams = [node.stream(run, c) for node, c in zip(self.inputs, sources, strict=True)]
        return self._zip(streams, cursor.count)

    def with_keys_in_runs(self) -> Node:
        return self._keeping_runs(*map(in_runs, self.inputs))

    def _zip(self, streams: list[Iterator[Block]], done: int = 0) -> Iterator[Block]:
        heads: list[Block | None] = [None] * len(streams)
        try:
            while True:
                for i, stream in enumerate(streams):
                    heads[i] = heads[i] or next(stream, None)
                    if heads[i] is None and not self._strict:
                        return
                present = [head for head in heads if head is not None]
                if not present:
                    return
                if len(present) < len(heads):
                    which = heads.index(None)
                    label = self._names[which] if self._names else which
                    raise _unequal(
                        f"input {label} ended after {done:,} elements and others did not"
                    )
                count = min(map(len, present))
                parts, rests = zip(*(head.split(count) for head in present), strict=True)
                heads, done = list(rests), done + count
                yield self._side_by_side([part.opened() for part in parts])
        finally:
            for stream in streams:
                close_iterator(stream)

    def _side_by_side(self, parts: list[Block]) -> Block:
        keys = parts[0].keys
        for part in parts[1:] if self._in_runs else ():
            keys = in_run(
                keys, part.keys - keys
            )  # The difference changes where only one has a gap.
        for part in parts[1:] if self.output.sharded else ():
            keys = np.where(part.keys == FILLER, part.keys, keys)
        for part in parts:
            if isinstance(part, Failure):
                return part.with_keys(keys)
        by_column = [part for part in parts if isinstance(part, Columns) and not part.borrowed]
        if len(by_column) == len(parts):
            structure = self._names, tuple(part.structure for part in by_column)
            return Columns(structure, [c for part in by_column for c in part.columns], keys)
        columns = [part.rows() for part in parts]
        return Rows(
            _native.assemble((self._names, (None,) * len(parts)), columns, len(keys), False), keys
        )


def _unequal(detail: str) -> DataError:
    return DataError(
        f"zip expected inputs of one length, but {detail}. "
        "To stop at the shortest, pass strict=False."
    )
