"""A job: one epoch of a plan, from its feeds to the consumer's buffer."""

from __future__ import annotations

from operator import attrgetter
from typing import TYPE_CHECKING

from headrace.executors.hosting import hosting
from headrace.executors.share import Usage
from headrace.graph.state.records import State
from headrace.protocol.messages import DATA, Begin, Delivery
from headrace.scheduler.flow.budget import Budget
from headrace.scheduler.flow.task_sizer import TaskSizer
from headrace.scheduler.planning.planner import Segment
from headrace.scheduler.pool import Handle
from headrace.scheduler.runners.runner import Feed, Task
from headrace.worker.loop import Interrupted
from headrace.worker.metering import metered

if TYPE_CHECKING:
    from headrace.executors.coordinator import Coordinator

# A worker has its next step at hand when it finishes one. Steps that wait on I/O overlap more.
STEPS_PER_WORKER = 2
CONCURRENT_STEPS_PER_WORKER = 8

_STEPS = attrgetter("steps")
_LEAST_BUSY = attrgetter("steps", "last_task")


class Job:
    def __init__(self, coordinator: Coordinator, begin: Begin, root: Segment) -> None:
        self._coordinator = coordinator
        self.number = begin.job
        self.bisect_ranges = begin.bisect_ranges
        self.lock = coordinator.lock
        self.codec = coordinator.codec
        self.pool = coordinator.pool
        self.depth = coordinator.depth
        self.scope = coordinator.scope
        self.budget = Budget(begin.job, coordinator.settings, coordinator.most_step_bytes)
        self.budget.size = begin.size or self.budget.size
        self._skips = begin.skips
        self.budget.memory = coordinator.governor.memory
        self.feeds: list[Feed] = []
        self.over = False
        self.stalled = False
        self.lacks_workers = False
        self._delivered_at_last_look = 0
        self.root = Feed(self, root, begin.epoch, begin.taken, begin.state, final=True)

    def open(self, segment: Segment, epoch: int, count: int, state: State) -> Feed:
        self.flush_own_output()
        with self.lock:
            if self.over:
                raise Interrupted
            feed = Feed(self, segment, epoch, count, state)
            self.schedule()
            return feed

    def flush_own_output(self) -> None:
        """A serial segment that is about to wait first sends on what it has."""
        if hosting.host is not None:
            hosting.host.worker.flush()

    def count_streams(self) -> None:
        in_pool = (feed.segment for feed in self.feeds if feed.segment.serial is None)
        self.budget.streams = sum(segment.cycle or 1 for segment in in_pool)

    def pace_of(self, segment: Segment) -> TaskSizer:
        pace = self._coordinator.paces[segment.number]
        pace.restart(len(self.pool.workers), has_fixed_cost=segment.has_fixed_cost)
        return pace

    def schedule(self) -> None:
        while not self.over and (packed := self.root.pop()) is not None:
            if packed.kind == DATA:
                self.budget.deliver(packed.length, packed.nbytes)
            self.stalled = False
            self.depth.delivered()
            details = self.budget.wants_receipt, self._skips.take_new()
            self._coordinator.deliver(Delivery(self.number, packed, *details))
            if packed.kind != DATA:
                self.end()
        if not self.over and self.root.ended:
            self._coordinator.deliver(Delivery(self.number, None))
            self.end()
        for feed in self.feeds:
            feed.schedule()
        self._coordinator.note_level(self.budget)

    def end(self) -> None:
        self.over = True
        for feed in list(self.feeds):
            feed.close()

    def usage(self) -> Usage:
        """A job is idle if it has delivered nothing since the last call, and has no step out."""
        budget, ledger, workers = self.budget, self.root.ledger, self.pool.workers
        before, self._delivered_at_last_look = (
            self._delivered_at_last_look,
            budget.delivered.blocks,
        )
        at_work = not self.over and (before < budget.delivered.blocks or any(map(_STEPS, workers)))
        least_bytes = ledger.least_depth() * ledger.step_bytes
        return Usage(budget.held_bytes + budget.earlier_bytes, least_bytes, at_work * len(workers))

    def depth_was_reached(self) -> None:
        budget = self.budget
        self.depth.reached(budget.held_bytes, budget.earlier_bytes, budget.buffered_bytes)
        if self.stalled:
            self._coordinator.tune_soon()

    def steps_per_worker(self, segment: Segment) -> int:
        return CONCURRENT_STEPS_PER_WORKER if segment.concurrency else STEPS_PER_WORKER

    def assign(self, task: Task) -> Handle | None:
        """Finds `task` a worker, if one is free for it."""
        segment = task.feed.segment
        if segment.serial is not None:
            worker: Handle | None = self._host(segment)
        elif task.split.worker is not None:
            worker = next(each for each in self.pool.workers if each.index == task.split.worker)
        elif task.feed.segment.has_streams:
            worker = self._worker_for_stream(segment)
        else:
            worker = self._worker_for_unit(task)
        if worker is not None:
            task.number, task.worker = next(self._coordinator.task_numbers), worker
            worker.tasks[task.number] = task
            worker.last_task = task.number
        return worker

    def unassign(self, task: Task) -> None:
        worker, task.worker = task.worker, None
        if worker is not None:
            del worker.tasks[task.number]
            if task.feed.segment.serial is not None:
                worker.stop()

    def _host(self, segment: Segment) -> Handle:
        host = self._coordinator.start_host()
        programs = [metered(segment.serial)] if segment.serial else []
        host.worker.programs = lambda: list(programs)
        host.worker.call_soon(lambda: vars(hosting).update(job=self, host=host))
        return host

    def _worker_for_stream(self, segment: Segment) -> Handle:
        """A generator runs where it did in the last epoch, since its objects' state is there."""
        worker = self.pool.homes.get(segment.number)
        is_stuck = worker is not None and worker.stuck_in is not None and worker.stuck_for_long
        if worker is None or is_stuck or worker not in self.pool.workers:
            worker = self._least_burdened()
        if segment.is_one_task:
            self.pool.homes[segment.number] = worker
        return worker

    def _least_burdened(self) -> Handle:
        """A stream stays where it starts, so the pool grows now if streams would have to share."""

        def burden(worker: Handle) -> tuple[bool, int, int]:
            streams = sum(task.feed.segment.has_streams for task in worker.tasks.values())
            return worker.stuck_in is not None and not streams, streams, worker.steps

        worker = min(self.pool.workers, key=burden)
        if any(burden(worker)[:2]) and len(self.pool.workers) < self.pool.most:
            [worker] = self.pool.grow_to(len(self.pool.workers) + 1)
        elif worker.stuck_in is not None and worker.stuck_in not in worker.tasks:
            worker = self._spare() or worker  # stuck in an epoch that was given up
        return worker

    def _worker_for_unit(self, task: Task) -> Handle | None:
        feed, segment = task.feed, task.feed.segment
        # Generators may share a worker's simulator, so `flat_map` has one open on each worker.
        most = 1 if segment.expands else self.steps_per_worker(segment)
        workers = self.pool.workers
        # With many workers, most calls end at this test or at the first that is looked at.
        if feed.content_tasks < most * len(workers) or not all(map(_STEPS, workers)):
            if segment.concurrency:
                sharers = min(segment.concurrency, self.pool.sharers)
                able = [worker for worker in workers if worker.index < sharers]
            else:
                able = [worker for worker in workers if worker.ready and worker.stuck_in is None]
            for worker in sorted(able, key=_LEAST_BUSY):
                own = [t for t in worker.tasks.values() if t.feed is feed]
                if sum(segment.expands or bool(t.credits) for t in own) < most:
                    return worker
        if all(self._is_held_by_others(worker, feed) for worker in workers):
            return self._spare()
        self.lacks_workers = True
        if self.stalled:
            self._coordinator.tune_soon()
        return None

    @staticmethod
    def _is_held_by_others(worker: Handle, feed: Feed) -> bool:
        if worker.stuck_in is None or not worker.stuck_for_long:
            return False
        task = worker.tasks.get(worker.stuck_in)
        return task is None or (task.feed is not feed and task.feed.segment.expands)

    def _spare(self) -> Handle | None:
        """Generators that block may be waiting for the consumer, and it for the stages after them.

        One worker beyond the limit breaks that circle.
        """
        added = self.pool.grow_to(min(len(self.pool.workers), self.pool.most) + 1)
        return added[0] if added else None
