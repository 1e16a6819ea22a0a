"""Cheap digests of elements, by which a resume knows that it finds the data that was there.

They read a sample of each element's plain data, and call none of the user's methods. Of a path they
can take the end only, so that a folder may move. Saved states hold them, so they never change.
"""

import itertools
import os
from pathlib import PurePath
from typing import Any

import numpy as np

from headrace.data import tensors
from headrace.data.keys import Keys, Positions
from headrace.support import _native

SAMPLED_OBJECTS = 32


def running_digests(elements: list[Any], before: int) -> Positions:
    """For each element, a digest of it and of all before it."""
    return _native.running_digests(elements, _plain_data, before)


def digests(elements: Any, path_parts: int) -> Keys:
    """One for each element. With `path_parts` above 0, only so many parts of any text count."""
    return _native.sampled_digests(elements, _plain_data, path_parts)


def _plain_data(value: Any) -> Any:
    kind = type(value)
    for base in (tuple, list, dict):
        if issubclass(kind, base):
            return dict(dict.items(value)) if base is dict else tuple(base.__iter__(value))
    if issubclass(kind, np.ndarray):
        array = np.asarray(value)
        if array.dtype.kind == "T":  # NumPy fails to slice `flat` where the strings are long
            return list(itertools.islice(array.flat, SAMPLED_OBJECTS))
        return array.flat[:SAMPLED_OBJECTS].tolist() if array.dtype.kind in "OV" else array
    if tensors.is_plain(value):
        return tensors.as_array(value)
    if issubclass(kind, PurePath):
        return os.fspath(value)
    if hasattr(kind, "_plain_data") and kind.__module__.startswith("headrace."):
        return value._plain_data()
    if issubclass(kind, type) or not kind.__dictoffset__:
        return None
    # Private attributes are mostly caches and handles.
    attributes = object.__getattribute__(value, "__dict__")
    return {name: each for name, each in attributes.items() if not name.startswith("_")}
