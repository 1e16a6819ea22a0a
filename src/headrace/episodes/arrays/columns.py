"""The lazy columns of an episode, which ask its format for the rows that they need."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np

from headrace.data.keys import Array, Positions
from headrace.episodes.arrays.fields import ArrayField
from headrace.episodes.columns import LazyColumn, frozen
from headrace.episodes.file_columns import (
    KEPT_BYTES,
    EpisodeRows,
    FileColumn,
    ImageColumn,
    KeptColumn,
    array_bytes,
)
from headrace.storage import FileSpan
from headrace.support.bounded_cache import BoundedCache
from headrace.support.errors import DataError
from headrace.support.tags import tagged

_LARGE_COLUMN_BYTES = 1_000_000

decoded_chunks: BoundedCache[Array] = BoundedCache(KEPT_BYTES, array_bytes)


class ArrayRows(EpisodeRows, Protocol):
    def read(self, field: ArrayField, step: int, out: Array) -> None:
        """Fills `out` with consecutive rows as they are stored, or raises a `DataError`."""


def read_bands(
    key: tuple[Any, ...], size: int, read: Callable[[int], Array], first: int, out: Array
) -> None:
    """Fills `out` from row `first` on. `read` gives `size` rows from a multiple of that."""
    stop = first + len(out)
    for low in range(first - first % size, stop, size):
        if (band := decoded_chunks.find((key, low))) is None:
            band = decoded_chunks.put((key, low), read(low))
        begin, end = max(first, low), min(stop, low + size)
        out[begin - first : end - first] = band[begin - low : end - low]


def _runs(steps: Positions) -> Iterator[tuple[int, int, int]]:
    """Each stretch of consecutive steps: its place in `steps`, its first step and its length."""
    listed, place = steps.tolist(), 0
    for end in range(1, len(listed) + 1):
        if end == len(listed) or listed[end] != listed[end - 1] + 1:
            yield place, listed[place], end - place
            place = end


class _ArrayColumn(FileColumn[ArrayRows, ArrayField]):
    __slots__ = ()

    def spans(self) -> list[FileSpan]:
        return [] if self._field.problem else super().spans()

    def _read(self, step: int, count: int, out: Array | None = None) -> Array:
        """Consecutive steps as they are stored."""
        field = self._field
        if field.problem:
            raise self._error(f"{field.problem} Or leave this field out with episode.keep(paths).")
        if out is None:
            stored: Any = field.stored
            out = np.empty((count, *stored.shape), stored.dtype)
        try:
            self._rows.read(field, step, out)
        except DataError as error:
            raise self._error(error, step if count == 1 else None) from error.__cause__
        return out


@tagged("episodes.hdf5.columns.Values")
class ArrayValues(KeptColumn[ArrayRows, ArrayField], _ArrayColumn):
    __slots__ = ()

    def _key(self) -> tuple[Any, ...]:
        return self._rows, self._field.names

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
                texts[place] = data.decode() if isinstance(data, bytes) else str(data)
            except UnicodeDecodeError:
                problem = f"Expected UTF-8 text, but got {bytes(data[:40])!r}. Write it as that."
                raise self._error(problem, place[0]) from None
        return texts


@tagged("episodes.hdf5.columns.LargeValues")
class LargeArrayValues(_ArrayColumn):
    __slots__ = ()

    def take_into(self, steps: Positions, out: Array) -> None:
        for place, step, count in _runs(steps):
            self._read(step, count, out[place : place + count])


@tagged("episodes.hdf5.columns.Frames")
class ArrayFrames(LargeArrayValues):
    __slots__ = ()

    is_media = True


@tagged("episodes.hdf5.columns.Images")
class ArrayImages(ImageColumn[ArrayRows, ArrayField], _ArrayColumn):
    __slots__ = ()

    def encoded(self, step: int) -> bytes:
        """The zeros that pad a row are cut off. Neither a JPEG nor a PNG file ends in one."""
        return bytes(self._read(step, 1)[0]).rstrip(b"\0")


def column(rows: ArrayRows, field: ArrayField) -> LazyColumn:
    if field.kind in ("image", "opencv image"):
        return ArrayImages(rows, field)
    if field.kind == "frames":
        return ArrayFrames(rows, field)
    is_large = rows.length * field.row_bytes > _LARGE_COLUMN_BYTES
    return (LargeArrayValues if is_large and field.kind == "numbers" else ArrayValues)(rows, field)
