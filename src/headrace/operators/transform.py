"""`transform`: a user's own function from iterator to iterator."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from headrace.core.arguments import stage_name
from headrace.core.blocks import Block
from headrace.core.live import Live, read_lives
from headrace.core.node import Node, Stage
from headrace.core.run import Run
from headrace.core.scope import close_iterator
from headrace.operators.sources import generated


class Transform(Stage):
    """Like a generator, it is a source of keys, and is over once it has raised."""

    def __init__(self, parent: Node, fn: Callable[[Iterator[Any]], Any]) -> None:
        super().__init__(stage_name("transform", fn), parent)
        self.indexed = False
        self.endless = False
        self._fn = fn

    def stream(self, run: Run) -> Iterator[Block]:
        return read_lives(self.task(None, run), run)

    def task(self, unit: None, run: Run) -> Iterator[Live]:
        blocks = self.parent.stream(run.wanting(1))
        try:
            yield from generated(self.name, lambda: self._fn(_Elements(blocks)), run)
        finally:
            close_iterator(blocks)


class _Elements:
    """Not a generator, so that a function which catches an element's error can go on after it."""

    def __init__(self, blocks: Iterator[Block]) -> None:
        self._blocks = blocks
        self._rows: list[Any] = []

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if not self._rows:
            self._rows = next(self._blocks).rows()
            self._rows.reverse()
        return self._rows.pop()
