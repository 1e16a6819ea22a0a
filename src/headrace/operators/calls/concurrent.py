"""Calls that wait on something: many in flight at once, with retries and time limits.

input rows --> queued calls --> a thread pool or the event loop --> results, in input order

All tasks of a worker share one limit for each stage. A few times that limit are queued, so that one
slow call does not idle the rest. A call that finds no room in `memory` is put off and queued again
later, except the first in line, which always runs. An error takes its element's place in the order.
"""

from __future__ import annotations

import contextlib
import itertools
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any

import numpy as np

from headrace.data.blocks import Block, Failure, separate_failures
from headrace.data.results import detach
from headrace.graph.context.event_loop import EventLoop
from headrace.graph.context.pacing import Paced
from headrace.graph.context.run import Run
from headrace.graph.context.scope import IDLE, Scope, giving_up_turn
from headrace.graph.context.waits import wait, wait_async
from headrace.graph.node import Node
from headrace.operators.calls.call_gate import CallGate, PutOff, Weighed
from headrace.operators.calls.policy import CallPolicy
from headrace.support import _native
from headrace.support.system.threads import ThreadPool
from headrace.support.tags import tagged

if TYPE_CHECKING:
    from concurrent.futures import Future

# Calls are queued beyond those in flight, so that one slow call does not idle the rest.
QUEUED_PER_CALL = 4

# Handing on each result alone would cost as much as a GET does.
LONGEST_LINGER_SECONDS = 0.03

_Call = tuple[int, "Future[Any] | Failure"]

_Submit = Callable[[Any, bool], "Future[Any]"]
"""Queues a call on an argument. The flag says that it must run even if there is no room."""


def map_rows(
    stage: Node, fn: Callable[[Any], Any], is_async: bool, blocks: Iterator[Block], run: Run
) -> Iterator[Block]:
    gate = CallGate(run.scope, stage.traits.concurrency, lambda row: _native.size_of([row]))
    submit = (_async_submitter if is_async else _thread_submitter)(stage, fn, run.scope, gate)

    def calls() -> Iterator[_Call]:
        for block in blocks:
            block = block.opened()
            if isinstance(block, Failure):
                yield int(block.keys[0]), block
            else:
                for key, row in zip(block.keys.tolist(), block.rows(), strict=True):
                    yield key, submit(row, False)

    for keys, results in _in_order(stage, calls(), submit, gate, run):
        yield from separate_failures(results, np.array(keys, np.uint64))


def map_blocks(
    stage: Node, fn: Callable[[Block], list[Block]], blocks: Iterator[Block], run: Run
) -> Iterator[Block]:
    gate = CallGate(
        run.scope, stage.traits.concurrency, lambda parts: sum(p.nbytes() for p in parts)
    )
    submit = _thread_submitter(stage, fn, run.scope, gate)
    opened = (block.opened() for block in blocks)
    calls = ((0, b if isinstance(b, Failure) else submit(b, False)) for b in opened)
    for _, results in _in_order(stage, calls, submit, gate, run, skippable=False):
        for result in results:
            yield from [result] if isinstance(result, Failure) else result


def _in_order(
    stage: Node,
    calls: Iterator[_Call],
    submit: _Submit,
    gate: CallGate,
    run: Run,
    *,
    skippable: bool = True,
) -> Iterator[tuple[list[int], list[Any]]]:
    """Keeps `calls` under way, and gives the keys and results of each finished run at the front."""
    ahead = QUEUED_PER_CALL * run.scope.calls_allowed(stage.traits.concurrency)
    pending: deque[_Call] = deque()
    ended_by: Exception | None = None
    try:
        while True:
            if gate.put_off:
                _submit_again(pending, submit, gate)
            try:
                wanted = ahead if gate.has_room else 1
                for call in itertools.islice(calls, max(0, wanted - len(pending))):
                    pending.append(call)
                    if _is_done(pending[0][1]) and len(pending) * 2 > ahead:
                        break
            except Exception as error:
                ended_by = error  # the calls before it still come first
            if not pending:
                break
            if not isinstance(first := pending[0][1], Failure) and not first.done():
                gate.all_queued()
                # The calls time themselves, except in a nested dataset.
                nested = stage.number == IDLE
                with contextlib.nullcontext() if nested else run.scope.idling(), giving_up_turn():
                    _wait(first, pending[-1][1] if len(pending) < ahead else first)
            keys: list[int] = []
            results: list[Any] = []
            nbytes = 0
            while pending and nbytes < run.block_bytes and _is_done(pending[0][1]):
                if gate.put_off and _put_off(pending[0][1]):
                    break
                key, outcome = pending.popleft()
                try:
                    result = _result(stage.name, key, outcome, skippable)
                except BaseException:
                    if keys:
                        yield keys, results
                    raise
                keys.append(key)
                results.append(result.value)
                nbytes += result.nbytes
                del outcome, result  # a task that waits for credit should hold nothing it gave
            del first
            gate.hand_on(nbytes)
            if keys:
                yield keys, results
    finally:
        gate.close()
        for _, outcome in pending:
            if not isinstance(outcome, Failure):
                outcome.cancel()
    if ended_by is not None:
        raise ended_by


def _submit_again(pending: deque[_Call], submit: _Submit, gate: CallGate) -> None:
    """Queues the calls that were put off. The first runs in any case, as the step needs it."""
    for i in range(len(pending) if gate.has_room else min(1, len(pending))):
        key, outcome = pending[i]
        if put_off := _put_off(outcome):
            pending[i] = key, submit(gate.take_back(put_off), i == 0)


def _put_off(outcome: Future[Any] | Failure) -> PutOff | None:
    if isinstance(outcome, Failure) or not outcome.done() or _error_of(outcome) is not None:
        return None
    return result if isinstance(result := outcome.result(), PutOff) else None


def _wait(first: Future[Any], last: Future[Any] | Failure) -> None:
    """Until `first` is done, and a little longer if `last` is not, to hand them on together."""
    since = time.perf_counter()
    _error_of(first)
    if not isinstance(last, Failure):
        with contextlib.suppress(TimeoutError):
            _error_of(last, min(LONGEST_LINGER_SECONDS, (time.perf_counter() - since) / 2))


def _error_of(call: Future[Any], timeout: float | None = None) -> BaseException | None:
    try:
        return call.exception(timeout)
    except CancelledError as error:  # an async function that awaited something cancelled
        return error


def _is_done(outcome: Future[Any] | Failure) -> bool:
    return isinstance(outcome, Failure) or outcome.done()


def _result(stage: str, key: int, outcome: Future[Any] | Failure, skippable: bool) -> Weighed:
    if isinstance(outcome, Failure):
        return Weighed(outcome, 0)
    error = _error_of(outcome)
    if skippable and isinstance(error, Exception):
        return Weighed(Failure.at(stage, key, error), 0)
    result: Weighed = outcome.result()
    return result


def _for_stage(stage: Node, scope: Scope, make: Callable[[int], Any]) -> Any:
    """What limits the calls of `stage`, shared by all of this worker's tasks."""

    def close(limiters: weakref.WeakKeyDictionary[Node, Any]) -> None:
        for limiter in list(limiters.values()):
            if isinstance(limiter, ThreadPool):
                limiter.close()

    limiters: weakref.WeakKeyDictionary[Node, Any]
    limiters = scope.once(_for_stage, weakref.WeakKeyDictionary, close)
    return limiters.setdefault(stage, make(scope.calls_allowed(stage.traits.concurrency)))


def _thread_submitter(
    stage: Node, fn: Callable[[Any], Any], scope: Scope, gate: CallGate
) -> _Submit:
    pool: ThreadPool = _for_stage(stage, scope, lambda limit: ThreadPool(limit, scope.adopt_thread))

    def call(argument: Any, needed: bool) -> Weighed | PutOff:
        if not gate.lets_start(needed):
            return PutOff(argument)
        started, computed = time.perf_counter(), time.thread_time()
        try:
            return gate.hold(fn(argument))
        finally:
            seconds = time.perf_counter() - started
            scope.meter.add_call(stage.number, seconds, seconds - time.thread_time() + computed)

    if isinstance(stage, Paced) and stage.pace:
        call = gate.waits.around(call)
    return lambda argument, needed: pool.submit(call, gate.queued(argument), needed)


def _async_submitter(
    stage: Node, fn: Callable[[Any], Any], scope: Scope, gate: CallGate
) -> _Submit:
    import asyncio

    loop, permits = EventLoop.of(scope), _for_stage(stage, scope, asyncio.Semaphore)

    async def call(argument: Any, needed: bool) -> Weighed | PutOff:
        async with permits:
            if not gate.lets_start(needed):
                return PutOff(argument)
            started = time.perf_counter()
            try:
                return gate.hold(await fn(argument))
            finally:
                seconds = time.perf_counter() - started
                scope.meter.add_call(stage.number, seconds, seconds)

    return lambda argument, needed: loop.submit(call(gate.queued(argument), needed))


@tagged("operators.concurrent.Retrying", "_fn _retries")
class Retrying:
    """`fn`, called when and as often as the policy says."""

    def __init__(self, fn: Callable[[Any], Any], policy: CallPolicy) -> None:
        self._fn = fn
        self._retries = policy.retries
        self._policy = policy

    def __call__(self, argument: Any) -> Any:
        policy, attempt = self._policy, 0
        while True:
            if policy.may_wait():
                for until in policy.waits():
                    wait(until)
            try:
                # A try may edit its element and then fail.
                return self._fn(detach([argument])[0] if attempt < self._retries else argument)
            except Exception as error:
                if (pause := policy.pause_after(error, attempt)) is None:
                    raise
            wait(pause)
            attempt += 1


@tagged("operators.concurrent.AsyncRetrying", "_fn _retries")
class AsyncRetrying(Retrying):
    async def __call__(self, argument: Any) -> Any:
        policy, attempt = self._policy, 0
        while True:
            if policy.may_wait():
                for until in policy.waits():
                    await wait_async(until)
            try:
                copied = detach([argument])[0] if attempt < self._retries else argument
                return await self._fn(copied)
            except Exception as error:
                if (pause := policy.pause_after(error, attempt)) is None:
                    raise
            await wait_async(pause)
            attempt += 1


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
