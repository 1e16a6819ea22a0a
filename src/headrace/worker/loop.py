"""A worker: runs tasks a step at a time, as the coordinator pulls on them.

    Start, Pull, Cancel --> handle() --> inbox --> serve() --> task's outbox --> Output

User code runs on the thread that calls `serve`, one call at a time, as it would in a plain loop.
The exception is a `map` with `concurrency`, whose tasks take turns on helper threads.

A step gathers blocks until it has enough or its time is up. User code may block in the middle of
one, even until the consumer has seen what it made before. So a watchdog sends what is in the
outbox, tells the coordinator that this worker is stuck, and hands back the tasks that wait behind.
"""

import contextlib
import queue
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Protocol

from headrace.graph.context.pacing import PACER, Hold, Permit, WantsPermit
from headrace.graph.context.room import Line, Room
from headrace.graph.context.scope import Scope, taking_turn
from headrace.graph.node import Node
from headrace.protocol.messages import (
    Calling,
    Cancel,
    Output,
    Pull,
    Replayed,
    Returned,
    Start,
    Stuck,
)
from headrace.protocol.packed_blocks import Codec, PackedBlock, pack_fatal
from headrace.support.system.threads import ThreadPool
from headrace.support.system.watchdog import Watchdog
from headrace.worker.task import WorkerTask

# Each look takes the GIL from user code. So the first comes only once a step is this late, and
# the next ones ever more rarely.
WATCH_SECONDS = 0.02
LONGEST_WATCH_SECONDS = 0.2

# How far past its time a step is.
STUCK_SECONDS = 0.03
LONG_STUCK_SECONDS = 0.5
MOST_HELPERS = 256


class Interrupted(BaseException):
    """Ends the step that user code or a serial stage is in, because nobody waits for it."""


class Mailbox(Protocol):
    """Where messages can wait for the end of a step, instead of interrupting it."""

    def hold(self, seconds: float) -> None:
        """From now, for that long."""

    def collect(self) -> None:
        """Has those that wait handled."""


class Worker:
    def __init__(self, scope: Scope, codec: Codec, send: Callable[[Any], None]) -> None:
        self.programs: Callable[[], list[Node]] = list
        self.before_task: Callable[[Start], None] | None = None
        self.mailbox: Mailbox | None = None
        self._has_concurrent_tasks = False
        self._scope = scope
        self._meter = scope.meter
        self._codec = codec
        self._send = send
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._tasks: dict[int, WorkerTask] = {}
        self._tasks_lock = threading.Lock()
        self._send_lock = threading.RLock()
        self._room = Room()
        self._lines: defaultdict[int, Line] = defaultdict(lambda: Line(self._room))
        self._helpers = ThreadPool(MOST_HELPERS, self._prepare_thread)
        self._turn = threading.Lock()
        self._watchdog = Watchdog(self._look_in)
        self._step: tuple[WorkerTask, float] | None = None  # with the time that it should end
        self._stuck_for = 0.0
        self._replayed = Replayed(0, 0)
        self._stopped = self._closing = False
        self._on_clean_up: Callable[[], object] = list

    @property
    def in_step(self) -> bool:
        return self._step is not None

    def follow_the_coordinators_pace(self) -> None:
        """For a worker that has a process of its own."""

        def send(message: WantsPermit | Hold) -> None:
            if self.mailbox is not None:
                self.mailbox.hold(0)  # The answer cannot wait for the end of the step.
            self._send(message)

        PACER.follow(send)

    def handle(self, message: Start | Pull | Cancel | Permit | Hold) -> None:
        """Any thread may call this. It never waits for user code."""
        if isinstance(message, Permit | Hold):
            PACER.hear(message)
            return
        with self._tasks_lock:
            if isinstance(message, Start):
                self._scope.sharers = message.sharers
                self._has_concurrent_tasks |= message.concurrent
                self._tasks[message.task] = WorkerTask(message, self.programs, self._scope)
                return
            task = self._tasks.get(message.task)
        if task is None:
            return
        if isinstance(message, Cancel):
            task.over = True
            task.waits.call_off()
        pull = message if isinstance(message, Pull) else None
        if task.start.concurrent:
            self._start_in_turn(task, pull)
        else:
            self._inbox.put(lambda: self._advance(task, pull))

    def call_soon(self, job: Callable[[], None]) -> None:
        self._inbox.put(job)

    def load(self, programs: Callable[[], list[Node]], when_loaded: Callable[[], None]) -> None:
        """Calls `programs` on the serving thread first, as it may import the user's modules."""
        loaded = threading.Event()

        def first_call() -> None:
            with contextlib.suppress(Exception):  # each task will meet it again, and report it
                programs()
            loaded.set()
            when_loaded()

        self.programs = lambda: programs() if loaded.wait() else []
        self.call_soon(first_call)

    def stop(self, on_clean_up: Callable[[], object] = list) -> None:
        """`on_clean_up` is called whenever the serving thread is found to close things."""
        self._on_clean_up = on_clean_up
        self._stopped = True
        if self._closing:
            on_clean_up()
        with self._tasks_lock:
            for task in self._tasks.values():
                task.over = True
                task.waits.call_off()
        self._inbox.put(None)

    def serve(self) -> None:
        """Works until `stop`, then closes all that the tasks have open."""
        self._prepare_thread()
        try:
            while (job := self._next_job()) is not None and not self._stopped:
                job()
                del job
        finally:
            self._step = None
            self._on_clean_up()
            self._watchdog.stop()
            self._helpers.close()
            for task in list(self._tasks.values()):
                if not task.start.concurrent:
                    self._close(task)

    def flush(self) -> None:
        """Sends what the current step has made so far."""
        step = self._step
        if step is not None:
            with self._send_lock:
                if step[0].has_output():
                    self._report(step[0], ends_step=False)

    def _next_job(self) -> Callable[[], None] | None:
        if self.mailbox is not None:
            self.mailbox.collect()
            if self._inbox.empty() or self._has_concurrent_tasks:
                self.mailbox.hold(0)
        return self._inbox.get()

    def _prepare_thread(self) -> None:
        self._scope.adopt_thread()
        self._codec.prepare_thread()

    def _start_in_turn(self, task: WorkerTask, pull: Pull | None) -> None:
        room, line = self._room, self._lines[task.start.segment]

        def advance() -> None:
            with task.stepping, taking_turn(self._turn), line.step():
                self._advance(task, pull)
            room.free_the_heap()

        if pull is not None:
            self._scope.room, room.until = room, pull.until_bytes
        if pull is None or task.begun:
            self._helpers.start(advance)
        else:
            line.join(lambda: self._helpers.start(advance))

    def _advance(self, task: WorkerTask, pull: Pull | None) -> None:
        with self._tasks_lock:
            declined = pull is None or self._room.sent >= pull.until_bytes or self._must_wait(task)
            task.begun = task.begun or not (task.over or declined)
        if pull is not None and not task.over:
            if declined:
                self._report(task, ends_step=True)
            else:
                task.waits.around(self._take_step)(task, pull)
        if task.over and task.start.concurrent:
            self._close(task)
        elif task.over:
            self._closing = True
            self._on_clean_up()
            self._close(task)
            self._closing = False

    def _must_wait(self, task: WorkerTask) -> bool:
        half_done = (each for each in self._tasks.values() if each.begun and not each.over)
        return task.start.may_block and any(
            task.start.segment in range(*each.start.holds_back) for each in half_done
        )

    def _take_step(self, task: WorkerTask, pull: Pull) -> None:
        started, error, ended = time.perf_counter(), None, True
        try:
            try:
                if not task.start.concurrent:
                    self._scope.tracer = self._tracer(pull)
                    self._step = task, started + pull.seconds
                    self._watchdog.arm(pull.seconds + WATCH_SECONDS)
                    must_listen = self._has_concurrent_tasks or PACER.is_used
                    if self.mailbox is not None and not must_listen:
                        self.mailbox.hold(min(pull.seconds + WATCH_SECONDS, LONGEST_WATCH_SECONDS))
                if not task.is_open:
                    task.open(self._codec, self.before_task)
                ended = task.gather(pull, started + pull.seconds, self._room)
            finally:
                if not task.start.concurrent:
                    self._step = self._scope.tracer = None
        except Interrupted:
            task.over = True
        except BaseException as raised:
            error = raised
        seconds = time.perf_counter() - started
        self._report(task, ends_step=True, ended=ended, error=error, seconds=seconds)

    def _tracer(self, pull: Pull) -> Callable[[str, int], None] | None:
        return (lambda *call: self._send(Calling(pull.task, *call))) if pull.traced else None

    def _report(
        self,
        task: WorkerTask,
        *,
        ends_step: bool,
        ended: bool = False,
        error: BaseException | None = None,
        seconds: float = 0.0,
    ) -> None:
        with self._send_lock:
            if ends_step and not task.start.concurrent:
                self._stuck_for = 0.0
            blocks: list[PackedBlock] = []
            if not task.over:
                try:
                    task.pack(self._codec, blocks)
                except Exception as raised:
                    error, ended = raised, True
                if error is not None:
                    blocks.append(pack_fatal(self._codec, error))
                task.over |= ended
            self._room.sent += sum(packed.nbytes for packed in blocks)
            self._room.hold(-task.unsent_bytes)
            task.unsent_bytes = 0
            counts = self._scope.skipped, task.layers_used, self._meter.table()
            self._report_replay()
            totals = self._scope.tally.totals()
            self._send(Output(task.start.task, blocks, ends_step, ended, seconds, *counts, totals))

    def _report_replay(self) -> None:
        replay = self._scope.replay
        if (replay.done, replay.total) != self._replayed:
            self._replayed = Replayed(replay.done, replay.total)
            self._send(self._replayed)

    def _close(self, task: WorkerTask) -> None:
        with self._tasks_lock:
            if self._tasks.pop(task.start.task, None) is None:
                return
        try:
            with contextlib.suppress(Interrupted):
                task.close(self._codec)
        except Exception:
            traceback.print_exc()  # A generator's clean-up failed, and nobody waits to hear of it.

    def _look_in(self) -> None:
        with self._send_lock:
            step = self._step
            if step is None:
                return
            task, deadline = step
            self._report_replay()
            seconds = time.perf_counter() - deadline
            if seconds >= WATCH_SECONDS / 2:
                self.flush()
            if seconds >= STUCK_SECONDS:
                if not self._stuck_for or self._stuck_for < LONG_STUCK_SECONDS <= seconds:
                    self._send(Stuck(task.start.task, seconds >= LONG_STUCK_SECONDS))
                self._stuck_for = seconds
                self._return_waiting_tasks()
            replaying = self._replayed.done < self._replayed.total  # `timeout` must see it advance
            pause = max(WATCH_SECONDS, 0 if replaying else min(seconds, LONGEST_WATCH_SECONDS))
            self._watchdog.arm(max(0.0, -seconds) + pause)

    def _return_waiting_tasks(self) -> None:
        with self._tasks_lock:
            waiting = [
                task
                for task in self._tasks.values()
                if task.start.movable and not (task.begun or task.over)
            ]
            for task in waiting:
                task.over = True
                del self._tasks[task.start.task]
        for task in waiting:
            self._send(Returned(task.start.task, task.start.split))
