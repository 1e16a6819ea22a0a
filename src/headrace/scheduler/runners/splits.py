"""The runners whose tasks are splits, which they ask a task source for one at a time.

A split is asked for only when there is room for its output and a worker may soon be free. Its size
comes from the `TaskSizer`. After a resume, the splits cover only the spans of the input that the
saved state has left, and the first of them carries what its stages had saved.
"""

from collections import deque
from operator import attrgetter

from headrace.graph.access import Split
from headrace.graph.reordering import remainder_at
from headrace.graph.state.records import State, StreamPosition, input_of, outer_layers
from headrace.graph.state.remainder import InputSpan, Remainder
from headrace.protocol.messages import Output
from headrace.protocol.packed_blocks import FATAL, PackedBlock
from headrace.scheduler.events import CutSplit, StartSource, StopSource
from headrace.scheduler.flow.task_sizer import EARLIER_COST_FACTOR
from headrace.scheduler.runners.base import SegmentRunner
from headrace.scheduler.runners.out_of_order import OutOfOrder
from headrace.scheduler.tasks import Task, WorkerState

# A concurrent split has between these parts of a worker's calls: one in so many.
LEAST_CALLS_PART = 4
MOST_CALLS_PART = 2

# Before the size of a result is known, so many times the concurrency are asked for.
FIRST_CALLS_PER_PLACE = 2

LEAST_BUSY = attrgetter("steps", "last_task")


class ParallelRunner(SegmentRunner):
    is_movable = True

    def _begin(self, position: StreamPosition) -> None:
        self._rest, self._resume = self._input_at(position)
        self._spans = deque(self._rest.spans)
        self._out_of_order = OutOfOrder(self.segment, self._rest)
        self._asked: int | None = None
        """The credit for the split that has been asked for, while that is on its way."""

        job, start = self._resources.job, self._rest.input_position
        self._commands.append(StartSource(self.key, job, self.segment, self._epoch, start))
        if not self._spans:
            self._stop_source()

    def _input_at(self, position: StreamPosition) -> tuple[Remainder, State]:
        """What is left of the input at a position of the output, and the first task's state."""
        layers, start = self.segment.layers, position
        if self.segment.reordered:
            return remainder_at(position, layers), None
        for _ in range(layers):
            start = input_of(start.state)
        return Remainder.all_from(start), position.state if layers else None

    def schedule(self) -> None:
        super().schedule()
        if self._has_all_tasks or self._asked is not None:
            return
        # A filter may drop all of a task's inputs, and so leave the saved state to the next task.
        is_resuming = self._resume is not None and self._running
        if is_resuming or any(task.worker is None for task in self._wanting):
            return
        if (wanted := self._next_split()) is not None:
            (size, self._asked), span = wanted, self._spans[0]
            if within := self._resources.bisect_ranges.get((self.segment.number, None)):
                size = within.limit(span.start, size)
            self._commands.append(CutSplit(self.key, span.start, min(size, span.end - span.start)))

    def _next_split(self) -> tuple[int, int] | None:
        """Its size, and the credit that it will start with. It is None if there is no room."""
        # A task that waits for more credit keeps what it has read, which no account shows.
        if len(self._running) > self.steps_per_worker * len(self._pool.workers):
            return None
        behind = self.segment.may_block and self.segment.ordered and bool(self._order)
        allowed = self.window.allowance(self._need(not self._order and self._is_starved, behind))
        if not allowed:
            return None
        block_bytes = self._block_bytes * (1 if self._final else EARLIER_COST_FACTOR)
        most = allowed if self.segment.exact else self._sizer.inputs_for(allowed)
        return min(self._split_size(block_bytes), most), allowed

    def _split_size(self, block_bytes: int) -> int:
        return self._sizer.split_size(block_bytes, self._step_bytes)

    def on_supplied(self, split: Split | PackedBlock | None) -> None:
        credit, self._asked, span = self._asked, None, self._spans.popleft()
        if isinstance(split, Split):
            part = span._replace(stop=span.start + split.length)
            if part.end < span.end:
                self._spans.appendleft(InputSpan(part.end, span.stop))
            resume = Remainder(part.start, None, (part,)).as_state() if part.given else self._resume
            task = Task(self.key, self.segment, part, *split, resume)
            self._add(task)
            if self.segment.reordered:
                self._out_of_order.add(task)
            if credit:
                self._grant(task, split.length if self.segment.exact else credit)
        elif split is not None:
            self._add(task := Task(self.key, self.segment, InputSpan(span.start, span.start + 1)))
            self.fail(task, split)
        if not (self._spans and isinstance(split, Split)):
            self._stop_source()

    def _stop_source(self) -> None:
        if not self._has_all_tasks:
            self._has_all_tasks = True
            self._commands.append(StopSource(self.key))

    def _worker_for(self, task: Task) -> WorkerState | None:
        if worker := self._free_worker() or self._pool.spare_for(self.key):
            return worker
        self._resources.lacks_workers = self._resources.is_held_back = True
        return None

    def _free_worker(self) -> WorkerState | None:
        """The least busy that lacks a step of this runner. A task with no credit does not count."""
        most, content = self.steps_per_worker, len(self._running) - len(self._wanting)
        if content >= most * len(self._pool.workers) and not self._pool.has_idle:
            return None  # With many workers, this saves most searches.
        for worker in sorted(self._able_workers(), key=LEAST_BUSY):
            tasks = worker.tasks.values()
            if sum(task.runner == self.key and bool(task.credits) for task in tasks) < most:
                return worker
        return None

    def _able_workers(self) -> list[WorkerState]:
        return [each for each in self._pool.workers if each.ready and each.stuck_in is None]

    def on_output(self, task: Task, output: Output) -> None:
        super().on_output(task, output)
        if self._resume is not None and (task.made or output.ends_task):
            unused = 0 if task.made else self.segment.layers - output.layers_used
            self._resume = outer_layers(self._resume, unused)

    @property
    def is_at_rest(self) -> bool:
        return self._asked is None and super().is_at_rest

    def _take(self, task: Task) -> PackedBlock:
        packed = super()._take(task)
        if self.segment.reordered and packed.kind != FATAL:
            return packed._replace(states=self._out_of_order.states_of(packed, task, self._order))
        return packed

    def close(self) -> None:
        self._stop_source()
        super().close()


class ConcurrentRunner(ParallelRunner):
    """Its tasks mostly wait. Each worker has a fixed part of the calls that may be in flight."""

    steps_per_worker = 8
    is_movable = False
    is_concurrent = True

    def _next_split(self) -> tuple[int, int] | None:
        """Results of unknown size cannot count against `memory`, so at first few are asked for."""
        if not self._sizer.is_known and len(self._running) >= self._pool.sharers:
            calls = sum(task.length for task in self._running) * self.segment.calls_per_element
            if calls >= FIRST_CALLS_PER_PLACE * self.segment.concurrency:
                return None
        return super()._next_split()

    def _split_size(self, block_bytes: int) -> int:
        """A worker's splits must keep all its calls going. Larger ones save messages."""
        in_flight = self.segment.concurrency // self._pool.sharers // self.segment.calls_per_element
        fitting = min(in_flight // MOST_CALLS_PART, self._sizer.inputs_in(block_bytes))
        return max(super()._split_size(block_bytes), in_flight // LEAST_CALLS_PART, fitting)

    def _able_workers(self) -> list[WorkerState]:
        sharers = min(self.segment.concurrency, self._pool.sharers)
        return [worker for worker in self._pool.workers if worker.index < sharers]

    def _grant(self, task: Task, elements: int, least_bytes: int = 0) -> None:
        """Calls that are under way all finish, whatever the size of a step."""
        super()._grant(task, elements, self._sizer.bytes_of(task.length))

    def _bytes_for(self, worker: WorkerState) -> int:
        """Calls for which memory was set aside must not be put off."""
        set_aside = sum(each.nbytes for task in worker.tasks.values() for each in task.credits)
        free = max(0, self._budget.free_bytes(final=self._final))
        return set_aside + free // len(self._pool.workers)


class ExpansionRunner(ParallelRunner):
    """Its tasks run the user's iterators, one after the other."""

    def _input_at(self, position: StreamPosition) -> tuple[Remainder, State]:
        if self.segment.layers == 1:
            return Remainder.at(position), None
        return super()._input_at(position)

    def _next_split(self) -> tuple[int, int] | None:
        """A task may wait long for a worker, so it starts with no credit that others could use."""
        wanted = super()._next_split()
        return wanted and (wanted[0], 0)

    def _free_worker(self) -> WorkerState | None:
        """Iterators may share their worker's simulator, so each worker has one open."""
        taken = {task.worker for task in self._running}
        free = (worker for worker in self._able_workers() if worker not in taken)
        return min(free, key=LEAST_BUSY, default=None)

    def _is_content(self, task: Task) -> bool:
        return len(task.credits) >= (self.steps_per_worker if task.made else 1)
