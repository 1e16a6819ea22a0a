"""The seeded forms of the stages whose plain forms have short cuts that a seed rules out.

Those call their functions from native code, in bulk, or on several threads. A stage with no short
cut needs no second form, and derives from `Seeded` itself.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from headrace.data.blocks import Block, Failure, Rows
from headrace.data.keys import Positions, source_keys
from headrace.graph.access import ElementWise
from headrace.graph.context.global_generators import no_threads
from headrace.graph.context.pacing import Paced
from headrace.graph.context.run import Run
from headrace.graph.live import LiveIterator
from headrace.graph.node import Node, Recipe
from headrace.graph.prepass import PrePass
from headrace.graph.state.cursor import Cursor
from headrace.operators.calls.calling import Note, one_by_one
from headrace.operators.calls.policy import CallPolicy, RetryOn
from headrace.operators.calls.seeding import Seeded
from headrace.operators.expand import ExpandByFunction, Parts
from headrace.operators.filtering import Filter, IndexedFilter
from headrace.operators.sources import Generate, Items
from headrace.support.arguments import is_async, stage_name, whole_number
from headrace.support.tags import IN_MEMORY, STAGE, tagged


@tagged("operators.seeding.SeededMap", f"{STAGE} _fn _retries _seed _upstream_stages")
class SeededMap(Paced, Seeded, ElementWise):
    def __init__(
        self,
        parent: Node,
        fn: Callable[[Any], Any],
        seed: int,
        *,
        batched: bool = False,
        concurrency: int = 1,
        retries: int = 0,
        timeout: float | None = None,
        rate: float | None = None,
        retry_on: RetryOn | None = None,
    ) -> None:
        super().__init__(stage_name("map", fn, allow_async=True), parent)
        if is_async(fn) or timeout is not None:
            raise ValueError(no_threads(self.name, "async functions and timeouts need a thread"))
        if whole_number(concurrency, "map's concurrency", 1) > 1:
            raise ValueError(no_threads(self.name, f"it has concurrency={concurrency}"))
        _refuse_batched(self.name, batched, "Put it after batch, without batched=True.")
        self._fn = fn
        self._policy = policy = CallPolicy.checked(self.name, fn, retries, rate, retry_on)
        self._retries = policy.retries if policy else 0
        self.pace = policy.pace if policy else None
        self._take_seed(seed, "map")

    def rename(self, name: str) -> None:
        """For a stage that works inside another, and should be reported as that one."""
        self.name = name

    def apply_block(self, block: Block, run: Run) -> Iterator[Block]:
        if self.pace is None or self.pace.rate is None:
            return self._call_rows(self._fn, block, run, self._policy)
        rows = one_by_one(block)
        return (made for row in rows for made in self._call_rows(self._fn, row, run, self._policy))


@tagged("operators.seeding.SeededFilter", f"{STAGE} _fn step _seed _upstream_stages")
class SeededFilter(Seeded, Filter):
    def __init__(self, parent: Node, fn: Callable[[Any], Any], seed: int, *, batched: bool) -> None:
        super().__init__(parent, fn, batched=False)
        _refuse_batched(self.name, batched, "Leave out batched=True.")
        self.step, self.traits = None, self.traits._replace(calls_by_row=False)
        self._take_seed(seed, "filter")

    def apply_block(self, block: Block, run: Run) -> Iterator[Block]:
        return self.thin(block, run, lambda _: None)

    def thin(self, block: Block, run: Run, note: Note) -> Iterator[Block]:
        done = 0
        for part in self._call_rows(lambda row: (row, bool(self._fn(row))), block, run):
            first, done = done, done + len(part)
            if isinstance(part, Failure):
                note(np.array([first]))
                yield part
                continue
            pairs = part.rows()
            kept = np.flatnonzero([passed for _, passed in pairs])
            if len(kept):
                note(kept + first)
                yield Rows([row for row, passed in pairs if passed], part.keys[kept])


@tagged("operators.seeding.SeededIndexedFilter", f"{STAGE} {IN_MEMORY} hidden=prepass _seed")
class SeededIndexedFilter(IndexedFilter):
    """It is evaluated once, so its choice is the same in every epoch, as that of `split` is."""

    def __init__(self, parent: Node, fn: Callable[[Any], Any], seed: int, *, batched: bool) -> None:
        super().__init__(parent, fn, batched=False)
        _refuse_batched(self.name, batched, "Leave out batched=True.")
        self._seed = whole_number(seed, "filter's seed")
        verdicts = SeededMap(parent, functools.partial(_passes, fn), seed)
        verdicts.rename(self.name)
        self.prepass = PrePass(self.prepass.title, verdicts, _positions_passed)

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"seed": self._seed}


def _passes(fn: Callable[[Any], Any], element: Any) -> bool:
    return bool(fn(element))


def _positions_passed(blocks: Iterator[Block]) -> Positions:
    parts = [np.array(block.rows(), bool) for block in blocks]
    return np.flatnonzero(np.concatenate([np.empty(0, bool), *parts]))


@tagged("operators.seeding.SeededItems")
class SeededItems(Seeded, Items):
    def __init__(self, name: str, items: Any, seed: int) -> None:
        super().__init__(name, items)
        self.output = self.output._replace(in_memory=False)
        self._take_seed(seed, "hr.source")

    def made_from(self) -> object:
        return super().made_from(), self._seed

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        indices = Rows(positions.tolist(), source_keys(positions))
        many = getattr(type(self._items), "__getitems__", None) is not None
        return self._call_rows(self._one_of_many if many else self._items.__getitem__, indices, run)

    def _one_of_many(self, index: int) -> Any:
        [row] = self._items.__getitems__([index])
        return row


@tagged(
    "operators.seeding.SeededStream",
    "name inputs _make _seed _upstream_stages random_stages=output.random_stages "
    "unpinned=output.epoch_dependent",
)
class SeededStream(Seeded, Generate):
    def __init__(self, name: str, make: Callable[[], Any], seed: int, operator: str) -> None:
        super().__init__(name, make)
        _refuse_async(name, inspect.isasyncgenfunction(make))
        self._take_seed(seed, operator)

    @classmethod
    def over(cls, name: str, iterable: Any, seed: int) -> SeededStream:
        _refuse_async(name, hasattr(iterable, "__aiter__"))
        make = tagged("SeededStream.__init__.<locals>.<lambda>")(lambda: iterable)
        return cls(name, make, seed, "hr.source").of(iterable)

    def iterate(self, split: None, run: Run, cursor: Cursor) -> Iterator[LiveIterator]:
        plain = copy.copy(self)
        plain._make = lambda: self._draws(run).iterator(self._make, run)
        return Generate.iterate(plain, split, run, cursor)


@tagged(
    "operators.seeding.SeededExpand",
    f"{STAGE} _open_inner _cycle run_length _seed _upstream_stages _in_runs",
)
class SeededExpand(Seeded, ExpandByFunction):
    def __init__(
        self,
        operator: str,
        parent: Node,
        fn: Callable[[Any], Any],
        cycle: int | None,
        run: int,
        seed: int,
    ) -> None:
        super().__init__(operator, parent, fn, cycle, run)
        _refuse_async(self.name, inspect.isasyncgenfunction(fn))
        self._take_seed(seed, operator)

    def inner(self, element: Any, key: int, run: Run, cursor: Cursor) -> Parts:
        draws = self._draws(run).of_key(key)

        def open_inner(element: Any) -> Any:
            inner = self._open_inner(element)
            # A dataset's stages have their own seeds, and a sequence has nothing left to draw.
            if isinstance(inner, Recipe) or type(inner) in (list, tuple, range, np.ndarray):
                return inner
            return draws.steps(draws.opened(inner, run))

        plain = copy.copy(self)
        plain._open_inner = lambda element: draws.start(lambda: open_inner(element))
        return ExpandByFunction.inner(plain, element, key, run, cursor)


def _refuse_batched(stage: str, batched: bool, fix: str) -> None:
    if batched:
        raise ValueError(
            f"{stage} has a seed, which is set for each element, but batched=True gives it any "
            f"number at once. {fix}"
        )


def _refuse_async(stage: str, needs_thread: bool) -> None:
    if needs_thread:
        raise ValueError(no_threads(stage, "an async iterable needs a thread"))
