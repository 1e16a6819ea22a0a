"""The lazy columns of a LeRobot episode, and the caches that they read through."""

from __future__ import annotations

import bisect
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from headrace.core.bounded_cache import BoundedCache
from headrace.core.errors import DataError
from headrace.core.keys import Positions
from headrace.core.tags import tagged
from headrace.episodes.columns import Array, Layout, LazyColumn, frozen
from headrace.episodes.file_columns import FilledColumn, KeptColumn, each_step_once, error_in
from headrace.episodes.lerobot import files
from headrace.episodes.lerobot.features import OBJECTS, BadValue, Field, to_numpy
from headrace.episodes.lerobot.metadata import read_tasks
from headrace.formats.images import decode_image
from headrace.formats.storage import FileRef, Span, Stamp
from headrace.formats.video import FrameError, read_frames, span_between

_LARGE_COLUMN_BYTES = 16_000_000
_SMALL_FILE_BYTES = 1_000_000

TASK = Field("task", "text", OBJECTS)

_EPISODE_INDEX = Field("episode_index", "numbers", Layout(np.dtype(np.int64), ()))
_TASK_INDEX = _EPISODE_INDEX._replace(name="task_index")
_TIMESTAMP = Field("timestamp", "numbers", Layout(np.dtype(np.float64), ()))


class _Footer(NamedTuple):
    metadata: Any
    names: frozenset[str]
    firsts: list[int]
    """The first row of each row group, and then the number of rows."""
    leaves: list[str]
    """The path of each stored column."""


def _weight(array: Array) -> int:
    return 500 + array.nbytes * (16 if array.dtype == object else 1)


# For each process. Parsed, a footer takes several times its size in the file.
_columns: BoundedCache[Array] = BoundedCache(256_000_000, _weight)
_row_groups: BoundedCache[Any] = BoundedCache(256_000_000, lambda values: 500 + values.nbytes)
_footers: BoundedCache[_Footer] = BoundedCache(64_000_000, lambda f: 8 * f.metadata.serialized_size)
_tasks: BoundedCache[dict[int, str]] = BoundedCache(
    64_000_000, lambda tasks: 500 + 200 * len(tasks)
)


def footer_of(path: FileRef, stamp: Stamp) -> _Footer:
    def read() -> _Footer:
        with files.parquet_file(path, stamp) as file:
            metadata = file.metadata
            counts = [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]
            leaves = [metadata.schema.column(n).path for n in range(metadata.num_columns)]
            names = frozenset(file.schema_arrow.names)
        return _Footer(metadata, names, [0, *itertools.accumulate(counts)], leaves)

    return _footers.get((path, stamp), read)


@tagged("episodes.lerobot.columns.Rows", reader="lerobot")
class Rows(NamedTuple):
    """An episode's rows in a Parquet file."""

    root: FileRef
    episode: int
    path: FileRef
    stamp: Stamp
    start: int
    length: int
    file_length: int
    """According to the metadata."""

    def error(
        self, problem: object, field: str | None = None, step: int | None = None
    ) -> DataError:
        return located(self.root, self.episode, problem, field, step)

    def footer(self) -> _Footer:
        footer = footer_of(self.path, self.stamp)
        if footer.firsts[-1] != self.file_length:
            raise DataError(
                f"The metadata gives {self.path} {self.file_length} rows, but it has "
                f"{footer.firsts[-1]}. Download both again, or correct the episodes' lengths."
            )
        return footer

    def values(self, name: str, first: int, stop: int, *, keep: bool = False) -> Any:
        """Steps of a column as one Arrow array. Only the row groups that hold them are read."""
        footer = self.footer()
        if name not in footer.names:
            raise DataError(
                f"{self.path} has no such column, only {', '.join(sorted(footer.names))}. Correct "
                "meta/info.json, or leave this field out with episode.keep(paths)."
            )
        if self.length < self.file_length and name != "episode_index":
            self._check_owner(footer)
        first, stop, parts = first + self.start, stop + self.start, []
        group = bisect.bisect_right(footer.firsts, first) - 1
        while (low := footer.firsts[group]) < stop:
            high = footer.firsts[group + 1]
            values = self._row_group(footer, name, group, keep or low < first or high > stop)
            parts += values.slice(max(first - low, 0), min(stop, high) - max(first, low)).chunks
            group += 1
        return parts[0] if len(parts) == 1 else files.arrow().concat_arrays(parts)

    def spans(self, name: str) -> list[Span]:
        """What `values` would have to fetch for all steps."""
        if not self.path.remote:
            return []
        is_shared = self.length < self.file_length
        if not is_shared and self.stamp.size <= _SMALL_FILE_BYTES:
            return [Span(self.path, self.stamp, 0, self.stamp.size)]
        footer, spans = self.footer(), []
        first = bisect.bisect_right(footer.firsts, self.start) - 1
        for group in range(first, bisect.bisect_left(footer.firsts, self.start + self.length)):
            for each in {name, "episode_index"} if is_shared else {name}:
                if _row_groups.find((self.path, self.stamp, each, group)) is None:
                    spans += self._chunks(footer, each, group)
        return spans

    def _chunks(self, footer: _Footer, name: str, group: int) -> list[Span]:
        leaves = [n for n, leaf in enumerate(footer.leaves) if f"{leaf}.".startswith(f"{name}.")]
        ranges = files.chunk_ranges(footer.metadata, self.stamp.size, group, leaves)
        return [Span(self.path, self.stamp, *each) for each in ranges]

    def _row_group(self, footer: _Footer, name: str, group: int, keep: bool) -> Any:
        key = self.path, self.stamp, name, group
        if (values := _row_groups.find(key)) is None:
            with files.parquet_file(self.path, self.stamp, footer.metadata) as file:
                values = file.read_row_group(group, [name], use_threads=False)[name]
            if keep:
                _row_groups.put(key, values)
        return values

    def _check_owner(self, footer: _Footer) -> None:
        """In a shared file, a wrong offset would pass another episode's steps for this one's."""
        if "episode_index" in footer.names:
            owners = self.array(_EPISODE_INDEX)
            if (strange := owners != self.episode).any():
                step = int(strange.argmax())
                raise BadValue(
                    f"Row {self.start + step} of {self.path} belongs to episode {owners[step]}. "
                    "Correct dataset_from_index and dataset_to_index in meta/episodes.",
                    step,
                )

    def array(self, field: Field) -> Array:
        array = _columns.find((self, field))
        if array is None:
            array = _columns.put(
                (self, field), to_numpy(self.values(field.name, 0, self.length), field)
            )
        return array


def located(
    root: FileRef, episode: int, problem: object, field: str | None = None, step: int | None = None
) -> DataError:
    step = getattr(problem, "step", None) if step is None else step
    return error_in(root, problem, episode, field, step)


class _Column(FilledColumn):
    __slots__ = ("_field", "_rows")

    def __init__(self, rows: Rows, field: Field) -> None:
        self._rows = rows
        self._field = field

    def __len__(self) -> int:
        return self._rows.length

    @property
    def layout(self) -> Layout:
        return self._field.layout

    def spans(self) -> list[Span]:
        return self._rows.spans(self._field.name)


@tagged("episodes.lerobot.columns.Values")
class Values(KeptColumn, _Column):
    __slots__ = ()

    def spans(self) -> list[Span]:
        return [] if _columns.find((self._rows, self._field)) is not None else super().spans()

    def whole(self) -> Array:
        try:
            return self._rows.array(self._field)
        except DataError as error:
            raise self._rows.error(error, self._field.name) from error.__cause__


@tagged("episodes.lerobot.columns.Tasks")
class Tasks(Values):
    """The text for each step's `task_index`."""

    __slots__ = ("_table",)

    def __init__(self, rows: Rows, table: tuple[FileRef, Stamp]) -> None:
        super().__init__(rows, TASK)
        self._table = table

    def spans(self) -> list[Span]:
        return Values(self._rows, _TASK_INDEX).spans()

    def whole(self) -> Array:
        return _columns.get((self._rows, self._table), self._look_up)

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
class LargeValues(_Column):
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
class Images(_Column):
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
            if isinstance(value, dict):
                value = value.get("bytes") or value.get("path")
            if isinstance(value, str):
                value = files.read_bytes(files.inside(self._rows.root, value))
            if not isinstance(value, bytes):
                got = "a null" if value is None else f"{value!r:.40}"
                raise DataError(f"Expected an image file, but got {got}. Record it again.")
        except DataError as error:
            raise self._rows.error(error, self._field.name, step) from error.__cause__
        return value


def stored(rows: Rows, field: Field) -> LazyColumn:
    """The column for a field that is in the Parquet file."""
    if field.kind == "image":
        return Images(rows, field)
    layout: Any = field.layout
    is_large = rows.length * math.prod(layout.shape) * layout.dtype.itemsize > _LARGE_COLUMN_BYTES
    return (LargeValues if is_large and layout.shape else Values)(rows, field)


@tagged("episodes.lerobot.columns.Clip")
class Clip(NamedTuple):
    """An episode's part of a video file. Times are in seconds."""

    path: FileRef
    start: float
    limit: float
    """From here on, the nearest frame is another episode's."""

    file_start: float
    """The `start` of the first episode in the file."""

    tolerance: float
    fps: float | None
    """Only for a dataset without timestamps."""


@tagged("episodes.lerobot.columns.Video")
class Video(_Column):
    __slots__ = ("_clip",)

    is_media = True

    def __init__(self, rows: Rows, field: Field, clip: Clip) -> None:
        super().__init__(rows, field)
        self._clip = clip

    def spans(self) -> list[Span]:
        path, start, limit, *_ = self._clip
        if not path.remote:
            return []
        return [span_between(path, start, limit), *Values(self._rows, _TIMESTAMP).spans()]

    def frames_at(self, steps: Positions) -> tuple[FileRef, list[float], float, float]:
        """The file, the times, the tolerance and the earliest time, for `read_frames`."""
        path, start, limit, file_start, tolerance, fps = self._clip
        if fps:
            times, earliest = steps / fps, file_start
        else:
            timestamps = Values(self._rows, _TIMESTAMP).whole()
            times, earliest = timestamps[steps], file_start + timestamps.item(0)
        wanted = (start + times).tolist()
        if (last := max(wanted)) >= limit:
            raise self._rows.error(
                f"Its time in {path}, {last:.4f} s, is within the next episode. Correct its "
                "timestamp, or from_timestamp and to_timestamp in meta/episodes.",
                self._field.name,
                steps.item(wanted.index(last)),
            )
        return path, wanted, tolerance, earliest

    def take_into(self, steps: Positions, out: Array) -> None:
        path, wanted, tolerance, earliest = self.frames_at(steps)
        try:
            read_frames(path, wanted, out, tolerance=tolerance, earliest=earliest)
        except FrameError as error:
            step = steps.item(error.number)
            raise self._rows.error(error, self._field.name, step) from error.__cause__
