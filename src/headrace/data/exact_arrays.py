"""What `np.asarray` loses in silence: the last digits of large integers, and masks."""

import sys
from typing import Any

import numpy as np

from headrace.data.keys import Array

_LEAST_ROUNDED = 2.0**53


def exact_array(values: Any) -> Array:
    """As `np.asarray`, which makes floats of `[2**63 + 1, 1]`."""
    array = np.asarray(values)
    if isinstance(values, list | tuple) and may_be_rounded(array):
        return unrounded(array, np.array(values, object))
    return array


def may_be_rounded(array: Array) -> bool:
    return array.dtype.char in "dD" and bool((np.abs(array) >= _LEAST_ROUNDED).any())


def unrounded(floats: Array, objects: Array) -> Array:
    """`floats`, if it holds the numbers of `objects`. Integers alone stay integers."""
    integers = [int(each) for each in objects.flat if isinstance(each, int | np.integer)]
    if len(integers) < objects.size:
        return floats if all(float(each) == each for each in integers) else objects
    for limits in np.iinfo(np.int64), np.iinfo(np.uint64):
        if limits.min <= min(integers, default=0) and max(integers, default=0) <= limits.max:
            return np.array(integers, limits.dtype).reshape(objects.shape)
    return objects


def has_mask(value: Any) -> bool:
    """Whether it is a masked array, or a list of arrays with one among them."""
    if isinstance(value, list | tuple):
        is_nested = value and isinstance(value[0], np.ndarray | list | tuple)
        return bool(is_nested) and any(map(has_mask, value))
    return isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ()))


def mask_of(value: Any) -> Array:
    if isinstance(value, list | tuple) and value:
        return np.array(list(map(mask_of, value)))
    return np.ma.getmaskarray(value)
