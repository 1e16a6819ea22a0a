"""The coordinator: it brings the scheduler its events, and carries out its commands.

It has no loop of its own. Whichever thread has an event takes the lock, and carries out all the
commands that follow before it lets go. No command waits or runs user code, so an event holds the
lock only for a moment. Only `load`, which unpickles the plan while no job runs, may hold it for
longer. All else that may take long runs on threads of its own, and comes back as an event:

- a worker thread for each serial segment, whose stages read the segments before them;
- a `TaskSource` for each runner whose tasks are splits;
- the scheduler's timer, and the `Governor`.

It is the same in every mode. Modes differ in the `Codec`, and in the links that `spawn` makes.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator

from headrace.executors.coordination.governor import Governor
from headrace.executors.coordination.links import ThreadLink, WorkerLink
from headrace.executors.coordination.pace_relay import PaceRelay
from headrace.executors.coordination.readers import WaitingReader
from headrace.executors.coordination.task_source import TaskSource
from headrace.graph.context.pacing import Hold, WantsPermit
from headrace.graph.context.scope import Replay, Scope
from headrace.graph.context.tally import combined
from headrace.graph.state.records import StreamPosition
from headrace.protocol.executor import closed_early
from headrace.protocol.messages import Begin, Delivery, FromWorker, Logged, Request, Settings, Start
from headrace.protocol.packed_blocks import Codec, pack_fatal
from headrace.protocol.reports import Ask, Report, summed
from headrace.scheduler import events
from headrace.scheduler.flow.tuning import Tuning
from headrace.scheduler.planning.exchange import connected
from headrace.scheduler.planning.planner import Plan
from headrace.scheduler.planning.segments import Segment
from headrace.scheduler.scheduler import Scheduler, Usage
from headrace.scheduler.tasks import WorkerState
from headrace.support.system.watchdog import Watchdog
from headrace.worker.metering import metered


class Coordinator:
    """`spawn(index)` starts a worker. `on_memory` is told each new bound of the buffer."""

    def __init__(
        self,
        settings: Settings,
        codec: Codec,
        spawn: Callable[[int], WorkerLink],
        deliver: Callable[[Delivery | Logged], None],
        *,
        tuning: Tuning = Tuning(),  # noqa: B008 (It cannot be changed.)
        on_memory: Callable[[int], None] | None = None,
    ) -> None:
        self.settings = settings
        self.deliver = deliver
        self.lock = threading.RLock()
        self.before_task: Callable[[Start], None] | None = None
        self._codec = codec
        self._spawn = spawn
        self._on_memory = on_memory
        pack_error = functools.partial(pack_fatal, codec)
        self._scheduler = Scheduler(settings, tuning, pack_error, time.monotonic)
        self._events: deque[events.Event] = deque()
        self._commands: deque[events.Command] = deque()
        self._is_handling = False
        self._links: dict[WorkerState, WorkerLink] = {}
        self._sources: dict[Hashable, TaskSource] = {}
        self._serial_links: list[ThreadLink] = []
        self._scope = Scope()
        """That of all serial stages."""

        self._paces = PaceRelay(self.lock, self._links)
        self._timer = Watchdog(lambda: self._handle(events.TimerRang()))
        self._governor = Governor(settings, self._usage, self._allow)
        self._governor.look()

    @property
    def workers(self) -> list[WorkerLink]:
        with self.lock:
            return [link for link in self._links.values() if link.index >= 0]

    def load(self, open_plan: Callable[[], Plan], *, is_new: bool = True) -> None:
        """Ends the job. Workers must have the plan's programs before the next one begins."""
        plan: Plan | Exception
        with self.lock:
            self._handle(events.Planned(closed_early()))  # The job must not see the new objects.
            try:
                plan = open_plan()
            except Exception as error:
                plan = error  # It is the first thing that the next job gives.
            self._handle(events.Planned(plan, is_new))

    def on_request(self, request: Request) -> None:
        with self.lock:
            if isinstance(request, Begin):
                self._scope.skips, self._scope.replay = request.skips, Replay()
            self._handle(request)

    def on_message(
        self, link: WorkerLink, message: FromWorker | Logged | WantsPermit | Hold
    ) -> None:
        with self.lock:
            if isinstance(message, Logged):
                self.deliver(message)
            elif isinstance(message, WantsPermit | Hold):
                self._paces.hear(link, message)
            else:
                self._handle(events.Heard(link.state, message))

    def on_death(self, link: WorkerLink, how: str) -> None:
        with self.lock:
            del self._links[link.state]
            self._paces.forget(link)
            self._handle(events.Died(link.state, f"Worker {link.pid}", how))

    def report(self, ask: Ask) -> Report:
        with self.lock:
            if ask.filling:
                self._handle(events.Filling())
            report, scope = self._scheduler.report(ask), self._scope
            pids = tuple(link.pid for link in self.workers if link.pid is not None)
            done, total = report.replay
            return report._replace(
                skipped=report.skipped + scope.skipped,
                worker_pids=pids,
                replay=(done + scope.replay.done, total + scope.replay.total),
                meter=summed([report.meter, scope.meter.table()]),
                totals=combined([scope.tally.totals(), report.totals]),
                starting=report.starting and bool(pids),
            )

    def threads(self) -> dict[str, threading.Thread]:
        """Those of the workers and serial stages in this process, by title."""
        with self.lock:
            return {
                f"Worker {link.index}" if link.index >= 0 else f"Serial stage {number}": link.thread
                for number, link in enumerate([*self._serial_links, *self.workers])
                if isinstance(link, ThreadLink) and link.thread.is_alive()
            }

    def close(self, seconds: float) -> None:
        """Tells all workers to stop, and waits up to `seconds` for those in this process."""
        with self.lock:
            self._handle(events.Planned(closed_early()))
            self._timer.stop()
            self._governor.close()
            links = [*self._serial_links, *self.workers]
            for link in links:
                self._paces.forget(link)
                link.stop()
        deadline = time.monotonic() + seconds
        for link in links:
            if isinstance(link, ThreadLink) and link.thread is not threading.current_thread():
                link.thread.join(max(0.0, deadline - time.monotonic()))
        self._scope.close()

    def _handle(self, event: events.Event) -> None:
        """An event that a signal handler or a finalizer brings during another waits its turn."""
        with self.lock:
            self._events.append(event)
            if self._is_handling:
                return
            try:
                self._is_handling = True
                while self._events:
                    self._commands += self._scheduler.handle(self._events.popleft())
                    while self._commands:
                        self._carry_out(self._commands.popleft())
            finally:
                self._is_handling = False
            self._governor.note_level(self._scheduler.held_bytes)

    def _carry_out(self, command: events.Command) -> None:
        match command:
            case events.Send(worker, messages):
                self._links[worker].send(*messages)
            case Delivery():
                self.deliver(command._replace(skips=self._scope.skips.take_new()))
            case events.CutSplit(runner):
                self._sources[runner].requests.put(command)
            case events.Answer(WaitingReader() as reader):
                reader.answers.put(command)
            case events.SetTimer(seconds):
                self._timer.arm(seconds, only_sooner=True)
            case events.Free(packed):
                self._codec.receive(packed)
            case events.StartSource(runner, job):
                open_reader = functools.partial(self._open_reader, job, None)
                self._sources[runner] = TaskSource(command, self._codec, open_reader, self._handle)
            case events.StopSource(runner):
                self._sources.pop(runner).requests.put(None)
            case events.StartWorker(worker):
                self._link(worker, self._spawn(worker.index))
            case events.StartSerial(worker, job, segment):
                self._link(worker, self._start_serial(job, segment))
            case events.StopSerial(worker):
                self._links.pop(worker).stop()

    def _link(self, worker: WorkerState, link: WorkerLink) -> None:
        link.state, self._links[worker] = worker, link
        self._paces.welcome(link)

    def _start_serial(self, job: int, segment: Segment) -> ThreadLink:
        assert segment.serial is not None
        link = ThreadLink(-1, self._scope, self._codec, self.on_message, owns_scope=False)
        open_reader = functools.partial(self._open_reader, job, link.worker.flush)
        programs = [metered(connected(segment.serial, open_reader))]
        link.worker.programs, link.worker.before_task = programs.copy, self.before_task
        self._serial_links = [
            *(each for each in self._serial_links if each.thread.is_alive()),
            link,
        ]
        return link

    def _open_reader(
        self,
        job: int,
        flush: Callable[[], None] | None,
        segment: Segment,
        epoch: int,
        position: StreamPosition,
    ) -> WaitingReader:
        @contextlib.contextmanager
        def waiting() -> Iterator[None]:
            """A serial segment that is about to wait first sends on what it has."""
            if flush is not None:
                flush()
            with self._scope.idling():
                yield

        reader = WaitingReader(self._codec, self._handle, waiting)
        self._handle(events.Opened(reader, job, segment, epoch, position))
        return reader

    def _usage(self) -> Usage:
        with self.lock:
            return self._scheduler.usage()

    def _allow(self, allowed: events.Allowed) -> None:
        with self.lock:
            if self._on_memory is not None:
                self._on_memory(allowed.memory)
            self._handle(allowed)
