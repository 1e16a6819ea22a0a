"""The sorted table in its file, and the episodes that it is cut into."""

from __future__ import annotations

import datetime
import errno
import math
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from headrace.data.blocks import Block
from headrace.data.keys import Array, Positions
from headrace.episodes.columns import Column
from headrace.episodes.constant import Constant
from headrace.episodes.episode import Episode, assembled
from headrace.episodes.fields import schema_of
from headrace.episodes.series.chunks import Chunk, ChunkMaker
from headrace.episodes.series.columns import ObjectColumn, Stored, TableColumn
from headrace.episodes.series.sorting import bytes_of, in_order
from headrace.support.errors import DataError
from headrace.support.system.memory_file import MemoryFile

# Sorting holds its rows about twice, with their order and keys, and a part may be a quarter over.
_COPIES_WHILE_SORTING = 4

Gap = float | datetime.timedelta | np.timedelta64 | None


class Grouping(NamedTuple):
    by: tuple[str, ...]
    time: str | None
    gap: Gap


class SortedTable:
    def __init__(self, grouping: Grouping, memory: int, blocks: Iterator[Block]) -> None:
        self._by = grouping.by
        self._file = MemoryFile.on_disk()
        self._columns: dict[str, Stored] = {}
        maker = ChunkMaker(grouping.by, grouping.time, self._file)
        cutter = _Cutter(grouping, maker)
        try:
            for part in in_order(
                maker.chunks(blocks), maker.groups, memory // _COPIES_WHILE_SORTING
            ):
                self._write(part, cutter.count, maker, grouping.time)
                cutter.cut(part)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                error.add_note(
                    f"hr.series sorts its rows in {tempfile.gettempdir()}, and needs room for them "
                    "twice. Set TMPDIR to a larger disk."
                )
            raise
        self._schema = schema_of(tuple(maker.names.values()))
        self._dtypes = maker.dtypes
        self._keys = list(maker.groups)
        self._starts = np.concatenate([*cutter.starts, [cutter.count]])
        self._groups = np.concatenate([np.empty(0, np.int32), *cutter.groups])

    def _write(self, part: Chunk, start: int, maker: ChunkMaker, time: str | None) -> None:
        arrays = dict(zip(maker.stored, part.values, strict=True))
        arrays |= {time: part.times} if time else {}
        if not self._columns:  # All rows have been read, so their number and dtypes are known.
            for path, array in arrays.items():
                dtype = array.dtype if maker.dtypes[path].hasobject else maker.dtypes[path]
                shape = maker.count, *array.shape[1:]
                offset = self._file.reserve(dtype.itemsize * math.prod(shape))
                self._columns[path] = Stored(offset, dtype, shape)
        for path, array in arrays.items():
            stored = self._columns[path]
            data = bytes_of(array.astype(stored.dtype, copy=False))
            self._file.write(data, stored.offset + start * stored.row_bytes)

    def __len__(self) -> int:
        return len(self._groups)

    def episode(self, number: int) -> Episode:
        rows, key = (
            range(*self._starts[number : number + 2].tolist()),
            self._keys[self._groups[number]],
        )
        meta = dict(zip(self._by, [key] if len(self._by) == 1 else key, strict=True))
        columns: list[Column] = []
        for path in self._schema.numbers:
            dtype = self._dtypes[path]
            if path in meta:
                columns.append(Constant(np.fromiter([meta[path]], dtype), (len(rows),)))
            else:
                kind = ObjectColumn if dtype.hasobject else TableColumn
                columns.append(kind(self._file, self._columns[path], rows))
        return assembled(self._schema, columns, len(rows), meta)


class _Cutter:
    """Finds where episodes start, in parts that come in order."""

    def __init__(self, grouping: Grouping, maker: ChunkMaker) -> None:
        self._grouping, self._maker = grouping, maker
        self._last: tuple[Array, Array] | None = None
        self.count = 0
        self.starts: list[Positions] = []
        self.groups: list[Array] = []

    def cut(self, part: Chunk) -> None:
        last_group, last_time = self._last or (np.array([-1]), part.times[:1])
        times = np.concatenate([last_time, part.times])
        is_start = np.diff(part.groups, prepend=last_group) != 0
        if (is_repeated := (times[1:] == times[:-1]) & ~is_start).any():
            raise self._repeated(part, int(is_repeated.argmax()))
        if self._grouping.gap is not None:
            is_start |= self._jumps(times, self._grouping.gap)
        self.starts.append(np.flatnonzero(is_start) + self.count)
        self.groups.append(part.groups[is_start])
        self.count += len(is_start)
        self._last = part.groups[-1:].copy(), part.times[-1:].copy()

    def _jumps(self, times: Array, gap: Any) -> Array:
        if (times.dtype.kind in "mM") != isinstance(gap, datetime.timedelta | np.timedelta64):
            like = (
                'a duration, such as np.timedelta64(5, "m")'
                if times.dtype.kind in "mM"
                else "a number"
            )
            raise DataError(
                f"series expected {like}, as gap, since {self._grouping.time!r} is {times.dtype}, "
                f"but got {gap}."
            )
        if times.dtype.kind == "f":  # Steps of 0.1 differ by rounding, and are no gaps.
            rounding = np.spacing(np.maximum(abs(times[1:]), abs(times[:-1])))
            return np.asarray(np.diff(times) - np.minimum(2 * rounding, gap / 2) > gap)
        if isinstance(gap, datetime.timedelta):
            gap = np.timedelta64(gap)
        if _is_in_months(np.asarray(gap).dtype) != _is_in_months(times.dtype):
            raise DataError(
                f"series cannot compare a gap of {gap} with {times.dtype}, since months differ in "
                'length. For monthly dates, write np.timedelta64(31, "D").'
            )
        wide = times.astype(np.int64, copy=False) if times.dtype.kind == "i" else times
        return np.asarray(np.diff(wide) > gap)

    def _repeated(self, part: Chunk, row: int) -> DataError:
        by, time, _ = self._grouping
        key = list(self._maker.groups)[part.groups[row]]
        series = f"the series {key!r:.80}" if by else "the table"
        return DataError(
            f"series expected each {time!r} once in a series, but {series} has {part.times[row]} "
            f"twice. Add the column that tells those rows apart to by=, or drop one of them. To "
            "keep the rows in the order in which they come, leave out time=."
        )


def _is_in_months(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "mM" and np.datetime_data(dtype)[0] in ("Y", "M")
