"""Unpacks a block that was laid out as `format.py` describes."""

import io
import pickle
from typing import Any

import numpy as np

from headrace.data import tensors
from headrace.data.blocks import Column, Columns
from headrace.executors.packing.format import (
    ARRAYS,
    BYTE,
    LARGE_ALIKE,
    RECORDS,
    STACKED,
    STACKED_BUNDLE,
    TENSORS,
    VALUES,
    Array,
    Bundle,
    Slots,
)
from headrace.protocol.packed_blocks import PackedBlock
from headrace.support.errors import PipelineError


class BlockReader:
    def __init__(self, memory: Slots, packed: PackedBlock, *, for_consumer: bool) -> None:
        body, size, self._layout_size, self._addresses = packed.contents
        self._memory = memory
        self._for_consumer = for_consumer
        self._length = packed.length
        if isinstance(body, int):
            [self._body] = memory.adopt([body], BYTE, (size,))
        else:
            self._body = np.frombuffer(bytearray(body), BYTE)

    def block(self) -> Columns:
        try:
            structure, described, bundles, keys = pickle.loads(
                self._body[-self._layout_size :].data
            )
            columns = [self._column(form, details) for form, details in described]
            if bundles:
                columns = self._with_bundles(columns, bundles)
        except Exception as error:
            raise PipelineError(
                f"An element from a worker could not be unpickled: {error}. Give plain data such "
                'as arrays, numbers, text and containers of them, or use prefetch(mode="thread").'
            ) from error
        keys = self._array(keys).copy()
        return Columns(structure, columns, keys, borrowed=self._for_consumer)

    def _with_bundles(self, alone: list[Column], bundles: list[Bundle]) -> list[Column]:
        by_number: dict[int, Column] = {}
        for form, details, numbers in bundles:
            array = self._array(details)
            members = array if form == STACKED_BUNDLE else pickle.loads(array.data)
            by_number.update(zip(numbers, members, strict=True))
        others, count = iter(alone), len(by_number) + len(alone)
        return [by_number[i] if i in by_number else next(others) for i in range(count)]

    def _column(self, form: int, details: Any) -> Column:
        if form == STACKED:
            return self._array(details)
        if form == LARGE_ALIKE:
            return self._large(details, self._length)
        if form == ARRAYS:
            return [self._array(each, own=True) for each in details]
        if form == TENSORS:
            dtype, form, details = details
            column = self._column(form, details)
            own = [row.copy() for row in column] if form == STACKED else column
            return [tensors.from_array(array, dtype) for array in own]
        if form == RECORDS:
            names, records = pickle.loads(self._array(details).data)
            return [dict(zip(names, record, strict=True)) for record in records]
        if form == VALUES:
            values: list[Any] = pickle.loads(self._array(details).data)
            return values
        pickles, arrays = details
        data = self._array(pickles)
        stream, buffers = io.BytesIO(data.data), iter([self._array(each) for each in arrays])
        items = []
        while stream.tell() < len(data):
            items.append(pickle.load(stream, buffers=buffers))
        return items

    def _array(self, description: tuple[Any, ...], *, own: bool = False) -> Array:
        place, dtype, shape, writable = description
        if place < 0:
            return self._large(description, 1)[0]
        array: Array = np.ndarray(shape, dtype, self._body, place)
        array = array.copy() if own else array
        if not (writable or self._for_consumer):
            array.flags.writeable = False
        return array

    def _large(self, description: tuple[Any, ...], count: int) -> list[Array]:
        place, dtype, shape, writable = description
        addresses = self._addresses[~place : ~place + count]
        arrays = self._memory.adopt(addresses, np.dtype(dtype), shape)
        for array in () if writable or self._for_consumer else arrays:
            array.flags.writeable = False
        return arrays
