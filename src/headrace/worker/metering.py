"""Counts and times each stage, by a node that stands between it and the next.

A worker's meter is a table with a row for each stage. A thread's time counts for the stage that it
entered last, so a stage's time leaves out its inputs'. Stages that are fused into one loop are
timed together, and sampled to divide that time among them.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.data.blocks import Block
from headrace.data.keys import Positions
from headrace.graph.access import (
    ElementWise,
    Generating,
    RandomAccess,
    Splitter,
    is_sequential,
    open_task,
    splitter_of,
    state_layers_of,
)
from headrace.graph.context.run import Run
from headrace.graph.context.scope import IDLE
from headrace.graph.live import LiveIterator
from headrace.graph.node import Node, on_top
from headrace.graph.reordering import Reordered, split_chain
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.traits import Traits

# The columns of a meter's table, as in meter.h.
COLUMNS = 8
ELEMENTS, SECONDS, BLOCKED, TICKS, FUSED, IMAGES, VIDEO, SCALING = range(COLUMNS)

Table = np.ndarray[Any, np.dtype[np.float64]]


def metered(node: Node) -> Node:
    """The pipeline with a `Metered` after each stage, or after each run of fused stages."""
    if isinstance(node, Reordered):  # it looks at the stages of its chain
        chain, base = split_chain(node.parent)
        return node.with_inputs(on_top(chain, metered(base)))
    if node.number == IDLE and not node.inputs:
        return node
    if isinstance(node, ElementWise):
        together = node.fused()
        return Metered(on_top(together[::-1], metered(together[0].parent)))
    return Metered(node.with_inputs(*map(metered, node.inputs)))


def maker_of(node: Node) -> int:
    """The stage that is charged for handing on `node`'s elements: the last that changes them."""
    number = node.number
    while node.traits.only_chooses:
        node = node.inputs[0]
        number = number if node.number == IDLE else node.number
    return number


class Metered(RandomAccess, Generating):
    """It can be read in whichever ways its node can."""

    traits = Traits(only_chooses=True)

    def __init__(self, node: Any) -> None:
        self.name, self.number, self.output = node.name, node.number, node.output
        self.inputs = (node,)
        self._node: RandomAccess = node

    @property
    def sequential(self) -> bool:
        return is_sequential(self._node)

    @property
    def state_layers(self) -> int:
        return state_layers_of(self._node)

    def length(self) -> int:
        return self._node.length()

    def splitter(self) -> Splitter | None:
        return splitter_of(self._node)

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        return run.scope.meter.count(self.number, self._node.stream, (run, cursor))

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        return run.scope.meter.count(self.number, self._node.read, (positions, run))

    def read_split(self, split: Any, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        return run.scope.meter.count(self.number, self._node.read_split, (split, run, cursor))

    def iterate(self, split: Any, run: Run, cursor: Cursor) -> Iterator[Block | LiveIterator]:
        """A `LiveIterator` is read, and so counted, by the worker."""
        return run.scope.meter.count(self.number, open_task, (self._node, split, run, cursor))


def by_stage(table: bytes, stages: int) -> Table:
    """With the time of each run of fused stages divided among them."""
    rows = np.zeros((stages, COLUMNS))
    rows.ravel()[: len(table) // 8] = np.frombuffer(table)
    first = 0
    for last in range(stages):
        if not rows[last, FUSED]:
            together = rows[first : last + 1]
            weights = together[:, TICKS] + 1e-5
            for column in (SECONDS, BLOCKED):
                together[:, column] = together[:, column].sum() * weights / weights.sum()
            first = last + 1
    return rows
