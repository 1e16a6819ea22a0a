"""Pads to a length that is fixed ahead. `collate` does the work, so values are checked alike."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from headrace.data import tensors, trees
from headrace.data.keys import Array
from headrace.data.stacking import collate
from headrace.support.errors import DataError


def filled_like(zeros: Array, path: str, fill: Any) -> Array:
    """`zeros` with `fill` in each place. It is a `DataError` if that does not fit the dtype."""
    filled: Array = collate([{path: zeros[:0]}, {path: zeros}], fill)[path][0]
    return filled


def widened(batch: Any, width: int, pad: Any) -> Any:
    """`batch` with `width` items in each sequence. A dict as `pad` names the sequences.

    Which fields those are must not follow from the data, or one bucket could have two shapes.
    """
    leaves, structure = trees.flatten(batch)
    for i, path in enumerate(trees.paths(structure)):
        is_chosen = not isinstance(pad, Mapping) or path in pad
        if is_chosen and getattr(leaves[i], "ndim", 0) > 1 and leaves[i].shape[1] != width:
            leaves[i] = _widened_leaf(leaves[i], width, path, pad)
    return trees.unflatten(structure, leaves)


def _widened_leaf(leaf: Any, width: int, path: str, pad: Any) -> Any:
    if leaf.shape[1] > width:
        raise DataError(
            f"bucket expected at most {width:,} items in {trees.describe_path(path)}, to pad it to "
            f"its bucket's boundary, but got {leaf.shape[1]:,}. Have the length function give the "
            "longest sequence of an element, or name the fields to pad, as in pad={'tokens': 0}."
        )
    shape = width, *leaf.shape[2:]
    widest = leaf.new_zeros(shape) if tensors.is_tensor(leaf) else np.zeros(shape, leaf.dtype)
    return collate([{path: row} for row in (*leaf, widest)], pad)[path][:-1]
