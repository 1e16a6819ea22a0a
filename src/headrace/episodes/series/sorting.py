"""Sorts chunks by series and time, within a bound on memory. NumPy does the sorting.

Chunks are gathered until they fill the bound, sorted, and spilled as a run. Evenly spaced rows of
all runs then give the keys that cut the whole table into parts of that size again. Each part is
read from every run, and sorted in memory. A table that fits in one run is never spilled.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from headrace.data.keys import Array, Positions
from headrace.episodes.series.chunks import Chunk
from headrace.episodes.series.columns import Stored
from headrace.support import _native
from headrace.support.errors import DataError
from headrace.support.system.memory_file import MemoryFile

_SAMPLES_PER_PART = 4  # from each run. A part then exceeds its size by a quarter at most.


def in_order(chunks: Iterable[Chunk], keys: dict[Any, int], most_bytes: int) -> Iterator[Chunk]:
    """All rows, sorted, in parts. `keys` fills as `chunks` is read, and orders the groups."""
    runs: list[_Run] = []
    held: list[Chunk] = []
    spilled, nbytes = MemoryFile.on_disk(), 0
    for chunk in chunks:
        if held and nbytes >= most_bytes:
            runs.append(_Run(_sorted(held, _ranks(keys, held)), spilled))
            nbytes = 0
        held.append(chunk)
        nbytes += chunk.nbytes
    if runs:
        runs.append(_Run(_sorted(held, _ranks(keys, held)), spilled))
        yield from _merged(runs, _ranks(keys, None))
    elif held:
        yield _sorted(held, _ranks(keys, None))
    spilled.close()


def _ranks(keys: dict[Any, int], chunks: list[Chunk] | None) -> Array:
    """By a group's number, its place among those in `chunks`, or among all."""
    by_number = list(keys)
    is_present = np.full(len(keys), chunks is None)
    for chunk in chunks or ():
        is_present[chunk.groups] = True
    try:
        ordered = sorted(np.flatnonzero(is_present).tolist(), key=by_number.__getitem__)
    except TypeError as error:
        raise DataError(f"series cannot sort the values that it groups by: {error}.") from None
    ranks = np.zeros(len(keys), np.min_scalar_type(len(ordered)))  # Narrow ones sort far quicker.
    ranks[ordered] = np.arange(len(ordered))
    return ranks


def _sorted(chunks: list[Chunk], ranks: Array) -> Chunk:
    """It empties `chunks`, and frees each of their columns once that is copied."""
    columns = [list(each) for each in zip(*((g, t, *v) for g, t, v in chunks), strict=True)]
    chunks.clear()
    groups, times = np.concatenate(columns.pop(0)), np.concatenate(columns.pop(0))
    order = _order(ranks[groups], times)
    values = [_native.gather(np.concatenate(columns.pop(0)), order) for _ in range(len(columns))]
    return Chunk(groups[order], times[order], values)


def _order(ranks: Array, times: Array) -> Positions:
    """In most tables each series is in order already."""
    order = ranks.argsort(kind="stable")
    series, stamps = ranks[order], times[order]
    if ((stamps[1:] >= stamps[:-1]) | (series[1:] != series[:-1])).all():
        return order
    order = times.argsort()
    return order[ranks[order].argsort(kind="stable")]


class _Run:
    def __init__(self, chunk: Chunk, file: MemoryFile) -> None:
        self._file, self.length = file, len(chunk.groups)
        self._columns = [
            Stored(file.append(bytes_of(array)), array.dtype, array.shape)
            for array in (chunk.groups, chunk.times, *chunk.values)
        ]

    def _read(self, column: Stored, start: int, stop: int) -> Array:
        """A mapping would count as this process's memory, for as long as it stood."""
        array = np.empty((stop - start, *column.shape[1:]), column.dtype)
        self._file.read_into(bytes_of(array), column.offset + start * column.row_bytes)
        return array

    def rows(self, start: int, stop: int) -> Chunk:
        groups, times, *values = (self._read(column, start, stop) for column in self._columns)
        return Chunk(groups, times, values)

    def key_at(self, row: int, ranks: Array) -> tuple[Any, Any]:
        group, time = (self._read(column, row, row + 1)[0] for column in self._columns[:2])
        return ranks[group], time


def _merged(runs: list[_Run], ranks: Array) -> Iterator[Chunk]:
    size = max(run.length for run in runs)
    spacing = max(1, size // (_SAMPLES_PER_PART * len(runs)))
    samples = sorted(
        run.key_at(row, ranks) for run in runs for row in range(0, run.length, spacing)
    )
    starts = [0] * len(runs)
    for limit in [*samples[size // spacing :: size // spacing], None]:
        parts = []
        for number, run in enumerate(runs):
            start, stop = starts[number], run.length
            if limit is not None:
                key_at = functools.partial(run.key_at, ranks=ranks)
                stop = bisect.bisect_left(range(stop), limit, start, key=key_at)
            if start < stop:
                parts.append(run.rows(start, stop))
            starts[number] = stop
        if parts:
            yield _sorted(parts, ranks)


def bytes_of(array: Array) -> Array:
    """Arrays of times have no buffer of their own."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
