"""The lazy columns that a LeRobot episode has in its Parquet file."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from headrace.data.keys import Positions
from headrace.episodes.columns import Array, LazyColumn, StepLayout, frozen
from headrace.episodes.file_columns import FilledColumn, KeptColumn, each_step_once
from headrace.episodes.lerobot import files
from headrace.episodes.lerobot.features import OBJECTS, LeRobotField, to_numpy
from headrace.episodes.lerobot.metadata import read_tasks
from headrace.episodes.lerobot.rows import ParquetRows, arrays
from headrace.formats.media.images import decode_image
from headrace.storage import FileRef, FileSpan, Stamp
from headrace.support.bounded_cache import BoundedCache
from headrace.support.errors import DataError
from headrace.support.tags import tagged

_LARGE_COLUMN_BYTES = 16_000_000

TASK = LeRobotField("task", "text", OBJECTS)

_TASK_INDEX = LeRobotField("task_index", "numbers", StepLayout(np.dtype(np.int64), ()))

_tasks: BoundedCache[dict[int, str]] = BoundedCache(
    64_000_000, lambda tasks: 500 + 200 * len(tasks)
)


class RowsColumn(FilledColumn):
    __slots__ = ("_field", "_rows")

    def __init__(self, rows: ParquetRows, field: LeRobotField) -> None:
        self._rows = rows
        self._field = field

    def __len__(self) -> int:
        return self._rows.length

    @property
    def layout(self) -> StepLayout:
        return self._field.layout

    def spans(self) -> list[FileSpan]:
        return self._rows.spans(self._field.name)


@tagged("episodes.lerobot.columns.Values")
class ParquetValues(KeptColumn, RowsColumn):
    __slots__ = ()

    def spans(self) -> list[FileSpan]:
        return [] if arrays.find((self._rows, self._field)) is not None else super().spans()

    def whole(self) -> Array:
        try:
            return self._rows.array(self._field)
        except DataError as error:
            raise self._rows.error(error, self._field.name) from error.__cause__


@tagged("episodes.lerobot.columns.Tasks")
class Tasks(ParquetValues):
    """The text for each step's `task_index`."""

    __slots__ = ("_table",)

    def __init__(self, rows: ParquetRows, table: tuple[FileRef, Stamp]) -> None:
        super().__init__(rows, TASK)
        self._table = table

    def spans(self) -> list[FileSpan]:
        return ParquetValues(self._rows, _TASK_INDEX).spans()

    def whole(self) -> Array:
        return arrays.get((self._rows, self._table), self._look_up)

    def _look_up(self) -> Array:
        path, _ = self._table
        try:
            tasks = _tasks.get(self._table, lambda: read_tasks(path))
            numbers = self._rows.array(_TASK_INDEX).tolist()
        except DataError as error:
            raise self._rows.error(error, "task") from error.__cause__
        texts = list(map(tasks.get, numbers))
        if None in texts:
            step = texts.index(None)
            problem = f"{path} has no task_index {numbers[step]}. Add that task to it."
            raise self._rows.error(problem, "task", step)
        return frozen(np.array(texts, object))


@tagged("episodes.lerobot.columns.LargeValues")
class LargeParquetValues(RowsColumn):
    """A column that is too large to convert an episode at a time."""

    __slots__ = ()

    def take_into(self, steps: Positions, out: Array) -> None:
        name = self._field.name
        for place, step in enumerate(steps.tolist()):
            try:
                values = self._rows.values(name, step, step + 1, keep=True)
                out[place] = to_numpy(values, self._field)[0]
            except DataError as error:
                raise self._rows.error(error, name, step) from error.__cause__


@tagged("episodes.lerobot.columns.Images")
class ParquetImages(RowsColumn):
    __slots__ = ()

    is_media = True

    def take_into(self, steps: Positions, out: Array) -> None:
        for place, step in each_step_once(steps, out):
            data = self.encoded(step)
            try:
                decode_image(data, dtype=out.dtype, out=out[place])
            except DataError as error:
                raise self._rows.error(error, self._field.name, step) from error

    @property
    def encoding(self) -> str:
        return "image"

    def encoded(self, step: int) -> bytes:
        try:
            value = self._rows.values(self._field.name, step, step + 1, keep=True)[0].as_py()
            return image_file(value, self._rows.root)
        except DataError as error:
            raise self._rows.error(error, self._field.name, step) from error.__cause__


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
