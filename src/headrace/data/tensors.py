"""Torch tensors as NumPy arrays over the same memory, and back.

A dtype that NumPy lacks, such as bfloat16, is viewed as integers of its size. Torch is imported
only to rebuild a tensor that another process has sent.
"""

import importlib
import sys
import weakref
from typing import Any

from headrace.data.keys import Array

_origins: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
"""The arrays under large tensors, by address. The array itself may be sent with no copy, which a
view through the tensor never is."""

_SMALLEST_ORIGIN = 1 << 15
_TENSOR_AND_STORAGE = 2  # The object by which we ask counts as a user too.

_NUMPY_HAS = frozenset(
    ["bool", "float16", "float32", "float64", "complex64", "complex128"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_plain(value: Any) -> bool:
    """Whether this is a tensor of which dtype, shape and bytes say all."""
    return (
        type(value) is getattr(sys.modules.get("torch"), "Tensor", None)
        and value.is_cpu
        and value.layout is sys.modules["torch"].strided
        and not (value.requires_grad or value.is_quantized or value.is_nested or value.__dict__)
    )


def owns_its_memory(tensor: Any) -> bool:
    """Whether no other tensor, and no array of the user's, lies in the same memory."""
    count_users = getattr(sys.modules["torch"]._C, "_storage_Use_Count", None)
    if count_users is None:  # Old builds for the CPU cannot tell, so their tensors are copied.
        return False
    storage = tensor.untyped_storage()
    is_only_user = count_users(storage._cdata) <= _TENSOR_AND_STORAGE
    return bool(is_only_user and (storage.resizable() or tensor.data_ptr() in _origins))


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def numpy_has(dtype: Any) -> bool:
    return dtype_name(dtype) in _NUMPY_HAS


def as_array(tensor: Any) -> Array:
    if not numpy_has(tensor.dtype):
        tensor = tensor.view(getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}"))
    array: Array = tensor.numpy(force=tensor.is_conj() or tensor.is_neg())
    if array.nbytes >= _SMALLEST_ORIGIN:
        origin = _origins.get(tensor.data_ptr())
        if origin is not None and origin.__array_interface__ == array.__array_interface__:
            return origin
    return array


def from_array(array: Array, dtype: str) -> Any:
    """The inverse of `as_array`, given the tensor's `dtype_name`."""
    torch = importlib.import_module("torch")
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    if array.nbytes >= _SMALLEST_ORIGIN and array.flags.writeable:
        _origins[tensor.data_ptr()] = array
    return tensor if dtype in _NUMPY_HAS else tensor.view(getattr(torch, dtype))


def reduced(tensor: Any) -> tuple[Any, ...]:
    """Reduces a tensor for a pickler. Torch would pickle all the memory that it is a view of."""
    return from_array, (as_array(tensor), dtype_name(tensor.dtype))
