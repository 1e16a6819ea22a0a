"""The planner: cuts a pipeline into the segments that `segments.py` describes.

It works from the last stage back. Each segment takes in as many stages as can run in one task, so
a pipeline that is indexed to its end is one parallel segment. A serial segment reads those before
it through `Exchange` nodes. A parallel segment with too few batches for the workers is cut further,
as `spreading.py` describes.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from headrace.data.blocks import Block
from headrace.graph.access import (
    ElementWise,
    RandomAccess,
    Splittable,
    is_generator,
    is_read_by_position,
    splitter_of,
    state_layers_of,
)
from headrace.graph.context.run import Run
from headrace.graph.interfaces import Acting, Expanding, UserSource
from headrace.graph.node import ENDLESS, Node, on_top
from headrace.graph.reordering import Reordered, split_chain
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.traits import Role
from headrace.protocol.executor import Assignment
from headrace.scheduler.planning.exchange import Exchange
from headrace.scheduler.planning.segments import Segment, SegmentKind
from headrace.scheduler.planning.spreading import Assemble, Gather, Spread
from headrace.worker.metering import metered


class Plan(NamedTuple):
    root: Segment
    programs: list[Node]
    """For each segment that workers run, the node that they read."""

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
    root = Segment(node.name, SegmentKind.CALLS, number=0, exact=True, ordered=ordered)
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
        if isinstance(node, Acting):
            actors = Segment(node.name, SegmentKind.ACTORS, cycle=node.count, lag=node.lag)
            actors.stage = node.number
            return self._add(node, actors, downstream, tasks=node.count)
        if _runs_beside_a_generator(node):
            return self._add(node, Segment(node.name, SegmentKind.GENERATOR), downstream, tasks=1)
        if isinstance(node, Expanding):
            if node.cycle() == 1 or (node.reordered and not self._ordered):
                return self._expansion(node, downstream)
        else:
            first = len(self.programs)
            if segment := self._parallel(node, downstream):
                if not segment.concurrency:  # Such tasks have threads of their own.
                    segment.holds_back = range(first, segment.number)
                return segment
        serial = self._serial(node, downstream)
        return Segment(node.name, SegmentKind.SERIAL, serial=serial, downstream=downstream)

    def _serial(self, node: Node, downstream: _Downstream) -> Node:
        if isinstance(node, Expanding):
            return Exchange(self._expansion(node, downstream), node.run_length)
        inputs = []
        self.assignments[node.number] = Assignment(-1, 1, in_pool=False)
        for parent in node.inputs:
            segment = self.segment(parent, _with_stage(downstream, node))
            inputs.append(segment.serial or Exchange(segment))
        return node.with_inputs(*inputs)

    def _parallel(self, node: Node, downstream: _Downstream) -> Segment | None:
        segment = Segment(node.name, SegmentKind.PARALLEL, reordered=isinstance(node, Reordered))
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

    def _expansion(self, node: Expanding, downstream: _Downstream) -> Segment:
        cycle, parent = node.cycle(), node.parent
        segment = Segment(node.name, SegmentKind.EXPANSION)
        if cycle > 1:
            segment.kind, segment.cycle = SegmentKind.INTERLEAVE, cycle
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
        unbounded = not (segment.exact or segment.may_block) and bool(downstream)
        segment.downstream = None if unbounded else downstream
        segment.has_fixed_cost = _has_fixed_cost(program)
        segment.concurrency = _concurrency(program)
        if segment.concurrency:
            segment.kind = SegmentKind.CONCURRENT
            batches = (node for node in program.walk() if _is_batch(node) and _concurrency(node))
            segment.calls_per_element = math.prod(node.demand(1) or 1 for node in batches)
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
        while isinstance(node, ElementWise) or _is_batch(node):
            if self._is_narrow(node):
                return passed
            passed |= isinstance(node, ElementWise)
            node = node.inputs[0]
        return False


def _is_batch(node: Node) -> bool:
    return node.traits.role is Role.BATCH


def _concurrency(node: Node) -> int:
    return min(
        (stage.traits.concurrency for stage in node.walk() if stage.traits.concurrency > 1),
        default=0,
    )


def _has_fixed_cost(node: Node) -> bool:
    """A batch is one bulk call of `__getitems__` already. The user's code that it runs may be
    slow, and then a trial with several batches would leave other workers idle."""
    batched = any(map(_is_batch, node.walk()))
    costly = (
        each for each in node.walk() if isinstance(each, RandomAccess) and each.has_fixed_cost
    )
    return any(not (batched and isinstance(each, UserSource)) for each in costly)


def _runs_beside_a_generator(node: Node) -> bool:
    """Whether this is a generator with only serial stages after it, which then run beside it."""
    while len(node.inputs) == 1 and not isinstance(node, ElementWise | Expanding):
        node = node.inputs[0]
    return is_generator(node)
