"""A feed: one pass over one segment, as tasks on workers and their output put back in order.

    supply --(feeder thread)--> tasks --(Start, Pull)--> workers --(Output)--> reader

Work happens only on credit: each `Pull` allows a number of elements, and is sent only while the
job's bounds have room for them. Whatever the reader is waiting for gets credit regardless, so no
bound can stop a pipeline for good. The job's lock guards everything here, and is never held while
user code runs or a supply is read.
"""

from __future__ import annotations

import itertools
import threading
from collections import deque
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self

from headrace.executors.task_source import Unit, supply_units
from headrace.graph.node import ENDLESS
from headrace.graph.state.columns import row
from headrace.graph.state.records import State, outer_layers
from headrace.graph.state.remainder import InputSpan
from headrace.protocol.messages import FATAL, Call, Cancel, Output, PackedBlock, Pull, Start
from headrace.scheduler.flow.credit_window import Credit, CreditWindow, elements_in
from headrace.scheduler.flow.task_sizer import LONGEST_TASK_SECONDS, TASK_SECONDS
from headrace.scheduler.planning.planner import Segment
from headrace.scheduler.pool import Handle
from headrace.scheduler.recovery import is_traced
from headrace.scheduler.runners import out_of_order
from headrace.worker.loop import Interrupted

if TYPE_CHECKING:
    from headrace.scheduler.job import Job

# Streams that are read side by side gain nothing from running far ahead of each other.
MOST_PARCELS_PER_STREAM = 8
STREAM_STEP_SECONDS = 0.01
FIRST_STREAM_STEP = 256

_TURN = attrgetter("turn")


class Task:
    def __init__(self, feed: Feed, split: Unit) -> None:
        self.number = -1  # given anew each time that it is sent to a worker
        self.feed = feed
        self.turn = next(feed.turns)  # its place in the line for workers and credit
        self.split = split
        self.left = split.span
        self.before = row(split.states, 0)
        """What the reader has not got of the split, and the input's state where that starts."""

        self.calling: tuple[str, int] | None = None
        self.bisect_range = feed.job.bisect_ranges.get((feed.segment.number, split.span.start))
        self.worker: Handle | None = None
        self.credits: deque[Credit] = deque()
        self.blocks: deque[PackedBlock] = deque()
        self.done = self.half_done = False
        self.made = self.nbytes = 0
        self.seconds = 0.0


class Feed:
    def __init__(
        self,
        job: Job,
        segment: Segment,
        epoch: int,
        count: int,
        state: State,
        *,
        final: bool = False,
    ) -> None:
        self.job = job
        self.segment = segment
        self.epoch = epoch
        self.final = final
        self.closed = False
        self.rest, self.resume = segment.input_at(count, state)
        self._unsupplied = self.rest.input_count
        self._order: deque[Task] = deque()  # those that the reader has not got past
        self._running: dict[Task, None] = {}
        self._wanting: set[Task] = set()  # those of them that may lack a worker or credit
        self.turns = itertools.count()
        self._opened: list[Task] = []  # those that it reads side by side
        self._supplied = self._all_opened = False
        self._sizer = job.pace_of(segment)
        self.ledger = CreditWindow(job, segment, final=final)
        self._reader_waits = self._feeder_waits = False
        self._awaited: Task | None = None
        self._readable = threading.Condition(job.lock)
        self._wants_unit = threading.Condition(job.lock)
        job.feeds.append(self)
        job.count_streams()
        if segment.is_one_task:
            self.add(Unit(None, 1, InputSpan(0, 1, count), resume=state), 0)
            self.end_supply()
        elif not segment.takes_calls:
            threading.Thread(
                target=supply_units, args=(self,), name="headrace-feeder", daemon=True
            ).start()

    # The feeder's side.

    def wait_for_room(self) -> tuple[int, int]:
        """The size of the next split, and the credit that it will start with."""
        with self.job.lock:
            while not (self.closed or (room := self._room_for_unit())):
                self._feeder_waits = True
                self._wants_unit.wait()
            if self.closed or not room:
                raise Interrupted
            return room

    def add(self, split: Unit, credit: int) -> None:
        with self.job.lock:
            task = Task(self, split)
            self._order.append(task)
            if split.outcome is not None:
                task.done = True
                self._store(task, split.outcome)
            else:
                self._unsupplied = split.span.end
                self._running[task] = None
                self._wanting.add(task)
                if credit:
                    self._grant(task, split.length if self.segment.exact else credit)
            if self.closed:
                self._discard()

    def add_call(self, call: Call) -> None:
        """The trainer bounds how many there are, so each has its credit."""
        self.add(
            Unit(call.argument, 1, InputSpan(call.number, call.number + 1), worker=call.worker), 1
        )

    def end_supply(self) -> None:
        self._supplied = True

    def _room_for_unit(self) -> tuple[int, int] | None:
        segment, running = self.segment, self._running
        if self._supplied or any(task.worker is None for task in self._wanting):
            return None
        if self.resume is not None and running:
            return None  # a filter may drop all of the split, and leave the state to the next
        if segment.cycle:
            ahead = len(self._order) <= segment.cycle + self.ledger.least_depth()
            return (1, 0) if len(running) < segment.cycle and ahead else None
        # A task that waits for more credit keeps what it has read, which no account shows.
        if len(running) > self.job.steps_per_worker(segment) * len(self.job.pool.workers):
            return None
        if segment.concurrency and not self._sizer.is_known and self._has_first_calls():
            return None
        allowed = self.ledger.allowance(
            due=not self._order and self._starved(),
            behind=segment.expands and segment.ordered and bool(self._order),
            reader_waits=self._reader_waits,
        )
        if not allowed:
            return None
        budget = self.job.budget
        # The next segment pays for each split too, and a serial one cannot share that cost.
        block_bytes = budget.block_bytes(segment) * (1 if self.final else 2)
        size = self._sizer.split_size(block_bytes, budget.step_bytes(segment))
        if segment.concurrency:
            # A worker's splits must keep all its calls going. Larger ones save messages.
            in_flight = segment.concurrency // self.job.pool.sharers // segment.calls_per_element
            size = max(
                size, in_flight // 4, min(in_flight // 2, self._sizer.inputs_in(block_bytes))
            )
        size = min(size, allowed if segment.exact else self._sizer.inputs_for(allowed))
        # An expansion may wait long for a worker, and would keep credit from the others.
        return size, 0 if segment.expands else allowed

    def _has_first_calls(self) -> bool:
        """Results of unknown size cannot count against `memory`, so only a few are asked for."""
        calls = sum(task.split.length for task in self._running) * self.segment.calls_per_element
        return len(self._running) >= self.job.pool.sharers and calls >= 2 * self.segment.concurrency

    # Handing out work.

    def _starved(self) -> bool:
        return not self.job.budget.buffered_blocks if self.final else self._reader_waits

    def _grant(self, task: Task, elements: int) -> None:
        allowed = task.made + sum(credit.elements for credit in task.credits)
        if self.segment.has_streams:  # the reader may need only a few, and needs those soon
            elements = min(elements, FIRST_STREAM_STEP + 2 * allowed)
        if task.bisect_range is not None:
            elements = task.bisect_range.limit(task.split.span.given + allowed, elements)
        # Calls that are under way all finish, whatever the size of a step.
        certain = self._sizer.bytes_of(task.split.length) if self.segment.concurrency else 0
        task.credits.append(self.ledger.grant(elements, certain))
        if task.worker is not None:
            task.worker.steps += 1
            task.worker.send(self._pull(task, task.worker, elements))

    def _pull(self, task: Task, worker: Handle, elements: int) -> Pull:
        budget, segment = self.job.budget, self.segment
        # A call that was declined would be overtaken by the next one for its worker.
        share = ENDLESS if segment.takes_calls else max(1, self._share_of(worker))
        seconds = max(3 * TASK_SECONDS, 1.4 * self._sizer.seconds)
        # With a buffer to live on, fewer messages count for more than haste.
        if segment.has_streams:
            longest = LONGEST_TASK_SECONDS if self.final else seconds
            seconds = min(longest, STREAM_STEP_SECONDS * (1 + 2 * budget.buffered_blocks))
        until, traced = worker.received_bytes + share, is_traced(task, self.job.bisect_ranges)
        return Pull(task.number, elements, budget.step_bytes(segment), seconds, until, traced)

    def _share_of(self, worker: Handle) -> int:
        """How many more bytes `worker` may make, with those that its open pulls stand for."""
        free, workers = self.job.budget.free_bytes(final=self.final), len(self.job.pool.workers)
        if self.segment.concurrency:  # calls for which memory was set aside must not be put off
            tasks = worker.tasks.values()
            return sum(c.nbytes for task in tasks for c in task.credits) + max(0, free) // workers
        free += self.ledger.step_bytes * len(self._running)
        return free // (1 if self.segment.is_one_task else workers)

    def schedule(self) -> None:
        """Does whatever has become possible."""
        for task in sorted(self._wanting, key=_TURN):
            if task.worker is None and not self._place(task):
                continue
            while not self._is_content(task) and self._extend_credit(task):
                pass
            if self._is_content(task):
                self._wanting.discard(task)
        if self._reader_waits and self._has_news():
            self._reader_waits = False
            self._readable.notify()
        if self._feeder_waits and self._room_for_unit():
            self._feeder_waits = False
            self._wants_unit.notify()

    @property
    def content_tasks(self) -> int:
        """How many are known to have a worker and all the credit that they can use."""
        return len(self._running) - len(self._wanting)

    def _is_content(self, task: Task) -> bool:
        segment, credits = self.segment, len(task.credits)
        if segment.cycle and credits + len(task.blocks) >= MOST_PARCELS_PER_STREAM:
            return True
        return credits >= (2 if segment.has_streams or (segment.expands and task.made) else 1)

    def _extend_credit(self, task: Task) -> bool:
        segment = self.segment
        beside = task.worker.tasks.values() if segment.expands and task.worker else ()
        if any(t.half_done and segment.number in t.feed.segment.holds_back for t in beside):
            return False
        if segment.cycle and segment.ordered:
            next_up, behind = task is self._awaited, False
        else:
            next_up = task is self._order[0]
            behind = segment.ordered and not next_up
        due = next_up and self._starved() and not (task.credits or task.blocks)
        self._all_opened |= self._supplied or len(self._running) >= segment.cycle
        if not (due or self._all_opened or self.job.budget.size is None):
            return False  # the first streams would use up the share of those yet to open
        credit = self.ledger.allowance(due=due, behind=behind, reader_waits=self._reader_waits)
        if credit:
            self._grant(task, credit)
        return bool(credit) and not segment.cycle  # side by side, each gets its turn

    def _place(self, task: Task) -> bool:
        worker = self.job.assign(task)
        if worker is None:
            return False
        segment, budget = self.segment, self.job.budget
        start = Start(
            task.number,
            max(0, segment.number),
            task.split.contents,
            self.epoch,
            budget.block_bytes(segment),
            length=task.split.length if segment.exact else None,
            final=self.final,
            movable=not (segment.has_streams or segment.concurrency or segment.takes_calls),
            concurrent=segment.concurrency > 0,
            sharers=self.job.pool.sharers,
            first=task.split.span.given if segment.is_one_task else task.split.span.start,
            states=task.split.states,
            resume=task.split.resume,
            may_block=segment.expands,
            holds_back=(segment.holds_back.start, segment.holds_back.stop),
        )
        task.split = task.split._replace(contents=None)
        worker.steps += len(task.credits)
        worker.send(start, *(self._pull(task, worker, credit.elements) for credit in task.credits))
        return True

    # The workers' side.

    def on_output(self, task: Task, output: Output) -> None:
        self._wanting.add(task)
        for packed in output.blocks:
            self._store(task, packed)
        if output.blocks:
            self.ledger.step_bytes = sum(packed.nbytes for packed in output.blocks)
        task.seconds += output.seconds
        if self.resume is not None and (task.made or output.ends_task):
            unused = 0 if task.made else self.segment.layers - output.fed
            self.resume = outer_layers(self.resume, unused)
        if output.ends_task:
            self._finish(task)
            self._sizer.record(task.split.length, task.made, task.seconds, task.nbytes)
        elif output.ends_step:
            task.half_done = True
            self._settle(task)

    def on_returned(self, task: Task, contents: Any) -> None:
        if task.worker is not None:
            task.worker.steps -= len(task.credits)
        self.job.unassign(task)
        self._wanting.add(task)
        task.split, task.half_done = task.split._replace(contents=contents), False

    def on_lost(self, task: Task, error: PackedBlock) -> None:
        self._store(task, error)
        self._finish(task)

    def _store(self, task: Task, packed: PackedBlock) -> None:
        task.blocks.append(packed)
        task.made += elements_in(packed)
        task.nbytes += packed.nbytes
        self.ledger.made(packed, task.credits[0] if task.credits else None)

    def _settle(self, task: Task) -> None:
        self.ledger.settle(task.credits.popleft())
        if task.worker is not None:
            task.worker.steps -= 1

    def _finish(self, task: Task) -> None:
        task.done = True
        while task.credits:
            self._settle(task)
        del self._running[task]
        self._wanting.discard(task)
        self.job.unassign(task)
        if not (task.blocks or (self.segment.cycle and self.segment.ordered)):
            self._order.remove(task)

    # The reader's side.

    @property
    def ended(self) -> bool:
        return self._supplied and not self._order

    @property
    def at_rest(self) -> bool:
        """Whether nothing more will be made until the consumer takes something."""
        busy = any(task.credits for task in self._running)
        return not busy and (self._supplied or self._feeder_waits or self.segment.takes_calls)

    def pop(self) -> PackedBlock | None:
        """The next block, if it is here."""
        task = self._next_with_parcels()
        if task is None:
            return None
        packed = self._pop_from(task)
        if self.segment.reordered and packed.kind != FATAL:
            states = out_of_order.states_of(packed, task, self._order, self._unsupplied)
            packed = packed._replace(states=states)
        if task.done and not task.blocks:
            self._order.remove(task)
        return packed

    def _next_with_parcels(self) -> Task | None:
        if self.segment.ordered:
            return self._order[0] if self._order and self._order[0].blocks else None
        return next((task for task in self._order if task.blocks), None)

    def _pop_from(self, task: Task) -> PackedBlock:
        packed = task.blocks.popleft()
        self.ledger.read(packed)
        if self.segment.cycle and not task.done:  # it is now the last in line for credit
            task.turn = next(self.turns)
            self._wanting.add(task)
        return packed

    def _has_news(self) -> bool:
        if self.closed:
            return True
        if self._awaited is not None:
            return self._awaited.done or bool(self._awaited.blocks)
        if self.segment.cycle and self.segment.ordered:
            return self._supplied or bool(self._order)
        return self.ended or self._next_with_parcels() is not None

    def _wait(self, task: Task | None) -> None:
        """Returns once `task`, or the feed as a whole, has a packed block or has ended."""
        with self.job.lock:
            self._awaited = task
            ready = self._has_news()
        if not ready:
            self.job.flush_own_output()
            with self.job.scope.idling(), self.job.lock:
                while not self._has_news():
                    self._reader_waits = True
                    self.job.schedule()
                    self._readable.wait()
                self._reader_waits = False
        if self.closed:
            raise Interrupted

    def next_block(self, task: Task | None = None) -> PackedBlock | None:
        self._wait(task)
        with self.job.lock:
            if self.closed:
                raise Interrupted
            packed = self.pop() if task is None else self._pop_from(task) if task.blocks else None
            self.job.schedule()
            return packed

    def next_stream(self) -> Task | None:
        """For a reader that takes blocks from several tasks in turn."""
        self._wait(None)
        with self.job.lock:
            if not self._order:
                return None
            task = self._order.popleft()
            self._opened = [t for t in (*self._opened, task) if t.blocks or not t.done]
            self.job.schedule()
            return task

    def close(self) -> None:
        with self.job.lock:
            if not self.closed:
                self.closed = True
                self.job.feeds.remove(self)
                self.job.count_streams()
                self._discard()
                self._readable.notify()
                self._wants_unit.notify()

    def _discard(self) -> None:
        for task in list(self._running):
            if task.worker is not None:
                task.worker.send(Cancel(task.number))
            elif isinstance(task.split.contents, PackedBlock):
                self.job.codec.receive(task.split.contents)
            self._finish(task)
        for task in (*self._order, *self._opened):
            while task.blocks:
                self.job.codec.receive(self._pop_from(task))
        self._order.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
