"""Lays a block out as `format.py` describes."""

from __future__ import annotations

import io
import pickle
from collections import defaultdict
from typing import Any

import numpy as np

from headrace.data import tensors, trees
from headrace.data.blocks import MANY_COLUMNS, Block, Column, Columns, Failure, Rows
from headrace.data.stacking import stack_alike
from headrace.executors.packing.format import (
    ARRAYS,
    BYTE,
    LARGE,
    LARGE_ALIKE,
    LARGEST_BODY_IN_MESSAGE,
    OBJECTS,
    RECORDS,
    STACKED,
    STACKED_BUNDLE,
    TENSORS,
    VALUES,
    VALUES_BUNDLE,
    Array,
    Bundle,
    Contents,
    Slots,
    pack_failure,
    unpack_failure,
)
from headrace.executors.program.objects.classes import ReturningPickler
from headrace.protocol.packed_blocks import DATA, CannotTravel, PackedBlock
from headrace.scheduler.planning.spreading import MemberShare
from headrace.support import _native
from headrace.support.arguments import type_name
from headrace.support.errors import DataError
from headrace.support.system.file_views import FileView
from headrace.support.system.memory_file import aligned

_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes})


def _is_plain(value: Any) -> bool:
    return _native.is_plain_array(value) and value.dtype.itemsize > 0


class BlockWriter:
    def __init__(self, memory: Slots, *, final: bool = False) -> None:
        self._memory = memory
        self._final = final
        self._small: list[tuple[int, Array]] = []
        self._large: list[Any] = []
        self._size = self._large_bytes = 0
        self._borrowed = False

    def pack(self, block: Block) -> PackedBlock:
        layout = self._describe(block)
        addresses = self._memory.share(self._large)
        size = self._size + len(layout)
        inline = size <= LARGEST_BODY_IN_MESSAGE
        bodies = [np.zeros(size, BYTE) if inline else self._memory.empty(size)]
        for offset, array in self._small:
            _native.copy_into(bodies[0], offset, array)
        bodies[0].data[self._size :] = layout
        body = bodies[0].tobytes() if inline else self._memory.share(bodies)[0]
        contents: Contents = body, size, len(layout), addresses
        return PackedBlock(len(block), self._large_bytes + size, DATA, contents)

    def _describe(self, block: Block) -> bytes:
        """Finds the block's arrays and pickles the rest. Then it drops the block's references."""
        if self._final and isinstance(block, Rows) and (records := _as_records(block.items)):
            column = RECORDS, self._bytes(pickle.dumps(records, 5))
            return _dumps((None, [column], [], self._array(block.keys, in_body=True)))
        if isinstance(block, Columns):
            structure, columns, source = block.structure, block.columns, block.columns
            self._borrowed = block.borrowed
        else:
            source = block.rows()
            structure, columns = _transposed(source)
        try:
            bundles, alone = (
                self._bundled(columns) if len(columns) >= MANY_COLUMNS else ([], columns)
            )
            described = [self._column(column) for column in alone]
            keys = self._array(block.keys, in_body=True)
            layout = _dumps((structure, described, bundles, keys))
        except Exception:
            raise _first_refusal(block) from None
        source.clear()
        return layout

    def _bundled(self, columns: list[Any]) -> tuple[list[Bundle], list[Column]]:
        """Describes like columns of a wide block together, and gives the other columns."""
        alike = defaultdict[object, list[int]](list)
        columns = [_stacked_with_text(each) if type(each) is list else each for each in columns]
        for number, column in enumerate(columns):
            is_array = type(column) is np.ndarray
            if is_array and not column.dtype.hasobject:
                # Equal dtypes may still differ, as in their metadata.
                alike[id(column.dtype), column.shape, column.flags.writeable].append(number)
            elif _IMMUTABLE.issuperset(map(type, column.flat if is_array else column)):
                alike[None].append(number)
        bundles: list[Bundle] = []
        for kind, numbers in alike.items():
            members = [columns[number] for number in numbers]
            if kind is None:
                bundles.append((VALUES_BUNDLE, self._bytes(pickle.dumps(members, 5)), numbers))
            elif _is_plain(members[0]) and members[0][:1].nbytes < LARGE:
                bundles.append((STACKED_BUNDLE, self._end_to_end(members), numbers))
        bundled = {number for _, _, numbers in bundles for number in numbers}
        return bundles, [each for number, each in enumerate(columns) if number not in bundled]

    def _end_to_end(self, arrays: list[Array]) -> tuple[Any, ...]:
        """Like arrays, described as the one that they make up in the body."""
        place, dtype, shape, writable = self._array(arrays[0], in_body=True)
        each = arrays[0].nbytes
        self._small += [(place + i * each, array) for i, array in enumerate(arrays) if i]
        self._size = aligned(place + len(arrays) * each)
        return place, dtype, (len(arrays), *shape), writable

    def _column(self, column: Column) -> tuple[int, Any]:
        if isinstance(column, list):
            column = _stacked_if_small(column)
        if not isinstance(column, list) and _is_plain(column) and column[:1].nbytes < LARGE:
            return STACKED, self._array(column, in_body=True)
        items = list(column)
        if _native.all_alike(items) and items[0].nbytes >= LARGE:
            first = self._array(items[0])
            self._large += items[1:]
            self._large_bytes += items[0].nbytes * (len(items) - 1)
            return LARGE_ALIKE, first
        if set(map(type, items)) <= _IMMUTABLE:
            return VALUES, self._bytes(pickle.dumps(items, 5))
        if all(map(_is_plain, items)):
            return ARRAYS, [self._array(item) for item in items]
        if all(map(tensors.is_plain, items)) and len({item.dtype for item in items}) == 1:
            arrays = self._column(list(map(tensors.as_array, items)))
            return TENSORS, (tensors.dtype_name(items[0].dtype), *arrays)
        return OBJECTS, self._objects(items)

    def _objects(self, items: list[Any]) -> tuple[Any, list[Any]]:
        """A pickle each, so that no two elements come out sharing anything."""
        stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        pickler = _ObjectPickler(stream, 5, buffer_callback=lambda b: _in_band(b, buffers))
        for item in items:
            pickler.dump(item)
            pickler.clear_memo()
        arrays = [self._array(np.frombuffer(buffer.raw(), BYTE)) for buffer in buffers]
        return self._bytes(stream.getbuffer()), arrays

    def _bytes(self, data: Any) -> tuple[Any, ...]:
        return self._array(np.frombuffer(data, BYTE), in_body=True)

    def _array(self, array: Array, *, in_body: bool = False) -> tuple[Any, ...]:
        """An array's place is its offset in the body, or the complement of its slot's number."""
        dtype = array.dtype
        if array.nbytes >= LARGE and not in_body:
            place = ~len(self._large)
            self._large.append(array)
            self._large_bytes += array.nbytes
        else:
            place, self._size = self._size, aligned(self._size + array.nbytes)
            self._small.append((place, array))
        name = dtype.str if dtype.isbuiltin == 1 and dtype.char not in "qQ" else dtype
        return place, name, array.shape, array.flags.writeable or self._borrowed


def _as_records(rows: list[Any]) -> tuple[tuple[str, ...], list[tuple[Any, ...]]] | None:
    """The names, and each row's values, if the rows are like wide dicts of Python's own values.

    Sent by column, each row's values would lie far apart in the consumer's memory, and making the
    row would be mostly cache misses.
    """
    if type(rows[0]) is not dict or len(rows[0]) < MANY_COLUMNS:
        return None
    names, records = tuple(rows[0]), []
    if set(map(type, names)) != {str}:
        return None
    for row in rows:
        if type(row) is not dict or tuple(row) != names:
            return None
        records.append(tuple(row.values()))
        if not _IMMUTABLE.issuperset(map(type, records[-1])):
            return None
    return names, records


def _transposed(rows: list[Any]) -> tuple[trees.Structure, list[Any]]:
    try:
        return trees.transpose(rows, trees.open_plain_container) or (None, [rows])
    except DataError:  # too deep to be a tree, but pickle may know what to do
        return None, [rows]


def _stacked_if_small(items: list[Any]) -> Column:
    """One array whose rows are exactly the items, if there is such a one; else the items."""
    first = items[0]
    if isinstance(first, np.generic) or (_is_plain(first) and first.ndim and first.nbytes < LARGE):
        stacked = stack_alike(items)
        if stacked is not None:
            stacked.flags.writeable = isinstance(first, np.generic) or first.flags.writeable
            return stacked
    return items


def _stacked_with_text(items: list[Any]) -> Column:
    """As `_stacked_if_small`, and for the arrays of objects that batches of text are."""
    first = items[0]
    if type(first) is np.ndarray and first.dtype.kind == "O" and first.ndim:
        kinds = {type(item) is np.ndarray and (item.dtype, item.shape) for item in items}
        return np.stack(items) if len(kinds) == 1 else items
    return _stacked_if_small(items)


def _in_band(buffer: pickle.PickleBuffer, buffers: list[pickle.PickleBuffer]) -> bool:
    small = buffer.raw().nbytes < LARGE
    if not small:
        buffers.append(buffer)
    return small


class _ObjectPickler(ReturningPickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:  # pickle would keep it read-only
            return (value if value.flags.writeable else value.copy()).__reduce_ex__(5)
        if tensors.is_plain(value):
            return tensors.reduced(value)
        if isinstance(value, FileView) and value.file.is_inherited:
            return value.by_reference(value.file.token)
        if type(value) is MemberShare:
            return _PickledShare.of(value).__reduce__()
        return super().reducer_override(value)


class _PickledShare(MemberShare):
    """The coordinator passes it on unopened, and so imports nothing that the members need."""

    def __init__(self, length: int, data: bytes, buffers: list[Array]) -> None:
        super().__init__(length, None)
        self._data = data
        self._buffers = buffers

    @classmethod
    def of(cls, share: MemberShare) -> _PickledShare:
        parts = list(map(_quick_to_pickle, share.blocks() or ()))
        stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        try:
            _ObjectPickler(stream, 5, buffer_callback=lambda b: _in_band(b, buffers)).dump(parts)
        except Exception:
            return cls(share.length, b"", [])
        return cls(share.length, stream.getvalue(), [np.frombuffer(b.raw(), BYTE) for b in buffers])

    def blocks(self) -> list[Block] | None:
        try:
            parts = pickle.loads(self._data, buffers=self._buffers)
        except Exception:
            return None
        return [unpack_failure(part) if isinstance(part, PackedBlock) else part for part in parts]

    def __reduce__(self) -> tuple[Any, ...]:
        return _PickledShare, (self.length, self._data, self._buffers)


def _quick_to_pickle(block: Block) -> Block | PackedBlock:
    if isinstance(block, Failure):
        return pack_failure(block)
    if isinstance(block, Columns):
        return block
    structure, columns = _transposed(block.rows())
    return Columns(structure, list(map(_stacked_if_small, columns)), block.keys)


def _dumps(layout: Any) -> bytes:
    try:
        return pickle.dumps(layout, 5)
    except Exception:  # the structure names a class that cannot be imported
        stream = io.BytesIO()
        ReturningPickler(stream, 5).dump(layout)
        return stream.getvalue()


def _first_refusal(block: Block) -> CannotTravel:
    for index, row in enumerate(block.rows()):
        try:
            _ObjectPickler(io.BytesIO(), 5).dump(row)
        except Exception as error:
            return CannotTravel(index, f"{error} (in {type_name(row)})")
    return CannotTravel(0, "it failed only when pickled with others")
