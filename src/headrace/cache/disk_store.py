"""The elements in a cache's file.

    table | the other elements | scaled frames | keys | extents

That is its body. Elements are records of a table for as long as they are alike, as in memory. Each
later one has an extent: the offset and size of its JSON. The file's summary is JSON too, and says
where all this lies. `disk_runs` writes the scaled frames.
"""

from __future__ import annotations

import array
import json
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from headrace.cache.disk_file import HEADER_BYTES, CacheWriter, MappedFile
from headrace.cache.disk_runs import Runs
from headrace.cache.disk_values import (
    ValueReader,
    ValueWriter,
    container,
    is_storable_class,
    plain_dtype,
)
from headrace.cache.tables import TableLayout, as_records, read_table_or_rest, record_of
from headrace.data import trees
from headrace.data.blocks import Block, Failure, Rows, raising
from headrace.data.keys import Positions
from headrace.graph.context.run import Run
from headrace.operators.calls.calling import call_rows
from headrace.support.errors import DataError
from headrace.support.modules import usual_name
from headrace.support.system.memory_file import MemoryFile

DAMAGE = ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError


def write(
    blocks: Iterator[Block], writer: ValueWriter, total: int | None, origin: Callable[[], Any]
) -> DiskStore:
    """`total` is the number of elements, if known. `origin` says at the end what made them."""
    draft, runs, table = writer.draft, writer.runs, _TableWriter()
    keys, extents = [np.empty(0, np.uint64)], array.array("q")
    for block in raising(blocks):
        keys.append(block.keys.copy())
        if extents or not table.add(block, draft):
            for key, row in zip(block.keys.tolist(), block.rows(), strict=True):
                try:
                    extents.extend(draft.append(writer.text(row)))
                except DataError as error:
                    raise Failure.at("cache", key, error).error from error.__cause__
        if runs.is_full:
            runs.write(total and sum(map(len, keys)) / total)
    runs.write(1)
    index = np.concatenate([*keys, np.array(extents, np.uint64)]).astype("<u8")
    summary = {
        "table": table.described(writer),
        "classes": [_name_of(cls) for cls in writer.classes],
        "elements": sum(map(len, keys)),
        "index": [*draft.append(index, aligned=True), zlib.crc32(index.data)],
        "origin": origin(),
        **runs.written.for_summary(),
    }
    return DiskStore(draft.publish(json.dumps(summary).encode()), list(writer.classes))


class _TableWriter:
    def __init__(self) -> None:
        self._count = 0
        self._layout: TableLayout | None = None

    def add(self, block: Block, draft: CacheWriter) -> bool:
        found = as_records(block)
        if found is None or self._layout not in (None, found[0]):
            return False
        layout, data = found
        if not _is_storable(layout.structure):
            return False
        self._layout = layout
        draft.append(data)
        self._count += len(block)
        return True

    def described(self, writer: ValueWriter) -> Any:
        if self._layout is None:
            return None
        structure, record, as_python = self._layout
        fields = [(record[name].base.str, record[name].shape) for name in record.names or ()]
        return [self._count, writer.text(_numbered(structure, writer)).hex(), fields, as_python]


def _is_storable(structure: trees.Structure) -> bool:
    if structure is None:
        return True
    kind, children = structure
    is_known = not isinstance(kind, trees.Container) or is_storable_class(kind.cls)
    return is_known and all(map(_is_storable, children))


def _numbered(structure: trees.Structure, writer: ValueWriter) -> Any:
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


def _name_of(cls: type) -> tuple[str, str]:
    return usual_name(cls.__module__), cls.__qualname__


def classes_of(summary: dict[str, Any], known: Sequence[type]) -> list[type]:
    """The classes that a summary names, from among `known` and the modules already loaded."""
    by_name = {_name_of(cls): cls for cls in known}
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


class DiskStore:
    """Raises one of `DAMAGE` if the file does not add up."""

    def __init__(self, file: MappedFile, classes: list[type]) -> None:
        self._file = file
        summary = json.loads(file.summary())
        self._reader = ValueReader(file, classes, Runs.of_summary(summary))
        offset, size, self._index_checksum = summary["index"]
        self._index = file.unverified_span(offset, size).view("<u8")  # it has its own checksum
        self.keys = self._index[: summary["elements"]]
        self._extents = self._index[summary["elements"] :].reshape(-1, 2)
        self._in_table: int = 0
        if summary["table"] is not None:
            self._in_table, structure, fields, as_python = summary["table"]
            leaves: list[None] = []
            numbered = self._reader.value(bytes.fromhex(structure))
            record = record_of((plain_dtype(kind), tuple(shape)) for kind, shape in fields)
            self._layout = TableLayout(_structure(numbered, classes, leaves), record, as_python)
            table = file.unverified_span(HEADER_BYTES, self._in_table * record.itemsize)
            self._records = table.view(record)
            if not len(leaves) == len(fields) == len(as_python):
                raise ValueError("the table's fields are miscounted")
        if self._in_table + len(self._extents) != summary["elements"]:
            raise ValueError("the elements are miscounted")

    def index_is_sound(self) -> bool:
        return bool(zlib.crc32(self._index.data) == self._index_checksum)

    def __reduce__(self) -> tuple[Any, ...]:
        return _attached, (self._file.file, self._file.path, self._reader.classes)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        in_table, keys = self._in_table, self.keys

        def read_table(part: Positions) -> Iterator[Block]:
            for block in self._layout.read(self._records, part, keys, run):
                own, part = part[: len(block)], part[len(block) :]
                if self._file.rows_are_sound(own, self._records.itemsize):
                    yield block
                else:
                    pairs = list(zip(own.tolist(), block.rows(), strict=True))
                    yield from call_rows("cache", self._if_sound, Rows(pairs, block.keys), run)

        def read_rest(part: Positions) -> Iterator[Block]:
            extents = self._extents[part - in_table].tolist()
            return call_rows("cache", self._element, Rows(extents, keys[part]), run)

        return read_table_or_rest(positions, in_table, len(keys), read_table, read_rest, run)

    def _if_sound(self, pair: tuple[int, Any]) -> Any:
        (position, element), size = pair, self._records.itemsize
        self._file.span(HEADER_BYTES + position * size, size)
        return element

    def _element(self, extent: list[int]) -> Any:
        try:
            return self._reader.value(self._file.span(*extent).tobytes())
        except DAMAGE as error:
            raise self._file.damaged(extent[0], error) from error


def _attached(file: MemoryFile, path: str, classes: list[type]) -> DiskStore:
    return DiskStore(MappedFile(file, path), classes)
