"""A worker: runs tasks a step at a time, as the coordinator pulls on them.

    Start, Pull, Cancel --> handle() --> inbox --> serve() --> task's outbox --> Output

User code runs on the thread that calls `serve`, one call at a time, as it would in a plain loop.
The exception is a `map` with `concurrency`, whose tasks take turns on helper threads.

A step gathers blocks until it has enough or its time is up. User code may block in the middle of
one, even until the consumer has seen what it made before. So a watchdog sends what is in the
outbox, tells the coordinator that this worker is stuck, and hands back the tasks that wait behind.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from headrace.data.blocks import Block, Columns
from headrace.graph.access import open_task, state_layers_of
from headrace.graph.context.room import Line, Room
from headrace.graph.context.run import Run
from headrace.graph.context.scope import IDLE, Scope, close_iterator, taking_turn
from headrace.graph.live import LiveIterator
from headrace.graph.node import Node
from headrace.graph.state.columns import Runs, pick
from headrace.graph.state.cursor import START, Cursor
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
from headrace.protocol.packed_blocks import CannotTravel, Codec, PackedBlock, pack_fatal
from headrace.support.errors import PipelineError
from headrace.support.system.threads import ThreadPool
from headrace.support.system.watchdog import Watchdog
from headrace.worker.metering import maker_of
from headrace.worker.outbox import drain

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


class _Task:
    def __init__(self, start: Start, programs: Callable[[], list[Node]]) -> None:
        self.start = start
        self.programs = programs
        self.name = "the pipeline"
        self.blocks: Iterator[Block | LiveIterator] | None = None
        self.live: LiveIterator | None = None
        self.leftover: Block | None = None
        self.outbox: deque[Block] = deque()
        self.made = self.unsent_bytes = 0
        self.stage = IDLE
        self.cursor = START
        self.sent = 0
        self.begun = False
        self.over = False
        self.stepping = threading.Lock()

    def cut_live(self) -> None:
        if self.live is not None and (block := self.live.cut()) is not None:
            self.outbox.append(block)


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
        self._tasks: dict[int, _Task] = {}
        self._tasks_lock = threading.Lock()
        self._send_lock = threading.RLock()
        self._room = Room()
        self._lines: defaultdict[int, Line] = defaultdict(lambda: Line(self._room))
        self._helpers = ThreadPool(MOST_HELPERS, self._prepare_thread)
        self._turn = threading.Lock()
        self._watchdog = Watchdog(self._look_in)
        self._step: tuple[_Task, float] | None = None  # with the time that it should end
        self._stuck_for = 0.0
        self._replayed = Replayed(0, 0)
        self._stopped = self._closing = False
        self._on_clean_up: Callable[[], object] = list

    @property
    def in_step(self) -> bool:
        return self._step is not None

    def handle(self, message: Start | Pull | Cancel) -> None:
        """Any thread may call this. It never waits for user code."""
        with self._tasks_lock:
            if isinstance(message, Start):
                self._scope.sharers = message.sharers
                self._has_concurrent_tasks |= message.concurrent
                self._tasks[message.task] = _Task(message, self.programs)
                return
            task = self._tasks.get(message.task)
        if task is None:
            return
        if isinstance(message, Cancel):
            task.over = True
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
                step[0].cut_live()
                if step[0].outbox:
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

    def _start_in_turn(self, task: _Task, pull: Pull | None) -> None:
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

    def _advance(self, task: _Task, pull: Pull | None) -> None:
        with self._tasks_lock:
            declined = pull is None or self._room.sent >= pull.until_bytes or self._must_wait(task)
            task.begun = task.begun or not (task.over or declined)
        if pull is not None and not task.over:
            if declined:
                self._report(task, ends_step=True)
            else:
                self._take_step(task, pull)
        if task.over and task.start.concurrent:
            self._close(task)
        elif task.over:
            self._closing = True
            self._on_clean_up()
            self._close(task)
            self._closing = False

    def _must_wait(self, task: _Task) -> bool:
        half_done = (each for each in self._tasks.values() if each.begun and not each.over)
        return task.start.may_block and any(
            task.start.segment in range(*each.start.holds_back) for each in half_done
        )

    def _take_step(self, task: _Task, pull: Pull) -> None:
        started, error, ended = time.perf_counter(), None, True
        try:
            try:
                if not task.start.concurrent:
                    self._scope.tracer = self._tracer(pull)
                    self._step = task, started + pull.seconds
                    self._watchdog.arm(pull.seconds + WATCH_SECONDS)
                    if self.mailbox is not None and not self._has_concurrent_tasks:
                        self.mailbox.hold(pull.seconds + WATCH_SECONDS)
                ended = self._gather(task, pull, started + pull.seconds)
                if ended:
                    close_iterator(task.blocks)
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

    def _gather(self, task: _Task, pull: Pull, deadline: float) -> bool:
        """Moves a step's elements to the outbox, and says whether they were the last."""
        blocks = task.blocks or self._open(task)
        most, room = pull.elements, pull.nbytes
        while True:
            if task.live is not None:
                outer, count = self._meter.enter(task.stage), 0
                try:
                    count, nbytes = task.live.pull(most, room, deadline - time.perf_counter())
                finally:
                    self._meter.leave(outer, count)
                if task.live.ended:
                    with self._send_lock:
                        task.cut_live()
                        task.live = None
            else:
                block, task.leftover = task.leftover or next(blocks, None), None
                if block is None:
                    return True
                if isinstance(block, LiveIterator):
                    task.live = block
                    continue
                block, task.leftover = block.split(min(most, _fitting(block, room)))
                count, nbytes = len(block), block.nbytes()
                task.outbox.append(block)
                del block
            most, room = most - count, room - nbytes
            task.made += count
            if task.start.concurrent:  # its steps run side by side, so they share their room
                task.unsent_bytes += nbytes
                self._room.hold(nbytes)
                room = room if self._room.is_left else 0
            if task.made == task.start.length:
                return True
            if not most or room <= 0 or task.over or time.perf_counter() > deadline:
                return False

    def _open(self, task: _Task) -> Iterator[Block | LiveIterator]:
        start, task.start = task.start, task.start._replace(split=None)
        split = (
            self._codec.receive(start.split)
            if isinstance(start.split, PackedBlock)
            else start.split
        )
        program = task.programs()[start.segment]
        if self.before_task is not None:
            self.before_task(start)
        task.name, task.stage = program.name, maker_of(program)
        task.cursor = _cursor_for(start, program)
        run = Run(self._scope, start.epoch, 1, start.block_bytes)
        task.blocks = open_task(program, split, run, task.cursor)
        return task.blocks

    def _report(
        self,
        task: _Task,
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
                outer = self._meter.enter(task.stage)  # handing on is part of a stage's work
                try:
                    task.cut_live()
                    for block in drain(task.outbox):
                        self._pack(task, block, blocks)
                except Exception as raised:
                    error, ended = raised, True
                self._meter.enter(outer)
                if error is not None:
                    blocks.append(pack_fatal(self._codec, error))
                task.over |= ended
            self._room.sent += sum(packed.nbytes for packed in blocks)
            self._room.hold(-task.unsent_bytes)
            task.unsent_bytes = 0
            counts = (
                self._scope.skipped,
                getattr(task.cursor, "inlet", START).layers_used,
                self._meter.table(),
            )
            self._report_replay()
            self._send(Output(task.start.task, blocks, ends_step, ended, seconds, *counts))

    def _report_replay(self) -> None:
        replay = self._scope.replay
        if (replay.done, replay.total) != self._replayed:
            self._replayed = Replayed(replay.done, replay.total)
            self._send(self._replayed)

    def _pack(self, task: _Task, block: Block, blocks: list[PackedBlock]) -> None:
        try:
            packed = self._codec.pack(block, final=task.start.final)
        except CannotTravel as refusal:
            if refusal.index:
                self._pack(task, block.select(slice(refusal.index)), blocks)
            raise PipelineError(
                f"Stage {task.name} gave an element that cannot be pickled, so it cannot leave its "
                f"process: {refusal.reason}. Give plain data such as arrays, numbers, text and "
                'containers of them, or use prefetch(mode="thread").'
            ) from None
        states = task.cursor.states_after(task.cursor.count + task.sent, packed.length)
        task.sent += packed.length
        blocks.append(PackedBlock(*packed[:4], states))

    def _close(self, task: _Task) -> None:
        with self._tasks_lock:
            if self._tasks.pop(task.start.task, None) is None:
                return
        if isinstance(task.start.split, PackedBlock):
            self._codec.receive(task.start.split)
        try:
            with contextlib.suppress(Interrupted):
                close_iterator(task.blocks)
        except Exception:
            traceback.print_exc()  # a generator's clean-up failed, and nobody waits to hear of it
        task.blocks = task.leftover = task.live = None
        task.outbox.clear()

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


def _fitting(block: Block, room: int) -> int:
    """Views take up memory only once they are packed, so those beyond `room` can wait."""
    if isinstance(block, Columns) and block.borrowed:
        return room * len(block) // block.nbytes() + 1
    return len(block)


def _cursor_for(start: Start, program: Node) -> Cursor:
    if start.split is None:
        return Cursor(start.first, start.resume, tracked=True)
    inlet = Cursor(start.first, start.states, tracked=True)
    if isinstance(start.states, tuple | Runs | np.ndarray):
        inlet.track(lambda counts: pick(start.states, counts - start.first))
    if not state_layers_of(program):
        return inlet
    cursor = Cursor(0, start.resume, tracked=True)
    cursor.inlet = inlet
    return cursor
