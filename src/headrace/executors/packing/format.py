"""How a block is laid out in a packed block, on which the writer and the reader agree.

A block is packed by column. Each large array has a slot of its own, so that keeping one never keeps
another, and is not copied at all if it was made in a slot and nothing else refers to it. All the
rest is the block's body: stacked small arrays, and pickles for what is no array. The consumer gets
small arrays as copies, which frees the body at once.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from headrace.data.blocks import Failure
from headrace.executors.packing import exceptions
from headrace.protocol.packed_blocks import FAILURE, PackedBlock
from headrace.support import _native

Array = np.ndarray[Any, Any]

LARGE = _native.LARGE_ARRAY_BYTES
LARGEST_BODY_IN_MESSAGE = 4096

BYTE = np.dtype(np.uint8)

# The forms of a column.
STACKED, LARGE_ALIKE, ARRAYS, VALUES, OBJECTS, TENSORS, RECORDS = range(7)

# The forms of several columns that travel as one.
STACKED_BUNDLE, VALUES_BUNDLE = range(7, 9)


# A packed block's contents: its body or the body's address, the body's size, the size of the
# layout at its end, and the addresses of the large arrays.
Contents = tuple[bytes | int, int, int, list[int]]

# A form, its details, and the numbers of the columns that it holds.
Bundle = tuple[int, Any, list[int]]


class Slots(Protocol):
    """Where a packed block's arrays are kept: what packing needs of `_native.Memory`."""

    def empty(self, size: int, /) -> Array: ...
    def share(self, arrays: list[Array], /) -> list[int]: ...
    def adopt(
        self, addresses: list[int], dtype: np.dtype[Any], shape: Sequence[int], /
    ) -> list[Array]: ...
    def release(self, address: int, /) -> None: ...


def pack_failure(block: Failure) -> PackedBlock:
    return PackedBlock(
        1, 0, FAILURE, (int(block.keys[0]), exceptions.pack(block.error, block.kind))
    )


def unpack_failure(packed: PackedBlock) -> Failure:
    key, packed = packed.contents
    error, kind = exceptions.unpack(packed)
    return Failure(error, np.array([key], np.uint64), kind)
