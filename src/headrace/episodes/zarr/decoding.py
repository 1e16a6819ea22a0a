"""Reads rows of an array.

A call of zarr costs as much as decoding dozens of small frames. So where a chunk is whole rows of
numbers under one compressor, as in most stores, that compressor is called directly.
"""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.data.keys import Array
from headrace.episodes.arrays.columns import decoded_chunks, read_bands
from headrace.episodes.arrays.fields import MAX_BAND_BYTES, OBJECT
from headrace.episodes.zarr import blosc, codecs
from headrace.episodes.zarr.adapters import open_array
from headrace.episodes.zarr.chunks import Chunks
from headrace.episodes.zarr.stores import MISSING, ZarrFile
from headrace.support.bounded_cache import ENTRY_BYTES, BoundedCache
from headrace.support.errors import DataError, HeadraceError

# For each process.
_KEPT_DECODERS, _KEPT_BYTES, _KEPT_HEADERS = 1024, 128_000_000, 65_536
_decoders: BoundedCache[ArrayDecoder] = BoundedCache(_KEPT_DECODERS)
_compressed: BoundedCache[bytes] = BoundedCache(_KEPT_BYTES, lambda data: ENTRY_BYTES + len(data))
_headers: BoundedCache[blosc.BloscHeader] = BoundedCache(_KEPT_HEADERS)


def decoder_of(chunks: Chunks) -> ArrayDecoder:
    if chunks.problem:
        raise DataError(chunks.problem)
    return _decoders.get(chunks.identity, lambda: ArrayDecoder(chunks))


class ArrayDecoder:
    """It serves all episodes of an array, each of which brings the places of its own chunks."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._places: dict[str, ZarrFile] = {}
        """The places of the chunks that zarr has been asked to read."""

        with _failing_as("Its metadata cannot be read by zarr", "Write it again."):
            document = json.loads(chunks.document)
            codecs.prepare(document)
            self._is_blosc = codecs.ends_with_blosc(document)
            self._metadata_key = ".zarray" if document["zarr_format"] == 2 else "zarr.json"
            self._array = open_array(self._fetch, document["zarr_format"], chunks.store.ref.remote)
            self._stored = np.dtype(self._array.dtype)
            is_plain = self._stored.kind in "biuf" and chunks.chunk_shape[1:] == chunks.shape[1:]
            self._compressor = codecs.sole_compressor(document) if is_plain else None
        self.dtype = OBJECT if self._stored.hasobject else self._stored.newbyteorder("=")
        self._row_bytes = math.prod(chunks.shape[1:]) * self.dtype.itemsize
        self._band_rows = self._array.chunks[0] if chunks.shape else 1  # not those of a shard

    def read(self, chunks: Chunks, first: int, out: Array) -> None:
        """Fills `out`, which is contiguous, from row `first` on."""
        size, key = self._band_rows, (chunks.identity,)
        if not out.size:
            return
        if self._compressor is None and (size == 1 or size * self._row_bytes > MAX_BAND_BYTES):
            out[...] = self._from_zarr(chunks, first, first + len(out))  # one call, with no cache
        elif self._compressor and self._is_blosc and self._stored.isnative and size > 1:
            self._read_blocks(chunks, first, out)
        else:
            read_bands(key, size, lambda low: self._band(chunks, low), first, out)

    def whole(self, chunks: Chunks) -> Any:
        if not chunks.shape:
            self._places.update(chunks.in_band(0))
            with _failing_as(f"{chunks.path[1:]!r} cannot be decoded"):
                return np.asarray(self._array[...], self.dtype)[()]
        self.read(chunks, 0, out := np.empty(chunks.shape, self.dtype))
        return out

    def _band(self, chunks: Chunks, low: int) -> Array:
        if self._compressor:
            [(key, place)] = chunks.in_band(low // self._band_rows)
            if place != MISSING:
                with self._decoding(key):
                    decoded = self._compressor.decode(self._chunk(key, place))
                    values = np.frombuffer(np.ascontiguousarray(memoryview(decoded)), self._stored)
                    return values.reshape(chunks.chunk_shape)
        return self._from_zarr(chunks, low, min(low + self._band_rows, chunks.shape[0]))

    def _from_zarr(self, chunks: Chunks, start: int, stop: int) -> Array:
        for band in chunks.bands_of(start, stop):
            self._places.update(chunks.in_band(band))
        with _failing_as(f"The chunks with rows {start} to {stop - 1} cannot be decoded"):
            return np.asarray(self._array[start:stop], self.dtype)

    def _fetch(self, key: str, part: slice | None) -> bytes | None:
        """zarr gets the metadata that was checked, and never what the file has by now."""
        if key == self._metadata_key:
            return self._chunks.document.encode()
        if (place := self._places.get(key, MISSING)) == MISSING:
            return None
        if part == slice(0):
            return b""
        if part is not None:
            return self._chunks.store.read_part(self._chunks.key_in_store(key), place, part)
        with self._decoding(key):
            return self._chunk(key, place)

    def _chunk(self, key: str, place: ZarrFile) -> bytes:
        data = self._chunks.store.read(self._chunks.key_in_store(key), place)
        if self._is_blosc:
            blosc.header_of(data)
        return data

    def _read_blocks(self, chunks: Chunks, first: int, out: Array) -> None:
        target = out.reshape(-1).view(np.uint8)
        chunk_bytes = self._band_rows * self._row_bytes
        done = 0
        while done < len(target):
            band, offset = divmod(first * self._row_bytes + done, chunk_bytes)
            piece = self._block_from(chunks, band, offset)[: len(target) - done]
            target[done : done + len(piece)] = piece
            done += len(piece)

    def _block_from(self, chunks: Chunks, band: int, offset: int) -> Array:
        """The decoded bytes of a chunk, from `offset` to the end of the block that holds it."""
        name = chunks.identity, band
        if header := _headers.find(name):
            number, within = divmod(offset, header.block_size)
            if (block := decoded_chunks.find((name, number))) is not None:
                return block[within:]
        [(key, place)] = chunks.in_band(band)
        if place == MISSING:
            low = band * self._band_rows
            filler = decoded_chunks.get((name, "missing"), lambda: self._band(chunks, low))
            return np.ascontiguousarray(filler).reshape(-1).view(np.uint8)[offset:]
        with self._decoding(key):
            data = _compressed.get(name, lambda: self._chunk(key, place))
            header = blosc.header_of(data)
            if header.size != (size := self._band_rows * self._row_bytes):
                raise ValueError(f"it holds {header.size:,} bytes, and should hold {size:,}")
            number, within = divmod(offset, header.block_size)
            block = np.frombuffer(blosc.decode_block(data, header, number), np.uint8)
            if len(block) != min(header.block_size, size - number * header.block_size):
                raise ValueError("it ends too soon")
        _headers.put(name, header)
        return decoded_chunks.put((name, number), block)[within:]

    def _decoding(self, key: str) -> contextlib.AbstractContextManager[None]:
        return _failing_as(f"The chunk {self._chunks.key_in_store(key)!r} cannot be decoded")


@contextlib.contextmanager
def _failing_as(what: str, fix: str = "Download it again.") -> Iterator[None]:
    """Each codec has its own kinds of error."""
    try:
        yield
    except (HeadraceError, PermissionError, MemoryError):
        raise
    except Exception as error:
        raise DataError(f"{what}: {str(error).rstrip('.')}. {fix}") from error
