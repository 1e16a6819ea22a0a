"""`transform`: a user's own function from iterator to iterator."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from headrace.data.blocks import Block
from headrace.graph.context.run import Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.live import Live, read_lives
from headrace.graph.node import Node, Stage
from headrace.graph.state.columns import States
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.own_state import has_own_state
from headrace.operators.calls.seeding import Seeded
from headrace.operators.sources import generated
from headrace.support.arguments import stage_name
from headrace.support.tags import STAGE, tagged


@tagged("operators.transform.Transform", f"{STAGE} _fn _seed _upstream_stages")
class Transform(Seeded, Stage):
    """Like a generator, it is a source of keys, and is over once it has raised."""

    reads_again = True

    def __init__(
        self, parent: Node, fn: Callable[[Iterator[Any]], Any], seed: int | None = None
    ) -> None:
        super().__init__(stage_name("transform", fn), parent)
        self.indexed = False
        self.endless = False
        self.hides_filler = self.name if self.padded else None
        self._fn = fn
        self._take_seed(seed, "transform")

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        return read_lives(self.task(None, run, cursor), run)

    def task(self, split: None, run: Run, cursor: Cursor) -> Iterator[Live]:
        """If the iterator has its own state, the state is that and then the input's state."""
        elements = _Elements(self.parent, run.wanting(1), cursor.upstream())

        def start() -> Any:
            if self._seed is None:
                return self._fn(elements)
            draws = self._draws(run)
            elements.while_reading = draws.seeder.paused
            return draws.iterator(lambda: self._fn(elements), run)

        def resume(live: Live) -> None:
            stateful = has_own_state(live.iterator)
            if stateful and isinstance(cursor.state, tuple):
                elements.restart(cursor.upstream(*cursor.state[2:]))
            elif not stateful:
                elements.keep_no_log()
            live.resume(cursor, self.name, run.scope, lambda: elements.count)
            if stateful and (snapshots := cursor.trail) is not None:
                cursor.follow(lambda counts: _with_input(snapshots(counts), elements.cursor))

        try:
            yield from generated(self.name, start, run, resume)
        finally:
            close_iterator(elements.blocks)


def _with_input(snapshots: States, source: Cursor) -> States:
    return *snapshots[:2], *source.places(snapshots[2])


class _Elements:
    """Not a generator, so that a function which catches an element's error can go on after it."""

    while_reading: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    """Earlier stages may run here or elsewhere, so they must not use up a seeded call's draws."""

    def __init__(self, node: Node, run: Run, cursor: Cursor) -> None:
        self._node = node
        self._run = run
        self._forgets = False
        self.blocks: Iterator[Block] | None = None
        self.restart(cursor)

    def restart(self, cursor: Cursor) -> None:
        close_iterator(self.blocks)
        self.blocks, self.cursor, self._read = None, cursor, cursor.count
        self._rows: list[Any] = []

    def keep_no_log(self) -> None:
        if self.blocks is None:
            self.cursor = START
        self._forgets = self.cursor.kept

    @property
    def count(self) -> int:
        return self._read - len(self._rows)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if not self._rows:
            with self.while_reading():
                self.blocks = self.blocks or self._node.stream(self._run, self.cursor)
                block = next(self.blocks)
            self._read += len(block)
            if self._forgets:
                self.cursor.state_at(self._read)
            self._rows = block.rows()
            self._rows.reverse()
        return self._rows.pop()
