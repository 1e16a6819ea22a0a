"""How much memory the values of other libraries keep alive. Nothing here imports a library.

The engine's `size_of` asks `measure_for` once about each class that it does not know.
"""

import functools
import sys
from collections.abc import Callable
from types import MethodDescriptorType
from typing import Any

import numpy as np

Measure = Callable[[Any], int]


def measure_for(cls: type) -> tuple[Measure | None, bool]:
    """What gives the bytes of an instance, and whether the objects it refers to come on top."""
    if cls is np.ndarray:
        return text_bytes, False
    if issubclass(cls, loaded_class("torch", "Tensor")):
        return _tensor_bytes, False
    if issubclass(cls, loaded_class("PIL.Image", "Image")):
        return image_bytes, False
    if is_arrow(cls):
        return cls.get_total_buffer_size, False  # type: ignore[attr-defined]
    # The `nbytes` of pandas leaves out what its columns refer to or are views of.
    if hasattr(cls, "nbytes") and not cls.__module__.startswith("pandas"):
        return (lambda value: int(value.nbytes)), False
    sizeof: Any = cls.__sizeof__
    is_native = isinstance(sizeof, MethodDescriptorType) and sizeof is not object.__sizeof__
    return sizeof if is_native else None, True


def loaded_class(module: str, name: str) -> Any:
    """A class to give `isinstance`. If its module is not loaded, nothing is an instance."""
    return getattr(sys.modules.get(module), name, ())


def is_arrow(cls: type) -> bool:
    return hasattr(cls, "get_total_buffer_size")


def image_bytes(image: Any) -> int:
    """The size of a decoded Pillow image, in which a pixel of several bands takes four bytes."""
    pixel = 1 if image.mode in ("1", "L", "P") else 2 if image.mode.startswith("I;16") else 4
    return int(pixel * image.width * image.height)


def text_bytes(array: Any) -> int:
    """About what the strings in an array of `StringDType` take outside it."""
    return sum(len(text) for text in array.flat if isinstance(text, str))


def _tensor_bytes(tensor: Any) -> int:
    if tensor.layout is not sys.modules["torch"].strided:
        return int(tensor._nnz() * (tensor.element_size() + 8 * tensor.ndim))
    if tensor._base is not None and _holders_of_base(tensor) == _holders_of_a_dropped_base():
        return int(max(tensor.nbytes, tensor.untyped_storage().nbytes()))
    return int(tensor.nbytes)


def _holders_of_base(view: Any) -> int:
    return sys.getrefcount(view._base)


@functools.cache
def _holders_of_a_dropped_base() -> int:
    """The count where only views keep their base alive, which differs among torch's versions."""
    torch = sys.modules["torch"]
    with torch.inference_mode(False):
        return _holders_of_base(torch.empty(2, device="cpu")[:1])
