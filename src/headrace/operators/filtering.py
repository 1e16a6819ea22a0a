"""`filter` and `skip_errors`: the stages that drop elements."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from headrace.data.blocks import Block, Failure
from headrace.data.keys import Positions
from headrace.graph.access import IndexedStage, Stateful
from headrace.graph.context import skips
from headrace.graph.context.run import Run
from headrace.graph.node import Node, watch
from headrace.graph.prepass import NeedsPrePass, PrePass, refuse_epoch_dependent
from headrace.graph.state.columns import uniform
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.logs import Marks
from headrace.graph.state.records import State, States, as_record, by_column
from headrace.graph.state.rereading import FailedBefore, failing_again
from headrace.graph.traits import Role, Traits
from headrace.operators.calls.calling import Note, RowWise, Step, call_stacked
from headrace.operators.calls.skipped import report_skipped
from headrace.operators.checks.recounting import Recount
from headrace.operators.mapping import Map
from headrace.operators.selecting import Enumerate
from headrace.support.arguments import stage_name, type_name, whole_number
from headrace.support.errors import PipelineError
from headrace.support.tags import IN_MEMORY, STAGE, tagged


@tagged("operators.filtering.Filter", f"{STAGE} _fn step")
class Filter(Stateful, RowWise):
    traits = Traits(Role.FILTER, order_free=True, streams_only=True, calls_by_row=True)

    def __init__(self, parent: Node, fn: Callable[[Any], Any], *, batched: bool) -> None:
        super().__init__(stage_name("filter", fn), parent)
        self._fn = fn
        self.step = None if batched else Step(self.name, fn, is_filter=True)
        if batched:
            self.traits = self.traits._replace(calls_by_row=False)

    def apply_block(self, block: Block, run: Run) -> Iterator[Block]:
        return self.apply_steps(block, run) if self.step else self._by_mask(block, lambda _: None)

    def thin(self, block: Block, run: Run, note: Note) -> Iterator[Block]:
        return self.apply_steps(block, run, note) if self.step else self._by_mask(block, note)

    def _by_mask(self, block: Block, note: Note) -> Iterator[Block]:
        done = 0
        for part, result in call_stacked(self.name, self._fn, block):
            first, done = done, done + len(part)
            if isinstance(part, Failure):
                note(np.array([first]))
                yield part
                continue
            mask = np.asarray(result)
            if mask.dtype.kind != "b" or mask.shape != (len(part),):
                raise PipelineError(
                    f"{self.name} is batched and got {len(part)} rows, so it should return a bool "
                    f"mask of shape ({len(part)},), but it returned {mask.dtype} of shape "
                    f"{mask.shape}. Compare a whole column, as in rows['label'][:, 0] > 0."
                )
            kept = mask.nonzero()[0]
            if len(kept):
                note(kept + first)
                yield part if len(kept) == len(part) else part.select(kept)


@tagged("operators.filtering.IndexedFilter", f"{STAGE} {IN_MEMORY} hidden=prepass")
class IndexedFilter(NeedsPrePass, IndexedStage):
    """A filter that a pre-pass evaluates once, leaving the positions that passed."""

    traits = Traits(Role.FILTER, only_chooses=True)
    prepass: PrePass[Positions]

    def __init__(self, parent: Node, fn: Callable[[Any], Any], *, batched: bool) -> None:
        super().__init__(stage_name("filter", fn), parent)
        if not parent.output.indexed or parent.output.endless:
            raise ValueError(
                f"filter(indexed=True) expected an Indexed with an end, but {parent.name} gives "
                f"{'endless data' if parent.output.endless else 'a stream'}. Filter before that "
                "stage, or write .filter(fn).cache()."
            )
        refuse_epoch_dependent(parent, "filter(indexed=True)")
        of_pair = tagged("IndexedFilter.__init__.<locals>.<lambda>")(lambda pair: fn(pair[1]))
        passed = Filter(Enumerate(parent), of_pair, batched=batched)
        passed.rename(self.name)
        positions = Map(passed, operator.itemgetter(0), batched=batched)
        self.prepass = PrePass(f"Evaluating {self.name}", positions, _collect_positions)
        watch(self, Recount(self.name, parent, [self.prepass.forget]))

    def arguments(self) -> dict[str, Any]:
        return {"indexed": True}

    def length(self) -> int:
        return len(self.prepass.result())

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        return self.parent.read(self.prepass.result()[positions], run)


def _collect_positions(blocks: Iterator[Block]) -> Positions:
    parts = [np.array(block.rows(), np.int64) for block in blocks]
    return np.concatenate([np.empty(0, np.int64), *parts])


class SkipErrorsState(NamedTuple):
    input_count: int = 0
    input_state: State = None
    skipped: int = 0
    labelled_count: int = 0
    label: str = ""
    """If a later stage may read the input again, these two tell `skips.still_ahead` its count."""


@tagged("operators.filtering.SkipErrors", f"{STAGE} _limit _types")
class SkipErrors(Stateful):
    traits = Traits(Role.SKIP_ERRORS, only_chooses=True, order_free=True)

    def __init__(self, parent: Node, limit: int, types: Any) -> None:
        super().__init__("skip_errors", parent)
        self._limit = whole_number(limit, "skip_errors' limit", 0)
        self._types = tuple(types) if isinstance(types, tuple | list) else (types,)
        for kind in self._types:
            if not (isinstance(kind, type) and issubclass(kind, Exception)):
                raise TypeError(
                    "skip_errors expected a subclass of Exception, or a tuple of them, as types, "
                    f"but got {kind.__name__ if isinstance(kind, type) else type_name(kind)}."
                )

    def demand(self, count: int) -> int:
        return count

    def most_read(self, count: int) -> None:
        return None

    def arguments(self) -> dict[str, Any]:
        return {"limit": self._limit, "types": [kind.__name__ for kind in self._types]}

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        blocks, source = self.open_input(run.wanting(1), cursor)
        skipped = as_record(SkipErrorsState, cursor.state).skipped
        marks, given = Marks(cursor.count, (skipped,)), cursor.count
        of_job = run.scope.skips
        label = skips.label(self.number, run.epoch) if self.number in of_job.stages else None

        def states(counts: Positions) -> States:
            [before] = marks.numbers(counts)
            fields = source.as_input(counts + before) | {"skipped": uniform(before)}
            if label:
                fields |= {"labelled_count": fields["input_count"], "label": label}
            return by_column(SkipErrorsState, **fields)

        cursor.track(states)
        own = (self.number, run.epoch)
        known = [(s.position, s.key) for s in of_job.known if (s.stage, s.epoch) == own]
        types = *self._types, FailedBefore
        for block in failing_again(blocks, source.count, known):
            if isinstance(block, Failure) and issubclass(block.kind, types):
                if skipped < self._limit:
                    if label:
                        where = self.number, run.epoch, given + skipped, int(block.keys[0])
                        of_job.new.append(skips.Skip(*where))
                    skipped += 1
                    run.scope.skipped += 1
                    if block.kind is not FailedBefore:
                        report_skipped(block, run.scope.tally)
                    if cursor.tracked:
                        marks.note(given + 1, (skipped,))
                    continue
                block.error.add_note(f"skip_errors had reached its limit of {self._limit}.")
            given += len(block)
            yield block
