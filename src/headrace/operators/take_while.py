"""`take_while`: the elements before the first for which a function is false."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from headrace.data.blocks import Block, Failure
from headrace.graph.access import Stateful
from headrace.graph.context.run import BLOCK_SECONDS, Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.node import Node
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.records import InputState, by_column
from headrace.graph.traits import Role, Traits
from headrace.operators.adjacency import keeping_keys
from headrace.operators.calls.seeding import Seeded
from headrace.support.arguments import stage_name
from headrace.support.tags import STAGE, tagged


@tagged("operators.take_while.TakeWhile", f"{STAGE} _fn _seed _upstream_stages")
class TakeWhile(Seeded, Stateful):
    """It is serial, so the function sees the elements in order, and none beyond the end."""

    traits = Traits(Role.TAKE_WHILE, only_chooses=True)

    def __init__(self, parent: Node, fn: Callable[[Any], Any], seed: int | None) -> None:
        super().__init__(stage_name("take_while", fn), parent)
        self.output = self.output._replace(endless=False)
        self._fn = fn
        self._take_seed(seed, "take_while")

    def demand(self, count: int) -> int:
        return count

    def with_keys_in_runs(self) -> Node:
        return keeping_keys(self)

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        """A failure takes its element's place, so its count is always that of its input."""
        blocks, source = self.open_input(run.wanting(1), cursor)
        cursor.track(lambda counts: by_column(InputState, **source.as_input(counts)))
        holds = self._keyed(self._fn, run)
        try:
            for block in blocks:
                for part in self._tested(block.opened(), holds):
                    if part is None:
                        return
                    yield part
        finally:
            close_iterator(blocks)

    def _tested(self, block: Block, holds: Callable[[Any, int], Any]) -> Iterator[Block | None]:
        """The parts of a block, with None at the end of the data."""
        if isinstance(block, Failure):
            yield block
            return
        start, due = 0, time.perf_counter() + BLOCK_SECONDS
        for i, (row, key) in enumerate(zip(block.rows(), block.keys.tolist(), strict=True)):
            instead: Failure | None = None
            try:
                passed = bool(holds(row, key))
            except Exception as error:
                passed, instead = False, Failure.at(self.name, key, error)
            if passed and time.perf_counter() < due:
                continue
            if start < i + passed:
                yield block.select(slice(start, i + passed))
            if not passed:
                yield instead
            start, due = i + 1, time.perf_counter() + BLOCK_SECONDS
        if start < len(block):
            yield block.select(slice(start, None))
