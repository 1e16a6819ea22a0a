"""Finds the arrays and tensors in an element, so that a transfer can convert each."""

import copy
import sys
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np

from headrace.data import tensors, trees
from headrace.support import _native
from headrace.support.errors import DataError

_PYTHON_VALUES = frozenset({type(None), bool, int, float, str, bytes})


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"


def map_arrays(fn: Callable[[Any, str], Any], value: Any, path: str = "", depth: int = 0) -> Any:
    """`value`, with `fn(array, path)` for each tensor and numeric array.

    Unlike the engine, this looks into lists and all mappings, since collate functions return them.
    """
    if isinstance(value, np.ndarray | np.generic):
        masked = hasattr(value, "mask")  # a tensor would lose the mask
        return fn(np.asarray(value), path) if is_numeric(value.dtype) and not masked else value
    if type(value) in _PYTHON_VALUES:
        return value
    if tensors.is_tensor(value):
        return fn(value, path)
    jax_array: Any = getattr(sys.modules.get("jax"), "Array", ())
    if isinstance(value, jax_array):
        is_key = not isinstance(value.dtype, np.dtype)
        return value if is_key else fn(np.asarray(value), path)
    if depth == _native.MAX_NESTING:
        raise DataError(
            f"prefetch(to=...) expected an element with at most {_native.MAX_NESTING} levels, but "
            "got a deeper one, or one that contains itself. Keep only the fields that you need."
        )
    prefix, depth = f"{path}/" if path else "", depth + 1
    if type(value) is dict:
        return {key: map_arrays(fn, each, f"{prefix}{key}", depth) for key, each in value.items()}
    if type(value) in (tuple, list):
        return type(value)(
            [map_arrays(fn, each, f"{prefix}{i}", depth) for i, each in enumerate(value)]
        )
    if (opened := trees.open_container(value)) is not None:
        kind, children = opened
        named = zip(kind.names, children, strict=True)
        return kind(tuple(map_arrays(fn, each, f"{prefix}{key}", depth) for key, each in named))
    if isinstance(value, MutableMapping):
        converted = copy.copy(value)
        for key, each in list(value.items()):
            converted[key] = map_arrays(fn, each, f"{prefix}{key}", depth)
        return converted
    return value
