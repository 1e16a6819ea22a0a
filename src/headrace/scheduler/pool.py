"""The coordinator's view of its workers."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from headrace.graph.context.scope import Scope
from headrace.protocol.messages import Codec
from headrace.worker.loop import Worker

if TYPE_CHECKING:
    from headrace.scheduler.runners.runner import Task


class Handle:
    """One worker, wherever it runs."""

    ready_at_once = True

    def __init__(self, index: int) -> None:
        self.index = index
        self.pid: int | None = None
        self.ready = True
        self.tasks: dict[int, Task] = {}
        self.last_task = -1
        self.steps = 0
        """Pulls that it has yet to answer."""

        self.stuck_in: int | None = None
        self.stuck_for_long = False
        self.received_bytes = 0
        self.skipped = 0
        self.meter = b""
        self.replayed = 0, 0

    def send(self, *messages: Any) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        raise NotImplementedError


class ThreadHandle(Handle):
    """A worker on a thread of the coordinator's own process."""

    def __init__(
        self,
        index: int,
        scope: Scope,
        codec: Codec,
        on_message: Callable[[Handle, Any], None],
        *,
        owns_scope: bool,
    ) -> None:
        super().__init__(index)
        self.worker = Worker(scope, codec, lambda message: on_message(self, message))
        self._scope = scope if owns_scope else Scope()
        self.thread = threading.Thread(target=self._serve, name="headrace-worker", daemon=True)
        self.thread.start()

    def send(self, *messages: Any) -> None:
        for message in messages:
            self.worker.handle(message)

    def stop(self) -> None:
        self.worker.stop()

    def _serve(self) -> None:
        with self._scope:
            self.worker.serve()


class Pool:
    """`spawn(index)` starts a worker. The first `sharers` of them divide each `concurrency`."""

    def __init__(self, spawn: Callable[[int], Handle], most: int) -> None:
        self._spawn = spawn
        self.least = 1
        self.most = most
        self.sharers = 1
        self.workers: list[Handle] = []
        self.dead: list[Handle] = []
        self.homes: dict[int, Handle] = {}
        """The worker of each generator's segment."""

    def grow_to(self, count: int) -> list[Handle]:
        """The new workers. They take the lowest free indices, so those of the dead come first."""
        used = {worker.index for worker in self.workers}
        free = [index for index in range(count) if index not in used][: max(0, count - len(used))]
        added = [self._spawn(index) for index in free]
        self.workers += added
        return added

    def remove(self, worker: Handle) -> None:
        self.workers.remove(worker)
        self.dead.append(worker)
