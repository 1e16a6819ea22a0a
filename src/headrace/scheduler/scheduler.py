"""The scheduler, as a state machine: `handle` takes one event, and gives the commands that follow.

    loader ----(Begin, Taken, Stalled)--> +-----------+ --(Delivery)-----------> loader
    workers ---(Heard, Died)------------> | Scheduler | --(StartWorker, Send)--> workers
    readers ---(Opened, WantsBlock)-----> |           | --(Answer)-------------> readers
    sources ---(Supplied)---------------> +-----------+ --(CutSplit)-----------> sources

After each event it does whatever has become possible, so it never has to be polled. It guarantees:

- The consumer gets the blocks of the last segment in order, and an error at its place among them.
- What is made ahead stays within `size`, `memory` and the depth, but for the steps in flight.
- Whatever a reader waits for gets a worker and credit, so no bound can cause a deadlock.
- Every packed block that it is given leaves again exactly once, in some command.

It is not safe for threads. Its caller must bring it one event at a time.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from headrace.graph.access import Split
from headrace.graph.context.tally import combined
from headrace.protocol.losses import Lost
from headrace.protocol.messages import (
    Allow,
    Begin,
    Calling,
    Delivery,
    Output,
    Ready,
    Replayed,
    Resize,
    Returned,
    Settings,
    Stalled,
    Stuck,
    Submit,
    Taken,
)
from headrace.protocol.packed_blocks import PackedBlock
from headrace.protocol.reports import Ask, Report, summed
from headrace.scheduler import events
from headrace.scheduler.events import Command, Event, Free
from headrace.scheduler.flow.budget import Budget
from headrace.scheduler.flow.depth import Depth
from headrace.scheduler.flow.task_sizer import TaskSizer
from headrace.scheduler.flow.tuning import Tuning
from headrace.scheduler.job import Job
from headrace.scheduler.planning.planner import Plan
from headrace.scheduler.pool import Pool
from headrace.scheduler.recorder import Recorder
from headrace.scheduler.recovery import bisect_ranges_for, whereabouts
from headrace.scheduler.runners.base import Resources, SegmentPass
from headrace.scheduler.runners.calls import CallRunner
from headrace.scheduler.runners.splits import ParallelRunner
from headrace.scheduler.tasks import WorkerState

FIRST_WORKERS = 2
POOL_GROWTH = 2

# The consumer must have waited this long before the pool or the depth grows for it.
TUNING_SECONDS = 0.05


class Usage(NamedTuple):
    """What a loader uses of its machine."""

    nbytes: int
    """What its buffer holds."""

    least_bytes: int
    """What it would have to hold to keep its workers busy."""

    workers: int
    """How many it has, or none while it is idle."""


class Scheduler:
    """`pack_error` makes the fatal block that stands for an error. `clock` gives seconds."""

    def __init__(
        self,
        settings: Settings,
        tuning: Tuning,
        pack_error: Callable[[BaseException], PackedBlock],
        clock: Callable[[], float],
    ) -> None:
        self._settings, self._tuning = settings, tuning
        self._pack_error, self._clock = pack_error, clock
        self._commands: list[Command] = []
        self._pool = pool = Pool(
            self._commands, settings.most_workers, always_has_room=tuning.always_has_room
        )
        self._allowed = events.Allowed(settings.memory, settings.most_workers)
        self._new_depth = partial(Depth, settings.adaptive, clock, pool.workers.__len__)
        self._depth = self._new_depth()
        self._sizers = defaultdict[int, TaskSizer](lambda: TaskSizer(tuning, pool.workers.__len__))
        self._plan: Plan | Exception = LookupError("No plan has been loaded.")
        self._job: Job | None = None
        self._lost: Lost | None = None
        self._recorder = Recorder()
        self._ready_at = self._element_bytes = 0.0
        self._is_starting = True
        self._most_buffered = self._blocks_at_last_look = 0
        self._replayed_before = 0, 0

    def handle(self, event: Event) -> list[Command]:
        _HANDLERS[type(event)](self, event)
        if (job := self._job) is not None:
            job.resources.is_held_back = False
            job.schedule()
            if job.is_stalled and job.resources.is_held_back:
                self._commands.append(events.SetTimer(TUNING_SECONDS))
            self._note_level(job.budget)
        commands = self._commands.copy()
        self._commands.clear()
        return commands

    # The loader's events.

    def _on_plan(self, event: events.Planned) -> None:
        self._end_job()
        plan = self._plan = event.plan
        if isinstance(plan, Exception):
            return
        self._is_starting = True
        if event.is_new:
            self._sizers.clear()
            self._depth, self._most_buffered = self._new_depth(), 0
        # The parts of a concurrency cannot be dealt out again while calls are in flight.
        wanted = plan.useful_workers if plan.concurrent else min(plan.useful_workers, FIRST_WORKERS)
        self._pool.least = max(self._settings.workers or wanted, len(self._pool.workers))
        self._pool.sharers = self._pool.least if plan.concurrent else 1

    def _on_begin(self, begin: Begin) -> None:
        self._end_job()
        plan = self._plan
        if isinstance(plan, Exception) or self._lost is not None:
            error: Any = plan if isinstance(plan, Exception) else self._lost
            self._commands.append(Delivery(begin.job, self._pack_error(error)))
            return
        self._pool.grow_to(self._pool.least)
        self._replayed_before, self._blocks_at_last_look = self._replayed(), 0
        self._depth.restart()
        budget = Budget(begin.job, self._settings, self._tuning.step_bytes)
        budget.size, budget.memory = begin.size or budget.size, self._allowed.memory
        resources = Resources(
            begin.job, self._commands, self._pool, budget, self._depth, begin.bisect_ranges
        )
        resources.live_start = begin.live_start
        self._job = Job(begin, plan.root, resources, self._sizers)

    def _end_job(self) -> None:
        if self._job is not None:
            self._job.end()
            self._job = None

    def _current(self, number: int) -> Job | None:
        return self._job if self._job is not None and self._job.number == number else None

    def _on_resize(self, resize: Resize) -> None:
        if job := self._current(resize.job):
            job.budget.size = resize.size

    def _on_allow(self, allow: Allow) -> None:
        if job := self._current(allow.job):
            job.resources.rounds[allow.stage] += allow.rounds

    def _on_submit(self, submit: Submit) -> None:
        job = self._current(submit.job)
        if job and not job.is_over and isinstance(job.root, CallRunner):
            for call in submit.calls:
                job.root.add_call(call)

    def _on_taken(self, taken: Taken | Stalled) -> None:
        if (job := self._current(taken.job)) is None:
            return
        budget = job.budget
        budget.taken = max(budget.taken, Taken(*taken))
        if not job.is_over:
            self._depth.took(budget.taken.nbytes, budget.buffered_bytes)
        if isinstance(taken, Stalled) and not budget.buffered_blocks:
            job.is_stalled = True
            self._depth.stalled(budget.taken.nbytes)

    # Tuning.

    def _on_allowed(self, allowed: events.Allowed) -> None:
        self._allowed = allowed
        if self._job is not None:
            self._job.budget.memory = allowed.memory

    def _on_timer(self, event: events.TimerRang) -> None:
        """The consumer has waited a while, and something other than the work holds workers back."""
        job = self._job
        if job is not None and not job.is_over and not job.budget.buffered_blocks:
            self._depth.still_stalled()
            self._grow(event)

    def _grow(self, _: events.TimerRang | events.Filling) -> None:
        job, plan, pool = self._job, self._plan, self._pool
        if job is None or not job.resources.lacks_workers or isinstance(plan, Exception):
            return
        if not plan.concurrent and all(worker.ready for worker in pool.workers):
            job.resources.lacks_workers = False
            wanted = min(POOL_GROWTH * len(pool.workers), pool.most, self._allowed.workers)
            for worker in pool.grow_to(wanted):
                worker.ready = False  # It has yet to import what the plan needs.

    # The workers' events.

    def _on_heard(self, heard: events.Heard) -> None:
        worker, message = heard
        if isinstance(message, Output):
            self._on_output(worker, message)
        elif isinstance(message, Stuck):
            worker.stuck_in, worker.stuck_for_long = message.task, message.for_long
        elif isinstance(message, Ready):
            worker.ready, self._is_starting = True, False
            self._ready_at = self._ready_at or self._clock()
        elif isinstance(message, Replayed):
            worker.replayed = message
        elif (task := worker.tasks.get(message.task)) is None or self._job is None:
            if isinstance(message, Returned):
                self._free(message.split)
        elif isinstance(message, Calling):
            task.calling = message.stage, message.key
        else:
            self._job.runners[task.runner].on_returned(task, message.split)

    def _on_output(self, worker: WorkerState, output: Output) -> None:
        worker.skipped, worker.meter, worker.totals = output.skipped, output.meter, output.totals
        worker.received_bytes += sum(packed.nbytes for packed in output.blocks)
        if output.ends_step and worker.stuck_in == output.task:
            worker.stuck_in = None
        if (task := worker.tasks.get(output.task)) is None or self._job is None:
            self._commands += map(Free, output.blocks)
            return
        if seconds := output.seconds:
            step = self._clock() - seconds, seconds, worker.index, task.segment.name
            self._recorder.steps.append(step)
        self._job.runners[task.runner].on_output(task, output)

    def _on_death(self, death: events.Died) -> None:
        """The loader hears of it at the place of the first lost task, or now if there is none."""
        worker, who, how = death
        job, tasks = self._job, list(worker.tasks.values())
        self._pool.remove(worker)
        self._pool.grow_to(self._pool.least)  # To finish what comes before that place.
        # Its tasks may have been called off for an earlier death, which is the one to tell of.
        if self._lost is not None and not tasks:
            return
        ranges = ((self._lost and self._lost.bisect_ranges) or {}) | bisect_ranges_for(tasks)
        losses = [Lost(who, how, whereabouts(task), ranges) for task in tasks]
        self._lost = losses[0] if losses else Lost(who, how, "while it was idle", {})
        if job is None or job.is_over:
            return
        for task, lost in zip(tasks, losses, strict=True):
            job.runners[task.runner].fail(task, self._pack_error(lost))
        if not tasks:
            self._commands.append(Delivery(job.number, self._pack_error(self._lost)))
            job.end()

    def _free(self, contents: object) -> None:
        if isinstance(contents, PackedBlock):
            self._commands.append(Free(contents))

    # The events of readers and task sources.

    def _on_opened(self, opened: events.Opened) -> None:
        job = self._current(opened.job)
        if job is not None and not job.is_over:
            job.open(SegmentPass(opened.runner, *opened[2:], final=False))

    def _on_wish(self, wish: events.WantsBlock | events.WantsStream) -> None:
        if self._job is not None and (runner := self._job.runners.get(wish.runner)):
            runner.wish(wish)
        else:
            self._commands.append(events.Answer(wish.runner, None, is_closed=True))

    def _on_closed(self, closed: events.Closed) -> None:
        if self._job is not None:
            self._job.close(closed.runner)

    def _on_supplied(self, supplied: events.Supplied) -> None:
        runner, split = self._job and self._job.runners.get(supplied.runner), supplied.split
        if isinstance(runner, ParallelRunner):
            runner.on_supplied(split)
        else:
            self._free(split.contents if isinstance(split, Split) else split)

    # Questions, which need no event.

    @property
    def held_bytes(self) -> int:
        return 0 if self._job is None else self._job.budget.held_bytes

    def usage(self) -> Usage:
        """A job is idle if it has delivered nothing since the last call, and has no step out."""
        if (job := self._job) is None:
            return Usage(0, 0, 0)
        budget, root = job.budget, job.root
        before, self._blocks_at_last_look = self._blocks_at_last_look, budget.delivered.blocks
        at_work = not job.is_over and (before < budget.delivered.blocks or self._pool.is_busy)
        least_bytes, workers = root.min_in_flight * root.window.step_bytes, self._pool.workers
        return Usage(budget.held_bytes + budget.earlier_bytes, least_bytes, at_work * len(workers))

    def report(self, ask: Ask) -> Report:
        everyone = self._pool.workers + self._pool.dead
        (done, total), before = self._replayed(), self._replayed_before
        report = Report(
            ask.number,
            skipped=sum(worker.skipped for worker in everyone),
            workers=len(self._pool.workers),
            replay=(done - before[0], total - before[1]),
            lost=self._lost,
            meter=summed([worker.meter for worker in everyone]),
            totals=combined(worker.totals for worker in everyone),
            most_buffered=self._most_buffered,
            element_bytes=self._element_bytes,
            ready_at=self._ready_at,
            starting=self._is_starting,
            history=self._recorder.history() if ask.history else None,
            memory=self._allowed.memory,
        )
        if (job := self._job) is None:
            return report
        stages = job.out_of_rounds()
        return report._replace(
            elements=job.budget.delivered.elements + job.root.window.unread_elements,
            nbytes=job.budget.delivered.nbytes + job.root.window.unread_bytes,
            full=job.is_over or job.root.is_at_rest or bool(stages),
            ended=job.is_over,
            depth=self._chosen_depth(job),
            out_of_rounds=stages if job.is_stalled else (),
            is_at_lag=bool(stages),
        )

    def _chosen_depth(self, job: Job) -> int | None:
        """In elements."""
        _, elements, nbytes, blocks = job.budget.delivered
        if not (self._settings.adaptive and blocks):
            return None
        least, each = job.root.min_in_flight, (nbytes + 1) / blocks
        depth = max(least, min(self._depth.blocks(least), self._depth.nbytes / each))
        return max(1, round(min(depth, job.budget.memory / each) * elements / blocks))

    def _replayed(self) -> tuple[int, int]:
        counts = [worker.replayed for worker in self._pool.workers]
        return sum(done for done, _ in counts), sum(total for _, total in counts)

    def _note_level(self, budget: Budget) -> None:
        delivered = budget.delivered
        elements = delivered.elements - budget.taken.elements
        self._recorder.level(self._clock(), elements, budget.buffered_bytes)
        if elements:
            self._most_buffered = max(self._most_buffered, elements)
            self._element_bytes = delivered.nbytes / delivered.elements


_HANDLERS: dict[type, Callable[[Scheduler, Any], None]] = {
    Begin: Scheduler._on_begin,
    Allow: Scheduler._on_allow,
    Resize: Scheduler._on_resize,
    Submit: Scheduler._on_submit,
    Taken: Scheduler._on_taken,
    Stalled: Scheduler._on_taken,
    events.Planned: Scheduler._on_plan,
    events.Heard: Scheduler._on_heard,
    events.Died: Scheduler._on_death,
    events.Allowed: Scheduler._on_allowed,
    events.TimerRang: Scheduler._on_timer,
    events.Filling: Scheduler._grow,
    events.Opened: Scheduler._on_opened,
    events.WantsBlock: Scheduler._on_wish,
    events.WantsStream: Scheduler._on_wish,
    events.Closed: Scheduler._on_closed,
    events.Supplied: Scheduler._on_supplied,
}
