"""The elements in a cache's file.

    header | table | the other elements | keys | extents | summary

Elements are records of a table for as long as they are alike, as in memory. Each later one has an
extent: the offset and size of its JSON. The summary is JSON too, and says where all this lies.
"""

from __future__ import annotations

import array
import json
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from headrace.core import trees
from headrace.core.blocks import Block, Columns, Failure, Rows, raising
from headrace.core.errors import DataError
from headrace.core.keys import Positions
from headrace.core.memory_file import MemoryFile
from headrace.core.run import Run
from headrace.operators.caching import lay_out
from headrace.operators.calling import call_rows
from headrace.operators.combining import read_routed
from headrace.operators.disk_cache.files import HEADER_BYTES, Draft, MappedFile
from headrace.operators.disk_cache.values import (
    Reader,
    Writer,
    container,
    is_storable_class,
    plain_dtype,
)
from headrace.operators.sources import read_columns

DAMAGE = ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError


def write(blocks: Iterator[Block], draft: Draft, origin: Callable[[], Any]) -> Store:
    """`origin` says what the elements were made from, once all have been."""
    writer, table = Writer(draft), _TableWriter()
    keys, extents = [np.empty(0, np.uint64)], array.array("q")
    for block in raising(blocks):
        keys.append(block.keys.copy())
        if extents or not table.add(block, draft):
            for key, row in zip(block.keys.tolist(), block.rows(), strict=True):
                try:
                    extents.extend(draft.append(writer.text(row)))
                except DataError as error:
                    raise Failure.at("cache", key, error).error from error.__cause__
    index = np.concatenate([*keys, np.array(extents, np.uint64)]).astype("<u8")
    summary = {
        "table": table.described(writer),
        "classes": [[cls.__module__, cls.__qualname__] for cls in writer.classes],
        "elements": sum(map(len, keys)),
        "index": [*draft.append(index, aligned=True), zlib.crc32(index.data)],
        "origin": origin(),
    }
    return Store(draft.publish(json.dumps(summary).encode()), list(writer.classes))


class _TableWriter:
    def __init__(self) -> None:
        self._count = 0
        self._layout: tuple[trees.Structure, list[Any], list[bool]] | None = None

    def add(self, block: Block, draft: Draft) -> bool:
        laid_out = lay_out(block)
        if laid_out is None or not _is_storable(laid_out[0]):
            return False
        structure, arrays, as_python = laid_out
        fields = [(each.dtype.str, each.shape[1:]) for each in arrays]
        record, layout = _record(fields), (structure, fields, as_python)
        if not record.itemsize or self._layout not in (None, layout):
            return False
        self._layout = layout
        records = np.zeros(len(block), record)
        for name, each in zip(record.names or (), arrays, strict=True):
            records[name] = each
        draft.append(records.view(np.uint8))
        self._count += len(block)
        return True

    def described(self, writer: Writer) -> Any:
        if self._layout is None:
            return None
        structure, fields, as_python = self._layout
        return [self._count, writer.text(_numbered(structure, writer)).hex(), fields, as_python]


def _record(fields: Sequence[Any]) -> np.dtype[Any]:
    named = [(f"f{i}", plain_dtype(kind), tuple(shape)) for i, (kind, shape) in enumerate(fields)]
    return np.dtype(named, align=True)


def _is_storable(structure: trees.Structure) -> bool:
    if structure is None:
        return True
    kind, children = structure
    is_known = not isinstance(kind, trees.Container) or is_storable_class(kind.cls)
    return is_known and all(map(_is_storable, children))


def _numbered(structure: trees.Structure, writer: Writer) -> Any:
    """The structure with each `Container` as a list: the number of its class, and its names."""
    if structure is None:
        return None
    kind, children = structure
    if isinstance(kind, trees.Container):
        kind = [writer.number_of(kind.cls), kind.names]
    return [kind, *(_numbered(child, writer) for child in children)]


def _structure(numbered: Any, classes: Sequence[type], leaves: list[None]) -> trees.Structure:
    if numbered is None:
        leaves.append(None)
        return None
    kind, *children = numbered
    if isinstance(kind, list):
        kind = container(classes[kind[0]], kind[1])
    elif not isinstance(kind, tuple | None):
        raise ValueError("a container is of no known kind")
    if len(trees.child_names(kind, len(children))) != len(children):
        raise ValueError("a container's names and fields differ in number")
    return kind, tuple([_structure(child, classes, leaves) for child in children])


def classes_of(summary: dict[str, Any], known: Sequence[type]) -> list[type]:
    """Those that a summary names, from among `known` and the modules that are loaded already."""
    by_name = {(cls.__module__, cls.__qualname__): cls for cls in known}
    classes = []
    for module, name in summary["classes"]:
        found: Any = by_name.get((module, name))
        if found is None:
            found = sys.modules[module]
            for part in name.split("."):
                found = vars(found)[part]
        if not is_storable_class(found):
            raise ValueError(f"{name} is no container")
        classes.append(found)
    return classes


class Store:
    """Raises one of `DAMAGE` if the file does not add up."""

    def __init__(self, file: MappedFile, classes: list[type]) -> None:
        self._file = file
        self._reader = Reader(file, classes)
        summary = json.loads(file.summary())
        offset, size, self._index_checksum = summary["index"]
        self._index = file.span(offset, size).view("<u8")
        self.keys = self._index[: summary["elements"]]
        self._extents = self._index[summary["elements"] :].reshape(-1, 2)
        self._in_table: int = 0
        if summary["table"] is not None:
            self._in_table, structure, fields, self._as_python = summary["table"]
            leaves: list[None] = []
            numbered, record = self._reader.value(bytes.fromhex(structure)), _record(fields)
            self._structure = _structure(numbered, classes, leaves)
            records = file.span(HEADER_BYTES, self._in_table * record.itemsize).view(record)
            self._columns = [records[name] for name in record.names or ()]
            if not len(leaves) == len(fields) == len(self._as_python):
                raise ValueError("the table's fields are miscounted")
        if self._in_table + len(self._extents) != summary["elements"]:
            raise ValueError("the elements are miscounted")

    def index_is_sound(self) -> bool:
        return bool(zlib.crc32(self._index.data) == self._index_checksum)

    def __reduce__(self) -> tuple[Any, ...]:
        return _attached, (self._file.file, self._file.path, self._reader.classes)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        def read_part(is_other: int, part: Positions) -> Iterator[Block]:
            if not is_other:
                return self._read_table(part, run)
            extents = self._extents[part - self._in_table].tolist()
            return call_rows("cache", self._element, Rows(extents, self.keys[part]), run)

        if not (self._in_table and len(self._extents)):
            return read_part(not self._in_table, positions)
        routes = (positions >= self._in_table).astype(np.int64)
        return read_routed(routes, positions, read_part, run)

    def _read_table(self, positions: Positions, run: Run) -> Iterator[Block]:
        for part, columns in read_columns(self._columns, positions, run):
            for i in np.flatnonzero(self._as_python):
                columns[i] = np.asarray(columns[i]).tolist()
            yield Columns(self._structure, columns, self.keys[part])

    def _element(self, extent: list[int]) -> Any:
        try:
            return self._reader.value(self._file.span(*extent).tobytes())
        except DAMAGE as error:
            raise DataError(
                f"The cache {self._file.path} is damaged at byte {extent[0]:,}: {error}. Delete "
                "it, and it will be built again."
            ) from error


def _attached(file: MemoryFile, path: str, classes: list[type]) -> Store:
    return Store(MappedFile(file, path), classes)
