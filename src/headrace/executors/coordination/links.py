"""The coordinator's end of its connection to a worker."""

import threading
from collections.abc import Callable
from typing import Any

from headrace.graph.context.scope import Scope
from headrace.protocol.packed_blocks import Codec
from headrace.scheduler.tasks import WorkerState
from headrace.worker.loop import Worker


class WorkerLink:
    """One worker, wherever it runs. Neither of its methods may wait for that worker."""

    state: WorkerState
    """The scheduler's token for it, which the coordinator sets."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.pid: int | None = None

    def send(self, *messages: Any) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        raise NotImplementedError


class ThreadLink(WorkerLink):
    """A worker on a thread of the coordinator's own process."""

    def __init__(
        self,
        index: int,
        scope: Scope,
        codec: Codec,
        on_message: Callable[[WorkerLink, Any], None],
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
