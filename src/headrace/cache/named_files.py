"""Finds the input files that a pipeline's own data names, as in a list of `(path, label)` pairs.

A collection counts if most of its entries name a file. A lone path among a program's settings may
well be that of a log or a checkpoint, which would rebuild a cache in each run, so it counts only if
its suffix is one of stored data.
"""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np

from headrace.data import sizes
from headrace.support.system.file_version import FileVersion

MOST_FIELDS = 8
"""A tuple or a dict of up to this many entries is a record, and no collection."""

_DATA_SUFFIXES = ".npy", ".npz", ".h5", ".hdf5", ".nc", ".mat", ".parquet", ".arrow", ".tar", ".zip"

_SAMPLED_ENTRIES = 8
_SAMPLED_TEXTS = 64  # of each entry, which may be a whole document
_MOST_LEVELS = 5
_NUMBERS = (int, float, np.number)

# Asking the file system about every word of a corpus would be slow.
_PATH_LIKE = re.compile(r"/|\.\w+\Z")
_LONGEST_PATH = 4096


def is_collection(value: Any) -> bool:
    kind = type(value)
    if kind is np.ndarray:
        return bool(value.dtype.kind in "OSUT" and value.ndim)
    if kind in (tuple, dict, set, frozenset):
        return len(value) > MOST_FIELDS
    return kind is list or (sizes.is_arrow(kind) and "string" in str(getattr(value, "type", "")))


def files_named_in(collection: Any) -> Iterator[FileVersion]:
    """Nothing, unless at least half of a sample of its entries name a file."""
    if isinstance(collection, dict):
        collection = list(collection.items())
    elif isinstance(collection, set | frozenset):
        collection = sorted(_texts_in(collection, _MOST_LEVELS))
    elif isinstance(collection, np.ndarray) and collection.ndim > 1:
        # A table of paths and labels may lie either way, and has more rows than columns.
        collection = np.moveaxis(collection, int(np.argmax(collection.shape)), 0)
    places = range(0, len(collection), max(1, len(collection) // _SAMPLED_ENTRIES))
    hits = sum(_names_a_file(collection[place]) for place in places)
    if hits and 2 * hits >= len(places):
        for entry in collection:
            yield from _files_among(_texts_in(entry, _MOST_LEVELS))


def data_files_among(values: Iterable[Any]) -> Iterator[FileVersion]:
    texts = (str(each) for each in values if issubclass(type(each), str | PurePath))
    return _files_among(text for text in texts if text.endswith(_DATA_SUFFIXES))


def _names_a_file(entry: Any) -> bool:
    return any(_files_among(itertools.islice(_texts_in(entry, _MOST_LEVELS), _SAMPLED_TEXTS)))


def _files_among(texts: Iterable[str]) -> Iterator[FileVersion]:
    for text in texts:
        if len(text) < _LONGEST_PATH and _PATH_LIKE.search(text):
            file = FileVersion.of(text)
            if file.version is not None:
                yield file


def _texts_in(value: Any, levels: int) -> Iterator[str]:
    if isinstance(value, str | PurePath):
        yield str(value)
    elif isinstance(value, bytes):
        if len(value) < _LONGEST_PATH:
            yield os.fsdecode(value)
    elif levels and not isinstance(value, _NUMBERS):
        children, levels = _children(value, levels - 1)
        for child in children:
            yield from _texts_in(child, levels)


def _children(value: Any, levels: int) -> tuple[Iterable[Any], int]:
    """The values within this one, and how many levels are left to look through."""
    kind = type(value)
    if kind.__module__.startswith("headrace."):  # a reader gives its files' versions itself
        return (), 0
    if isinstance(value, dict):
        return dict.values(value), levels
    if isinstance(value, list):
        is_numeric = value and all(isinstance(each, _NUMBERS) for each in value[:MOST_FIELDS])
        return () if is_numeric else value, levels
    if isinstance(value, tuple | set | frozenset):
        return value, levels
    if isinstance(value, np.ndarray | np.void):
        has_text = value.dtype.kind in "OSUT" or value.dtype.names
        return np.ravel(value).tolist() if has_text else (), levels
    if kind.__module__.startswith("pyarrow") and hasattr(kind, "as_py"):
        return [value.as_py()], levels
    if hasattr(kind, "__dataclass_fields__"):
        return [getattr(value, name, None) for name in kind.__dataclass_fields__], levels
    if callable(value) or not kind.__dictoffset__:
        return (), 0
    # Any other object may refer to a whole dataset, so only its own texts count.
    return object.__getattribute__(value, "__dict__").values(), 0
