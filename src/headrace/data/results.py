"""Takes a value from the user's code as it is now, so that no later edit reaches the other side.

Data that something else can still reach is copied. Things with a life of their own are not: an
environment, a model, a dataset, an open file, a random generator. `native/engine/results.h` deals
with containers and arrays, and asks this module about the rest.
"""

import copy
import enum
import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from headrace.data import tensors
from headrace.support import _native
from headrace.support.modules import is_installed

MOST_KINDS = 4096

# Objects that are nested deeper than this are references to something larger, such as a parent.
MOST_LEVELS = 3

_LIFE_OF_ITS_OWN = "__call__", "__next__", "__iter__", "__getitem__", "__del__", "close"

_Detach = Callable[[Any, bool, int], Any]


def detach(values: list[Any], inputs: Sequence[Any] = ()) -> list[Any]:
    """Replaces the values in place. Views of the arrays `inputs` stay as they are."""
    _native.detach(values, inputs, detached_object)
    return values


def detached_object(value: Any, alone: bool, level: int = 0) -> Any:
    """`alone` is whether nothing else refers to it."""
    how = _how_to_detach(cast(Hashable, type(value)))
    return value if how is None or level >= MOST_LEVELS else how(value, alone, level)


@functools.lru_cache(MOST_KINDS)
def _how_to_detach(kind: type) -> _Detach | None:
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _tensor
    if issubclass(kind, np.memmap):
        return _mapped_array
    if issubclass(kind, type | enum.Enum) or kind.__module__.startswith("headrace."):
        return None
    if issubclass(kind, tuple):
        return _named_tuple if hasattr(kind, "_fields") else None
    if hasattr(kind, "__dataclass_fields__") or kind is SimpleNamespace:
        return None if any(map(_defines(kind), ("__del__", "close"))) else _record
    if issubclass(kind, dict | list) or any(map(_defines(kind), ("copy", "__copy__"))):
        return None if hasattr(kind, "__next__") else _copyable
    is_users = all(not is_installed(sys.modules.get(base.__module__)) for base in kind.__mro__[:-1])
    return _record if is_users and not any(map(_defines(kind), _LIFE_OF_ITS_OWN)) else None


def _defines(kind: type) -> Callable[[str], bool]:
    """Unlike `hasattr`, it leaves out the metaclass, which makes every class callable."""
    return lambda name: any(name in vars(base) for base in kind.__mro__)


def _within(values: list[Any], level: int) -> list[Any]:
    _native.detach(values, (), functools.partial(detached_object, level=level + 1))
    return values


def _named_tuple(value: Any, alone: bool, level: int) -> Any:
    return tuple.__new__(type(value), _within(list(value), level))


def _record(value: Any, alone: bool, level: int) -> Any:
    if not alone:
        try:
            value = copy.copy(value)
        except Exception:  # It says that it is no plain data.
            return value
    if (attributes := getattr(value, "__dict__", None)) is not None:
        names, parts = list(attributes), list(attributes.values())
        attributes.clear()  # so that a part which only this object has is seen to be alone
        try:
            _within(parts, level)
        finally:
            attributes.update(zip(names, parts, strict=True))
    for name in getattr(type(value), "__slots__", ()):
        if not name.startswith("__") and hasattr(value, name):
            object.__setattr__(value, name, *_within([getattr(value, name)], level))
    return value


def _copyable(value: Any, alone: bool, level: int) -> Any:
    """Such as an image, a data frame, a set or a tokeniser's output."""
    if alone and isinstance(value, dict):
        names = list(dict.keys(value))
        dict.update(value, zip(names, _within(list(dict.values(value)), level), strict=True))
    # Pillow marks an image that lies in another's buffer, and NumPy gives such an array a base.
    is_view = isinstance(value, np.ndarray) and value.base is not None
    if alone and not (is_view or getattr(value, "__dict__", {}).get("_readonly")):
        return value
    try:
        return copy.deepcopy(value)
    except Exception:  # It is a handle, such as a group in an HDF5 file.
        return value


def _mapped_array(value: Any, alone: bool, level: int) -> Any:
    """It may be larger than memory, so it refuses edits in place of being copied."""
    if value.flags.writeable and not (alone and value.flags.owndata):
        value = value.view()
        value.flags.writeable = False
    return value


def _tensor(value: Any, alone: bool, level: int) -> Any:
    if value.requires_grad or not value.is_cpu or value.layout is not sys.modules["torch"].strided:
        return value
    return value if alone and tensors.owns_its_memory(value) else value.clone()
