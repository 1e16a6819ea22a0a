"""The planner: cuts a pipeline into segments.

A *parallel* segment takes units of work through element-wise stages, on any worker. Its units come
from a splitter (ranges of positions or of a file) or are blocks of the segment before it. A
generator is one long task on one worker. A *serial* segment holds what depends on order, and is one
long task in the coordinator. Each segment shows to the next as a `Remote` node.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from headrace.core.blocks import Block
from headrace.core.node import ElementWise, Node, Splitter
from headrace.core.passes import HiddenPass
from headrace.core.run import Run
from headrace.operators.batching import Batch
from headrace.operators.expand import Expand, weave
from headrace.operators.sources import Generate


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
    """Whether a unit gives as many elements as it has."""

    expands: bool = False
    """Whether tasks run generators, which may be long, may block, and may share a simulator."""

    cycle: int = 0
    """How many tasks are read side by side; 0 where they are read one after the other."""

    ordered: bool = True
    concurrency: int = 0
    calls_per_element: int = 1
    downstream: tuple[Node, ...] | None = ()
    """The stages from the consumer back to here, if each can tell how much input it needs."""

    @property
    def is_one_task(self) -> bool:
        return self.splitter is None and self.upstream is None

    @property
    def has_streams(self) -> bool:
        """Whether tasks are long, and all needed at once."""
        return self.is_one_task or self.cycle > 0

    def demand(self, final_elements: int) -> int | None:
        count = final_elements
        for node in self.downstream or ():
            count = node.demand(count) or 0
        return None if self.downstream is None else count


class Plan(NamedTuple):
    root: Segment
    programs: list[Node]
    """For each segment that workers run, the node whose `task` they read."""

    useful_workers: int
    concurrent: bool


class Remote(Node):
    """The output of another segment."""

    def __init__(self, segment: Segment, run_length: int = 1) -> None:
        super().__init__(segment.name)
        self._segment = segment
        self._run_length = run_length

    def stream(self, run: Run) -> Iterator[Block]:
        from headrace.runtime.job import open_feed

        with open_feed(self._segment, run.epoch) as feed:
            if self._segment.cycle and self._segment.ordered:
                yield from weave(feed.task_streams(), self._segment.cycle, self._run_length, run)
            else:
                yield from feed.blocks()


class _Inlet(Node):
    """Where a block from the segment before enters."""

    def read_unit(self, unit: Any, run: Run) -> Iterator[Block]:
        return iter([unit])


def next_hidden_pass(node: Node, *, by_position: bool = False) -> HiddenPass[Any] | None:
    """A pass that must be made before `node` is read, and that needs no other first."""
    hidden = node.hidden
    if hidden and (source := hidden.node) and (by_position or not node.sequential):
        return next_hidden_pass(source) or hidden
    if isinstance(node, Expand):
        by_position = node.opens_all
    else:
        by_position = node.indexed and (by_position or not node.sequential)
    for parent in node.inputs:
        if found := next_hidden_pass(parent, by_position=by_position):
            return found
    return None


def make_plan(node: Node, workers: int, *, ordered: bool) -> Plan:
    planner = _Planner(workers)
    root = planner.segment(node, _Needs(ordered, ()))
    return Plan(root, planner.programs, min(workers, planner.useful_workers), planner.concurrent)


class _Needs(NamedTuple):
    """What the stages downstream ask of a node."""

    ordered: bool
    downstream: tuple[Node, ...] | None

    def before(self, node: Node) -> _Needs:
        ordered = self.ordered or not node.order_free
        if self.downstream is None or node.demand(1) is None:
            return _Needs(ordered, None)
        if isinstance(node, ElementWise):
            return _Needs(ordered, self.downstream)
        return _Needs(ordered, (*self.downstream, node.with_inputs()))


class _Planner:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self.programs: list[Node] = []
        self.useful_workers = 0
        self.concurrent = False

    def segment(self, node: Node, needs: _Needs) -> Segment:
        """The segment that ends in `node`."""
        if _is_generator(node):
            return self._add(node, Segment(node.name, expands=True), needs, tasks=1)
        if isinstance(node, Expand):
            if node.cycle() == 1 or not needs.ordered:
                return self._expansion(node, needs)
        elif segment := self._parallel(node, needs):
            return segment
        serial = self._serial(node, needs)
        return Segment(node.name, serial=serial, downstream=needs.downstream)

    def _serial(self, node: Node, needs: _Needs) -> Node:
        if isinstance(node, Expand):
            return Remote(self._expansion(node, needs), node.run_length)
        inputs = []
        for parent in node.inputs:
            segment = self.segment(parent, needs.before(node))
            inputs.append(segment.serial or Remote(segment))
        return node.with_inputs(*inputs)

    def _parallel(self, node: Node, needs: _Needs) -> Segment | None:
        splitter = None if self._held_back(node) else node.splitter()
        if splitter is not None:
            segment = Segment(node.name, splitter=splitter, exact=node.indexed)
            return self._add(node, segment, needs)
        if not isinstance(node, ElementWise):
            return None
        chain = [node]
        while isinstance(parent := chain[-1].parent, ElementWise) and not self._is_narrow(parent):
            chain.append(parent)
        program: Node = _Inlet("inlet")
        before = needs
        for stage in reversed(chain):
            program, before = stage.with_inputs(program), before.before(stage)
        upstream = self.segment(chain[-1].parent, before)
        exact = all(stage.one_to_one for stage in chain)
        return self._add(program, Segment(node.name, upstream=upstream, exact=exact), needs)

    def _expansion(self, node: Expand, needs: _Needs) -> Segment:
        cycle, parent = node.cycle(), node.parent
        segment = Segment(node.name, expands=True, cycle=cycle if cycle > 1 else 0)
        # Side by side, a task is exactly one inner stream, so units must be single elements.
        fits = cycle == 1 or (parent.indexed and not parent.sequential)
        if fits and not _concurrency(parent):
            segment.splitter = parent.splitter()
        if segment.splitter is None:
            segment.upstream = self.segment(parent, _Needs(needs.ordered, None))
            node = node.with_inputs(_Inlet("inlet"))
        return self._add(node, segment, needs, tasks=segment.cycle)

    def _add(self, program: Node, segment: Segment, needs: _Needs, tasks: int = 0) -> Segment:
        segment.number = len(self.programs)
        segment.ordered = needs.ordered
        # Rows that a filter has passed on to a batch or a window are not yet final elements.
        unbounded = not (segment.exact or segment.expands) and bool(needs.downstream)
        segment.downstream = None if unbounded else needs.downstream
        segment.concurrency = _concurrency(program)
        for node in program.walk() if segment.concurrency else ():
            if isinstance(node, Batch) and _concurrency(node):
                segment.calls_per_element *= node.demand(1) or 1
        self.programs.append(program)
        self.useful_workers += tasks or segment.concurrency or self._workers
        self.concurrent |= segment.concurrency > 0
        return segment

    def _is_narrow(self, node: Node) -> bool:
        """Whether only some of the workers may run this stage."""
        return 1 < node.concurrency < self._workers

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
    return min((stage.concurrency for stage in node.walk() if stage.concurrency > 1), default=0)


def _is_generator(node: Node) -> bool:
    """Whether this is a generator with only serial stages after it, which then run beside it."""
    while len(node.inputs) == 1 and not isinstance(node, ElementWise | Expand):
        node = node.inputs[0]
    return isinstance(node, Generate)
