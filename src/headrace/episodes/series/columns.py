"""Columns that lie in the file of a sorted table."""

from __future__ import annotations

import math
import pickle
from typing import Any, NamedTuple, Self

import numpy as np

from headrace.data.keys import Array, Positions
from headrace.episodes.columns import LazyColumn, Selected, StepLayout
from headrace.support import _native
from headrace.support.system.file_views import FileView
from headrace.support.system.memory_file import MemoryFile


class Stored(NamedTuple):
    """An array in a file."""

    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape[1:])

    def mapped(self, file: MemoryFile) -> Array:
        return np.ndarray(self.shape, self.dtype, file.contents, self.offset)


class TableColumn(FileView, LazyColumn):
    """Some rows of a column of numbers or times."""

    __slots__ = ("file", "rows", "stored")

    def __init__(self, file: MemoryFile, stored: Stored, rows: range) -> None:
        self.file = file
        self.stored = stored
        self.rows = rows

    @property
    def place(self) -> tuple[Any, ...]:
        return self.stored, self.rows

    def __reduce__(self) -> tuple[Any, ...]:
        return _read_only, (self.take(np.arange(len(self))),)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def layout(self) -> StepLayout:
        return StepLayout(self.stored.dtype, self.stored.shape[1:])

    def select(self, which: range | Positions) -> Self | Selected:
        if isinstance(which, range) and which.step == 1:
            return type(self)(self.file, self.stored, self.rows[which.start : which.stop])
        return Selected(self, which)

    def take(self, steps: Positions) -> Array:
        return _native.gather(self.stored.mapped(self.file), steps + self.rows.start)


def _read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array


class ObjectColumn(TableColumn):
    """Text and other objects. A row holds the offset and the size of its value's pickle."""

    __slots__ = ()

    @property
    def layout(self) -> StepLayout:
        return StepLayout(np.dtype(object), self.stored.shape[1:-1])

    def take(self, steps: Positions) -> Array:
        extents, contents = super().take(steps), self.file.contents
        pairs = extents.reshape(-1, 2)
        _, firsts, places = np.unique(pairs[:, 0], return_index=True, return_inverse=True)
        values = (
            pickle.loads(contents[at : at + size].data) for at, size in pairs[firsts].tolist()
        )
        return np.fromiter(values, object, len(firsts))[places].reshape(extents.shape[:-1])
