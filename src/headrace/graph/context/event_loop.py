"""An asyncio loop for a worker's async functions.

It has a thread of its own, so it works beside a notebook's running loop too. That thread is a
daemon, so that a call which never returns cannot keep its process from ending. asyncio takes long
to import and few pipelines need it, so it is imported where it is used.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from headrace.graph.context.scope import Scope, giving_up_turn

T = TypeVar("T")

CLOSING_SECONDS = 0.5


class EventLoop:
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
