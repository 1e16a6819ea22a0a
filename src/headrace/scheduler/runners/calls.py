"""The runner whose tasks the trainer hands in, each for a worker that it names."""

from headrace.graph.node import ENDLESS
from headrace.graph.state.records import StreamPosition
from headrace.graph.state.remainder import InputSpan
from headrace.protocol.messages import Call
from headrace.scheduler.runners.base import SegmentRunner
from headrace.scheduler.tasks import Task, WorkerState


class CallRunner(SegmentRunner):
    def _begin(self, position: StreamPosition) -> None:
        self._wanted_workers: dict[Task, int] = {}

    def add_call(self, call: Call) -> None:
        """The trainer bounds how many there are, so each has its credit at once."""
        task = Task(self.key, self.segment, InputSpan(call.number, call.number + 1), call.argument)
        self._wanted_workers[task] = call.worker
        self._add(task)
        self._grant(task, 1)

    def _worker_for(self, task: Task) -> WorkerState:
        index = self._wanted_workers.pop(task)
        return next(worker for worker in self._pool.workers if worker.index == index)

    def _bytes_for(self, worker: WorkerState) -> int:
        """A call that was declined would be overtaken by the next one for its worker."""
        return ENDLESS
