"""The high-water mark of a stage that holds elements: how far it has read its input.

Such a stage resumes from its input's position before the oldest element that it holds. After a
named mix its state also has the position after the newest. A restore may change that mix, but only
from there on.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from headrace.data.blocks import Block
from headrace.data.keys import Positions
from headrace.graph.context.run import Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.context.skips import is_label
from headrace.graph.interfaces import named_mix
from headrace.graph.node import Node, Stage
from headrace.graph.state.columns import Runs
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.logs import StateLog
from headrace.graph.state.records import State, States, StreamPosition, as_record, by_column
from headrace.operators.shuffling.buffer import BufferShuffle
from headrace.support.tags import STAGE, tagged


def without_labels(states: States) -> States:
    """The labels of `skip_errors` say where a resume starts. None starts this far ahead."""
    if isinstance(states, tuple):
        return tuple(map(without_labels, states))
    if isinstance(states, Runs):
        return Runs(states.ends, list(map(without_labels, states.parts)))
    if isinstance(states, np.ndarray) and states.dtype.hasobject:
        return np.fromiter(map(without_labels, states), object, len(states))
    return "" if is_label(states) else states


class Tap(Stage):
    """One pass over its input. A cursor answers in ascending order only, so this keeps a second
    log, for counts that are further on."""

    def __init__(self, parent: Node) -> None:
        super().__init__(parent.name, parent)
        self.count = 0

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        source = cursor.upstream(cursor.count, cursor.state)
        behind, self.ahead = (
            StateLog(cursor.count, cursor.state),
            StateLog(cursor.count, without_labels(cursor.state)),
        )
        self.count = cursor.count
        cursor.track(behind.states)
        blocks = self.parent.stream(run, source)
        try:
            for block in blocks:
                states = source.states_after(self.count, len(block))
                behind.add(len(block), states)
                self.ahead.add(len(block), without_labels(states))
                self.count += len(block)
                yield block
        finally:
            close_iterator(blocks)


class HighWaterState(NamedTuple):
    shuffle: State = None
    high_water: int = 0
    high_water_state: State = None


@tagged("operators.reach.ReachingShuffle", f"_seed {STAGE} _by_bytes _capacity")
class HighWaterShuffle(BufferShuffle):
    def input_position(self, position: StreamPosition) -> StreamPosition | None:
        saved = as_record(HighWaterState, position.state)
        return super().input_position(position._replace(state=saved.shuffle))

    def furthest_read(self, position: StreamPosition) -> StreamPosition:
        saved = as_record(HighWaterState, position.state)
        return StreamPosition(saved.high_water, saved.high_water_state)

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        own = cursor.upstream(cursor.count, as_record(HighWaterState, cursor.state).shuffle)
        if not cursor.tracked:
            return super().stream(run, own)
        tap = Tap(self.parent)

        def states(counts: Positions) -> States:
            read = np.minimum(counts + (self.demand(1) or 1) - 1, tap.count)
            shuffle, ahead = own.states(counts), tap.ahead.states(read)
            return by_column(
                HighWaterState, shuffle=shuffle, high_water=read, high_water_state=ahead
            )

        cursor.track(states)
        return BufferShuffle.stream(self.with_inputs(tap), run, own)


def buffered_shuffle(parent: Node, seed: int, buffer: int | str) -> BufferShuffle:
    notes_high_water = named_mix(parent) is not None and not isinstance(buffer, str)
    return (HighWaterShuffle if notes_high_water else BufferShuffle)(parent, seed, buffer)
