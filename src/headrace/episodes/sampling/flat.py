"""Columns as one array for all episodes, from which a whole batch is gathered in one call.

Reading by episode costs some microseconds of Python for each sample and column, which is far more
than small values take to copy. The columns of `series` lie in such an array already. Those that
are small and in memory are copied into one, once, within a share of the machine's memory. All
others, such as cameras and columns in files, are read by episode. The samples are the same.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from headrace.data.keys import Array, Positions
from headrace.episodes import columns as lazy
from headrace.episodes.columns import Column, Joined, Selected
from headrace.episodes.constant import Constant
from headrace.episodes.episode import Episode
from headrace.episodes.fields import Schema
from headrace.episodes.series.columns import Stored, TableColumn
from headrace.support import _native
from headrace.support.system.machine import local_ranks, total_memory
from headrace.support.system.memory_file import MemoryFile

MEMORY_SHARE = 1 / 16
_LARGEST_STEP_BYTES = 4096


class FlatColumn(NamedTuple):
    values: Array | tuple[MemoryFile, Stored]
    starts: Positions
    """The row of each episode's first step."""

    is_constant: bool = False
    """Whether an episode has one row for all its steps."""

    def gather(self, numbers: Positions, steps: Positions) -> Array:
        """`steps` has a row for each of the episodes `numbers`."""
        values = self.values
        array = values[1].mapped(values[0]) if isinstance(values, tuple) else values
        starts = self.starts[numbers, None]
        rows = starts.repeat(steps.shape[1], 1) if self.is_constant else steps + starts
        return _native.gather(array, rows.ravel()).reshape(steps.shape + array.shape[1:])


class FlatColumns(NamedTuple):
    schema: Schema | None
    """That of all episodes that have steps. If they differ, no column is flat."""

    by_path: dict[str, FlatColumn]


def flatten(episodes: Iterator[Episode], paths: list[str], starts: Positions) -> FlatColumns:
    """`starts` numbers the steps through all episodes. With no `paths`, it tries all columns."""
    schema, builders = None, dict[str, _Builder]()
    room = [MEMORY_SHARE * total_memory() / local_ranks()]
    for number, episode in enumerate(episodes):
        if not len(episode):
            continue
        if schema is None:
            schema = episode._schema
            wanted = schema.expand(paths or schema.numbers)
            builders = {path: _Builder(starts, room) for path in wanted}
        if episode._schema.names != schema.names:
            return FlatColumns(None, {})
        for path, builder in list(builders.items()):
            if not builder.add(number, episode._columns[schema.numbers[path]]):
                del builders[path]
        if not builders:
            return FlatColumns(None, {})
    return FlatColumns(schema, {path: builder.result() for path, builder in builders.items()})


class _Builder:
    """It refers to the episodes' own values for as long as it can, and then starts to copy."""

    def __init__(self, starts: Positions, room: list[float]) -> None:
        self._starts, self._room = starts, room
        self._referred: dict[int, Any] = {}
        self._copy: Array | None = None
        self._first: Any = None

    def add(self, number: int, column: Column) -> bool:
        """False if the column cannot be flat."""
        first = self._first = column if self._first is None else self._first
        if not _is_at_hand(column) or lazy.layout_of(column) != lazy.layout_of(first):
            return False
        if self._copy is None and _lie_together(column, first):
            self._referred[number] = column
            return True
        if self._copy is None and not self._start_copying():
            return False
        self._put(number, column)
        return True

    def _start_copying(self) -> bool:
        layout: Any = lazy.layout_of(self._first)
        nbytes = layout.nbytes * int(self._starts[-1])
        if layout.dtype.hasobject or layout.nbytes > _LARGEST_STEP_BYTES or nbytes > self._room[0]:
            return False
        self._room[0] -= nbytes
        self._copy = np.empty((self._starts[-1], *layout.shape), layout.dtype)
        while self._referred:
            self._put(*self._referred.popitem())
        return True

    def _put(self, number: int, column: Column) -> None:
        assert self._copy is not None
        self._copy[self._starts[number] : self._starts[number + 1]] = lazy.whole(column)

    def result(self) -> FlatColumn:
        if self._copy is not None:
            return FlatColumn(lazy.frozen(self._copy), self._starts)
        numbers, columns = list(self._referred), self._referred.values()
        rows = np.zeros(len(self._starts), np.int64)
        if isinstance(self._first, TableColumn):
            rows[numbers] = [column.rows.start for column in columns]
            return FlatColumn((self._first.file, self._first.stored), rows)
        rows[numbers] = np.arange(len(numbers))
        values = np.concatenate([column.take(np.zeros(1, np.int64)) for column in columns])
        return FlatColumn(values, rows, is_constant=True)


def _is_at_hand(column: Column) -> bool:
    """Whether reading it can neither fail nor take long."""
    if isinstance(column, Selected):
        return _is_at_hand(column.base)
    if isinstance(column, Joined):
        return all(map(_is_at_hand, column.parts))
    return type(column) in (np.ndarray, Constant, TableColumn)


def _lie_together(column: Any, first: Any) -> bool:
    if type(column) is type(first) is TableColumn:
        return bool(column.file is first.file and column.stored == first.stored)
    return type(column) is type(first) is Constant and first.layout.nbytes <= _LARGEST_STEP_BYTES
