"""A segment: a run of stages that one task takes its elements through."""

from __future__ import annotations

import dataclasses
import enum

from headrace.graph.access import Splitter
from headrace.graph.node import Node


class SegmentKind(enum.Enum):
    PARALLEL = enum.auto()
    """A task is a split of a source, or a block of the segment before. Any worker takes it."""

    CONCURRENT = enum.auto()
    """The same, with calls that mostly wait. A worker runs many of its tasks side by side."""

    EXPANSION = enum.auto()
    """A task is some inputs of a `flat_map`, whose output has no known length."""

    INTERLEAVE = enum.auto()
    """A task is one input of an `interleave`. A whole cycle of them must be open at once."""

    GENERATOR = enum.auto()
    """The one task is a generator, with the serial stages right after it, on one worker."""

    SERIAL = enum.auto()
    """The one task is the stages that depend on order, on a thread of the coordinator."""

    ACTORS = enum.auto()
    """A task is one actor, which stays on its worker. All of them are open at once."""

    CALLS = enum.auto()
    """A task is a call that the trainer has handed in, for a worker that it names."""


_MAY_BLOCK = (
    SegmentKind.GENERATOR,
    SegmentKind.EXPANSION,
    SegmentKind.INTERLEAVE,
    SegmentKind.ACTORS,
)


@dataclasses.dataclass
class Segment:
    """What the scheduler knows of a segment. Only `serial` holds any of the user's code."""

    name: str
    kind: SegmentKind
    number: int = -1
    """Its index in `Plan.programs`."""

    serial: Node | None = None
    splitter: Splitter | None = None
    upstream: Segment | None = None
    """Its tasks come from the splitter, or else from the blocks of this segment."""

    exact: bool = False
    """Whether a task gives as many elements as it has inputs."""

    cycle: int = 0
    """How many tasks of an interleave are read side by side."""

    stage: int = -1
    lag: int | None = None
    """For actors: their stage's number, and how many rounds they may be ahead."""

    layers: int = 0
    """How many stages wrap the state of the segment's input in their own."""

    reordered: bool = False
    """Whether its states tell what is left of each task, so that it need not be `ordered`."""

    ordered: bool = True
    concurrency: int = 0
    calls_per_element: int = 1
    has_fixed_cost: bool = False
    """Whether a task of one element may take about as long as a task of many."""

    holds_back: range = range(0)
    """The segments before it. Their generators take no step on a worker that is halfway through a
    task of this one, since they may then block until the consumer has had the rest of that task."""

    downstream: tuple[Node, ...] | None = ()
    """The stages from the consumer back to here, if each can tell how much input it needs."""

    @property
    def is_one_task(self) -> bool:
        return self.kind in (SegmentKind.GENERATOR, SegmentKind.SERIAL)

    @property
    def may_block(self) -> bool:
        """Whether its tasks run the user's iterators, which may wait for the consumer."""
        return self.kind in _MAY_BLOCK

    def demand(self, final_elements: int) -> int | None:
        """How many of its elements make so many for the consumer, if that is known."""
        count = final_elements
        for node in self.downstream or ():
            count = node.demand(count) or 0
        return None if self.downstream is None else count
