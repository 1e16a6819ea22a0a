"""An episode's rows and metadata in a store."""

import json
from typing import Any

from headrace.data.keys import Array
from headrace.episodes.arrays import meta
from headrace.episodes.arrays.fields import ArrayField
from headrace.episodes.fields import Names
from headrace.episodes.file_columns import error_in
from headrace.episodes.meta import LazyMeta
from headrace.episodes.zarr.chunks import Chunks
from headrace.episodes.zarr.decoding import decoder_of
from headrace.episodes.zarr.stores import MISSING, Store
from headrace.storage import FileSpan, holding
from headrace.support.errors import DataError
from headrace.support.tags import tagged


@tagged("episodes.zarr.rows.Rows")
class ZarrRows:
    """An episode's rows in one array."""

    __slots__ = ("_chunks", "_episode", "_key", "_start", "length")

    def __init__(self, chunks: Chunks, episode: str | int | None, start: int, length: int) -> None:
        self._chunks = chunks.for_rows(start, start + length)
        self._episode = episode
        self._start = start
        self.length = length
        self._key = chunks.identity, start, length

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ZarrRows) and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)

    def read(self, field: ArrayField, step: int, out: Array) -> None:
        chunks = self._chunks
        is_whole_camera = len(out) == self.length and field.kind == "frames"
        if is_whole_camera and chunks.store.ref.remote:
            with holding(self.spans(field)):  # or each chunk would wait for the one before
                decoder_of(chunks).read(chunks, self._start, out)
        else:
            decoder_of(chunks).read(chunks, self._start + step, out)

    def spans(self, field: ArrayField) -> list[FileSpan]:
        """A chunk that many episodes share is fetched once, at first need, and kept."""
        chunks = self._chunks
        if not chunks.store.ref.remote or chunks.band_rows > self.length:
            return []
        return [
            chunks.store.span(chunks.key_in_store(key), place)
            for band in chunks.bands_of(self._start, self._start + self.length)
            for key, place in chunks.in_band(band)
            if place != MISSING
        ]

    def error(self, problem: object, field: str, step: int | None) -> DataError:
        return error_in(self._chunks.store.ref, problem, self._episode, field, step)


@tagged("episodes.zarr.rows.Meta")
class ZarrMeta(LazyMeta):
    """The attributes in and above the episode's group, and the arrays that are not columns."""

    __slots__ = ("_attributes", "_episode", "_other", "_store")

    def __init__(
        self,
        store: Store,
        episode: str | int | None,
        attributes: str,
        other: list[tuple[Names, Chunks]],
    ) -> None:
        self._store = store
        self._episode = episode
        self._attributes = attributes
        self._other = other

    def load(self) -> dict[str, Any]:
        own, inner = json.loads(self._attributes)
        other = [(names, self._whole(chunks)) for names, chunks in self._other]
        return meta.meta_of(self._store.ref, self._episode, own, inner, other)

    def _whole(self, chunks: Chunks) -> Any:
        try:
            decoder = decoder_of(chunks)
            meta.refuse_if_vast(chunks.path, chunks.shape, decoder.dtype)
            return meta.plain(decoder.whole(chunks))
        except DataError as error:
            field = chunks.path[1:]
            raise error_in(self._store.ref, error, self._episode, field) from error.__cause__
