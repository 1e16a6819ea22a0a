"""The lazy columns that a LeRobot episode has in its Parquet file."""

import math
from typing import Any

import numpy as np

from headrace.data.keys import Array, Positions
from headrace.episodes.columns import LazyColumn, StepLayout
from headrace.episodes.file_columns import (
    FileColumn,
    ImageColumn,
    KeptColumn,
)
from headrace.episodes.lerobot import files
from headrace.episodes.lerobot.features import OBJECTS, LeRobotField, to_numpy
from headrace.episodes.lerobot.metadata import read_tasks
from headrace.episodes.lerobot.rows import ParquetRows
from headrace.storage import FileRef, FileSpan, Stamp
from headrace.support.bounded_cache import ENTRY_BYTES, BoundedCache
from headrace.support.errors import DataError
from headrace.support.tags import tagged

_LARGE_COLUMN_BYTES = 16_000_000

TASK = LeRobotField("task", "text", OBJECTS)

_TASK_INDEX = LeRobotField("task_index", "numbers", StepLayout(np.dtype(np.int64), ()))

_TASK_BYTES, _KEPT_TASK_BYTES = 200, 64_000_000
_tasks: BoundedCache[dict[int, str]] = BoundedCache(
    _KEPT_TASK_BYTES, lambda tasks: ENTRY_BYTES + _TASK_BYTES * len(tasks)
)


@tagged("episodes.lerobot.columns.Values")
class ParquetValues(KeptColumn[ParquetRows, LeRobotField]):
    __slots__ = ()

    def _key(self) -> tuple[Any, ...]:
        return self._rows, self._field

    def _load(self) -> Array:
        return self._as_array(self._field)

    def _as_array(self, field: LeRobotField) -> Array:
        try:
            return to_numpy(self._rows.values(field.name, 0, len(self)), field)
        except DataError as error:
            raise self._error(error) from error.__cause__


@tagged("episodes.lerobot.columns.Tasks")
class Tasks(ParquetValues):
    """The text for each step's `task_index`."""

    __slots__ = ("_table",)

    def __init__(self, rows: ParquetRows, table: tuple[FileRef, Stamp]) -> None:
        super().__init__(rows, TASK)
        self._table = table

    def spans(self) -> list[FileSpan]:
        return [] if self._is_kept() else self._rows.spans(_TASK_INDEX)

    def _key(self) -> tuple[Any, ...]:
        return self._rows, self._table

    def _load(self) -> Array:
        path, _ = self._table
        try:
            tasks = _tasks.get(self._table, lambda: read_tasks(path))
        except DataError as error:
            raise self._error(error) from error.__cause__
        numbers = self._as_array(_TASK_INDEX).tolist()
        texts = list(map(tasks.get, numbers))
        if None in texts:
            step = texts.index(None)
            problem = f"{path} has no task_index {numbers[step]}. Add that task to it."
            raise self._error(problem, step)
        return np.array(texts, object)


@tagged("episodes.lerobot.columns.LargeValues")
class LargeParquetValues(FileColumn[ParquetRows, LeRobotField]):
    """A column that is too large to convert an episode at a time."""

    __slots__ = ()

    def take_into(self, steps: Positions, out: Array) -> None:
        for place, step in enumerate(steps.tolist()):
            try:
                values = self._rows.values(self._field.name, step, step + 1, keep=True)
                out[place] = to_numpy(values, self._field)[0]
            except DataError as error:
                raise self._error(error, step) from error.__cause__


@tagged("episodes.lerobot.columns.Images")
class ParquetImages(ImageColumn[ParquetRows, LeRobotField]):
    __slots__ = ()

    def encoded(self, step: int) -> bytes:
        try:
            value = self._rows.values(self._field.name, step, step + 1, keep=True)[0].as_py()
            return image_file(value, self._rows.root)
        except DataError as error:
            raise self._error(error, step) from error.__cause__


def image_file(value: Any, root: FileRef) -> bytes:
    """A row holds the file itself, or its path."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str):
        value = files.read_bytes(files.inside(root, value))
    if not isinstance(value, bytes):
        got = "a null" if value is None else f"{value!r:.40}"
        raise DataError(f"Expected an image file, but got {got}. Record it again.")
    return value


def stored(rows: ParquetRows, field: LeRobotField) -> LazyColumn:
    """The column for a field that is in the Parquet file."""
    if field.kind == "image":
        return ParquetImages(rows, field)
    layout: Any = field.layout
    is_large = rows.length * math.prod(layout.shape) * layout.dtype.itemsize > _LARGE_COLUMN_BYTES
    return (LargeParquetValues if is_large and layout.shape else ParquetValues)(rows, field)
