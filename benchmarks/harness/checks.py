"""Comparison of a contender's output with what plain Python and NumPy give."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np


class WrongOutput(Exception):
    """A contender gave something other than what the workload asks for."""


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise WrongOutput(complaint)


def require_equal(actual: Any, expected: Any, where: str) -> None:
    """Compares dicts and tuples field by field, and leaves by dtype, shape and value."""
    if isinstance(expected, dict):
        require(actual.keys() == expected.keys(), f"{where} has the keys {list(actual)}")
        for key in expected:
            require_equal(actual[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, tuple):
        require_equal(dict(enumerate(actual)), dict(enumerate(expected)), where)
    else:
        got, wanted = np.asarray(actual), np.asarray(expected)
        require(
            (got.dtype, got.shape) == (wanted.dtype, wanted.shape),
            f"{where} is {got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}",
        )
        require(np.array_equal(got, wanted), f"{where} has wrong values")


def require_next(
    elements: Iterator[Any], expected: Callable[[int], Any], start: int, count: int = 16
) -> None:
    """Checks the elements from position `start` on, which also shows that none before was lost."""
    for position in range(start, start + count):
        element = next(elements, None)
        require(element is not None, f"the data ended at element {position}")
        require_equal(element, expected(position), f"element {position}")
