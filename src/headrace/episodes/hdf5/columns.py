"""The lazy columns and metadata of an episode in an HDF5 file, and the caches they read through.

Rows that are stored as NumPy holds them are read straight from the file, since HDF5 serves one
thread at a time and takes far longer over a call. All else goes through h5py.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from headrace.core.bounded_cache import BoundedCache
from headrace.core.errors import DataError
from headrace.core.keys import Positions
from headrace.core.tags import tagged
from headrace.episodes.columns import Array, Layout, LazyColumn, LazyMeta, frozen
from headrace.episodes.fields import Names
from headrace.episodes.file_columns import FilledColumn, KeptColumn, each_step_once
from headrace.episodes.hdf5.fields import MAX_STEP_BYTES, Field, has_filter
from headrace.episodes.hdf5.files import File, library
from headrace.formats.images import decode_image
from headrace.formats.opencv_images import decode_as_opencv
from headrace.formats.opening import fill, unchanged
from headrace.formats.storage import Span

_LARGE_COLUMN_BYTES = 1_000_000


def _weight(array: Array) -> int:
    items = array.flat if array.dtype == object else ()
    return 500 + array.nbytes + sum(100 + getattr(each, "nbytes", len(each)) for each in items)


# For each process.
_columns: BoundedCache[Array] = BoundedCache(256_000_000, _weight)
_bands: BoundedCache[Array] = BoundedCache(256_000_000, _weight)


@tagged("episodes.hdf5.columns.Rows", reader="hdf5_episodes")
class Rows(NamedTuple):
    """An episode's rows in the datasets of a group."""

    file: File
    group: str
    episode: str | int | None
    start: int
    length: int


def _dataset(opened: Any, group: str, names: Names) -> Any:
    """The index has seen that this path stays within the file, and the file has not changed."""
    h5py, path = library(), "/".join((group, *names)).encode(errors="surrogateescape")
    dataset = h5py.h5d.open(opened.id, path)
    settings = dataset.get_create_plist()
    for number in range(settings.get_nfilters()):
        has_filter(settings.get_filter(number)[0])
    return h5py.Dataset(dataset, readonly=True)


def _runs(steps: Positions) -> Iterator[tuple[int, int, int]]:
    """Each stretch of consecutive steps: its place in `steps`, its first step and its length."""
    listed, place = steps.tolist(), 0
    for end in range(1, len(listed) + 1):
        if end == len(listed) or listed[end] != listed[end - 1] + 1:
            yield place, listed[place], end - place
            place = end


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
        rows, field = self._rows, self._field
        if not rows.file.path.remote or field.problem:
            return []
        stored: Any = field.stored
        if field.offsets is None:
            return [Span(*rows.file, *chunk) for chunk in self._chunks()]
        size = math.prod(stored.shape) * stored.dtype.itemsize
        if isinstance(field.offsets, int):
            start = field.offsets + rows.start * size
            return [Span(*rows.file, start, start + rows.length * size)]
        starts = field.offsets[rows.start : rows.start + rows.length].tolist()
        return [Span(*rows.file, start, start + size) for start in starts]

    def _chunks(self) -> list[tuple[int, int]]:
        """Of a dataset that is this episode's alone. Those of a shared one are kept as bands."""
        chunks: list[Any] = []
        if self._rows.length == self._field.rows:
            with self._rows.file.opened() as opened:
                dataset = _dataset(opened, self._rows.group, self._field.names)
                if dataset.chunks and hasattr(dataset.id, "chunk_iter"):
                    dataset.id.chunk_iter(chunks.append)
        return [(chunk.byte_offset, chunk.byte_offset + chunk.size) for chunk in chunks]

    def _error(self, problem: object, step: int | None = None) -> DataError:
        return self._rows.file.error(problem, self._rows.episode, "/".join(self._field.names), step)

    def _read(self, step: int, count: int, out: Array | None = None) -> Array:
        """Consecutive steps as they are stored."""
        field, first = self._field, self._rows.start + step
        if field.problem:
            raise self._error(f"{field.problem} Or leave this field out with episode.keep(paths).")
        if out is None:
            stored: Any = field.stored
            out = np.empty((count, *stored.shape), stored.dtype)
        try:
            if field.offsets is not None:
                self._read_bytes(first, out)
            elif field.band > 1 and count < field.rows:
                self._read_bands(first, out)
            else:
                out[...] = self._from_h5py(first, first + count)
        except DataError as error:
            raise self._error(error, step if count == 1 else None) from error.__cause__
        return out

    def _read_bytes(self, first: int, out: Array) -> None:
        offsets: Any = self._field.offsets
        data = out.view(np.uint8).reshape(len(out), -1) if out.size else np.empty((0, 0), np.uint8)
        if isinstance(offsets, int):
            pieces = [(offsets + first * data.shape[1], data.reshape(-1))]
        else:
            pieces = list(zip(offsets[first : first + len(data)].tolist(), data, strict=True))
        with unchanged(*self._rows.file) as stream:
            for offset, piece in pieces:
                if not fill(stream, offset, piece.data):
                    raise DataError("Its values lie beyond the end of the file. Download it again.")

    def _read_bands(self, first: int, out: Array) -> None:
        size, stop = self._field.band, first + len(out)
        for low in range(first - first % size, stop, size):
            key = self._rows.file, self._rows.group, self._field.names, low
            if (band := _bands.find(key)) is None:
                band = _bands.put(key, self._from_h5py(low, low + size))
            begin, end = max(first, low), min(stop, low + size)
            out[begin - first : end - first] = band[begin - low : end - low]

    def _from_h5py(self, first: int, stop: int) -> Array:
        with self._rows.file.opened() as opened:
            values: Array = _dataset(opened, self._rows.group, self._field.names)[first:stop]
        return values


@tagged("episodes.hdf5.columns.Values")
class Values(KeptColumn, _Column):
    __slots__ = ()

    def whole(self) -> Array:
        key = self._rows, self._field.names
        array = _columns.find(key)
        return _columns.put(key, frozen(self._load())) if array is None else array

    def spans(self) -> list[Span]:
        is_kept = _columns.find((self._rows, self._field.names)) is not None
        return [] if is_kept else super().spans()

    def _load(self) -> Array:
        stored = self._read(0, len(self))
        if self._field.kind == "ragged":
            for each in stored.flat:
                frozen(each)
        if self._field.kind != "text":
            return stored
        texts = np.empty(stored.shape, object)
        for place, data in np.ndenumerate(stored):
            try:
                texts[place] = data.decode()
            except UnicodeDecodeError:
                problem = f"Expected UTF-8 text, but got {bytes(data[:40])!r}. Write it as that."
                raise self._error(problem, place[0]) from None
        return texts


@tagged("episodes.hdf5.columns.LargeValues")
class LargeValues(_Column):
    __slots__ = ()

    def take_into(self, steps: Positions, out: Array) -> None:
        for place, step, count in _runs(steps):
            self._read(step, count, out[place : place + count])


@tagged("episodes.hdf5.columns.Frames")
class Frames(LargeValues):
    __slots__ = ()

    is_media = True


@tagged("episodes.hdf5.columns.Images")
class Images(_Column):
    __slots__ = ()

    is_media = True

    @property
    def encoding(self) -> str:
        return self._field.kind

    def encoded(self, step: int) -> bytes:
        """Without the zeros that pad a row. Neither a JPEG nor a PNG file ends in one."""
        return bytes(self._read(step, 1)[0]).rstrip(b"\0")

    def take_into(self, steps: Positions, out: Array) -> None:
        for place, step in each_step_once(steps, out):
            data = self.encoded(step)
            try:
                if self._field.kind == "opencv image":
                    decode_as_opencv(data, out[place])
                else:
                    decode_image(data, dtype=out.dtype, out=out[place])
            except DataError as error:
                raise self._error(error, step) from error


def column(rows: Rows, field: Field) -> LazyColumn:
    if field.kind in ("image", "opencv image"):
        return Images(rows, field)
    if field.kind == "frames":
        return Frames(rows, field)
    layout: Any = field.layout
    is_large = rows.length * math.prod(layout.shape) * layout.dtype.itemsize > _LARGE_COLUMN_BYTES
    return (LargeValues if is_large and field.kind == "numbers" else Values)(rows, field)


@tagged("episodes.hdf5.columns.Meta")
class Meta(LazyMeta):
    """The attributes of the episode's group and of those above it, and its other datasets."""

    __slots__ = ("_other", "_rows")

    def __init__(self, rows: Rows, other: tuple[Names, ...]) -> None:
        self._rows = rows
        self._other = other

    def load(self) -> dict[str, Any]:
        file, group, episode, _, _ = self._rows
        meta: dict[str, Any] = {"file": str(file.path)}
        meta |= {} if episode is None else {"episode": episode}
        try:
            with file.opened() as opened:
                for path in ("/", "/data", group) if group else ("/",):
                    attributes = opened[path.encode(errors="surrogateescape")].attrs
                    meta |= {name: _plain(value) for name, value in attributes.items()}
                for names in self._other:
                    place = meta
                    for name in names[:-1]:
                        if not isinstance(place.get(name), dict):
                            place[name] = {}
                        place = place[name]
                    place[names[-1]] = _whole(_dataset(opened, group, names))
        except DataError as error:
            raise file.error(error, episode) from error.__cause__
        return meta


def _whole(dataset: Any) -> Any:
    if (size := math.prod(dataset.shape or ()) * dataset.dtype.itemsize) > MAX_STEP_BYTES:
        raise DataError(
            f"{dataset.name!r} is part of meta, as it has no row for each step, but its {size:,} "
            f"bytes are over the limit of {MAX_STEP_BYTES:,}. Remove it from the file."
        )
    return _plain(dataset[()])


def _plain(value: Any) -> Any:
    """Text as `str`, and nothing that is tied to the open file."""
    h5py = library()
    if isinstance(value, h5py.Empty | h5py.Reference):
        return None
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
        return bytes(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "SO":
        value = np.fromiter(map(_plain, value.flat), object, value.size).reshape(value.shape)
    return value.item() if isinstance(value, np.generic) else frozen(value)
