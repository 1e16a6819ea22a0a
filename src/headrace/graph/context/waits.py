"""Waits before a call, which end at once when nobody wants that call any more.

A call may wait for minutes. If its task is cancelled or its loop is left meanwhile, it must neither
be made nor keep its place in line. So each wait belongs to all the `Waits` that it runs within.
"""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

T = TypeVar("T")


class CalledOff(BaseException):
    """Ends a call that was waiting. It is no `Exception`, so nothing retries or skips it."""


class Waits:
    def __init__(self) -> None:
        self.are_over = False
        self.futures: set[Future[None]] = set()

    def call_off(self) -> None:
        """Ends those under way, and all later ones. Any thread may call this."""
        self.are_over = True
        for future in self.futures.copy():
            with contextlib.suppress(InvalidStateError):
                future.set_exception(CalledOff())

    def around(self, fn: Callable[..., T]) -> Callable[..., T]:
        """`fn`, whose waits on any thread belong to this, and to what those of the caller do."""
        owners = (*_owners.get(), self)

        def call(*arguments: Any) -> T:
            before = _owners.set(owners)
            try:
                return fn(*arguments)
            finally:
                _owners.reset(before)

        return call


# Unlike a thread's own variable, this follows a coroutine to the event loop.
_owners = contextvars.ContextVar[tuple[Waits, ...]]("waits", default=())


def wait(until: Future[None] | float) -> None:
    """For a future, or for so many seconds."""
    with _owned(until) as (future, seconds), contextlib.suppress(TimeoutError):
        future.result(seconds)


async def wait_async(until: Future[None] | float) -> None:
    import asyncio  # It is slow to import, and few pipelines need it.

    with _owned(until) as (future, seconds), contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.wrap_future(future), seconds)


@contextlib.contextmanager
def _owned(until: Future[None] | float) -> Iterator[tuple[Future[None], float | None]]:
    owners = _owners.get()
    future = until if isinstance(until, Future) else Future()
    try:
        for owner in owners:
            owner.futures.add(future)
            if owner.are_over:
                raise CalledOff
        yield future, None if isinstance(until, Future) else min(until, threading.TIMEOUT_MAX)
    finally:
        future.cancel()
        for owner in owners:
            owner.futures.discard(future)
