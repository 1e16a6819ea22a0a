"""`cache`: a finite dataset, computed once and kept in memory that all workers map."""

from __future__ import annotations

import functools
import io
import pickle
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.core import tensors, trees
from headrace.core.blocks import Block, Column, Columns, Rows, raising
from headrace.core.describing import describe
from headrace.core.errors import DataError
from headrace.core.keys import Keys, Positions
from headrace.core.memory_file import MemoryFile
from headrace.core.node import Node
from headrace.core.passes import HiddenPass, refuse_unpinned
from headrace.core.run import Run
from headrace.core.stacking import stack_alike
from headrace.operators.calling import call_rows
from headrace.operators.combining import read_routed
from headrace.operators.sources import read_columns, read_only

Array = np.ndarray[Any, Any]


class Cache(Node):
    """Its input is read only by the hidden pass, so it is not among `inputs`."""

    indexed = True
    in_memory = True
    hidden: HiddenPass[Any]

    def __init__(self, parent: Node) -> None:
        super().__init__("cache")
        if parent.endless:
            raise ValueError("cache expected data with an end. Write .cache().repeat().")
        refuse_unpinned(parent, "cache")
        self.random_stages, self.repeats = parent.random_stages, parent.repeats
        self.sharded, self.padded = parent.sharded, parent.padded
        self.hides_filler = parent.hides_filler
        self._stages = [describe(node) for node in parent.walk()]
        self.hidden = HiddenPass(f"Caching {parent.name}", parent, _Store)

    def arguments(self) -> dict[str, Any]:
        return {"of": self._stages}

    def length(self) -> int:
        return len(self.hidden.result().keys)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        blocks: Iterator[Block] = self.hidden.result().read(positions, run)
        return blocks


class _Store:
    """Elements go into a table for as long as they are alike, and are pickled from there on."""

    def __init__(self, blocks: Iterator[Block]) -> None:
        self._table = _Table()
        self._pickles = _Pickles()
        keys = [np.empty(0, np.uint64)]
        for block in raising(blocks):
            keys.append(block.keys.copy())
            if self._pickles.count or not self._table.add(block):
                self._pickles.add(block.rows())
        self.keys: Keys = np.concatenate(keys)
        self._pickles.finish()

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        def read_part(pickled: int, part: Positions) -> Iterator[Block]:
            if pickled:
                indices = Rows((part - self._table.count).tolist(), self.keys[part])
                return call_rows("cache", self._pickles.get, indices, run)
            return self._table.read(part, self.keys, run)

        if not self._pickles.count:
            return read_part(False, positions)
        return read_routed(
            (positions >= self._table.count).astype(np.int64), positions, read_part, run
        )


class _Mapped:
    def __init__(self) -> None:
        self.count = 0

    @functools.cached_property
    def _file(self) -> MemoryFile:
        return MemoryFile()

    @functools.cached_property
    def _bytes(self) -> Array:
        return read_only(self._file.view())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_bytes"}


class _Table(_Mapped):
    """One record of fixed size for each element, with a field for each leaf."""

    _layout: tuple[trees.Structure, np.dtype[Any], list[bool]]

    def add(self, block: Block) -> bool:
        laid_out = lay_out(block)
        if laid_out is None:
            return False
        structure, arrays, as_python = laid_out
        fields = [(f"f{i}", array.dtype, array.shape[1:]) for i, array in enumerate(arrays)]
        record = np.dtype(fields, align=True)
        if not record.itemsize or (self.count and self._layout != (structure, record, as_python)):
            return False
        self._layout = structure, record, as_python
        records = np.zeros(len(block), record)
        for (name, *_), array in zip(fields, arrays, strict=True):
            records[name] = array
        self._file.write(records.view(np.uint8), self.count * record.itemsize)
        self.count += len(block)
        return True

    def read(self, positions: Positions, keys: Keys, run: Run) -> Iterator[Block]:
        structure, record, as_python = self._layout
        records = self._bytes.view(record)
        for part, columns in read_columns([records[n] for n in record.names or ()], positions, run):
            for i in np.flatnonzero(as_python):
                columns[i] = np.asarray(columns[i]).tolist()
            yield Columns(structure, columns, keys[part])


def lay_out(block: Block) -> tuple[trees.Structure, list[Array], list[bool]] | None:
    """The leaves as arrays that give them back exactly, and which of them are Python numbers."""
    columns: list[Column] | list[list[Any]]
    if isinstance(block, Columns):
        structure, columns = block.structure, block.columns
    else:
        try:
            transposed = trees.transpose(block.rows(), trees.open_plain_container)
        except DataError:
            return None
        if transposed is None:
            return None
        structure, columns = transposed
    arrays, as_python = [], []
    for column in columns:
        array = stack_alike(column) if isinstance(column, list) else column
        if array is None or array.dtype.kind not in "biufcmM" or array[0:1].nbytes >= 2**31:
            return None
        if isinstance(column[0], np.ndarray) and array.ndim == 1:
            return None  # arrays of no dimensions would come back as scalars
        arrays.append(array)
        as_python.append(not isinstance(column[0], np.ndarray | np.generic))
    return structure, arrays, as_python


class _Pickles(_Mapped):
    """A pickle for each element, with its arrays beside it so that reading them copies nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._extents: Any = []  # offset and size of each pickle, followed by those of its arrays
        self._firsts: Any = [0]  # where each element's extents start
        self._kept: list[Any] = []

    def add(self, rows: list[Any]) -> None:
        for row in rows:
            try:
                parts = self._pickle(row)
            except Exception:
                parts = self._pickle(_Kept(row))
            self._extents += [(self._file.append(part), part.nbytes) for part in parts]
            self._firsts.append(len(self._extents))
        self.count += len(rows)

    def finish(self) -> None:
        self._extents = np.array(self._extents, np.int64)
        self._firsts = np.array(self._firsts, np.int64)

    def get(self, index: int) -> Any:
        extents = self._extents[self._firsts[index] : self._firsts[index + 1]].tolist()
        data, *buffers = (self._bytes[start : start + size] for start, size in extents)
        unpickler = _Unpickler(io.BytesIO(data.data), buffers=buffers)
        unpickler.kept = self._kept
        return unpickler.load()

    def _pickle(self, row: Any) -> list[memoryview]:
        stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        pickler = _Pickler(stream, 5, buffer_callback=buffers.append)
        pickler.kept = self._kept
        pickler.dump(row)
        return [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]


class _Kept:
    def __init__(self, value: Any) -> None:
        self.value = value


class _Pickler(pickle.Pickler):
    """Classes, functions and what cannot be pickled are kept as they are, and referred to."""

    kept: list[Any]

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, _Kept):
            value = value.value
        elif not isinstance(value, type | types.FunctionType):
            return None
        # Elements have few classes, and those come first, so the search is short.
        for index, kept in enumerate(self.kept[:64]):
            if kept is value:
                return index
        self.kept.append(value)
        return len(self.kept) - 1

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.flags.c_contiguous:
            return np.ascontiguousarray(value).__reduce_ex__(5)
        return tensors.reduced(value) if tensors.is_plain(value) else NotImplemented


class _Unpickler(pickle.Unpickler):
    kept: list[Any]

    def persistent_load(self, index: int) -> Any:
        return self.kept[index]
