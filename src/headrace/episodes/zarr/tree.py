"""The groups and arrays of a store, as the layouts see them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.data.keys import Array
from headrace.episodes.arrays import meta
from headrace.episodes.arrays.fields import BYTE, OBJECT, ArrayField, plain_field, with_images
from headrace.episodes.arrays.tree import Arrays
from headrace.episodes.fields import Names
from headrace.episodes.zarr.chunks import Chunks, chunks_of
from headrace.episodes.zarr.decoding import decoder_of
from headrace.episodes.zarr.stores import Store, ZarrFile
from headrace.storage import holding
from headrace.storage.signatures import likely_format
from headrace.support.errors import DataError

_DOCUMENTS = ".zgroup", ".zarray", ".zattrs", "zarr.json"
_FIRST_CHUNK = re.compile(r"(.*?)/(c[./])?0([./]0)*")
_MAX_DEPTH = 16


class ZarrTree:
    """Its arrays are `Chunks`. It does without zarr, which would load any codec that they name."""

    def __init__(self, store: Store, files: dict[str, ZarrFile], fill_missing: bool) -> None:
        self.arrays: dict[str, Chunks] = {}
        self._attributes: dict[str, dict[str, Any]] = {}
        self._members: dict[str, set[str]] = defaultdict(set, {"": set()})
        for path, name, document in _documents(store, files):
            if name == ".zattrs":
                self._attributes[path] = document
                continue
            if isinstance(attributes := document.pop("attributes", None), dict):
                self._attributes[path] = attributes
            if name == ".zarray" or document.get("node_type") == "array":
                if not path:
                    raise DataError("It is one array. Give the store that this is a part of.")
                self.arrays[path] = chunks_of(store, path, document, files, fill_missing)
            else:
                self._members.setdefault(path, set())
            for inner in meta.groups_down_to(path)[1:]:
                parent, _, own = inner.rpartition("/")
                self._members[parent].add(own)
        self._refuse_stray_chunks(files)

    def _refuse_stray_chunks(self, files: dict[str, ZarrFile]) -> None:
        """An array that has lost its hidden file would otherwise be left out in silence."""
        for found in filter(None, map(_FIRST_CHUNK.fullmatch, files)):
            if not any(path in self.arrays for path in meta.groups_down_to(f"/{found[0]}")):
                raise DataError(
                    f"{found[1]!r} has chunks, but no .zarray or zarr.json to describe them. Copy "
                    "the store again with its hidden files, or remove that folder."
                )

    def names_in(self, path: str) -> list[str] | None:
        is_group = path in self._members and path not in self.arrays
        return sorted(self._members[path]) if is_group else None

    def array(self, path: str) -> Chunks | None:
        return self.arrays.get(path)

    def _under(self, path: str, names: Names = ()) -> Iterator[tuple[Names, str]]:
        for name in self.names_in(path) or ():
            yield (*names, name), f"{path}/{name}"
            yield from self._under(f"{path}/{name}", (*names, name))

    def arrays_under(self, path: str) -> Arrays:
        return {
            names: self.arrays[each] for names, each in self._under(path) if each in self.arrays
        }

    def attribute(self, path: str, name: str) -> Any:
        return self._attributes.get(path, {}).get(name)

    def attributes_of(self, group: str) -> str:
        """As JSON: those of a group and of the groups above it, and those within it by path."""
        own: dict[str, Any] = {}
        for path in meta.groups_down_to(group):
            own |= self._attributes.get(path, {})
        inner = {"/".join(names): self._attributes.get(path) for names, path in self._under(group)}
        return json.dumps([own, {path: each for path, each in inner.items() if each}])

    def read(self, array: Chunks, start: int, stop: int) -> Array:
        try:
            decoder = decoder_of(array)
            if not array.shape:
                return np.asarray(decoder.whole(array))
            decoder.read(
                array, start, out := np.empty((stop - start, *array.shape[1:]), decoder.dtype)
            )
        except DataError as error:
            raise DataError(f"{array.path[1:]!r} cannot be read. {error}") from error.__cause__
        return out

    def describe(self, names: Names, array: Chunks, *, from_opencv: bool) -> ArrayField:
        try:
            dtype = decoder_of(array).dtype
        except DataError as error:
            return plain_field(names, BYTE, array.shape)._replace(problem=str(error))
        field, is_ragged = plain_field(names, dtype, array.shape), '"vlen-array"' in array.document
        if dtype.kind in "SUO":
            field = field.of_objects("ragged" if is_ragged else "text")
        return with_images(
            field,
            lambda row: self.read(array, row, row + 1)[0],
            has_byte_strings=dtype == OBJECT and (is_ragged or '"vlen-bytes"' in array.document),
            from_opencv=from_opencv,
        )


def _documents(store: Store, files: dict[str, ZarrFile]) -> list[tuple[str, str, dict[str, Any]]]:
    """The path that each file of metadata describes, its name, and its contents."""
    keys = sorted(key for key in files if key.endswith(_DOCUMENTS))
    found = []
    with holding(store.span(key, files[key]) for key in keys):
        for key in keys:
            path, _, name = f"/{key}".rpartition("/")
            if name not in _DOCUMENTS or "/." in path:
                continue
            if path.count("/") > _MAX_DEPTH:
                raise DataError(
                    f"Expected at most {_MAX_DEPTH} levels of groups, but {key!r:.80} is deeper. "
                    "If a link leads back to its own folder, remove it."
                )
            found.append((path, name, _parsed(key, store.read(key, files[key]))))
    return found


def _parsed(key: str, data: bytes) -> dict[str, Any]:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        looks = (likely_format(data[:512]) or "something else") if data else "an empty file"
        raise DataError(f"Expected a JSON object in {key!r}, but got {looks}. Download it again.")
    return document
