"""Keeps `__del__` from running on a worker's copy of an object.

What it cleans up, such as a scratch folder, belongs to the trainer's original, which lives on.
"""

from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

_copies: set[int] = set()


class FinalizerGuard:
    """Stands for a class's `__del__` in a worker. Objects that the worker makes are cleaned up."""

    def __init__(self, finalizer: Callable[[Any], object]) -> None:
        self._finalizer = finalizer

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, instance: Any) -> None:
        if id(instance) in _copies:
            _copies.discard(id(instance))
        else:
            self._finalizer(instance)


def has_finalizer(kind: type) -> bool:
    return type(getattr(kind, "__del__", None)) is FunctionType


def make_copy(create: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    made = create(*arguments)
    kind = type(made)
    if has_finalizer(kind):
        kind.__del__ = FinalizerGuard(kind.__del__)
    _copies.add(id(made))
    return made
