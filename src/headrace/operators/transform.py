"""`transform`: a user's own function from iterator to iterator."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast

from headrace.data.blocks import Block, Failure
from headrace.data.keys import Positions
from headrace.graph.access import Generating
from headrace.graph.context.run import Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.live import LiveIterator
from headrace.graph.node import Node, Stage
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.own_state import IteratorState, has_own_state
from headrace.graph.state.records import States, as_record, by_column
from headrace.graph.traits import Traits
from headrace.operators.calls.iterating import generated
from headrace.operators.calls.seeding import Seeded
from headrace.support.arguments import stage_name
from headrace.support.tags import STAGE, tagged


@tagged("operators.transform.Transform", f"{STAGE} _fn _seed _upstream_stages")
class Transform(Seeded, Generating, Stage):
    """Like a generator, it is a source of keys, and is over once it has raised."""

    traits = Traits(reads_again=True)

    def __init__(
        self,
        parent: Node,
        fn: Callable[[Iterator[Any]], Any],
        seed: int | None = None,
        name: str = "",
    ) -> None:
        super().__init__(name or stage_name("transform", fn), parent)
        hides_filler = self.name if self.output.padded else None
        self.output = self.output._replace(endless=False, hides_filler=hides_filler)
        self._fn = fn
        self._take_seed(seed, "transform")

    def iterate(self, split: None, run: Run, cursor: Cursor) -> Iterator[Block | LiveIterator]:
        elements = Elements(self.parent, run.wanting(1), cursor.upstream())

        def start() -> Any:
            if self._seed is None:
                return self._fn(elements)
            draws = self._draws(run)
            elements.while_reading = draws.seeder.paused
            return draws.iterator(lambda: self._fn(elements), run)

        def resume(live: LiveIterator) -> None:
            stateful = has_own_state(live.iterator)
            if stateful and isinstance(cursor.state, tuple):
                saved = as_record(IteratorState, cursor.state)
                elements.restart(cursor.upstream(saved.input_count, saved.input_state))
            elif not stateful:
                elements.keep_no_log()
            live.resume(cursor, self.name, run.scope, lambda: elements.count)
            if stateful and (snapshots := cursor.tracker) is not None:
                cursor.track(lambda counts: _with_input(snapshots(counts), elements.cursor))

        try:
            yield from generated(self.name, start, run, resume)
        finally:
            close_iterator(elements.blocks)


def _with_input(snapshots: States, source: Cursor) -> States:
    saved = as_record(IteratorState, snapshots)
    inputs = source.as_input(cast(Positions, saved.input_count))
    return by_column(IteratorState, taken_at=saved.taken_at, own=saved.own, **inputs)


class Elements:
    """Not a generator, so that a function which catches an element's error can go on after it."""

    while_reading: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    """Earlier stages may run here or elsewhere, so they must not use up a seeded call's draws."""

    def __init__(self, node: Node, run: Run, cursor: Cursor) -> None:
        self._node = node
        self._run = run
        self._forgets = False
        self.blocks: Iterator[Block] | None = None
        self.failure: Failure | None = None
        """That of the element whose error it has just raised. An error that ends it has none."""

        self.restart(cursor)

    def restart(self, cursor: Cursor) -> None:
        close_iterator(self.blocks)
        self.blocks, self.cursor, self._read = None, cursor, cursor.count
        self._rows: list[Any] = []

    def keep_no_log(self) -> None:
        if self.blocks is None:
            self.cursor = START
        self._forgets = self.cursor.tracked

    @property
    def count(self) -> int:
        return self._read - len(self._rows)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if not self._rows:
            self.failure = None
            with self.while_reading():
                self.blocks = self.blocks or self._node.stream(self._run, self.cursor)
                block = next(self.blocks).opened()
            self._read += len(block)
            if self._forgets:
                self.cursor.state_at(self._read)
            self.failure = block if isinstance(block, Failure) else None
            self._rows = block.rows()
            self._rows.reverse()
        return self._rows.pop()
