"""The runners whose tasks are streams: they last long, cannot move, and are all needed at once.

A stream's first steps are short, since its reader may need only a few elements and needs those
soon. They grow with what it has given, and with the buffer that the consumer has to live on.
"""

from headrace.graph.state.columns import row
from headrace.graph.state.records import StreamPosition
from headrace.graph.state.remainder import InputSpan
from headrace.protocol.packed_blocks import PackedBlock
from headrace.scheduler.events import StartSerial, StopSerial, WantsStream
from headrace.scheduler.flow.credit_window import Need
from headrace.scheduler.planning.exchange import InnerStream
from headrace.scheduler.runners.base import BLOCKS_BEYOND_WORKERS, SegmentRunner
from headrace.scheduler.runners.splits import ExpansionRunner
from headrace.scheduler.tasks import Task, WorkerState

FIRST_STEP_ELEMENTS = 256
STEP_GROWTH = 2

# Streams that have ended wait for their turn behind a slow one. The credit window bounds what they
# hold, but empty ones take no credit, so their number needs a bound too.
MOST_CYCLES_AHEAD = 16


class StreamRunner(SegmentRunner):
    is_movable = False

    def _is_content(self, task: Task) -> bool:
        return len(task.credits) >= self.steps_per_worker

    def _grant(self, task: Task, elements: int, least_bytes: int = 0) -> None:
        super()._grant(task, min(elements, FIRST_STEP_ELEMENTS + STEP_GROWTH * task.allowed))

    @property
    def _step_seconds(self) -> float:
        return self._sizer.stream_seconds(
            self.streams, self._budget.buffered_blocks, final=self._final
        )

    def _start(self, task: Task) -> bool:
        is_started = super()._start(task)
        if task.worker is not None:
            task.worker.streams += 1
        return is_started

    def _unassign(self, task: Task) -> None:
        if task.worker is not None:
            task.worker.streams -= 1
        super()._unassign(task)


class GeneratorRunner(StreamRunner):
    """Its one task is the whole stream."""

    def _begin(self, position: StreamPosition) -> None:
        span = InputSpan(0, 1, position.count)
        self._add(Task(self.key, self.segment, span, resume=position.state))
        self._has_all_tasks = True

    def _worker_for(self, task: Task) -> WorkerState:
        return self._pool.for_generator(self.segment.number)

    def _first_count(self, task: Task) -> int:
        return task.span.given

    @property
    def _width(self) -> int:
        """Its steps get half of what `size` allows, so that the buffer never has to run empty."""
        return 2

    def _bytes_for(self, worker: WorkerState) -> int:
        return self._bytes_for_all()


class SerialRunner(GeneratorRunner):
    """Its one task has a worker of its own, which is none of the pool's."""

    def _worker_for(self, task: Task) -> WorkerState:
        worker = WorkerState(-1)
        self._commands.append(StartSerial(worker, self._resources.job, self.segment))
        return worker

    def _unassign(self, task: Task) -> None:
        if task.worker is not None:
            self._commands.append(StopSerial(task.worker))
        super()._unassign(task)

    @property
    def streams(self) -> int:
        return 0

    @property
    def min_in_flight(self) -> int:
        return self.steps_per_worker + BLOCKS_BEYOND_WORKERS

    @property
    def _step_bytes(self) -> int:
        return self._budget.serial_step_bytes

    @property
    def _block_bytes(self) -> int:
        return self._step_bytes


class InterleaveRunner(StreamRunner, ExpansionRunner):
    """It keeps a cycle of streams open, whose blocks go to the reader as they come.

    While one stream is late, the others may run as far ahead as the credit window allows.
    """

    _has_opened_all = False

    @staticmethod
    def _priority(task: Task) -> tuple[int, int]:
        """Credit goes to the stream that is the least far ahead."""
        return len(task.credits) + len(task.blocks), task.turn

    def _next_split(self) -> tuple[int, int] | None:
        cycle = self.segment.cycle
        has_room = len(self._running) < cycle and len(self._order) <= MOST_CYCLES_AHEAD * cycle
        return (1, 0) if has_room else None

    def _worker_for(self, task: Task) -> WorkerState:
        return self._pool.for_stream()

    @property
    def streams(self) -> int:
        return self.segment.cycle

    @property
    def min_in_flight(self) -> int:
        return max(super().min_in_flight, self.steps_per_worker * self.segment.cycle)

    @property
    def _width(self) -> int:
        return self.segment.cycle

    def _top_up(self, task: Task) -> bool:
        """One pull at a time, so that each stream gets its turn."""
        self._has_opened_all |= self._has_all_tasks or len(self._running) >= self.segment.cycle
        # Under a `size`, the first streams would use up the share of those that are yet to open.
        is_fair = self._has_opened_all or self._budget.size is None
        is_due = self._is_next(task) and self._is_dry(task)
        return self._is_content(task) or ((is_fair or is_due) and self._extend_credit(task))

    def _need(self, due: bool, behind: bool) -> Need:
        return super()._need(due, behind=False)._replace(side_by_side=True)

    def _take(self, task: Task) -> PackedBlock:
        if not task.done:  # It is now the last in line for credit.
            task.turn = next(self._turns)
            self._wanting.add(task)
        return super()._take(task)


class RoundRobinRunner(InterleaveRunner):
    """An interleave that keeps its order. Its reader opens the streams, and asks each in turn."""

    def _begin(self, position: StreamPosition) -> None:
        self._opened: list[Task] = []
        super()._begin(position)

    def _is_next(self, task: Task) -> bool:
        return getattr(self._wish, "stream", None) is task

    def _drop_if_read(self, task: Task) -> None:
        """An empty stream takes its turn too, so only the reader takes a task out of the order."""

    def answer(self) -> None:
        if isinstance(self._wish, WantsStream):
            if self._order:
                task = self._order.popleft()
                self._opened = [t for t in (*self._opened, task) if t.blocks or not t.done]
                self._reply(InnerStream(task, task.span, row(task.input_states, 0)))
            elif self._has_all_tasks:
                self._reply(None)
        elif self._wish is not None and ((task := self._wish.stream).blocks or task.done):
            self._reply(self._take(task) if task.blocks else None)

    def close(self) -> None:
        self._order += self._opened
        super().close()
