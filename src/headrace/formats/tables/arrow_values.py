"""Arrow arrays as the columns of blocks.

What a value becomes depends on its Arrow type and on itself, and never on its neighbours. So a
faster form of a column, such as one matrix for lists of one length, gives the same rows.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from headrace.data import trees
from headrace.data.blocks import Column, Columns
from headrace.data.keys import Array, Keys, Positions
from headrace.support.errors import DataError
from headrace.support.extras import require


def arrow(module: str = "pyarrow") -> Any:
    return require(module, extra="arrow", purpose="Reading Parquet or CSV")


def chosen_columns(columns: Sequence[str] | None, names: Sequence[str], file: str) -> list[str]:
    if isinstance(columns, str):
        raise TypeError(f"Expected a list of columns, but got a str. Write columns=[{columns!r}].")
    chosen = list(names if columns is None else columns)
    present, asked = Counter(names), Counter(chosen)
    if not chosen:
        raise ValueError(f"Expected at least one column to read from {file}, but got none.")
    for name in chosen:
        if not present[name]:
            raise DataError(f"{file} has no column {name!r}. It has {list(names)!r:.2000}.")
        if present[name] > 1:
            raise DataError(
                f"{file} has {present[name]} columns called {name!r}. Leave it out with "
                "columns=[...], or rename them."
            )
        if asked[name] > 1:
            raise ValueError(f"Expected each column once, but got {name!r} again.")
    return chosen


class ArrowTable:
    """Numbers are converted once. Python objects are made anew for the rows that are asked for."""

    def __init__(self, arrays: dict[str, Any]) -> None:
        self.length = len(next(iter(arrays.values())))
        self.nbytes: int = sum(array.nbytes for array in arrays.values())
        tree = {name: _prepared(array) for name, array in arrays.items()}
        self._leaves, self._structure = trees.flatten(tree)

    def block(self, which: slice | Positions, keys: Keys) -> Columns:
        columns = [_taken(leaf, which) for leaf in self._leaves]
        return Columns(self._structure, columns, keys, borrowed=True)


def cut_evenly(array: Any, count: int) -> list[Any]:
    """`count` columns for a `ArrowTable`, from an array that holds them end to end."""
    if (dense := _dense(array)) is not None:
        return list(dense.reshape(count, -1))
    length = len(array) // count
    return [array.slice(number * length, length) for number in range(count)]


def _prepared(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array
    types = arrow().types
    if types.is_struct(array.type) and array.type.num_fields and not array.null_count:
        fields = zip(array.type, array.flatten(), strict=True)
        return {field.name: _prepared(child) for field, child in fields}
    if types.is_dictionary(array.type) and _is_text(array.type.value_type):
        if 2 * len(array.dictionary) > len(array):
            return array
        try:
            words = np.fromiter([*array.dictionary.to_pylist(), None], object)
        except UnicodeDecodeError:
            return array  # for the rows that hold it to fail
        codes = array.indices.cast("int64").fill_null(len(words) - 1).to_numpy()
        return words[codes]
    dense = _dense(array)
    return array if dense is None else dense


def _taken(leaf: Any, which: slice | Positions) -> Column:
    if isinstance(leaf, np.ndarray):
        return leaf[which].tolist() if leaf.dtype.hasobject else leaf[which]
    return _values(leaf[which] if isinstance(which, slice) else leaf.take(which))


def _is_text(kind: Any) -> bool:
    return str(kind).removeprefix("large_") in ("string", "binary")


def is_number(kind: Any) -> bool:
    types = arrow().types
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def _is_number_or_time(kind: Any) -> bool:
    return is_number(kind) or _is_time(kind)


def _is_time(kind: Any) -> bool:
    types = arrow().types
    return bool(types.is_timestamp(kind) or types.is_date(kind) or types.is_duration(kind))


def _is_list(kind: Any) -> bool:
    types = arrow().types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _is_tensor(kind: Any) -> bool:
    """Whether the type says that all values are numbers of one shape."""
    while arrow().types.is_fixed_size_list(kind):
        kind = kind.value_type
    return _is_number_or_time(kind)


def _dense(array: Any) -> Array | None:
    """One NumPy array for all the values, if they are numbers of one shape."""
    kind = array.type
    if _is_number_or_time(kind):
        has_blank = arrow().types.is_floating(kind) or _is_time(kind)  # NaN and NaT
        if array.null_count and not has_blank:
            return None
        numbers: Array = array.to_numpy(zero_copy_only=False)
        return numbers
    if array.null_count or not _is_list(kind) or not _is_tensor(kind.value_type):
        return None
    lengths = _lengths(array)
    width = getattr(kind, "list_size", lengths.max(initial=0))
    items = _dense(array.flatten()) if (lengths == width).all() else None
    return None if items is None else items.reshape(len(array), width, *items.shape[1:])


def _lengths(array: Any) -> Array:
    lengths: Array = arrow("pyarrow.compute").list_value_length(array).fill_null(0).to_numpy()
    return lengths


def _values(array: Any) -> Column:
    pa, kind = arrow(), array.type
    if _is_text(kind):
        try:
            return array.to_numpy(zero_copy_only=False).tolist()  # type: ignore[no-any-return]
        except pa.ArrowException:
            raise ValueError("some text is not UTF-8") from None
    if isinstance(kind, pa.FixedShapeTensorType) and not array.null_count:
        return array.to_numpy_ndarray().copy() if len(array) else []
    if pa.types.is_dictionary(kind):
        return _values(array.dictionary_decode())
    if (dense := _dense(array)) is not None:
        return dense.copy()
    if array.null_count and not pa.types.is_null(kind):
        valid = array.is_valid()
        present = iter(_values(array.filter(valid)))
        return [next(present) if there else None for there in valid.to_pylist()]
    if pa.types.is_struct(kind) and kind.num_fields:
        names = [field.name for field in kind]
        rows = zip(*map(_values, array.flatten()), strict=True)
        return [dict(zip(names, row, strict=True)) for row in rows]
    if _is_list(kind):
        return _lists(array)
    return array.to_pylist()  # type: ignore[no-any-return]


def _lists(array: Any) -> list[Any]:
    items = _values(array.flatten())
    bounds = pairwise([0, *_lengths(array).cumsum().tolist()])
    if not _is_tensor(array.type.value_type):
        items = list(items)
    elif isinstance(items, list):  # some integer is null, which only its own row should show
        flat = array.flatten()
        return [_array_or_list(flat[start:stop]) for start, stop in bounds]
    return [items[start:stop].copy() for start, stop in bounds]


def _array_or_list(items: Any) -> Any:
    dense = _dense(items)
    return _values(items) if dense is None else dense.copy()
