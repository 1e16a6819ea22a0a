"""A job: one pass over a plan, from its runners to the consumer's buffer.

It starts with a runner for the last segment. The others open as the stages after them begin to
read, and close when those stop. The job ends when the last segment has ended or failed.
"""

from collections.abc import Hashable, Mapping

from headrace.graph.state.records import StreamPosition
from headrace.protocol.messages import Begin, Delivery
from headrace.protocol.packed_blocks import DATA
from headrace.scheduler.flow.task_sizer import TaskSizer
from headrace.scheduler.planning.segments import Segment, SegmentKind
from headrace.scheduler.runners.actors import FreeActorRunner, PacedActorRunner
from headrace.scheduler.runners.base import Resources, SegmentPass, SegmentRunner
from headrace.scheduler.runners.calls import CallRunner
from headrace.scheduler.runners.splits import ConcurrentRunner, ExpansionRunner, ParallelRunner
from headrace.scheduler.runners.streams import (
    GeneratorRunner,
    InterleaveRunner,
    RoundRobinRunner,
    SerialRunner,
)

_RUNNERS: dict[SegmentKind, type[SegmentRunner]] = {
    SegmentKind.PARALLEL: ParallelRunner,
    SegmentKind.CONCURRENT: ConcurrentRunner,
    SegmentKind.EXPANSION: ExpansionRunner,
    SegmentKind.INTERLEAVE: InterleaveRunner,
    SegmentKind.GENERATOR: GeneratorRunner,
    SegmentKind.SERIAL: SerialRunner,
    SegmentKind.ACTORS: FreeActorRunner,
    SegmentKind.CALLS: CallRunner,
}


class Job:
    """`sizers` has one for each segment's number. They outlive the job."""

    def __init__(
        self, begin: Begin, root: Segment, resources: Resources, sizers: Mapping[int, TaskSizer]
    ) -> None:
        self.number = begin.job
        self.resources, self.budget = resources, resources.budget
        self._sizers = sizers
        self.runners: dict[Hashable, SegmentRunner] = {}
        self.is_over = False
        self.is_stalled = False
        """Whether the consumer waits at an empty buffer."""

        position = StreamPosition(begin.taken, begin.state)
        self.root = self.open(SegmentPass(begin.job, root, begin.epoch, position, final=True))

    def open(self, work: SegmentPass) -> SegmentRunner:
        segment, sizer = work.segment, self._sizers[work.segment.number]
        sizer.restart(final=work.final, has_fixed_cost=segment.has_fixed_cost)
        takes_turns = segment.kind is SegmentKind.INTERLEAVE and segment.ordered
        kind = RoundRobinRunner if takes_turns else _RUNNERS[segment.kind]
        kind = kind if segment.lag is None else PacedActorRunner
        runner = self.runners[work.key] = kind(work, self.resources, sizer)
        self.budget.streams += runner.streams
        return runner

    def close(self, key: Hashable) -> None:
        if (runner := self.runners.pop(key, None)) is not None:
            self.budget.streams -= runner.streams
            runner.close()

    def end(self) -> None:
        self.is_over = True
        for key in list(self.runners):
            self.close(key)

    def schedule(self) -> None:
        """Moves on all that has been made, which frees credit, and then hands out new work."""
        self._fill_buffer()
        for runner in self.runners.values():
            runner.answer()
        for runner in self.runners.values():
            runner.schedule()

    def paced_actors(self) -> list[PacedActorRunner]:
        return [runner for runner in self.runners.values() if isinstance(runner, PacedActorRunner)]

    def out_of_rounds(self) -> tuple[int, ...]:
        """The stages of actors without which nothing at all can go on."""
        stages = tuple(each.segment.stage for each in self.paced_actors() if each.is_out_of_rounds)
        if not stages or self.resources.pool.is_busy:
            return ()
        # A serial segment that has credit is at work, unless it waits for one of its inputs.
        runners = self.runners.values()
        read_by_tasks = {id(runner.segment.upstream) for runner in runners}
        waits = sum(each.is_awaited and id(each.segment) not in read_by_tasks for each in runners)
        serial = sum(isinstance(each, SerialRunner) and not each.is_at_rest for each in runners)
        return stages if waits >= serial else ()

    def _fill_buffer(self) -> None:
        commands = self.resources.commands
        while not self.is_over and (packed := self.root.pop()) is not None:
            if packed.kind == DATA:
                self.budget.deliver(packed.length, packed.nbytes)
            self.is_stalled = False
            self.resources.depth.delivered()
            commands.append(Delivery(self.number, packed, self.budget.wants_acknowledgement))
            if packed.kind != DATA:
                self.end()
        if not self.is_over and self.root.has_ended:
            commands.append(Delivery(self.number, None))
            self.end()
