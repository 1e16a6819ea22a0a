"""The table of a cache, in memory or on disk: a record of fixed size for each element.

It takes elements for as long as they are alike. A cache keeps the rest in some way of its own.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from headrace.data import trees
from headrace.data.blocks import Block, Columns
from headrace.data.keys import Array, Keys, Positions
from headrace.data.stacking import by_leaf, stack_alike
from headrace.graph.context.run import Run
from headrace.operators.combining import read_routed
from headrace.operators.sources import read_columns

_MOST_FIELD_BYTES = 2**31  # NumPy's limit for a field of a record


class TableLayout(NamedTuple):
    structure: trees.Structure
    record: np.dtype[Any]
    """It has a field for each leaf."""
    as_python: list[bool]
    """Which leaves were Python's own numbers."""

    def read(self, records: Array, positions: Positions, keys: Keys, run: Run) -> Iterator[Block]:
        """`records` and `keys` are those of the whole table."""
        fields = [records[name] for name in self.record.names or ()]
        for part, columns in read_columns(fields, positions, run):
            for i in np.flatnonzero(self.as_python):
                columns[i] = np.asarray(columns[i]).tolist()
            yield Columns(self.structure, columns, keys[part])


def record_of(fields: Iterable[tuple[np.dtype[Any], tuple[int, ...]]]) -> np.dtype[Any]:
    return np.dtype([(f"f{i}", *field) for i, field in enumerate(fields)], align=True)


def as_records(block: Block) -> tuple[TableLayout, Array] | None:
    """The block's layout and its bytes in a table, if those give its elements back exactly."""
    if (found := by_leaf(block, trees.open_plain_container)) is None:
        return None
    structure, columns = found
    arrays, as_python = [], []
    for column in columns:
        array = stack_alike(column) if isinstance(column, list) else column
        if (
            array is None
            or array.dtype.kind not in "biufcmM"
            or array[0:1].nbytes >= _MOST_FIELD_BYTES
        ):
            return None
        if isinstance(column[0], np.ndarray) and array.ndim == 1:
            return None  # arrays of no dimensions would come back as scalars
        arrays.append(array)
        as_python.append(not isinstance(column[0], np.ndarray | np.generic))
    record = record_of((array.dtype, array.shape[1:]) for array in arrays)
    if not record.itemsize:
        return None
    records = np.zeros(len(block), record)
    for name, array in zip(record.names or (), arrays, strict=True):
        records[name] = array
    return TableLayout(structure, record, as_python), records.view(np.uint8)


def read_table_or_rest(
    positions: Positions,
    in_table: int,
    total: int,
    read_table: Callable[[Positions], Iterator[Block]],
    read_rest: Callable[[Positions], Iterator[Block]],
    run: Run,
) -> Iterator[Block]:
    """Of a cache's `total` elements, the first `in_table` are in its table."""
    if in_table in (0, total):
        return (read_table if in_table else read_rest)(positions)
    readers, routes = (read_table, read_rest), (positions >= in_table).astype(np.int64)
    return read_routed(routes, positions, lambda route, part: readers[route](part), run)
