"""Digests that tell when a source in memory has the same elements in another order.

Each sequence has a pair of them. The first ignores the order, and the second does not. Saved states
hold them, so they never change.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.data.digests import digests
from headrace.data.keys import Keys
from headrace.graph.interfaces import UserSource
from headrace.graph.node import Node
from headrace.support import _native
from headrace.support.bounded_cache import BoundedCache
from headrace.support.system.file_version import mapped_at

# Paths count whole, and by their last two parts and their last, in case their folder has moved.
PATH_PARTS = 0, 2, 1
VALUES_OF_A_ROW = 4
GOLDEN_SECTION = 0.618  # Steps of it line up with no axis of a row.
WORTH_REMEMBERING = 10_000

# How far into a dataset object its lists are looked for, as through a `Subset`.
MOST_LEVELS = 3
MOST_PARTS = 100

_known: BoundedCache[list[str]] = BoundedCache(64)


def orders_of(source: Node, *, whole: bool = False) -> list[str]:
    """Of the sequences that it reads. With `whole`, only of those that are as long as it is."""
    return [pair for sequence in sequences_of(source, whole=whole) for pair in _order_of(sequence)]


def sequences_of(source: Node, *, whole: bool) -> list[Any]:
    sequences = source.sequences() if isinstance(source, UserSource) else ()
    chosen = (each for each in sequences if getattr(each, "ndim", 1))
    return [each for each in chosen if not whole or len(each) == source.length()]


def rows_of(sequence: Any) -> Any:
    """What `have_moved` compares: a copy of a list, or a digest of each row of an array."""
    if not isinstance(sequence, np.ndarray):
        return tuple(sequence)
    if not sequence.size or mapped_at(sequence):  # A file keeps its order.
        return ()
    if sequence.dtype.kind not in "biuf":
        return tuple(_some_values(sequence)[:, 0].tolist())
    rows = np.zeros(len(sequence), np.uint64)
    for column in _some_values(sequence).T:
        rows = _native.mix_each(rows, column.astype(np.float64).view(np.uint64))
    return rows


def have_moved(before: Any, now: Any) -> bool:
    """Whether most of the rows that differ have come from another place, and are not edits."""
    if type(before) is not type(now) or len(before) != len(now) or not len(now):
        return False
    if type(now) is tuple:  # Both are digested now, so an edit in place shows in neither.
        old, new = digests(before, 0), digests(now, 0)
    else:
        old, new = before, now
    changed = old != new
    moved = np.intersect1d(_unique(old[changed]), _unique(new[changed]), assume_unique=True)
    return bool(2 * len(moved) > changed.sum())


def _unique(rows: Keys) -> Keys:
    """Those that occur once. Of labels, which repeat, an edit looks like a move."""
    values, counts = np.unique(rows, return_counts=True)
    once: Keys = values[counts == 1]
    return once


def is_reordered(before: list[str], now: list[str]) -> bool:
    gone = {pair.partition(":")[0] for pair in before if pair not in now}
    return any(pair not in before and pair.partition(":")[0] in gone for pair in now)


def sequences_in(value: Any, level: int = 0) -> Iterator[Any]:
    """The lists and arrays that `value` is, or holds if it is a dataset."""
    kind = type(value)
    if kind in (list, tuple, np.ndarray):
        yield value
        if level and kind is not np.ndarray and len(value) < MOST_PARTS:  # as a ConcatDataset has
            for part in filter(_is_a_dataset, value):
                yield from sequences_in(part, level + 1)
    elif level < MOST_LEVELS and _is_a_dataset(value):
        for name, part in list(vars(value).items())[:MOST_PARTS]:
            if not name.startswith("__"):
                yield from sequences_in(part, level + 1)


def _is_a_dataset(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "__len__") and hasattr(kind, "__getitem__") and bool(kind.__dictoffset__)


def _order_of(sequence: Any) -> list[str]:
    if not isinstance(sequence, np.ndarray):
        if len(sequence) < WORTH_REMEMBERING:
            return _order_of_list(sequence)
        key = id(sequence), _native.identities(sequence), digests([sequence], 0).item()
        return _known.get(key, lambda: _order_of_list(sequence))
    if not len(rows := rows_of(sequence)):
        return []
    return _order_of_list(rows) if type(rows) is tuple else [_pair(rows)]


def _some_values(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """A few from the inside of each row, since the corners of images are all alike."""
    width = array[0:1].size
    if width <= VALUES_OF_A_ROW:
        return array.reshape(len(array), width)
    chosen = np.arange(1, VALUES_OF_A_ROW + 1) * width * GOLDEN_SECTION % width
    where: Any = slice(None), *np.unravel_index(chosen.astype(np.int64), array.shape[1:])
    return np.asarray(array[where])


def _order_of_list(elements: Any) -> list[str]:
    return list(dict.fromkeys(_pair(digests(elements, parts)) for parts in PATH_PARTS))


def _pair(each: Keys) -> str:
    in_order = _native.mix_each(each, np.arange(len(each), dtype=np.uint64))
    return f"{int(each.sum()) >> 24:x}:{int(in_order.sum()) >> 32:x}"
