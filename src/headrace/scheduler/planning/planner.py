"""The planner: cuts a pipeline into segments.

A *parallel* segment takes splits of work through element-wise stages, on any worker. Its splits come
from a splitter (ranges of positions or of a file) or are blocks of the segment before it. A
generator is one long task on one worker. A *serial* segment holds what depends on order, and is one
long task in the coordinator. Each segment shows to the next as a `Exchange` node. A parallel segment
with too few batches for the workers is cut further, as `spreading.py` describes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from headrace.data.blocks import Block
from headrace.graph.access import (
    ElementWise,
    RandomAccess,
    Splittable,
    Splitter,
    is_read_by_position,
    splitter_of,
    state_layers_of,
)
from headrace.graph.context.run import Run
from headrace.graph.node import ENDLESS, Node, on_top
from headrace.graph.reordering import Reordered, remainder_at, split_chain
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.records import State, StreamPosition, input_of
from headrace.graph.state.remainder import Remainder
from headrace.operators.batching import Batch
from headrace.operators.expand import Expand
from headrace.operators.sources import Generate, Items
from headrace.scheduler.planning.exchange import Exchange
from headrace.scheduler.planning.spreading import Assemble, Gather, Spread
from headrace.worker.metering import metered


@dataclasses.dataclass
class Segment:
    """What the coordinator knows of a segment. Only `serial` holds any of the user's code."""

    name: str
    number: int = -1
    """Its place in `Plan.programs`."""

    serial: Node | None = None
    splitter: Splitter | None = None
    upstream: Segment | None = None
    exact: bool = False
    """Whether a split gives as many elements as it has."""

    expands: bool = False
    """Whether tasks run generators, which may be long, may block, and may share a simulator."""

    cycle: int = 0
    """How many tasks are read side by side; 0 where they are read one after the other."""

    layers: int = 0
    """How many stages wrap the state of the segment's input in their own."""

    reordered: bool = False
    """Whether its states tell what is left of each split, so that it need not be `ordered`."""

    ordered: bool = True
    concurrency: int = 0
    calls_per_element: int = 1
    has_fixed_cost: bool = False
    """Whether a split of one element may take about as long as a split of many."""

    takes_calls: bool = False
    """Whether the trainer hands in its splits, each for one worker."""

    holds_back: range = range(0)
    """The segments before it. Their generators take no step on a worker that is halfway through a
    split of this one, since they may then block until the consumer has had the rest of that split."""

    downstream: tuple[Node, ...] | None = ()
    """The stages from the consumer back to here, if each can tell how much input it needs."""

    @property
    def is_one_task(self) -> bool:
        return self.splitter is None and self.upstream is None and not self.takes_calls

    @property
    def has_streams(self) -> bool:
        """Whether tasks are long, and all needed at once."""
        return self.is_one_task or self.cycle > 0

    def input_at(self, count: int, state: State) -> tuple[Remainder, State]:
        """What is left of the input at a place of the output, and the state for the first split."""
        if self.is_one_task:
            return Remainder(), state
        position = StreamPosition(count, state)
        if self.reordered and not self.expands:
            return remainder_at(position, self.layers), None
        if self.expands and self.layers == 1:
            return Remainder.at(position), None
        for _ in range(self.layers):
            position = input_of(position.state)
        return Remainder.all_from(position), state if self.layers else None

    def demand(self, final_elements: int) -> int | None:
        count = final_elements
        for node in self.downstream or ():
            count = node.demand(count) or 0
        return None if self.downstream is None else count


class Assignment(NamedTuple):
    """Where a stage runs."""

    segment: int
    most: int
    """How many workers can run it at once."""

    in_pool: bool


class Plan(NamedTuple):
    root: Segment
    programs: list[Node]
    """For each segment that workers run, the node whose `task` they read."""

    useful_workers: int
    concurrent: bool
    assignments: dict[int, Assignment]
    """By the stage's number."""


class _Inlet(Splittable):
    """Where a block from the segment before enters."""

    def read_split(self, split: Any, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        return iter([split])


def make_plan(node: Node, workers: int, *, ordered: bool) -> Plan:
    """Unless `ordered`, elements overtake each other where `node` has been `reordered`."""
    planner = _Planner(workers, ordered)
    root = planner.segment(node, ())
    programs, useful = list(map(metered, planner.programs)), min(workers, planner.useful_workers)
    return Plan(root, programs, useful, planner.concurrent, planner.assignments)


def plan_for_calls(node: Node, workers: int, *, ordered: bool) -> Plan:
    root = Segment(node.name, 0, exact=True, ordered=ordered, takes_calls=True)
    assignments = {stage.number: Assignment(0, ENDLESS, in_pool=True) for stage in node.walk()}
    return Plan(root, [metered(node)], workers, concurrent=False, assignments=assignments)


_Downstream = tuple[Node, ...] | None


def _with_stage(downstream: _Downstream, node: Node) -> _Downstream:
    if downstream is None or node.demand(1) is None:
        return None
    return downstream if isinstance(node, ElementWise) else (*downstream, node.with_inputs())


class _Planner:
    def __init__(self, workers: int, ordered: bool) -> None:
        self._workers = workers
        self._ordered = ordered
        self.programs: list[Node] = []
        self.assignments: dict[int, Assignment] = {}
        self.useful_workers = 0
        self.concurrent = False

    def segment(self, node: Node, downstream: _Downstream) -> Segment:
        """The segment that ends in `node`."""
        if _is_generator(node):
            return self._add(node, Segment(node.name, expands=True), downstream, tasks=1)
        if isinstance(node, Expand):
            if node.cycle() == 1 or (node.reordered and not self._ordered):
                return self._expansion(node, downstream)
        else:
            first = len(self.programs)
            if segment := self._parallel(node, downstream):
                if not segment.concurrency:  # Such tasks have threads of their own.
                    segment.holds_back = range(first, segment.number)
                return segment
        return Segment(node.name, serial=self._serial(node, downstream), downstream=downstream)

    def _serial(self, node: Node, downstream: _Downstream) -> Node:
        if isinstance(node, Expand):
            return Exchange(self._expansion(node, downstream), node.run_length)
        inputs = []
        self.assignments[node.number] = Assignment(-1, 1, in_pool=False)
        for parent in node.inputs:
            segment = self.segment(parent, _with_stage(downstream, node))
            inputs.append(segment.serial or Exchange(segment))
        return node.with_inputs(*inputs)

    def _parallel(self, node: Node, downstream: _Downstream) -> Segment | None:
        segment = Segment(node.name, reordered=isinstance(node, Reordered))
        if isinstance(node, Reordered):  # its states count in `base`, so no other cut will do
            node = node.parent
            chain, base = split_chain(node)
            segment.splitter = splitter_of(node) if base.output.indexed else None
        else:
            chain = self._chain(node)
            segment.splitter = None if self._held_back(node) else splitter_of(node)
        if segment.splitter is not None:
            segment.exact = node.output.indexed
            return self._add(self._spread(node, segment, downstream), segment, downstream)
        if not chain:
            return None
        before = downstream
        for stage in chain:
            before = _with_stage(before, stage)
        segment.upstream = self.segment(chain[-1].parent, before)
        segment.exact = all(stage.traits.one_to_one for stage in chain)
        return self._add(on_top(chain, _Inlet("inlet")), segment, downstream)

    def _spread(self, node: Node, segment: Segment, downstream: _Downstream) -> Node:
        """The program for `node`. With too few batches for the workers, `segment` gets an input."""
        chain: list[Node] = []
        base = node
        while isinstance(base, ElementWise):
            chain.append(base)
            base, downstream = base.parent, _with_stage(downstream, base)
        spread = Spread.of(base, self._workers)
        if spread is None:
            return node
        segment.splitter, segment.upstream = None, self.segment(Gather(spread), downstream)
        assignment = Assignment(len(self.programs), ENDLESS, in_pool=True)
        self.assignments |= {stage.number: assignment for stage in spread.stages}
        return on_top(chain, Assemble(spread))

    def _chain(self, node: Node) -> list[ElementWise]:
        """The element-wise stages that end in `node` and can share a segment, last first."""
        chain: list[ElementWise] = []
        while isinstance(node, ElementWise) and not (chain and self._is_narrow(node)):
            chain.append(node)
            node = node.parent
        return chain

    def _expansion(self, node: Expand, downstream: _Downstream) -> Segment:
        cycle, parent = node.cycle(), node.parent
        segment = Segment(node.name, expands=True, cycle=cycle if cycle > 1 else 0)
        segment.reordered = node.reordered and (cycle == 1 or not self._ordered)
        # Side by side, a task is exactly one inner stream, so splits must be single elements.
        if cycle > 1:
            fits = is_read_by_position(parent)
        else:
            fits = parent.output.indexed or not node.reordered
        if fits and not _concurrency(parent):
            segment.splitter = splitter_of(parent)
        if segment.splitter is None:
            segment.upstream = self.segment(parent, None)
            node = node.with_inputs(_Inlet("inlet"))
        else:
            node = node.with_inputs(self._spread(parent, segment, None))
        return self._add(node, segment, downstream, tasks=segment.cycle)

    def _add(
        self, program: Node, segment: Segment, downstream: _Downstream, tasks: int = 0
    ) -> Segment:
        segment.number = len(self.programs)
        segment.layers = 0 if segment.is_one_task else state_layers_of(program)
        segment.ordered = self._ordered or not segment.reordered
        # Rows that a filter has passed on to a batch or a window are not yet final elements.
        unbounded = not (segment.exact or segment.expands) and bool(downstream)
        segment.downstream = None if unbounded else downstream
        segment.has_fixed_cost = _has_fixed_cost(program)
        segment.concurrency = _concurrency(program)
        for node in program.walk() if segment.concurrency else ():
            if isinstance(node, Batch) and _concurrency(node):
                segment.calls_per_element *= node.demand(1) or 1
        self.programs.append(program)
        assignment = Assignment(
            segment.number, tasks or segment.concurrency or ENDLESS, in_pool=True
        )
        self.assignments |= {node.number: assignment for node in program.walk()}
        self.useful_workers += tasks or segment.concurrency or self._workers
        self.concurrent |= segment.concurrency > 0
        return segment

    def _is_narrow(self, node: Node) -> bool:
        """Whether only some of the workers may run this stage."""
        return 1 < node.traits.concurrency < self._workers

    def _held_back(self, node: Node) -> bool:
        """Whether a narrow stage would keep the element-wise ones after it from other workers."""
        passed = False
        while isinstance(node, ElementWise | Batch):
            if self._is_narrow(node):
                return passed
            passed |= isinstance(node, ElementWise)
            node = node.parent
        return False


def _concurrency(node: Node) -> int:
    return min(
        (stage.traits.concurrency for stage in node.walk() if stage.traits.concurrency > 1),
        default=0,
    )


def _has_fixed_cost(node: Node) -> bool:
    """A batch is one bulk call of `__getitems__` already. The user's code that it runs may be
    slow, and then a trial with several batches would leave other workers idle."""
    stages = list(node.walk())
    batched = any(isinstance(stage, Batch) for stage in stages)
    return any(
        isinstance(each, RandomAccess)
        and each.has_fixed_cost
        and not (batched and isinstance(each, Items))
        for each in stages
    )


def _is_generator(node: Node) -> bool:
    """Whether this is a generator with only serial stages after it, which then run beside it."""
    while len(node.inputs) == 1 and not isinstance(node, ElementWise | Expand):
        node = node.inputs[0]
    return isinstance(node, Generate)
