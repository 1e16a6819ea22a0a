"""The trainer's side of a `SharedList`: whether a long list has changed, and its packed form."""

import itertools
import pickle
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from headrace.executors.program.objects.shared_list import CANNOT_CHANGE
from headrace.support import _native

SAMPLED_ELEMENTS = 32
ELEMENTS_AT_ONCE = 2**16

# Elements whose pickles are larger than this share of a joint one have too much in common.
MOST_GROWTH = 4
PICKLE_OVERHEAD_BYTES = 2000

_versions = itertools.count()


class ListVersion(NamedTuple):
    """Identifies a list whose elements cannot change, by the addresses of those elements."""

    elements: tuple[Any, ...]
    """They are kept alive, so that no other object can take an address."""

    addresses: int
    number: int


def never_changes(kind: type) -> bool:
    return kind.__module__ == "headrace.episodes.episode" and kind.__name__ == "Episode"


def version_of(items: Any, known: dict[int, ListVersion]) -> int | None:
    """A number that changes when `items` does. None if only their contents could tell."""
    addresses, before = _native.identities(items), known.get(id(items))
    if before is None or before.addresses != addresses:
        if not all(kind in CANNOT_CHANGE or _is_value(kind) for kind in _kinds_in(items)):
            return None
        before = known[id(items)] = ListVersion(tuple(items), addresses, next(_versions))
    return before.number


def _is_value(kind: type) -> bool:
    return issubclass(kind, PurePath) or never_changes(kind)


def _kinds_in(items: Any) -> set[type]:
    """The types of the elements, or of their fields if they are tuples."""
    if items and type(items[0]) in (dict, list):
        return {dict}
    kinds = set(map(type, items))
    return set(map(type, itertools.chain.from_iterable(items))) if kinds == {tuple} else kinds


def as_numbers(items: Any) -> np.ndarray[Any, Any] | None:
    kind = type(items[0])
    if kind not in (int, float) or set(map(type, items)) != {kind}:
        return None
    try:
        return np.array(items, kind)
    except OverflowError:
        return None


def are_independent(items: Any, pickler: Any) -> bool:
    """Whether a pickle for each element would not repeat something large that they share."""
    sample = items[:: len(items) // SAMPLED_ELEMENTS]
    pickler.dump(sample)
    together = pickler.stream.tell()
    for item in sample:
        pickler.clear_memo()
        pickler.dump(item)
    apart = pickler.stream.tell() - together
    return bool(apart <= MOST_GROWTH * together + PICKLE_OVERHEAD_BYTES * len(sample))


def pickle_each(items: Any, pickler: Any) -> tuple[memoryview, np.ndarray[Any, Any]]:
    """The pickles end to end, and the offset of each and of the end."""
    stream, ends = pickler.stream, np.zeros(len(items) + 1, np.int64)
    if _kinds_in(items) <= CANNOT_CHANGE:  # These need nothing of ours, which is five times faster.
        for start in range(0, len(items), ELEMENTS_AT_ONCE):
            pickles = list(map(pickle.dumps, items[start : start + ELEMENTS_AT_ONCE]))
            ends[start + 1 : start + 1 + len(pickles)] = list(map(len, pickles))
            stream.write(b"".join(pickles))
        return stream.getbuffer(), ends.cumsum()
    for number, item in enumerate(items, 1):
        pickler.clear_memo()
        pickler.dump(item)
        ends[number] = stream.tell()
    return stream.getbuffer(), ends
