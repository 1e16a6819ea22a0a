"""A segment runner: one pass over one segment, as tasks whose output is put back in order.

    task source --> tasks --(Start, Pull)--> workers --(Output)--> blocks in order --> reader

A task is `running` from when it is added until its last output has come. Meanwhile it may want a
worker, or more credit, and `schedule` gives it those as soon as they are to be had. It stays in the
order until the reader has got all its blocks. The reader is the consumer's buffer for the last
segment, and otherwise a serial stage or the next segment's task source.

`schedule` looks only at the tasks that want something, so an event costs about the same however
many tasks run. The subclasses say where tasks come from, and which worker may take them.
"""

import itertools
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from headrace.graph.state.records import StreamPosition
from headrace.protocol.losses import BisectRanges
from headrace.protocol.messages import Cancel, Output, Pull, Start
from headrace.protocol.packed_blocks import PackedBlock
from headrace.scheduler.events import Answer, Command, Free, Send, WantsBlock, WantsStream
from headrace.scheduler.flow.budget import Budget
from headrace.scheduler.flow.credit_window import CreditWindow, Need
from headrace.scheduler.flow.depth import Depth
from headrace.scheduler.flow.task_sizer import TaskSizer
from headrace.scheduler.planning.segments import Segment
from headrace.scheduler.pool import Pool
from headrace.scheduler.recovery import is_traced
from headrace.scheduler.tasks import Task, WorkerState

# One block is being read, and one is on its way to the reader.
BLOCKS_BEYOND_WORKERS = 2


@dataclass
class Resources:
    """What all runners of one job draw on."""

    job: int
    commands: list[Command]
    pool: Pool
    budget: Budget
    depth: Depth
    bisect_ranges: BisectRanges
    live_start: int = 0
    rounds: Counter[int] = field(default_factory=Counter)
    """For each stage of actors, the rounds that are allowed and that no runner has taken."""

    lacks_workers: bool = False
    """Whether a task has found no worker, since the pool last grew."""

    is_held_back: bool = False
    """Whether that or the depth has kept work back during this event."""

    def depth_was_reached(self) -> None:
        budget, self.is_held_back = self.budget, True
        self.depth.reached(budget.held_bytes, budget.earlier_bytes, budget.buffered_bytes)


class SegmentPass(NamedTuple):
    """What a runner is to run."""

    key: Hashable
    segment: Segment
    epoch: int
    position: StreamPosition
    final: bool
    """Whether its reader is the consumer."""


class SegmentRunner:
    steps_per_worker = 2
    """With two, a worker has its next step at hand when it finishes one."""

    is_movable = False
    """Whether a stuck worker should hand back the tasks that it has not begun."""

    is_concurrent = False

    _priority: Any = attrgetter("turn")
    """The task for which this is least gets a worker or credit first."""

    def __init__(self, work: SegmentPass, resources: Resources, sizer: TaskSizer) -> None:
        self.key, self.segment, self._epoch, _, self._final = work
        self._resources = resources
        self._commands, self._pool = resources.commands, resources.pool
        self._budget = resources.budget
        self._sizer = sizer
        self.window = CreditWindow(
            resources.budget,
            resources.depth,
            work.segment.demand,
            resources.depth_was_reached,
            final=work.final,
        )
        self._order: deque[Task] = deque()
        self._running: dict[Task, None] = {}
        self._wanting: set[Task] = set()
        self._turns = itertools.count()
        self._has_all_tasks = False
        self._wish: WantsBlock | WantsStream | None = None
        """What the reader is waiting for."""

        self._begin(work.position)

    # What each kind of segment decides.

    def _begin(self, position: StreamPosition) -> None:
        """Starts to get tasks."""

    def _worker_for(self, task: Task) -> WorkerState | None:
        raise NotImplementedError

    def _is_content(self, task: Task) -> bool:
        """Whether it has all the credit that it can use for now."""
        return bool(task.credits)

    @property
    def streams(self) -> int:
        """How many steps of this segment its reader may hold at once."""
        return 1

    @property
    def min_in_flight(self) -> int:
        """The blocks that keep every worker busy."""
        return self.steps_per_worker * len(self._pool.workers) + BLOCKS_BEYOND_WORKERS

    @property
    def _width(self) -> int:
        """How many tasks or workers make its elements at once."""
        return len(self._pool.workers)

    @property
    def _step_bytes(self) -> int:
        return self._budget.step_bytes

    @property
    def _block_bytes(self) -> int:
        return self._budget.block_bytes

    @property
    def _step_seconds(self) -> float:
        return self._sizer.step_seconds

    def _bytes_for(self, worker: WorkerState) -> int:
        """How many more bytes `worker` may make, with those that its open pulls stand for."""
        return self._bytes_for_all() // len(self._pool.workers)

    def _bytes_for_all(self) -> int:
        free = self._budget.free_bytes(final=self._final)
        return free + self.window.step_bytes * len(self._running)

    def _first_count(self, task: Task) -> int:
        return task.span.start

    # Handing out work.

    def schedule(self) -> None:
        """Does whatever has become possible.

        Once one task has found no worker or no credit, those after it would not either. Only the
        task that the reader comes to next may still be due.
        """
        has_workers = has_credit = True
        for task in sorted(self._wanting, key=self._priority):
            if task.worker is None and not (has_workers := has_workers and self._start(task)):
                continue
            if (has_credit or self._is_next(task)) and not self._must_wait(task):
                has_credit &= self._top_up(task)
            if self._is_content(task):
                self._wanting.discard(task)

    def _add(self, task: Task) -> None:
        task.turn = next(self._turns)
        self._order.append(task)
        self._running[task] = None
        self._wanting.add(task)

    def _start(self, task: Task) -> bool:
        """Sends the task to a worker, if one is free for it."""
        if (worker := self._worker_for(task)) is None:
            return False
        self._pool.assign(task, worker)
        segment = self.segment
        start = Start(
            task.number,
            max(0, segment.number),
            task.contents,
            self._epoch,
            self._block_bytes,
            length=task.length if segment.exact else None,
            final=self._final,
            movable=self.is_movable,
            concurrent=self.is_concurrent,
            sharers=self._pool.sharers,
            first=self._first_count(task),
            states=task.input_states,
            resume=task.resume,
            may_block=segment.may_block,
            holds_back=(segment.holds_back.start, segment.holds_back.stop),
        )
        task.contents = None
        worker.steps += len(task.credits)
        pulls = [self._pull(task, worker, credit.elements) for credit in task.credits]
        self._commands.append(Send(worker, (start, *pulls)))
        return True

    def _top_up(self, task: Task) -> bool:
        """Gives the task credit until it is content. False if a bound has stopped that."""
        while not self._is_content(task):
            if not self._extend_credit(task):
                return False
        return True

    def _extend_credit(self, task: Task) -> bool:
        is_next = self._is_next(task)
        need = self._need(is_next and self._is_dry(task), self.segment.ordered and not is_next)
        if elements := self.window.allowance(need):
            self._grant(task, elements)
        return bool(elements)

    def _is_next(self, task: Task) -> bool:
        return task is self._order[0]

    def _must_wait(self, task: Task) -> bool:
        """Whether the task's worker is halfway through a task of a later segment.

        Take a generator that waits for the trainer's reply to its last element, and a `map` after
        it. If it took a step now, it would block the worker that still has that element to map.
        """
        beside = task.worker.tasks.values() if task.worker and self.segment.may_block else ()
        number = self.segment.number
        return any(other.half_done and number in other.segment.holds_back for other in beside)

    @property
    def _is_starved(self) -> bool:
        return not self._budget.buffered_blocks if self._final else self._wish is not None

    def _is_dry(self, task: Task) -> bool:
        """Whether the reader has nothing, and would never get anything of this task."""
        return self._is_starved and not (task.credits or task.blocks)

    def _need(self, due: bool, behind: bool) -> Need:
        waits, steps = self._wish is not None, self.steps_per_worker * self._width
        return Need(due, waits, self.min_in_flight, steps, behind, self.segment.may_block)

    def _grant(self, task: Task, elements: int, least_bytes: int = 0) -> None:
        ranges = self._resources.bisect_ranges
        if ranges and (within := ranges.get((self.segment.number, task.span.start))):
            elements = within.limit(task.span.given + task.allowed, elements)
        task.credits.append(self.window.grant(elements, least_bytes))
        if task.worker is not None:
            task.worker.steps += 1
            self._commands.append(Send(task.worker, (self._pull(task, task.worker, elements),)))

    def _pull(self, task: Task, worker: WorkerState, elements: int) -> Pull:
        ranges = self._resources.bisect_ranges
        until = worker.received_bytes + max(1, self._bytes_for(worker))
        traced = bool(ranges) and is_traced(task, ranges)
        return Pull(task.number, elements, self._step_bytes, self._step_seconds, until, traced)

    # What the workers say.

    def on_output(self, task: Task, output: Output) -> None:
        self._wanting.add(task)
        for packed in output.blocks:
            self._store(task, packed)
        if output.blocks:
            self.window.step_bytes = sum(packed.nbytes for packed in output.blocks)
        task.seconds += output.seconds
        if output.ends_task:
            self._finish(task)
            self._sizer.record(task.length, task.made, task.seconds, task.nbytes)
        elif output.ends_step:
            task.half_done = True
            self._settle(task)

    def on_returned(self, task: Task, contents: Any) -> None:
        """The task keeps its credit, and waits for another worker."""
        if task.worker is not None:
            task.worker.steps -= len(task.credits)
        self._unassign(task)
        self._wanting.add(task)
        task.contents, task.half_done = contents, False

    def fail(self, task: Task, error: PackedBlock) -> None:
        """Ends the task with an error, which keeps its place in the order."""
        self._store(task, error)
        self._finish(task)

    def _store(self, task: Task, packed: PackedBlock) -> None:
        task.blocks.append(packed)
        task.made += packed.elements
        task.nbytes += packed.nbytes
        self.window.made(packed, task.credits[0] if task.credits else None)

    def _settle(self, task: Task) -> None:
        self.window.settle(task.credits.popleft())
        if task.worker is not None:
            task.worker.steps -= 1

    def _finish(self, task: Task) -> None:
        task.done = True
        while task.credits:
            self._settle(task)
        del self._running[task]
        self._wanting.discard(task)
        self._unassign(task)
        self._drop_if_read(task)

    def _unassign(self, task: Task) -> None:
        worker, task.worker = task.worker, None
        if worker is not None:
            del worker.tasks[task.number]

    def _drop_if_read(self, task: Task) -> None:
        if task.done and not task.blocks:
            self._order.remove(task)

    # The reader's side.

    @property
    def has_ended(self) -> bool:
        return self._has_all_tasks and not self._order

    @property
    def is_at_rest(self) -> bool:
        """Whether nothing more will be made until the reader takes something."""
        return not any(task.credits for task in self._running)

    @property
    def is_awaited(self) -> bool:
        return self._wish is not None

    def wish(self, wish: WantsBlock | WantsStream) -> None:
        self._wish = wish

    def answer(self) -> None:
        """Gives the reader what it waits for, if that is here."""
        if self._wish is not None and ((packed := self.pop()) is not None or self.has_ended):
            self._reply(packed)

    def _reply(self, value: Any) -> None:
        self._wish = None
        self._commands.append(Answer(self.key, value))

    def pop(self) -> PackedBlock | None:
        """The next block, if it is here."""
        if self.segment.ordered:
            task = self._order[0] if self._order and self._order[0].blocks else None
        else:
            task = next((task for task in self._order if task.blocks), None)
        if task is None:
            return None
        packed = self._take(task)
        self._drop_if_read(task)
        return packed

    def _take(self, task: Task) -> PackedBlock:
        packed = task.blocks.popleft()
        self.window.read(packed)
        return packed

    def close(self) -> None:
        """Calls off its tasks, and frees all that they have made."""
        for task in list(self._running):
            if task.worker is not None:
                self._commands.append(Send(task.worker, (Cancel(task.number),)))
            elif isinstance(task.contents, PackedBlock):
                self._commands.append(Free(task.contents))
            self._finish(task)
        for task in self._order:
            for packed in task.blocks:
                self.window.read(packed)
                self._commands.append(Free(packed))
        self._order.clear()
        if self._wish is not None:
            self._commands.append(Answer(self.key, None, is_closed=True))
