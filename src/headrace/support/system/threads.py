"""A pool of threads for calls that wait.

Unlike those of `concurrent.futures`, they are daemons, so that a call which never returns cannot
keep its process from ending.
"""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

CALL_THREAD = "headrace-call"
IDLE_SECONDS = 5.0


class ThreadPool:
    """Runs jobs in their order on up to `limit` threads, which come and go with the work."""

    def __init__(self, limit: int, prepare: Callable[[], object], name: str = CALL_THREAD) -> None:
        self._name = name
        self._limit = limit
        self._prepare = prepare
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        self._unfinished = 0

    def start(self, job: Callable[[], None]) -> None:
        with self._lock:
            self._jobs.put(job)
            self._unfinished += 1
            if self._threads < min(self._limit, self._unfinished):
                self._threads += 1
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()

    def submit(self, fn: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()

        def job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(fn(*arguments))
                except BaseException as error:
                    future.set_exception(error)

        self.start(job)
        return future

    def close(self) -> None:
        with self._lock:
            for _ in range(self._threads):
                self._jobs.put(None)

    def _serve(self) -> None:
        self._prepare()
        while True:
            try:
                job = self._jobs.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._threads <= self._unfinished:
                        continue
                    self._threads -= 1
                    return
            if job is None:
                return
            job()
            del job
            with self._lock:
                self._unfinished -= 1
