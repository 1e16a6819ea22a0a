"""`cache`: a finite dataset, computed once and kept in memory that all workers map."""

from __future__ import annotations

import functools
import io
import pickle
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.cache.tables import TableLayout, as_records, read_table_or_rest
from headrace.data import tensors
from headrace.data.blocks import Block, Rows, raising
from headrace.data.keys import Array, Keys, Positions
from headrace.graph.access import RandomAccess
from headrace.graph.context.run import Run
from headrace.graph.describing import describe
from headrace.graph.node import Node
from headrace.graph.prepass import NeedsPrePass, PrePass, refuse_epoch_dependent
from headrace.graph.traits import Role, Traits
from headrace.operators.calls.calling import call_rows
from headrace.operators.sources import read_only
from headrace.support.system.file_views import FileView
from headrace.support.system.memory_file import MemoryFile
from headrace.support.tags import SOURCE, tagged

_KEPT_SEARCHED = 64

CACHE_FIELDS = (
    f"{SOURCE} random_stages=output.random_stages repeats=output.repeats sharded=output.sharded "
    "padded=output.padded hides_filler=output.hides_filler _stages hidden=prepass"
)


@tagged("operators.caching.Cache", CACHE_FIELDS)
class Cache(NeedsPrePass, RandomAccess):
    """Its input is read only by the pre-pass, so it is not among `inputs`."""

    traits = Traits(Role.CACHE, in_memory=True)

    def __init__(self, parent: Node, name: str = "cache") -> None:
        super().__init__(name)
        if parent.output.endless:
            raise ValueError("cache expected data with an end. Write .cache().repeat().")
        refuse_epoch_dependent(parent, name)
        self.output = parent.output._replace(
            indexed=True, has_length=True, in_memory=True, depth=1, watches=()
        )
        self._stages = [describe(node) for node in parent.walk()]
        self.prepass = PrePass(f"Caching {parent.name}", parent, _MemoryStore)

    def arguments(self) -> dict[str, Any]:
        return {"of": self._stages}

    def length(self) -> int:
        return len(self.prepass.result().keys)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        blocks: Iterator[Block] = self.prepass.result().read(positions, run)
        return blocks


class _MemoryStore:
    """Elements go into a table for as long as they are alike, and are pickled from there on."""

    def __init__(self, blocks: Iterator[Block]) -> None:
        self._table = _MemoryTable()
        self._pickles = _Pickles()
        keys = [np.empty(0, np.uint64)]
        for block in raising(blocks):
            keys.append(block.keys.copy())
            if self._pickles.count or not self._table.add(block):
                self._pickles.add(block.rows())
        self.keys: Keys = np.concatenate(keys)
        self._pickles.finish()

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        table, keys = self._table, self.keys

        def read_table(part: Positions) -> Iterator[Block]:
            return table.read(part, keys, run)

        def read_pickles(part: Positions) -> Iterator[Block]:
            indices = Rows((part - table.count).tolist(), keys[part])
            return call_rows("cache", self._pickles.get, indices, run)

        return read_table_or_rest(positions, table.count, len(keys), read_table, read_pickles, run)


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


class _MemoryTable(_Mapped):
    _layout: TableLayout

    def add(self, block: Block) -> bool:
        found = as_records(block)
        if found is None or (self.count and found[0] != self._layout):
            return False
        self._layout, data = found
        self._file.write(data, self.count * self._layout.record.itemsize)
        self.count += len(block)
        return True

    def read(self, positions: Positions, keys: Keys, run: Run) -> Iterator[Block]:
        return self._layout.read(self._bytes.view(self._layout.record), positions, keys, run)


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
        unpickler = _ElementUnpickler(io.BytesIO(data.data), buffers=buffers)
        unpickler.kept = self._kept
        return unpickler.load()

    def _pickle(self, row: Any) -> list[memoryview]:
        stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        pickler = _ElementPickler(stream, 5, buffer_callback=buffers.append)
        pickler.kept = self._kept
        pickler.dump(row)
        return [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]


class _Kept:
    def __init__(self, value: Any) -> None:
        self.value = value


class _ElementPickler(pickle.Pickler):
    """Classes, functions and what cannot be pickled are kept as they are, and referred to."""

    kept: list[Any]

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, _Kept):
            value = value.value
        elif not isinstance(value, type | types.FunctionType):
            return None
        # Elements have few classes, and those come first, so the search is short.
        for index, kept in enumerate(self.kept[:_KEPT_SEARCHED]):
            if kept is value:
                return index
        self.kept.append(value)
        return len(self.kept) - 1

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.flags.c_contiguous:
            return np.ascontiguousarray(value).__reduce_ex__(5)
        if isinstance(value, FileView):
            return value.by_reference(_Kept(value.file))
        return tensors.reduced(value) if tensors.is_plain(value) else NotImplemented


class _ElementUnpickler(pickle.Unpickler):
    kept: list[Any]

    def persistent_load(self, index: int) -> Any:
        return self.kept[index]
