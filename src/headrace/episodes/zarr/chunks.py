"""One array of a store: its metadata, and where each of its chunks is."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from headrace.data.keys import Array
from headrace.episodes.zarr.stores import MISSING, Store, ZarrFile
from headrace.support.errors import DataError
from headrace.support.tags import tagged

_MAX_CHUNK_VALUES = 2**31
_MAX_MISSING_CHUNKS = 10_000_000


@tagged("episodes.zarr.chunks.Chunks")
class Chunks(NamedTuple):
    """A *band* is the chunks that hold the same rows. Here a shard counts as one chunk."""

    store: Store
    path: str
    document: str
    """Its metadata, as JSON."""

    shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]

    key_prefix: str
    key_separator: str

    identity: bytes
    """A digest of all of the array, by which a process's caches know it."""

    places: Array
    """A `ZarrFile` for each chunk of each band from `first_band` on."""

    first_band: int = 0
    problem: str | None = None

    @property
    def band_rows(self) -> int:
        return self.chunk_shape[0] if self.shape else 1

    def bands_of(self, start: int, stop: int) -> range:
        return range(start // self.band_rows, -(-stop // self.band_rows) if start < stop else 0)

    def for_rows(self, start: int, stop: int) -> Chunks:
        """A copy with only the places that these rows need, so that an episode stays small."""
        bands = self.bands_of(start, stop)
        return self._replace(places=self.places[bands.start : bands.stop], first_band=bands.start)

    def in_band(self, band: int) -> Iterator[tuple[str, ZarrFile]]:
        """The key within the array, and the place, of each chunk."""
        places = itertools.starmap(ZarrFile, self.places[band - self.first_band].tolist())
        return zip(self._keys(range(band, band + 1)), places, strict=True)

    def _keys(self, bands: range) -> Iterator[str]:
        if not self.shape:
            return iter([self.key_prefix[:1] or "0"])
        across = map(range, _grid(self.shape, self.chunk_shape)[1:])
        indices = itertools.product(bands, *across)
        return (self.key_prefix + self.key_separator.join(map(str, each)) for each in indices)

    def key_in_store(self, key: str) -> str:
        return f"{self.path[1:]}/{key}"


def _grid(shape: tuple[int, ...], chunk_shape: tuple[int, ...]) -> list[int]:
    return [-(-size // max(1, step)) for size, step in zip(shape, chunk_shape, strict=True)]


def chunks_of(
    store: Store,
    path: str,
    document: dict[str, Any],
    files: dict[str, ZarrFile],
    fill_missing: bool,
) -> Chunks:
    try:
        shape, chunk_shape, prefix, separator = _geometry(document)
        bands, *across = _grid(shape, chunk_shape) or [1]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise DataError(
            f"The metadata of {path[1:]!r} does not describe an array on a regular grid: "
            f"{error!r}. Write it again."
        ) from None
    count = bands * math.prod(across)
    if max(bands, count) > len(files) + _MAX_MISSING_CHUNKS:
        raise DataError(f"{path[1:]!r} claims {count:,} chunks, which it lacks. Write it again.")
    text = json.dumps(document)
    chunks = Chunks(store, path, text, shape, chunk_shape, prefix, separator, b"", np.empty(0))
    keys = list(map(chunks.key_in_store, chunks._keys(range(bands))))
    found = itertools.chain.from_iterable(files.get(key, MISSING) for key in keys)
    places = np.fromiter(found, np.int64).reshape(bands, math.prod(across), len(MISSING))
    problem = None
    if math.prod(chunk_shape) > _MAX_CHUNK_VALUES:
        problem = f"Its chunks, of shape {chunk_shape}, are too large. Write it with smaller ones."
    elif not fill_missing and (missing := [key for key in keys if key not in files]):
        row = keys.index(missing[0]) // math.prod(across) * chunks.band_rows
        problem = (
            f"It lacks {len(missing):,} of its {count:,} chunks, the first being {missing[0]!r}, "
            f"at row {row}. If a copy or a recording was cut short, make it again. If its writer "
            f"left out chunks that hold only the fill value ({document.get('fill_value')!r}), as "
            "zarr 3 does, pass fill_missing=True."
        )
    digest = hashlib.blake2b(ascii((store, path, text)).encode() + places.tobytes(), digest_size=16)
    return chunks._replace(identity=digest.digest(), places=places, problem=problem)


def _geometry(document: dict[str, Any]) -> tuple[tuple[int, ...], tuple[int, ...], str, str]:
    """The shapes of the array and of a chunk, and the prefix and the separator in a chunk's key."""
    if document["zarr_format"] == 2:
        chunk_shape, prefix = document["chunks"], ""
        separator = document.get("dimension_separator") or "."
    else:
        chunk_shape = document["chunk_grid"]["configuration"]["chunk_shape"]
        encoding = document["chunk_key_encoding"]
        usual = {"default": "/", "v2": "."}[encoding["name"]]
        separator = encoding.get("configuration", {}).get("separator", usual)
        prefix = f"c{separator}" if encoding["name"] == "default" else ""
    shape, chunk_shape = tuple(document["shape"]), tuple(chunk_shape)
    for size, step in zip(shape, chunk_shape, strict=True):
        if type(size) is not int or type(step) is not int or size < 0 or step < min(size, 1):
            raise ValueError(f"chunks of {chunk_shape} in a shape of {shape}")
    if separator not in (".", "/"):
        raise ValueError(f"the separator {separator!r}")
    return shape, tuple(max(1, step) for step in chunk_shape), prefix, separator
