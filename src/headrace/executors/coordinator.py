"""The coordinator: hands out work, runs the serial segments, and fills the consumer's buffer.

    loader --(Begin, Taken, Stalled, Ask)--> coordinator <--(Start, Pull / Output)--> workers
           <--------(Delivery, Report)------

It is the same in every mode, which differ in the `Codec`, and in how `Handle`s reach their workers.
It has no loop of its own: whichever thread brings a message takes the lock and acts on it.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from headrace.diagnosis.consumption import Recorder
from headrace.executors.governor import Governor
from headrace.graph.context.scope import Scope
from headrace.protocol.messages import (
    Ask,
    Begin,
    Calling,
    Codec,
    Delivery,
    Logged,
    Output,
    PackedBlock,
    Ready,
    Replayed,
    Report,
    Request,
    Resize,
    Returned,
    Settings,
    Stalled,
    Start,
    Stuck,
    Submit,
    Taken,
    pack_fatal,
)
from headrace.scheduler.flow.budget import STEP_BYTES, Budget
from headrace.scheduler.flow.depth import Depth
from headrace.scheduler.flow.task_sizer import TaskSizer
from headrace.scheduler.job import Job
from headrace.scheduler.planning.planner import Plan
from headrace.scheduler.pool import Handle, Pool, ThreadHandle
from headrace.scheduler.recovery import Lost, bisect_ranges_for, whereabouts
from headrace.support.system.watchdog import Watchdog
from headrace.worker.metering import summed

FIRST_WORKERS = 2
TUNING_SECONDS = 0.05


class Coordinator:
    def __init__(
        self,
        settings: Settings,
        codec: Codec,
        spawn: Callable[[int], Handle],
        deliver: Callable[[Delivery | Logged], None],
        new_pace: Callable[[], TaskSizer] = TaskSizer,
        most_step_bytes: int = STEP_BYTES,
        on_memory: Callable[[int], None] | None = None,
    ) -> None:
        self.settings = settings
        self.most_step_bytes = most_step_bytes
        self.codec = codec
        self.deliver = deliver
        self.lock = threading.RLock()
        self.pool = Pool(spawn, settings.most_workers)
        self.depth = Depth(settings.adaptive)
        self.paces: defaultdict[int, TaskSizer] = defaultdict(new_pace)
        self.task_numbers = itertools.count()
        self.before_task: Callable[[Start], None] | None = None
        self._plan: Plan
        self._load_error: Exception | None = None
        self._job: Job | None = None
        self._recorder = Recorder()
        self._ready_at = self._element_bytes = 0.0
        self._starting = True
        self._most_buffered = 0
        self._lost: Lost | None = None
        self._replayed_before = 0, 0
        self.scope = Scope()
        self._hosts: list[ThreadHandle] = []
        self._tuner = Watchdog(self._tune)
        self.governor = Governor(settings, self.lock, lambda: self._job, on_memory)

    def load(self, open_plan: Callable[[], Plan], *, is_new: bool = True) -> None:
        """Ends the job. Workers must have the plan's programs before the next one begins."""
        with self.lock:
            self._end_job()
            try:
                plan = self._plan = open_plan()
            except Exception as error:
                self._load_error = error  # it is the first thing that the next job gives
                return
            self._load_error, self._starting = None, True
            if is_new:
                self.paces.clear()
                self.depth, self._most_buffered = Depth(self.settings.adaptive), 0
            # Parts of a concurrency cannot be dealt out again while calls are in flight.
            wanted = (
                plan.useful_workers if plan.concurrent else min(plan.useful_workers, FIRST_WORKERS)
            )
            self.pool.least = max(self.settings.workers or wanted, len(self.pool.workers))
            self.pool.sharers = self.pool.least if plan.concurrent else 1

    def on_request(self, message: Request) -> None:
        with self.lock:
            if isinstance(message, Begin):
                self._end_job()
                if (error := self._load_error or self._lost) is not None:
                    self.deliver(Delivery(message.job, pack_fatal(self.codec, error)))
                    return
                self.pool.grow_to(self.pool.least)
                self._replayed_before = self._replayed()
                self.scope.skips = message.skips
                self.depth.restart()
                self._job = Job(self, message, self._plan.root)
            job = self._job
            if job is None or job.number != message.job:
                return
            if isinstance(message, Resize):
                job.budget.size = message.size
            elif isinstance(message, Submit):
                for call in message.calls:
                    job.root.add_call(call)
            elif not isinstance(message, Begin):
                job.budget.taken = max(job.budget.taken, Taken(*message))
                if not job.over:
                    self.depth.took(job.budget.taken.nbytes, job.budget.buffered_bytes)
            if isinstance(message, Stalled) and not job.budget.buffered_blocks:
                job.stalled = True
                self.depth.stalled(job.budget.taken.nbytes)
            job.schedule()

    def report(self, ask: Ask) -> Report:
        with self.lock:
            workers = self.pool.workers
            everyone = workers + self.pool.dead
            (done, total), before = self._replayed(), self._replayed_before
            report = Report(
                ask.number,
                skipped=self.scope.skipped + sum(worker.skipped for worker in everyone),
                workers=len(workers),
                worker_pids=tuple(worker.pid for worker in workers if worker.pid is not None),
                replay=(done - before[0], total - before[1]),
                lost=self._lost,
                meter=summed([self.scope.meter.table(), *(worker.meter for worker in everyone)]),
                most_buffered=self._most_buffered,
                element_bytes=self._element_bytes,
                ready_at=self._ready_at,
                starting=self._starting and any(worker.pid for worker in workers),
                history=self._recorder.history() if ask.history else None,
                memory=self.governor.memory,
            )
            if (job := self._job) is None:
                return report
            if ask.filling:
                self._grow(job)
            return report._replace(
                elements=job.budget.delivered.elements + job.root.ledger.unread_elements,
                nbytes=job.budget.delivered.nbytes + job.root.ledger.unread_bytes,
                full=job.over or job.root.at_rest,
                ended=job.over,
                depth=self._chosen_depth(job),
            )

    def _chosen_depth(self, job: Job) -> int | None:
        _, elements, nbytes, blocks = job.budget.delivered
        if not (self.settings.adaptive and blocks):
            return None
        least, each = job.root.ledger.least_depth(), (nbytes + 1) / blocks
        depth = max(least, min(self.depth.blocks(least), self.depth.nbytes / each))
        return max(1, round(min(depth, job.budget.memory / each) * elements / blocks))

    def note_level(self, budget: Budget) -> None:
        self.governor.note_level(budget)
        delivered, taken = budget.delivered, budget.taken
        elements = delivered.elements - taken.elements
        self._recorder.level(elements, delivered.nbytes - taken.nbytes)
        if elements:
            self._most_buffered = max(self._most_buffered, elements)
            self._element_bytes = delivered.nbytes / delivered.elements

    def threads(self) -> dict[str, threading.Thread]:
        """Those of the workers and serial stages in this process, by title."""
        with self.lock:
            return {
                f"Worker {handle.index}" if handle.index >= 0 else f"Serial stage {number}": thread
                for number, handle in enumerate([*self._hosts, *self.pool.workers])
                if isinstance(handle, ThreadHandle) and (thread := handle.thread).is_alive()
            }

    def _replayed(self) -> tuple[int, int]:
        done, total = self.scope.replay.done, self.scope.replay.total
        for worker in self.pool.workers:
            done, total = done + worker.replayed[0], total + worker.replayed[1]
        return done, total

    def on_message(
        self,
        worker: Handle,
        message: Output | Stuck | Returned | Ready | Replayed | Calling | Logged,
    ) -> None:
        with self.lock:
            if isinstance(message, Logged):
                self.deliver(message)
                return
            if isinstance(message, Output):
                self._on_output(worker, message)
            elif isinstance(message, Stuck):
                worker.stuck_in, worker.stuck_for_long = message.task, message.for_long
            elif isinstance(message, Ready):
                worker.ready, self._starting = True, False
                self._ready_at = self._ready_at or time.monotonic()
            elif isinstance(message, Replayed):
                worker.replayed = message
            elif isinstance(message, Calling):
                if (task := worker.tasks.get(message.task)) is not None:
                    task.calling = message.stage, message.key
            elif (task := worker.tasks.get(message.task)) is not None:
                task.feed.on_returned(task, message.split)
            elif isinstance(message.split, PackedBlock):
                self.codec.receive(message.split)
            if self._job is not None:
                self._job.schedule()

    def _on_output(self, worker: Handle, output: Output) -> None:
        worker.skipped, worker.meter = output.skipped, output.meter
        worker.received_bytes += sum(packed.nbytes for packed in output.blocks)
        if output.ends_step and worker.stuck_in == output.task:
            worker.stuck_in = None
        if (task := worker.tasks.get(output.task)) is not None:
            if seconds := output.seconds:
                step = time.monotonic() - seconds, seconds, worker.index, task.feed.segment.name
                self._recorder.steps.append(step)
            task.feed.on_output(task, output)
        else:
            for packed in output.blocks:
                self.codec.receive(packed)

    def on_death(self, worker: Handle, how: str) -> None:
        """The loader hears of it at the place of the first lost task, or now if there is none."""
        with self.lock:
            self.pool.remove(worker)
            # Its tasks may have been called off for an earlier death, which is the one to tell of.
            if self._lost is not None and not worker.tasks:
                self.pool.grow_to(self.pool.least)
                return
            who, tasks = f"Worker {worker.pid}", list(worker.tasks.values())
            bisect_ranges = ((self._lost and self._lost.bisect_ranges) or {}) | bisect_ranges_for(
                tasks
            )
            losses = [Lost(who, how, whereabouts(task), bisect_ranges) for task in tasks]
            self._lost = losses[0] if losses else Lost(who, how, "while it was idle", {})
            for task, lost in zip(tasks, losses, strict=True):
                task.feed.on_lost(task, pack_fatal(self.codec, lost))
            self.pool.grow_to(self.pool.least)  # to finish what comes before that place
            if self._job is None or self._job.over:
                return
            if not tasks:
                self.deliver(Delivery(self._job.number, pack_fatal(self.codec, self._lost)))
                self._job.end()
            self._job.schedule()

    def start_host(self) -> ThreadHandle:
        """A worker for one serial segment."""
        self._hosts = [host for host in self._hosts if host.thread.is_alive()]
        host = ThreadHandle(-1, self.scope, self.codec, self.on_message, owns_scope=False)
        host.worker.before_task = self.before_task
        self._hosts.append(host)
        return host

    def tune_soon(self) -> None:
        self._tuner.arm(TUNING_SECONDS, only_sooner=True)

    def _tune(self) -> None:
        """The consumer has waited a while, and something other than the work holds workers back."""
        with self.lock:
            job = self._job
            if job is not None and not job.over and not job.budget.buffered_blocks:
                self.depth.still_stalled()
                self._grow(job)

    def _grow(self, job: Job) -> None:
        workers = self.pool.workers
        if job.lacks_workers and not self._plan.concurrent and all(w.ready for w in workers):
            job.lacks_workers = False
            wanted = min(2 * len(workers), self.pool.most, self.governor.workers)
            for worker in self.pool.grow_to(wanted):
                worker.ready = worker.ready_at_once  # until it has imported what the plan needs
        job.schedule()

    def _end_job(self) -> None:
        if self._job is not None:
            self._job.end()
            self._job = None

    def close(self, seconds: float) -> None:
        """Tells all workers to stop, and waits up to `seconds` for those in this process."""
        with self.lock:
            self._end_job()
            self._tuner.stop()
            self.governor.close()
            handles: list[Any] = [*self._hosts, *self.pool.workers]
            for handle in handles:
                handle.stop()
        deadline = time.monotonic() + seconds
        for handle in handles:
            if isinstance(handle, ThreadHandle) and handle.thread is not threading.current_thread():
                handle.thread.join(max(0.0, deadline - time.monotonic()))
        self.scope.close()
