"""`per_worker`: one object for each worker."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from headrace.graph.context.event_loop import EventLoop
from headrace.graph.context.scope import Scope, current_scope
from headrace.support.arguments import stage_name
from headrace.support.tags import tagged

T = TypeVar("T")


def per_worker(factory: Callable[[], T]) -> Callable[[], T]:
    """A function that returns this worker's own `factory()`, which it makes at the first call.

    The object's `close`, `aclose` or `__exit__` is called when the loader closes, or when a plain
    iteration ends. The threads of a `map` with `concurrency` share their worker's object.

    >>> import io
    >>> scratch = hr.per_worker(io.StringIO)
    >>> list(hr.source(["a", "bc"]).map(lambda text: scratch().write(text)))
    [1, 2]
    """
    stage_name("per_worker", factory)
    return _PerWorker(factory)


@tagged("core.per_worker._PerWorker")
class _PerWorker(Generic[T]):
    def __init__(self, factory: Callable[[], T]) -> None:
        self._factory = factory
        self._token = os.urandom(16)  # the same in every copy that a worker receives

    def made_from(self) -> object:
        return self._factory

    def __call__(self) -> T:
        scope = current_scope()
        return scope.once(self._token, self._factory, lambda made: _close(made, scope))


def _close(made: Any, scope: Scope) -> None:
    close = getattr(made, "close", None) or getattr(made, "aclose", None)
    if close is not None:
        if inspect.isawaitable(closing := close()):
            EventLoop.of(scope).finish(closing)
    elif hasattr(made, "__exit__"):
        made.__exit__(None, None, None)
