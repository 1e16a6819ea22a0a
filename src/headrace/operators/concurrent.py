"""Calls that wait on something: many in flight at once, with retries and time limits."""

from __future__ import annotations

import contextlib
import itertools
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from headrace.core.blocks import Block, Failure, separate_failures
from headrace.core.late import np
from headrace.core.node import Node
from headrace.core.results import detach
from headrace.core.run import Run
from headrace.core.scope import IDLE, Scope, giving_up_turn
from headrace.core.tags import tagged
from headrace.core.threads import EventLoop, ThreadPool

if TYPE_CHECKING:
    from concurrent.futures import Future

FIRST_BACKOFF_SECONDS = 0.05
LONGEST_BACKOFF_SECONDS = 10.0

# Calls are queued beyond those in flight, so that one slow call does not idle the rest.
QUEUED_PER_CALL = 4

# Handing on each result alone would cost as much as a GET does.
LONGEST_LINGER_SECONDS = 0.03

_Call = tuple[int, "Future[Any] | Failure"]


def map_rows(
    stage: Node, fn: Callable[[Any], Any], is_async: bool, blocks: Iterator[Block], run: Run
) -> Iterator[Block]:
    submit = (_async_submitter if is_async else _thread_submitter)(stage, fn, run.scope)

    def calls() -> Iterator[_Call]:
        for block in blocks:
            block = block.opened()
            if isinstance(block, Failure):
                yield int(block.keys[0]), block
            else:
                for key, row in zip(block.keys.tolist(), block.rows(), strict=True):
                    yield key, submit(row)

    for keys, results in _in_order(stage, calls(), run):
        yield from separate_failures(results, np.array(keys, np.uint64))


def map_blocks(
    stage: Node, fn: Callable[[Block], list[Block]], blocks: Iterator[Block], run: Run
) -> Iterator[Block]:
    submit = _thread_submitter(stage, fn, run.scope)
    opened = (block.opened() for block in blocks)
    calls = ((0, b if isinstance(b, Failure) else submit(b)) for b in opened)
    for _, results in _in_order(stage, calls, run, skippable=False):
        for result in results:
            yield from [result] if isinstance(result, Failure) else result


def _in_order(
    stage: Node, calls: Iterator[_Call], run: Run, *, skippable: bool = True
) -> Iterator[tuple[list[int], list[Any]]]:
    """Keeps `calls` under way, and gives the keys and results of each finished run at the front."""
    ahead = QUEUED_PER_CALL * run.scope.calls_allowed(stage.concurrency)
    pending: deque[_Call] = deque()
    ended_by: Exception | None = None
    try:
        while True:
            try:
                for call in itertools.islice(calls, ahead - len(pending)):
                    pending.append(call)
                    if _is_done(pending[0][1]) and len(pending) * 2 > ahead:
                        break
            except Exception as error:
                ended_by = error  # the calls before it still come first
            if not pending:
                break
            if not isinstance(first := pending[0][1], Failure) and not first.done():
                # The calls time themselves, except in a nested dataset.
                nested = stage.number == IDLE
                with contextlib.nullcontext() if nested else run.scope.idling(), giving_up_turn():
                    _wait(first, pending[-1][1] if len(pending) < ahead else first)
            keys: list[int] = []
            results = []
            while pending and _is_done(pending[0][1]):
                key, outcome = pending.popleft()
                try:
                    results.append(_result(stage.name, key, outcome, skippable))
                except BaseException:
                    if keys:
                        yield keys, results
                    raise
                keys.append(key)
            yield keys, results
    finally:
        for _, outcome in pending:
            if not isinstance(outcome, Failure):
                outcome.cancel()
    if ended_by is not None:
        raise ended_by


def _wait(first: Future[Any], last: Future[Any] | Failure) -> None:
    """Until `first` is done, and a little longer if `last` is not, to hand them on together."""
    since = time.perf_counter()
    _error_of(first)
    if not isinstance(last, Failure):
        with contextlib.suppress(TimeoutError):
            _error_of(last, min(LONGEST_LINGER_SECONDS, (time.perf_counter() - since) / 2))


def _error_of(call: Future[Any], timeout: float | None = None) -> BaseException | None:
    from concurrent.futures import CancelledError

    try:
        return call.exception(timeout)
    except CancelledError as error:  # an async function that awaited something cancelled
        return error


def _is_done(outcome: Future[Any] | Failure) -> bool:
    return isinstance(outcome, Failure) or outcome.done()


def _result(stage: str, key: int, outcome: Future[Any] | Failure, skippable: bool) -> Any:
    if isinstance(outcome, Failure):
        return outcome
    error = _error_of(outcome)
    if skippable and isinstance(error, Exception):
        return Failure.at(stage, key, error)
    return outcome.result()


def _for_stage(stage: Node, scope: Scope, make: Callable[[int], Any]) -> Any:
    """What limits the calls of `stage`, shared by all of this worker's tasks."""

    def close(limiters: weakref.WeakKeyDictionary[Node, Any]) -> None:
        for limiter in list(limiters.values()):
            if isinstance(limiter, ThreadPool):
                limiter.close()

    limiters: weakref.WeakKeyDictionary[Node, Any]
    limiters = scope.once(_for_stage, weakref.WeakKeyDictionary, close)
    return limiters.setdefault(stage, make(scope.calls_allowed(stage.concurrency)))


def _thread_submitter(
    stage: Node, fn: Callable[[Any], Any], scope: Scope
) -> Callable[[Any], Future[Any]]:
    pool: ThreadPool = _for_stage(stage, scope, lambda limit: ThreadPool(limit, scope.adopt_thread))

    def call(argument: Any) -> Any:
        started, computed = time.perf_counter(), time.thread_time()
        try:
            return fn(argument)
        finally:
            seconds = time.perf_counter() - started
            scope.meter.add_call(stage.number, seconds, seconds - time.thread_time() + computed)

    return lambda argument: pool.submit(call, argument)


def _async_submitter(
    stage: Node, fn: Callable[[Any], Any], scope: Scope
) -> Callable[[Any], Future[Any]]:
    import asyncio

    loop, permits = EventLoop.of(scope), _for_stage(stage, scope, asyncio.Semaphore)

    async def call(argument: Any) -> Any:
        async with permits:
            started = time.perf_counter()
            try:
                return await fn(argument)
            finally:
                seconds = time.perf_counter() - started
                scope.meter.add_call(stage.number, seconds, seconds)

    return lambda argument: loop.submit(call(argument))


@tagged("operators.concurrent.Retrying", "_fn _retries")
class Retrying:
    def __init__(self, fn: Callable[[Any], Any], retries: int) -> None:
        self._fn = fn
        self._retries = retries

    def __call__(self, argument: Any) -> Any:
        for attempt in range(self._retries):
            try:
                return self._fn(_copy_of(argument))
            except Exception:
                time.sleep(_backoff(attempt))
        with self._last_try():
            return self._fn(argument)

    @contextlib.contextmanager
    def _last_try(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(f"Tried {self._retries + 1} times.")
            raise


def _copy_of(element: Any) -> Any:
    """A try may edit its element and then fail."""
    return detach([element])[0]


def _backoff(attempt: int) -> float:
    # Jitter keeps failed calls from returning in step. The clock's leaves `random` alone.
    jitter = 1 + time.perf_counter_ns() % 1009 / 2018
    return min(LONGEST_BACKOFF_SECONDS, FIRST_BACKOFF_SECONDS * 2.0 ** min(attempt, 30) * jitter)


@tagged("operators.concurrent.AsyncRetrying", "_fn _retries")
class AsyncRetrying(Retrying):
    async def __call__(self, argument: Any) -> Any:
        import asyncio

        for attempt in range(self._retries):
            try:
                return await self._fn(_copy_of(argument))
            except Exception:
                await asyncio.sleep(_backoff(attempt))
        with self._last_try():
            return await self._fn(argument)


@tagged("operators.concurrent.TimeLimited", "_fn _seconds")
class TimeLimited:
    def __init__(self, fn: Callable[[Any], Any], seconds: float) -> None:
        self._fn = fn
        self._seconds = seconds

    async def __call__(self, argument: Any) -> Any:
        import asyncio

        try:
            async with asyncio.timeout(self._seconds) as limit:
                return await self._fn(argument)
        except TimeoutError:
            if not limit.expired():
                raise
            raise TimeoutError(
                f"The call did not finish within map's timeout of {self._seconds:g} s."
            ) from None
