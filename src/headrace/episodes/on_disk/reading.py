"""Makes an episode from its description, with lazy columns over the cache's mapped file."""

from typing import Any

import numpy as np

from headrace.cache.disk_file import MappedFile
from headrace.cache.disk_values import ValueReader, plain_dtype
from headrace.data.keys import Array, Positions
from headrace.episodes import columns as lazy
from headrace.episodes.columns import Column, Joined, ScalesItself, StepLayout
from headrace.episodes.constant import Constant
from headrace.episodes.episode import Episode, assembled
from headrace.episodes.fields import schema_of
from headrace.episodes.file_columns import FilledColumn, each_step_once
from headrace.formats.media.audio import decode_audio
from headrace.formats.media.depth import Quantiser
from headrace.formats.media.images import decode_image
from headrace.formats.media.opencv_images import decode_as_opencv
from headrace.formats.media.scaling.geometry import Scaling
from headrace.formats.media.video import key_frames_of, read_frames
from headrace.formats.media.video_decoder import FrameForm
from headrace.formats.tfds.schema import MAX_VALUE_BYTES
from headrace.storage import FileHandle, FileRef, Stamp
from headrace.support.errors import DataError

RAW, CONSTANT = "raw", "constant"


def put_together(parts: list[Any], reader: ValueReader) -> Episode:
    names, length, meta, described = parts
    columns = [_column(each, reader) for each in described]
    if len(columns) != len(names) or any(len(column) != length for column in columns):
        raise ValueError("an episode's columns do not fit it")
    return assembled(schema_of(tuple(map(tuple, names))), columns, length, meta)


def _column(described: Any, reader: ValueReader) -> Column:
    if isinstance(described, np.ndarray) or described[0] == CONSTANT:
        return _stretch(described, reader)
    layout = _layout(*described[0])
    parts = [_stretch(each, reader) for each in described[1]]
    if not parts:
        return _CachedFiles(reader.file, RAW, layout, np.empty((0, 2), np.int64))
    is_whole = len(parts) == 1 and lazy.is_media(parts[0]) and lazy.layout_of(parts[0]) == layout
    return parts[0] if is_whole else Joined(parts, layout)


def _layout(dtype: str, shape: list[int | None]) -> StepLayout:
    return StepLayout(np.dtype(object) if dtype == "|O" else plain_dtype(dtype), tuple(shape))


def _stretch(described: Any, reader: ValueReader) -> Column:
    if isinstance(described, np.ndarray):
        return described
    file, (kind, layout, *where) = reader.file, described
    if kind == CONSTANT:
        return Constant(where[0], tuple(layout))
    if kind == "pixels":
        return CachedPixels(_layout(*layout), reader, *where)
    if kind == "values":
        return _CachedValues(_layout(*layout), *where)
    if kind == "video":
        return CachedVideo(_layout(*layout), _Embedded(file, *where[0]), *where[1:])
    return _CachedFiles(file, kind, _layout(*layout), *where)


class _CachedMedia(FilledColumn):
    __slots__ = ("_layout", "_steps")

    is_media = True

    def __init__(self, layout: StepLayout, steps: Array) -> None:
        self._layout = layout
        self._steps = steps

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def layout(self) -> StepLayout:
        return self._layout

    def take(self, steps: Positions) -> Array:
        if None in self._layout.shape:
            return lazy.stack_steps([self.one(step) for step in steps.tolist()])
        return super().take(steps)


class _CachedValues(_CachedMedia):
    """Media of no fixed shape that had no file for each step."""

    __slots__ = ()

    def take(self, steps: Positions) -> Array:
        taken = self._steps[steps]
        is_ragged = taken.dtype.hasobject and not self._layout.dtype.hasobject
        return lazy.stack_steps(list(taken)) if is_ragged else taken


class _CachedFiles(_CachedMedia):
    """Media with a file for each step. `_steps` has the offset and size of each."""

    __slots__ = ("_file", "_kind")

    def __init__(self, file: MappedFile, kind: str, layout: StepLayout, extents: Array) -> None:
        super().__init__(layout, extents)
        self._file = file
        self._kind = kind

    @property
    def encoding(self) -> str | None:
        return None if self._kind == RAW else self._kind

    def encoded(self, step: int) -> bytes:
        if self._kind == RAW:
            return super().encoded(step)
        return self._file.span(*self._steps[step].tolist()).tobytes()

    def take_into(self, steps: Positions, out: Array) -> None:
        for place, step in each_step_once(steps, out):
            if self._kind in (RAW, "sound"):
                out[place] = self._decoded(step, None)
            else:
                self._decoded(step, out[place])

    def one(self, step: int) -> Any:
        return self._decoded(step, None) if None in self._layout.shape else super().one(step)

    def _decoded(self, step: int, out: Array | None) -> Array:
        dtype, shape = self._layout
        offset, size = self._steps[step].tolist()
        if self._kind == RAW:
            return self._file.span(offset, size).view(dtype).reshape(shape)
        data = self.encoded(step)
        try:
            if self._kind == "sound":
                samples = decode_audio(data, dtype, shape[1] if shape[1:] else 1, MAX_VALUE_BYTES)
                return samples if shape[1:] else samples[:, 0]
            if self._kind == "opencv image" and out is not None:
                decode_as_opencv(data, out)
                return out
            return decode_image(data, channels=shape[2], dtype=dtype, out=out)
        except DataError as error:
            raise DataError(
                f"In the cache {self._file.path}, at byte {offset:,}, step {step}: {error}"
            ) from error


class CachedPixels(_CachedMedia):
    """Scaled frames. `_steps` has the offset of each."""

    __slots__ = ("_failures", "_file")

    def __init__(
        self, layout: StepLayout, reader: ValueReader, run: int, start: int, order: Array
    ) -> None:
        offsets = reader.runs.offsets[run] + start + order.astype(np.int64) * layout.nbytes
        super().__init__(layout, offsets)
        self._file, failures = reader.file, reader.runs.failures
        own = offsets.tolist() if failures else ()
        self._failures = {offset: failures[offset] for offset in own if offset in failures}

    def take_into(self, steps: Positions, out: Array) -> None:
        rows = out.reshape(len(steps), -1).view(np.uint8)
        for row, offset in zip(rows, self._steps[steps].tolist(), strict=True):
            if offset in self._failures:
                raise DataError(
                    f"{self._failures[offset]} (From the cache {self._file.path}. Delete that to "
                    "try again.)"
                )
            row[:] = self._file.span(offset, len(row))


class CachedVideo(_CachedMedia, ScalesItself):
    """Frames of an embedded video. `_steps` has the time of each."""

    __slots__ = ("_file", "_timing")

    def __init__(
        self,
        layout: StepLayout,
        file: FileRef,
        times: Array,
        tolerance: float,
        earliest: float,
        *depth: Any,
    ) -> None:
        super().__init__(layout, times)
        self._file = file
        self._timing = tolerance, earliest, Quantiser(*depth) if depth else None

    def frames_at(
        self, steps: Positions
    ) -> tuple[FileRef, list[float], float, float, Quantiser | None]:
        return self._file, self._steps[steps].tolist(), *self._timing

    def take_into(self, steps: Positions, out: Array, scaling: Scaling | None = None) -> None:
        file, times, tolerance, earliest, depth = self.frames_at(steps)
        form = FrameForm(self._layout.shape[:2], depth, scaling)
        read_frames(file, times, out, form, tolerance=tolerance, earliest=earliest)

    def groups(self) -> Positions:
        _, earliest, _ = self._timing
        return np.array(key_frames_of(self._file, self._steps.tolist(), earliest))


class _Embedded(FileRef):
    """A file within a cache's."""

    __slots__ = ("_file", "_offset", "_size")

    remote = True  # it has no path to be opened by

    def __init__(self, file: MappedFile, offset: int, size: int) -> None:
        self.path = f"The video at byte {offset:,} of {file.path}"
        self._file, self._offset, self._size = file, offset, size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Embedded) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[bytes, int]:
        return self._file.file.token, self._offset

    def find(self) -> Stamp:
        return Stamp(self._size, 0)

    def open(self, stamp: Stamp | None = None) -> FileHandle:
        return _InMemory(self, self._file, self._offset)


class _InMemory(FileHandle):
    __slots__ = ("_file", "_start")

    def __init__(self, ref: FileRef, file: MappedFile, start: int) -> None:
        self.ref, self.path, self.stamp = ref, ref.path, ref.stamp()
        self._file, self._start = file, start

    def read(self, offset: int, count: int) -> bytes:
        count = min(count, self.stamp.size - offset)
        return self._file.span(self._start + offset, count).tobytes() if count > 0 else b""

    def close(self) -> None:
        pass
