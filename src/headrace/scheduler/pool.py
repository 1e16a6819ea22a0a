"""The workers, and which of them should take a task.

The pool starts small, and grows in three cases: by doubling while the consumer waits and tasks find
no worker, by one for each stream that would otherwise share a worker, and by one spare beyond its
limit if every worker is stuck in a generator.
"""

import itertools
from collections.abc import Hashable
from operator import attrgetter

from headrace.scheduler.events import Command, StartWorker
from headrace.scheduler.tasks import Task, WorkerState

_STEPS = attrgetter("steps")


class Pool:
    def __init__(self, commands: list[Command], most: int, *, always_has_room: bool) -> None:
        self._commands = commands
        self._always_has_room = always_has_room
        self._task_numbers = itertools.count()
        self._homes: dict[int, WorkerState] = {}
        self.least = 1
        self.most = most
        self.sharers = 1
        """The first so many workers divide each `concurrency` among them."""

        self.workers: list[WorkerState] = []
        self.dead: list[WorkerState] = []

    def grow_to(self, count: int) -> list[WorkerState]:
        """The new workers. They take the lowest free indices, so those of the dead come first."""
        used = {worker.index for worker in self.workers}
        free = [index for index in range(count) if index not in used][: max(0, count - len(used))]
        added = [WorkerState(index, ready=self._always_has_room) for index in free]
        self._commands += map(StartWorker, added)
        self.workers += added
        return added

    def remove(self, worker: WorkerState) -> None:
        self.workers.remove(worker)
        self.dead.append(worker)

    def assign(self, task: Task, worker: WorkerState) -> None:
        task.number = worker.last_task = next(self._task_numbers)
        task.worker, worker.tasks[task.number] = worker, task

    @property
    def is_busy(self) -> bool:
        return any(map(_STEPS, self.workers))

    @property
    def has_idle(self) -> bool:
        return not all(map(_STEPS, self.workers))

    def for_generator(self, segment: int) -> WorkerState:
        """A generator runs where it did in the last epoch, since its objects' state is there."""
        worker = self._homes.get(segment)
        is_stuck = worker is not None and worker.stuck_in is not None and worker.stuck_for_long
        if worker is None or is_stuck or worker not in self.workers:
            worker = self._homes[segment] = self.for_stream()
        return worker

    def for_stream(self) -> WorkerState:
        """A stream stays where it starts, so the pool grows now if streams would have to share."""
        worker = min(self.workers, key=_burden)
        if (worker.streams or worker.stuck_in is not None) and len(self.workers) < self.most:
            [worker] = self.grow_to(len(self.workers) + 1)
        elif worker.stuck_in is not None and worker.stuck_in not in worker.tasks:
            worker = self._spare() or worker  # It is stuck in an epoch that was given up.
        return worker

    def spare_for(self, runner: Hashable) -> WorkerState | None:
        """One worker beyond the limit, if all others are stuck in generators of other runners.

        Those may be waiting for the consumer, and it for this runner. The spare breaks that circle.
        """
        return self._spare() if all(_is_held(each, runner) for each in self.workers) else None

    def _spare(self) -> WorkerState | None:
        added = self.grow_to(min(len(self.workers), self.most) + 1)
        return added[0] if added else None


def _burden(worker: WorkerState) -> tuple[bool, int, int]:
    return worker.stuck_in is not None and not worker.streams, worker.streams, worker.steps


def _is_held(worker: WorkerState, runner: Hashable) -> bool:
    if worker.stuck_in is None or not worker.stuck_for_long:
        return False
    task = worker.tasks.get(worker.stuck_in)
    return task is None or (task.runner != runner and task.segment.may_block)
