"""Describes an episode's columns for a cache, and writes or reserves their data."""

from typing import Any

import numpy as np

from headrace.cache.disk_values import ValueWriter
from headrace.data.keys import Positions
from headrace.episodes import columns as lazy
from headrace.episodes.columns import Column, Joined, LazyColumn, Selected
from headrace.episodes.constant import Constant
from headrace.episodes.episode import Episode
from headrace.episodes.lerobot.video import Video
from headrace.episodes.on_disk.reading import CONSTANT, RAW, CachedPixels, CachedVideo
from headrace.episodes.pixels.scaled import Scaled
from headrace.episodes.pixels.storing import jobs_for
from headrace.storage import FileRef

_COPY_BYTES = 1 << 24
_COLUMN_BYTES = 1000  # about what a column's own objects, or its description, take


def take_apart(episode: Episode, writer: ValueWriter) -> list[Any]:
    columns = [_of_column(column, writer) for column in episode._columns]
    return [episode._schema.names, len(episode), writer.plain(episode.meta), columns]


def _of_column(column: Column, writer: ValueWriter) -> Any:
    """An array; or for media its layout, and a description of each stretch that has one source."""
    if isinstance(column, Constant):
        return _of_constant(column, writer)
    if not (lazy.is_media(column) or _has_large_constant(column)):
        return writer.plain(lazy.whole(column))
    stretches = lazy.stretches(column, np.arange(len(column)))
    return [_of_layout(column), [_of_stretch(*each, writer) for each in stretches]]


def _has_large_constant(column: Column) -> bool:
    if isinstance(column, Selected):
        return len(column) > 0 and _has_large_constant(column.base)
    if isinstance(column, Joined):
        return any(map(_has_large_constant, column.parts))
    return isinstance(column, Constant) and column.layout.nbytes > _COLUMN_BYTES


def _of_constant(column: Constant, writer: ValueWriter) -> Any:
    return [CONSTANT, column.shape, writer.plain(column.values)]


def _of_layout(column: Column) -> list[Any]:
    dtype, shape = lazy.layout_of(column)
    return [dtype.str, shape]


def _of_stretch(column: Column, steps: Positions, writer: ValueWriter) -> Any:
    if isinstance(column, Constant):
        return _of_constant(column.select(steps), writer)
    if not isinstance(column, LazyColumn) or not column.is_media:
        return writer.plain(lazy.take(column, steps))
    if isinstance(column, Scaled | CachedPixels) and column.layout.nbytes:
        return _of_pixels(column, steps, writer)
    if isinstance(column, Video | CachedVideo):
        file, times, tolerance, earliest, depth = column.frames_at(steps)
        where = [_embedded(file, writer), writer.plain(np.array(times)), tolerance, earliest]
        return ["video", _of_layout(column), *where, *(depth or ())]
    encoding = column.encoding or RAW
    if encoding == RAW and (None in column.layout.shape or column.layout.dtype.hasobject):
        return ["values", _of_layout(column), writer.plain(lazy.take(column, steps))]
    spans = {}
    for step in dict.fromkeys(steps.tolist()):
        data = column.encoded(step) if column.encoding else column.one(step).tobytes()
        spans[step] = writer.draft.append(data, aligned=not column.encoding)
    extents = np.array([spans[step] for step in steps.tolist()], np.int64)
    return [encoding, _of_layout(column), writer.plain(extents)]


def _of_pixels(column: LazyColumn, steps: Positions, writer: ValueWriter) -> Any:
    """Each distinct frame is stored once, in the order in which video decodes."""
    distinct, order = np.unique(steps, return_inverse=True)
    first, last = distinct[[0, -1]].tolist()
    stored = column.select(range(first, last + 1) if last - first < len(distinct) else distinct)
    size = len(stored) * column.layout.nbytes
    place = writer.runs.reserve(size, jobs_for(stored), stored.nbytes + _COLUMN_BYTES)
    return ["pixels", _of_layout(column), *place, writer.plain(order.astype("<u4"))]


def _embedded(file: FileRef, writer: ValueWriter) -> tuple[int, int]:
    """All of the file, since frames depend on others and episodes share files."""
    stamp = file.stamp()
    if (file, stamp) not in writer.shared:
        start, _ = writer.draft.append(b"")
        with file.open(stamp) as handle:
            for offset in range(0, stamp.size, _COPY_BYTES):
                writer.draft.append(handle.read(offset, _COPY_BYTES))
            handle.check_unchanged()
        writer.shared[file, stamp] = start, stamp.size
    span: tuple[int, int] = writer.shared[file, stamp]
    return span
