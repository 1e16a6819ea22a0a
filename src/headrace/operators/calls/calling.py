"""The ways to call a user's function on a block: row by row, or on stacked rows."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from headrace.data import trees
from headrace.data.blocks import Block, Columns, Failure, Rows
from headrace.data.keys import Positions
from headrace.data.results import detach, detached_object
from headrace.data.stacking import collate, stack_block
from headrace.graph.access import ElementWise, open_input
from headrace.graph.context.run import BLOCK_SECONDS, Run
from headrace.graph.context.scope import IDLE
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.logs import StateLog
from headrace.graph.state.records import InputState, States, by_column, input_of
from headrace.support import _native
from headrace.support.errors import PipelineError
from headrace.support.fixed_cost import FixedCost
from headrace.support.tags import tagged

Note = Callable[[Positions], None]
"""Is told which rows of the input a block was made from, before the block is given."""


@tagged("operators.calling.Step", "stage fn is_filter number")
class Step(NamedTuple):
    stage: str
    fn: Callable[[Any], Any]
    is_filter: bool = False
    number: int = IDLE


class RowWise(ElementWise):
    """A stage that can be a `step`. Neighbours that are take each row through together."""

    step: Step | None = None

    def rename(self, name: str) -> None:
        """For a stage that works inside another, and should be reported as that one."""
        self.name = name
        self.step = self.step and self.step._replace(stage=name)

    def fused(self) -> list[ElementWise]:
        stages: list[ElementWise] = [self]
        while self.step and isinstance(parent := stages[0].parent, RowWise) and parent.step:
            stages.insert(0, parent)
        return stages

    def apply_steps(self, block: Block, run: Run, note: Note | None = None) -> Iterator[Block]:
        steps = [
            Step(*stage.step[:3], stage.number)
            for stage in self.fused()
            if isinstance(stage, RowWise) and stage.step
        ]
        return call_steps(steps, block, run, note)

    def read_split(self, split: Any, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        """A filter's state is its input's position. Those fused after it have read 0 inputs."""
        stages = self.fused()
        filters = sum(not stage.traits.one_to_one for stage in stages)
        if not filters:
            return super().read_split(split, run, cursor)
        position = cursor.position
        for _ in range(filters):
            position = input_of(position.state)
        blocks, source = open_input(stages[0].parent, split, run.wanting(1), cursor, position)
        if not cursor.tracked:
            return self.apply(blocks, run)
        inputs_read = StateLog(cursor.count, np.array([source.count]))

        def states(counts: Positions) -> States:
            inputs = cast(Positions, inputs_read.states(counts))
            layers = by_column(InputState, **source.as_input(inputs))
            for _ in range(filters - 1):
                layers = by_column(InputState, input_count=0, input_state=layers)
            return layers

        cursor.track(states)
        return self._logging(blocks, run, source.count, inputs_read)

    def _logging(
        self, blocks: Iterator[Block], run: Run, read: int, log: StateLog
    ) -> Iterator[Block]:
        def note(rows: Positions) -> None:
            log.add(len(rows), rows + (read + 1))

        for block in blocks:
            block, length = block.opened(), len(block)
            if isinstance(block, Failure):
                note(np.zeros(1, np.int64))
                yield block
            else:
                yield from self.thin(block, run, note)
            read += length

    def thin(self, block: Block, run: Run, note: Note) -> Iterator[Block]:
        return self.apply_steps(block, run, note)


def call_rows(stage: str, fn: Callable[[Any], Any], block: Block, run: Run) -> Iterator[Block]:
    return call_steps([Step(stage, fn)], block, run)


def one_by_one(block: Block) -> Iterator[Block]:
    """For a stage with a rate, where a finished element must not wait for the next call's turn."""
    return (block.select(slice(i, i + 1)) for i in range(len(block)))


def with_seeds(block: Block, salt: int) -> Rows:
    """Uses up `block`, and gives each row in a pair with the hash of its key."""
    rows = block.rows()
    pairs = list(zip(rows, _native.mix_each(salt, block.keys).tolist(), strict=True))
    rows.clear()
    return Rows(pairs, block.keys)


def call_steps(
    steps: list[Step], block: Block, run: Run, note: Note | None = None
) -> Iterator[Block]:
    calls = [step[1:] for step in steps]
    meter = None if steps[0].number == IDLE or len(steps) == 1 else run.scope.meter
    tracer = run.scope.tracer
    only_filters = all(step.is_filter for step in steps)
    due, group = 0, 1
    if run.given is not None and not any(step.is_filter for step in steps):
        # A block that ends within a batch brings that batch no sooner.
        due, group = min(-run.given % run.want, len(block)), min(run.want, len(block) + 1)
    limits = run.block_bytes, BLOCK_SECONDS, due, group
    columns: list[Any]
    if isinstance(block, Columns):
        structure, columns, copy = block.structure, block.columns, block.borrowed
    else:
        structure, columns, copy = None, [block.rows()], False
    keeps_columns = only_filters and isinstance(block, Columns) and not copy
    keys, start = block.keys, 0
    while start < len(keys):
        stop = len(keys)
        if tracer is not None:
            stop, key = start + 1, int(keys[start])
            calls = [(functools.partial(_traced, tracer, s, key), *s[2:]) for s in steps]
        results, kept, start, fault = _native.call_each(
            calls,
            structure,
            columns,
            copy,
            start,
            stop,
            *limits,
            meter,
            detached_object,
            not keeps_columns,
        )
        if results and note is not None:
            note(kept)
        if results and keeps_columns:
            yield block.select(kept)  # still columns, for what comes next
        elif results:
            if start == len(keys):  # an array with no other owner is sent without a copy
                (block.columns if isinstance(block, Columns) else block.rows()).clear()
            yield Rows(results, keys[kept])
        if fault is not None:
            stage, error = steps[fault[0]].stage, fault[1]
            if not isinstance(error, Exception):
                error.close()
                raise PipelineError(
                    f"{stage} returned a coroutine, but is not itself async. Pass the async "
                    "function, or functools.partial of it, to map in place of a lambda."
                )
            if note is not None:
                note(np.array([start]))
            yield Failure.at(stage, int(keys[start]), error)
            start += 1


def _traced(tracer: Callable[[str, int], None], step: Step, key: int, row: Any) -> Any:
    tracer(step.stage, key)
    return step.fn(row)


def call_stacked(stage: str, fn: Callable[[Any], Any], block: Block) -> Iterator[tuple[Block, Any]]:
    """Parts of `block`, each with `fn` of its stacked rows. A part that failed is a `Failure`.

    Where blocks end is arbitrary and must not show in the output. So a block is halved when its
    rows are too unlike to stack or `fn` raises, until the single rows at fault are found.
    """
    stacked = stack_block(block)
    try:
        if stacked is not None:
            outcome = block, _call_on_columns(fn, stacked, is_fresh=isinstance(block, Rows))
        elif (rows := _alike_rows(block)) is not None:
            outcome = block, detach([fn(collate(rows))])[0]
        else:
            outcome = None
    except Exception as error:
        outcome = (Failure.at(stage, int(block.keys[0]), error), None) if len(block) == 1 else None
    if outcome is not None:
        yield outcome
    else:
        half = len(block) // 2
        yield from call_stacked(stage, fn, block.select(slice(half)))
        yield from call_stacked(stage, fn, block.select(slice(half, None)))


def _call_on_columns(fn: Callable[[Any], Any], stacked: Columns, *, is_fresh: bool) -> Any:
    """`fn` may edit its input and then fail, so it gets no array that the halves come from."""
    arrays: list[Any] = stacked.columns
    columns = [
        each.copy() if stacked.borrowed or (each.flags.writeable and not is_fresh) else each
        for each in arrays
    ]
    return detach([fn(trees.unflatten(stacked.structure, columns))], columns)[0]


def _alike_rows(block: Block) -> list[Any] | None:
    """The rows, if stacking them promotes no leaf beyond the dtype that it has on its own."""
    rows = block.rows()
    kinds = {tuple(map(_kind, trees.flatten(row)[0])) for row in rows}
    return rows if len(kinds) == 1 else None


def _kind(leaf: Any) -> object:
    if isinstance(leaf, list):
        return frozenset(map(_kind, leaf))
    return type(leaf), getattr(leaf, "dtype", None)


class ReadSizer:
    """Cuts positions into parts for reads that cannot stop midway, by how the last part went.

    With a `fixed_cost`, which outlives one read, parts stay large enough to be worth that cost.
    """

    GROWTH = 8
    """The length of the first part, and the most times longer that a part is than the last."""

    def __init__(
        self, run: Run, fixed_cost: FixedCost | None = None, seconds: float = BLOCK_SECONDS
    ) -> None:
        self._run = run
        self._seconds = seconds
        self._fixed_cost = fixed_cost
        self._count = self.GROWTH

    def parts(self, positions: Positions) -> Iterator[Positions]:
        start = 0
        while start < len(positions):
            least = self._fixed_cost.least_rows(self._run.block_bytes) if self._fixed_cost else 1
            part = positions[start : start + self._run.whole_wants(max(least, self._count))]
            self._started, self._length = time.perf_counter(), len(part)
            yield part
            start += len(part)

    def measured(self, block: Block) -> Block:
        self.measure([block])
        return block

    def measure(self, blocks: list[Block]) -> None:
        nbytes = sum(block.nbytes() for block in blocks)
        seconds = time.perf_counter() - self._started
        room = min(
            self.GROWTH, self._seconds / max(seconds, 1e-9), self._run.block_bytes / (nbytes + 1)
        )
        self._count = max(1, int(self._length * room))
        if self._fixed_cost is not None:
            self._fixed_cost.record(self._length, seconds, nbytes)
