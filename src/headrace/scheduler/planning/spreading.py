"""Spreads the members of a few batches or windows over many workers.

A task has at least one element, so an epoch of one batch would keep one worker busy. Such a
pipeline runs in three segments:

    Shares (any worker)  -->  Gather (the coordinator)  -->  Assemble (any worker)

`Shares` makes the members, a few at a time. `Gather` puts those of one element together without
looking into them. `Assemble` reads that element by position, as a worker otherwise would, but finds
its members already made. So the output and the states are those of the usual plan.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from headrace.data.blocks import Block, Rows, raising
from headrace.data.keys import Positions, counted_keys
from headrace.graph.access import ElementWise, IndexedStage, RandomAccess, Splittable
from headrace.graph.context.run import Run
from headrace.graph.interfaces import Grouping
from headrace.graph.node import Node, Stage, on_top
from headrace.graph.state.cursor import START, Cursor
from headrace.worker.metering import metered

# Members that travel cost copies, so whole elements stay the splits if they keep the workers busy
# for this much of an epoch.
BUSY_ENOUGH = 0.7

# With several shares each, workers finish at about the same time.
SHARES_PER_WORKER = 4


class Spread(NamedTuple):
    """How the elements of a node are divided."""

    stages: list[IndexedStage]
    """From that node down to the batch or window whose members are shared out."""

    shares: int
    """How many each element has."""

    @classmethod
    def of(cls, node: Node, workers: int) -> Spread | None:
        """None if `node` has enough elements, or no members that are worth sharing out."""
        stages = _down_to_grouping(node)
        if not stages or stages[-1].parent.output.in_memory or _is_enough(node.length(), workers):
            return None
        members = 1
        for stage in stages:
            members *= len(stage.members(0)) if isinstance(stage, Grouping) else 1
        shares = min(members, -(-SHARES_PER_WORKER * workers // node.length()))
        return cls(stages, shares) if shares > 1 else None

    def members(self, element: int, run: Run) -> tuple[Positions, Run]:
        """Their positions, and the run that they are read in, whose epoch a stage may change."""
        positions = np.array([element])
        for stage in self.stages:
            if isinstance(stage, Grouping):
                positions = np.concatenate([stage.members(each) for each in positions.tolist()])
            elif not isinstance(stage, ElementWise):
                probe = _Probe(stage.parent)
                deque(stage.with_inputs(probe).read(positions, run), 0)
                positions, run = probe.asked
        return positions, run


def _is_enough(elements: int, workers: int) -> bool:
    if elements < workers:
        return not elements
    rounds = -(-elements // workers)
    return elements >= BUSY_ENOUGH * rounds * workers


def _down_to_grouping(node: Node) -> list[IndexedStage]:
    """The stages from `node` to the first batch or window, and on to any that those stack."""
    stages: list[IndexedStage] = []
    kept = 0
    while isinstance(node, IndexedStage) and node.output.indexed and node.traits.concurrency == 1:
        if isinstance(node, Grouping):
            kept = len(stages) + 1
        elif not isinstance(node, ElementWise) and (kept or not _passes_on_positions(node)):
            break
        stages.append(node)
        node = node.parent
    return stages[:kept]


def _passes_on_positions(node: Node) -> bool:
    """Whether it reads one element of its input for each of its own, and runs no user code."""
    return node.traits.only_chooses or node.traits.one_to_one


class _StandIn(RandomAccess):
    """Takes the place of a node, and has its length."""

    def __init__(self, original: Node) -> None:
        super().__init__(original.name)
        self._original = original

    def length(self) -> int:
        return self._original.length()


class _Probe(_StandIn):
    asked: tuple[Positions, Run]

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        self.asked = positions, run
        yield Rows([None] * len(positions), counted_keys(0, len(positions)))


class MemberShare:
    """Some members of one element. Between processes, the codec keeps them pickled on their way."""

    def __init__(self, length: int, blocks: list[Block] | None) -> None:
        self.length = length
        self._blocks = blocks

    def blocks(self) -> list[Block] | None:
        """None if they could not leave their process."""
        return self._blocks


class Shares(IndexedStage):
    """Each element of a spread becomes a fixed number of these. Some may be empty."""

    def __init__(self, spread: Spread) -> None:
        members = spread.stages[-1].parent
        super().__init__(members.name, members)
        self._spread = spread

    def length(self) -> int:
        return self._spread.stages[0].length() * self._spread.shares

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        count = self._spread.shares
        for position in positions.tolist():
            element, number = divmod(position, count)
            members, inner = self._spread.members(element, run)
            own = members[len(members) * number // count : len(members) * (number + 1) // count]
            blocks = list(self.parent.read(own, inner.wanting(len(own)))) if len(own) else []
            yield Rows([MemberShare(len(own), blocks)], counted_keys(position, 1))


class Gather(Stage):
    """Gives a list of each element's shares. The element's position is its key."""

    def __init__(self, spread: Spread) -> None:
        super().__init__(spread.stages[-1].name, Shares(spread))
        self._shares = spread.shares

    def demand(self, count: int) -> int:
        return count * self._shares

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        cursor.track_nothing()
        element, held = cursor.count, []
        for block in raising(self.parent.stream(run, Cursor(element * self._shares))):
            held += block.rows()
            while len(held) >= self._shares:
                yield Rows([held[: self._shares]], counted_keys(element, 1))
                del held[: self._shares]
                element += 1


class Assemble(Splittable):
    """Where gathered shares enter a worker. It gives the elements of the spread."""

    def __init__(self, spread: Spread) -> None:
        super().__init__(spread.stages[0].name)
        self._stages = spread.stages

    def read_split(self, split: Any, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        for element, shares in zip(split.keys.tolist(), split.rows(), strict=True):
            members = _Members(self._stages[-1].parent, shares)
            yield from _read_metered(on_top(self._stages, members), np.array([element]), run)


def _read_metered(node: Node, positions: Positions, run: Run) -> Iterator[Block]:
    return cast(RandomAccess, metered(node)).read(positions, run)


class _Members(_StandIn):
    """Those of one element, which are asked for once each, in their order."""

    def __init__(self, original: Node, shares: list[MemberShare]) -> None:
        super().__init__(original)
        self._left: deque[Block | int] = deque()
        for share in shares:
            blocks = share.blocks()
            self._left.extend([share.length] if blocks is None else blocks)
        shares.clear()

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        while len(positions):
            part = self._left.popleft()
            rest: Block | int | None
            if isinstance(part, int):
                # These could not travel, though what a later stage makes of them perhaps can.
                count = min(part, len(positions))
                rest, blocks = part - count, _read_metered(self._original, positions[:count], run)
            else:
                block, rest = part.split(len(positions))
                count, blocks = len(block), iter([block])
            if rest:
                self._left.appendleft(rest)
            positions = positions[count:]
            yield from blocks
