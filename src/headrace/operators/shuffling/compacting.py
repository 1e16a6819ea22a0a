"""Copies of small views, for a stage that would keep all they are views of by holding them."""

import copy
from typing import Any

import numpy as np

from headrace.data import sizes, tensors, trees

# An object may refer to a whole dataset, which is not the element's to go through.
MOST_OBJECT_LEVELS = 2
MOST_VISITS = 200

NEGLIGIBLE_BYTES = 1024

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})


def compacted(value: Any) -> Any:
    """`value` itself if it has no such view. Else only the containers around the views are new."""
    try:
        return _Compactor().compacted(value, MOST_OBJECT_LEVELS)
    except Exception:  # not all can be copied, and the value is as right as it was
        return value


class _Compactor:
    def __init__(self) -> None:
        self._visits = 0

    def compacted(self, value: Any, levels: int) -> Any:
        self._visits += 1
        if type(value) in _PLAIN or self._visits > MOST_VISITS:
            return value
        if (own := _compacted_leaf(value)) is not None:
            return own
        if type(value) is list:
            children = self._changed(value[: MOST_VISITS - self._visits], levels)
            return value if children is None else children + value[len(children) :]
        if (opened := trees.open_plain_container(value)) is not None:
            children = self._changed(opened[1], levels)
            if children is None:
                return value
            return trees.unflatten((opened[0], (None,) * len(children)), children)
        return self._compacted_object(value, levels - 1) if levels else value

    def _changed(self, children: Any, levels: int) -> list[Any] | None:
        new = [self.compacted(child, levels) for child in children]
        return new if any(a is not b for a, b in zip(new, children, strict=True)) else None

    def _compacted_object(self, value: Any, levels: int) -> Any:
        state = object.__getstate__(value)
        parts = state if isinstance(state, tuple) else (state,)
        attributes = {name: each for part in parts for name, each in (part or {}).items()}
        children = self._changed(attributes.values(), levels)
        if children is None or (result := copy.copy(value)) is value:
            return value
        for name, child in zip(attributes, children, strict=True):
            object.__setattr__(result, name, child)
        return result


def _compacted_leaf(value: Any) -> Any:
    """None for a value that may be a container."""
    if isinstance(value, sizes.loaded_class("pandas.core.generic", "NDFrame")):
        return _compacted_frame(value)
    if not hasattr(type(value), "nbytes"):
        return value if callable(value) else None
    if not _is_small_view(value):
        return value
    if sizes.is_arrow(type(value)):
        return value.take(np.arange(len(value)))
    return value.clone() if tensors.is_plain(value) else value.copy()


def _is_small_view(value: Any) -> bool:
    if type(value) is np.ndarray:
        base: Any = value.base
        whole = len(base) if isinstance(base, bytes | bytearray) else getattr(base, "nbytes", 0)
    elif tensors.is_plain(value):
        whole = value.untyped_storage().nbytes()
    elif sizes.is_arrow(type(value)):
        whole = value.get_total_buffer_size()
    else:
        return False
    return bool(whole > 2 * value.nbytes + NEGLIGIBLE_BYTES)


def _compacted_frame(frame: Any) -> Any:
    columns = (block.values for block in frame._mgr.blocks)
    if not any(_is_small_view(getattr(column, "_pa_array", column)) for column in columns):
        return frame
    # `copy` would share the columns of text, and so would a `take` of all rows in their order.
    rows = frame.iloc[::-1].take(np.arange(len(frame))[::-1])
    return rows.set_axis(frame.index.copy(deep=True))
