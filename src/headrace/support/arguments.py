"""Checks of the arguments that users pass. None of them calls `repr` on what could be data."""

import functools
import inspect
import math
import operator
import re
from collections.abc import Callable
from typing import Any

_PREFIXES = "kmgt"


def type_name(value: object) -> str:
    return "None" if value is None else type(value).__name__


def function_name(fn: object) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__name__", None)
    return name if isinstance(name, str) else type(fn).__name__


def is_async(fn: object) -> bool:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def stage_name(operator_name: str, fn: Callable[..., Any], *, allow_async: bool = False) -> str:
    """The name of the stage that calls `fn`, once `fn` is found fit for it."""
    if inspect.isgenerator(fn) or inspect.isasyncgen(fn):
        name = fn.__name__
        raise TypeError(
            f"{operator_name} expected a function, but got the generator object that calling "
            f"{name} returns, which can run only once. Pass the function: "
            f"{operator_name}({name}), or {operator_name}(lambda: {name}(...)) with arguments."
            if name.isidentifier()
            else f"{operator_name} expected a function, but got a generator expression, which can "
            f"run only once. Wrap it: {operator_name}(lambda: (... for ... in ...))."
        )
    if not callable(fn):
        raise TypeError(
            f"{operator_name} expected a function, but got {type_name(fn)}. "
            "Check the order of the arguments, and pass the function without calling it."
        )
    if not allow_async and is_async(fn):
        raise TypeError(
            f"{operator_name} expected a plain function, but {function_name(fn)} is async. "
            f"Await it in a map before {operator_name}."
        )
    return f"{operator_name}({function_name(fn)})"


def whole_number(value: Any, what: str, least: int | None = None) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"Expected a whole number as {what}, but got {type_name(value)}.") from None
    if least is not None and number < least:
        raise ValueError(f"Expected {least} or more as {what}, but got {number}.")
    return number


def seconds(value: Any, what: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"Expected a number of seconds as {what}, but got {type_name(value)}.")
    if not 0 < value < math.inf:
        raise ValueError(f"Expected a positive number of seconds as {what}, but got {value}.")
    return float(value)


def byte_count(value: Any, what: str) -> int:
    """Bytes from a number, or from text such as "4GB" (4e9) or "1.5 GiB"."""
    if isinstance(value, str):
        parts = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|b)\s*", value.lower())
        if parts is None:
            raise ValueError(
                f'Expected a size with a unit, such as "500MB" or "4GiB", as {what}, '
                f"but got {value!r}."
            )
        number, prefix, binary = parts.groups()
        power = _PREFIXES.index(prefix) + 1 if prefix else 0
        value = float(number) * (1024 if binary else 1000) ** power
    if isinstance(value, float) and math.isfinite(value):
        if 0 < value < 1:
            raise ValueError(f'Expected bytes as {what}, such as "4GB", but got {value}.')
        value = round(value)
    return whole_number(value, what, 1)


def refuse_numbers_as_mask(indices: Any, length: int, *, may_repeat: bool = True) -> None:
    """For an array of indices that has a 0 or a 1 for each of `length` elements.

    With `may_repeat`, those that could be a window which is clamped at the start are let through.
    """
    if indices.shape != (length,) or indices.dtype.kind not in "iu" or not length:
        return
    if indices.min() < 0 or indices.max() > 1:
        return
    are_indices = length < 3 or (may_repeat and (indices[1:] >= indices[:-1]).all())
    if indices.dtype.itemsize == 1 or not are_indices:
        raise TypeError(
            f"Got a 0 or a 1 of {indices.dtype} for each of the {length:,} places, which may be a "
            "mask or indices. Make a mask with .astype(bool), or indices with np.flatnonzero."
        )
