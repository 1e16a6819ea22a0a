"""How far a stage that holds elements has read, for a restore into a changed mix.

Such a stage resumes from its input's place before the oldest element. After a named mix its state
also has the place after the newest, up to which the mix has to stay as it was.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from headrace.data.blocks import Block
from headrace.data.keys import Positions
from headrace.graph.context.run import Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.node import Node, Stage
from headrace.graph.state.columns import States
from headrace.graph.state.cursor import START, Cursor, Log
from headrace.operators.mixing.mix import Mix
from headrace.operators.shuffling.buffer import BufferShuffle
from headrace.support.tags import STAGE, tagged


def may_change(node: Node) -> bool:
    """Whether a restore may find other data here, beyond the last element that was used."""
    while len(node.inputs) == 1 and not isinstance(node, Mix):
        node = node.inputs[0]
    return isinstance(node, Mix) and node.named


class Tap(Stage):
    """One pass over its input. A cursor answers in ascending order only, so this keeps a second
    log, for counts that are further on."""

    def __init__(self, parent: Node) -> None:
        super().__init__(parent.name, parent)
        self.count = 0

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        source = cursor.upstream(cursor.count, cursor.state)
        behind, self.ahead = Log(cursor.count, cursor.state), Log(cursor.count, cursor.state)
        self.count = cursor.count
        cursor.follow(behind.states)
        blocks = self.parent.stream(run, source)
        try:
            for block in blocks:
                states = source.states_after(self.count, len(block))
                behind.add(len(block), states)
                self.ahead.add(len(block), states)
                self.count += len(block)
                yield block
        finally:
            close_iterator(blocks)


@tagged("operators.reach.ReachingShuffle", f"_seed {STAGE} _by_bytes _capacity")
class HighWaterShuffle(BufferShuffle):
    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        """The state is that of any buffered shuffle, and then the input's place."""
        own, tap = cursor.upstream(cursor.count, cursor.state and cursor.state[0]), Tap(self.parent)
        if not cursor.kept:
            return super().stream(run, own)

        def states(counts: Positions) -> States:
            high_water = np.minimum(counts + (self.demand(1) or 1) - 1, tap.count)
            return own.states(counts), high_water, tap.ahead.states(high_water)

        cursor.follow(states)
        return BufferShuffle.stream(self.with_inputs(tap), run, own)


def buffered_shuffle(parent: Node, seed: int, buffer: int | str) -> Node:
    tells = may_change(parent) and not isinstance(buffer, str)
    return (HighWaterShuffle if tells else BufferShuffle)(parent, seed, buffer)
