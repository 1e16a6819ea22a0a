"""Lays a batch out so that its large tensors reach the trainer with no copy."""

import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate

from headrace.data import tensors
from headrace.support import _native

Array = np.ndarray[Any, Any]


def stack_in_our_memory() -> None:
    """In a worker, torch would stack each batch into a new file in /dev/shm, which is slow."""
    if collate.default_collate_fn_map.get(torch.Tensor) is collate.collate_tensor_fn:
        collate.default_collate_fn_map[torch.Tensor] = _stacked


def _stacked(batch: Any, *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    if not all(tensors.is_plain(each) and each.dtype == first.dtype for each in batch):
        return collate.collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
    if len(batch) * first.nbytes < _native.LARGE_ARRAY_BYTES:
        return torch.stack(batch, 0)
    # NumPy allocates in the loader's shared memory, once an array of this size has been sent.
    dtype = tensors.as_array(first.new_empty(0)).dtype
    memory = np.empty((len(batch), *first.shape), dtype)
    return torch.stack(batch, 0, out=tensors.from_array(memory, tensors.dtype_name(first.dtype)))


def pack(value: Any) -> tuple[bytes, list[Array]]:
    """The pickle of `value`, and the large arrays that were left out of it."""
    pickler = _BatchPickler(stream := io.BytesIO(), 5)
    pickler.arrays = []
    pickler.dump(value)
    return stream.getvalue(), pickler.arrays


def unpack(data: bytes, *arrays: Array) -> Any:
    unpickler = _BatchUnpickler(io.BytesIO(data))
    unpickler.arrays = arrays
    return unpickler.load()


class _BatchPickler(ForkingPickler):
    """All else goes as in torch, which has taught its base class to send any tensor."""

    arrays: list[Array]

    def reducer_override(self, value: Any) -> Any:
        if tensors.is_plain(value):
            # In the order of its memory, so that channels-last stays so.
            order = sorted(range(value.ndim), key=lambda axis: -value.stride(axis))
            if value.is_contiguous() or not value.permute(order).is_contiguous():
                return tensors.reduced(value)
            return torch.permute, (value.permute(order), np.argsort(order).tolist())
        if type(value) is not np.ndarray:
            return NotImplemented
        if value.flags.f_contiguous and not value.flags.c_contiguous:
            return np.transpose, (value.T,)
        if value.nbytes >= _native.LARGE_ARRAY_BYTES and _native.is_plain_array(value):
            self.arrays.append(value)
            return _array_beside, (len(self.arrays) - 1,)
        return (value if value.flags.writeable else value.copy()).__reduce_ex__(5)


def _array_beside(number: int) -> Array:
    """Only its name is used, which the unpickler takes for a look-up among its arrays."""
    raise pickle.UnpicklingError(f"array {number} of a batch was not sent with it")


class _BatchUnpickler(pickle.Unpickler):
    arrays: tuple[Array, ...]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.arrays.__getitem__ if found is _array_beside else found
