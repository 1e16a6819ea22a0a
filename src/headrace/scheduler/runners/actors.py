"""The runners of actors. Each actor is a stream that stays on its worker."""

from headrace.graph.state.records import StreamPosition
from headrace.graph.state.remainder import InputSpan
from headrace.protocol.packed_blocks import PackedBlock
from headrace.scheduler.flow.credit_window import Need
from headrace.scheduler.runners.streams import StreamRunner
from headrace.scheduler.tasks import Task, WorkerState


class FreeActorRunner(StreamRunner):
    """Their blocks go to the reader as they come."""

    def _begin(self, position: StreamPosition) -> None:
        for index in range(self.segment.cycle):
            contents = index, self._resources.live_start
            self._add(Task(self.key, self.segment, InputSpan(index, index + 1), contents))
        self._has_all_tasks = True

    def _worker_for(self, task: Task) -> WorkerState:
        return self._pool.for_stream()

    def _first_count(self, task: Task) -> int:
        return 0

    @staticmethod
    def _priority(task: Task) -> tuple[int, int]:
        return len(task.credits) + len(task.blocks), task.turn

    @property
    def streams(self) -> int:
        return self.segment.cycle

    @property
    def _width(self) -> int:
        return self.segment.cycle

    @property
    def min_in_flight(self) -> int:
        return max(super().min_in_flight, self.steps_per_worker * self.segment.cycle)

    def _need(self, due: bool, behind: bool) -> Need:
        return super()._need(due, behind=False)._replace(side_by_side=True)

    def _is_next(self, task: Task) -> bool:
        """While the reader waits, any of them may be the first to have something."""
        return True

    def _top_up(self, task: Task) -> bool:
        """One pull at a time, so that each actor gets its turn."""
        return self._is_content(task) or self._extend_credit(task)

    def pop(self) -> PackedBlock | None:
        ready = (task for task in self._order if task.blocks)
        return self._take_from(min(ready, key=lambda task: task.turn, default=None))

    def _take_from(self, task: Task | None) -> PackedBlock | None:
        if task is None or not task.blocks:
            return None
        packed, task.turn = self._take(task), next(self._turns)
        self._drop_if_read(task)
        return packed


class PacedActorRunner(FreeActorRunner):
    """They make one element each in a round, and the trainer allows the rounds.

    The reader takes them in the order of `_order`, whose first then goes to the back.
    """

    def _begin(self, position: StreamPosition) -> None:
        self._rounds = self._rounds_read = 0
        self._first = position.count % self.segment.cycle
        """A resume goes on within the round that it was saved in."""

        super()._begin(position)
        self._order.rotate(-self._first)

    def schedule(self) -> None:
        if rounds := self._resources.rounds.pop(self.segment.stage, 0):
            self._rounds += rounds
            self._wanting.update(self._running)
        super().schedule()

    def close(self) -> None:
        """The rounds that nobody has read are left to the next turn of a `repeat`."""
        self._resources.rounds[self.segment.stage] += self._rounds - self._rounds_read
        self._rounds = self._rounds_read
        super().close()

    def _round_of(self, task: Task) -> int:
        """That of the next element that it could get credit for."""
        return task.allowed + (task.span.start < self._first)

    def _priority(self, task: Task) -> tuple[int, int]:  # type: ignore[override]
        return self._round_of(task), task.span.start

    def _is_content(self, task: Task) -> bool:
        return self._round_of(task) >= self._rounds or super()._is_content(task)

    def _is_next(self, task: Task) -> bool:
        return task is self._order[0]

    def _grant(self, task: Task, elements: int, least_bytes: int = 0) -> None:
        super()._grant(task, 1)

    def pop(self) -> PackedBlock | None:
        task = self._order[0] if self._order else None
        if task is None or (packed := self._take_from(task)) is None:
            return None
        read = task.made - sum(each.elements for each in task.blocks)
        self._rounds_read = max(self._rounds_read, read + (task.span.start < self._first))
        if self._order and self._order[0] is task:
            self._order.rotate(-1)
        return packed

    @property
    def is_out_of_rounds(self) -> bool:
        """Whether its reader waits for an element that only another round would give."""
        if not self._order or not self.is_at_rest:
            return False
        return self._is_dry(self._order[0]) and self._round_of(self._order[0]) >= self._rounds
