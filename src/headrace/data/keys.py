"""Keys, which name elements, and the hashes that turn them into random numbers.

Saved states rely on these values, so they never change; tests pin them.
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from headrace.support import _native

Array = np.ndarray[Any, Any]
Keys: TypeAlias = "np.ndarray[Any, np.dtype[np.uint64]]"
Positions: TypeAlias = "np.ndarray[Any, np.dtype[np.int64]]"

_WORD = 2**64 - 1

FILLER = _WORD
"""The key of an element that only pads a shard or a batch. Extending it leaves it as it is."""

# Larger keys are hashes, or have a piece's number in their high bits, and tell a user nothing.
_INDEX_BITS = 40


def hash_ints(*values: int) -> int:
    """A 64-bit hash of integers of any size and sign."""
    state = 0
    for value in values:
        while not 0 <= value <= _WORD and value != -1:
            state = _native.mix(state, value & _WORD) ^ 1
            value >>= 64
        state = _native.mix(state, value) if value >= 0 else _native.mix(state, 0) ^ 2
    return state


def source_keys(positions: Positions) -> Keys:
    return positions.view(np.uint64)


def counted_keys(start: int, count: int) -> Keys:
    return np.arange(start, start + count, dtype=np.uint64)


def first_key_of(piece: int) -> int:
    """The first key of a file, or a part of one, when the elements before it are not counted."""
    return piece << _INDEX_BITS


def extend(keys: Keys | int, parts: Keys | int) -> Keys:
    """The keys of the elements that stand at `parts` within `keys`. One of the two is an array."""
    return _native.extend_keys(keys, parts)


def describe_key(key: int) -> str:
    return "" if key >> _INDEX_BITS else f", on element {key} of its source"
