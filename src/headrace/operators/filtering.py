"""`filter` and `skip_errors`: the stages that drop elements."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from headrace.core.arguments import stage_name, type_name, whole_number
from headrace.core.blocks import Block, Failure
from headrace.core.errors import PipelineError
from headrace.core.keys import Positions
from headrace.core.node import Node, Stage
from headrace.core.passes import HiddenPass, refuse_unpinned
from headrace.core.run import Run
from headrace.operators.calling import RowWise, Step, call_stacked
from headrace.operators.mapping import Map
from headrace.operators.selecting import Enumerate


class Filter(RowWise):
    one_to_one = False

    def __init__(self, parent: Node, fn: Callable[[Any], Any], *, batched: bool) -> None:
        super().__init__(stage_name("filter", fn), parent)
        self.indexed = False
        self._fn = fn
        self.step = None if batched else Step(self.name, fn, is_filter=True)

    def apply_block(self, block: Block, run: Run) -> Iterator[Block]:
        return self.apply_steps(block, run) if self.step else self._by_mask(block)

    def _by_mask(self, block: Block) -> Iterator[Block]:
        for part, result in call_stacked(self.name, self._fn, block):
            if isinstance(part, Failure):
                yield part
                continue
            mask = np.asarray(result)
            if mask.dtype != bool or mask.shape != (len(part),):
                raise PipelineError(
                    f"{self.name} is batched and got {len(part)} rows, so it should return a bool "
                    f"mask of shape ({len(part)},), but it returned {mask.dtype} of shape "
                    f"{mask.shape}. Compare a whole column, as in rows['label'][:, 0] > 0."
                )
            kept = mask.nonzero()[0]
            if len(kept):
                yield part if len(kept) == len(part) else part.select(kept)


class IndexedFilter(Stage):
    """A filter that a hidden pass evaluates once, leaving the positions that passed."""

    hidden: HiddenPass[Positions]

    def __init__(self, parent: Node, fn: Callable[[Any], Any], *, batched: bool) -> None:
        super().__init__(stage_name("filter", fn), parent)
        if not parent.indexed or parent.endless:
            raise ValueError(
                f"filter(indexed=True) expected an Indexed with an end, but {parent.name} gives "
                f"{'endless data' if parent.endless else 'a stream'}. Filter before that stage, or "
                "write .filter(fn).cache()."
            )
        refuse_unpinned(parent, "filter(indexed=True)")
        self.in_memory = parent.in_memory
        passed = Filter(Enumerate(parent), lambda pair: fn(pair[1]), batched=batched)
        passed.rename(self.name)
        positions = Map(passed, operator.itemgetter(0), batched=batched)
        self.hidden = HiddenPass(f"Evaluating {self.name}", positions, _collect_positions)

    def length(self) -> int:
        return len(self.hidden.result())

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        return self.parent.read(self.hidden.result()[positions], run)


def _collect_positions(blocks: Iterator[Block]) -> Positions:
    parts = [np.array(block.rows(), np.int64) for block in blocks]
    return np.concatenate([np.empty(0, np.int64), *parts])


class SkipErrors(Stage):
    order_free = True

    def __init__(self, parent: Node, limit: int, types: Any) -> None:
        super().__init__("skip_errors", parent)
        self.indexed = False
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

    def stream(self, run: Run) -> Iterator[Block]:
        skipped = 0
        for block in self.parent.stream(run.wanting(1)):
            if isinstance(block, Failure) and issubclass(block.kind, self._types):
                if skipped < self._limit:
                    skipped += 1
                    run.scope.skipped += 1
                    continue
                block.error.add_note(f"skip_errors had reached its limit of {self._limit}.")
            yield block
