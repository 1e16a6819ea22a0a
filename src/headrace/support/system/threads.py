"""Threads for calls that wait: a pool for plain functions and an event loop for async ones.

All are daemons, so that a call which never returns cannot keep its process from ending.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from headrace.graph.context.scope import Scope, giving_up_turn

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")

CALL_THREAD = "headrace-call"
IDLE_SECONDS = 5.0
CLOSING_SECONDS = 0.5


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


class EventLoop:
    """An asyncio loop on a thread of its own, so it works beside a notebook's running loop too."""

    def __init__(self, scope: Scope) -> None:
        import asyncio

        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._serve, args=(scope,), name="headrace-async", daemon=True
        )
        self._thread.start()

    @staticmethod
    def of(scope: Scope) -> EventLoop:
        return scope.once(EventLoop, lambda: EventLoop(scope), EventLoop.close)

    def submit(self, awaitable: Awaitable[T]) -> Future[T]:
        import asyncio

        coroutine = awaitable if asyncio.iscoroutine(awaitable) else _awaiting(awaitable)
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def iterate(self, items: AsyncIterator[T], take: Callable[[list[T]], None]) -> Iterator[T]:
        """`items` as a plain iterator. `take` sees each item before the loop runs anything else."""

        async def step() -> list[T]:
            async for item in items:
                box = [item]
                del item
                take(box)
                return box
            return []

        future = None
        try:
            while True:
                future = self.submit(step())
                with giving_up_turn():
                    box = future.result()
                if not box:
                    return
                yield box.pop()
        finally:
            if future is not None and not future.done():
                future.cancel()
            elif hasattr(items, "aclose") and self._thread.is_alive():
                self.finish(items.aclose())

    def finish(self, clean_up: Awaitable[Any]) -> None:
        with contextlib.suppress(TimeoutError):
            self.submit(clean_up).result(CLOSING_SECONDS)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        if self._thread is not threading.current_thread():
            self._thread.join(CLOSING_SECONDS)

    def _serve(self, scope: Scope) -> None:
        import asyncio

        scope.adopt_thread()
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            asyncio.set_event_loop(runner.get_loop())
            self._loop.run_forever()


async def _awaiting(awaitable: Awaitable[T]) -> T:
    return await awaitable
