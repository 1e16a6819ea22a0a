"""Reads an episode's rows and metadata from an HDF5 file.

Rows that are stored as NumPy holds them are read straight from the file, since HDF5 serves one
thread at a time and takes far longer over a call. All else goes through h5py.
"""

from typing import Any, NamedTuple

import numpy as np

from headrace.data.keys import Array
from headrace.episodes.arrays import meta
from headrace.episodes.arrays.columns import read_bands
from headrace.episodes.arrays.fields import ArrayField
from headrace.episodes.fields import Names
from headrace.episodes.file_columns import error_in
from headrace.episodes.hdf5.fields import has_filter
from headrace.episodes.hdf5.files import Hdf5File, find, is_group, library, members_under
from headrace.episodes.meta import LazyMeta
from headrace.formats.opening import fill, unchanged
from headrace.storage import FileSpan
from headrace.support.errors import DataError
from headrace.support.tags import tagged


@tagged("episodes.hdf5.columns.Rows", reader="hdf5_episodes")
class Hdf5Rows(NamedTuple):
    """An episode's rows in the datasets of a group."""

    file: Hdf5File
    group: str
    episode: str | int | None
    start: int
    length: int

    def error(self, problem: object, field: str, step: int | None) -> DataError:
        return error_in(self.file.path, problem, self.episode, field, step)

    def spans(self, field: ArrayField) -> list[FileSpan]:
        if not self.file.path.remote:
            return []
        if field.offsets is None:
            return [FileSpan(*self.file, *chunk) for chunk in self._chunks(field)]
        size = field.row_bytes
        if isinstance(field.offsets, int):
            start = field.offsets + self.start * size
            return [FileSpan(*self.file, start, start + self.length * size)]
        starts = field.offsets[self.start : self.start + self.length].tolist()
        return [FileSpan(*self.file, start, start + size) for start in starts]

    def _chunks(self, field: ArrayField) -> list[tuple[int, int]]:
        """The byte ranges of a dataset's chunks, unless episodes share it and keep its bands."""
        chunks: list[Any] = []
        if self.length == field.rows:
            with self.file.opened() as opened:
                dataset = _dataset(opened, meta.path_of(self.group, field.names))
                if dataset.chunks and hasattr(dataset.id, "chunk_iter"):
                    dataset.id.chunk_iter(chunks.append)
        return [(chunk.byte_offset, chunk.byte_offset + chunk.size) for chunk in chunks]

    def read(self, field: ArrayField, step: int, out: Array) -> None:
        first, band = self.start + step, field.band
        if field.offsets is not None:
            self._read_bytes(field.offsets, first, out)
        elif band > 1 and len(out) < field.rows:
            key = self.file, self.group, field.names
            read_bands(key, band, lambda low: self._from_h5py(field, low, low + band), first, out)
        else:
            out[...] = self._from_h5py(field, first, first + len(out))

    def _read_bytes(self, offsets: int | Array, first: int, out: Array) -> None:
        data = out.view(np.uint8).reshape(len(out), -1) if out.size else np.empty((0, 0), np.uint8)
        if isinstance(offsets, int):
            pieces = [(offsets + first * data.shape[1], data.reshape(-1))]
        else:
            pieces = list(zip(offsets[first : first + len(data)].tolist(), data, strict=True))
        with unchanged(*self.file) as stream:
            for offset, piece in pieces:
                if not fill(stream, offset, piece.data):
                    raise DataError("Its values lie beyond the end of the file. Download it again.")

    def _from_h5py(self, field: ArrayField, first: int, stop: int) -> Array:
        with self.file.opened() as opened:
            values: Array = _dataset(opened, meta.path_of(self.group, field.names))[first:stop]
        return values


def _dataset(opened: Any, path: str) -> Any:
    """The index has seen that this path stays within the file, and the file has not changed."""
    h5py = library()
    dataset = h5py.h5d.open(opened.id, path.encode(errors="surrogateescape"))
    settings = dataset.get_create_plist()
    for number in range(settings.get_nfilters()):
        has_filter(settings.get_filter(number)[0])
    return h5py.Dataset(dataset, readonly=True)


@tagged("episodes.hdf5.columns.Meta")
class Hdf5Meta(LazyMeta):
    """The attributes in and above the episode's group, and the datasets that are not columns."""

    __slots__ = ("_other", "_rows")

    def __init__(self, rows: Hdf5Rows, other: tuple[Names, ...]) -> None:
        self._rows = rows
        self._other = other

    def load(self) -> dict[str, Any]:
        file, group, episode, _, _ = self._rows
        try:
            with file.opened() as opened:
                attributes: dict[str, Any] = {}
                for path in meta.groups_down_to(group):
                    attributes |= _attributes(own := find(opened.id, path or "/"))
                inner = {
                    "/".join(names): found
                    for names, member in members_under(own)
                    if (found := _attributes(member))
                }
                other = [(each, _whole(opened, meta.path_of(group, each))) for each in self._other]
        except DataError as error:
            raise error_in(file.path, error, episode) from error.__cause__
        return meta.meta_of(file.path, episode, attributes, inner, other)


def _attributes(member: Any) -> dict[str, Any]:
    h5py = library()
    if not h5py.h5a.get_num_attrs(member):
        return {}
    attributes = (h5py.Group if is_group(member) else h5py.Dataset)(member).attrs
    return {name: _plain(value) for name, value in attributes.items()}


def _whole(opened: Any, path: str) -> Any:
    dataset = _dataset(opened, path)
    meta.refuse_if_vast(path, dataset.shape or (), dataset.dtype)
    return _plain(dataset[()])


def _plain(value: Any) -> Any:
    """Nothing that is tied to the open file."""
    h5py = library()
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = np.fromiter(map(_plain, value.flat), object, value.size).reshape(value.shape)
    return None if isinstance(value, h5py.Empty | h5py.Reference) else meta.plain(value)
