"""A digest of a dataset, by which persistent workers are found to have an old copy of it."""

import os
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from headrace.data import tensors
from headrace.support import _native
from headrace.support.system.file_version import mapped_at

LONG_CONTAINER = 1000
"""From this length on, a container goes to the native digest with no look from Python."""

_VALUES = type(None), bool, int, float, str, bytes
# What workers share with the trainer, or what changes with no meaning for the data.
_NOT_COPIED = "multiprocessing", "logging", "threading", "headrace"


def digest_of(*values: Any) -> int | None:
    """A number that changes when any of `values` does, or None if that cannot be told."""
    stand_ins = _StandIns()
    try:
        return _native.digest(stand_ins.of(values), stand_ins.of)
    except (ValueError, RecursionError):  # Something is nested very deeply.
        return None


class _StandIns:
    """Turns values into the built-in kinds that the native digest reads."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}

    def of(self, value: Any) -> Any:
        kind = type(value)
        if kind in _VALUES:
            return value
        if id(value) in self._seen:
            return None
        self._seen[id(value)] = value
        if kind in (list, tuple, dict) and len(value) >= LONG_CONTAINER:
            return value
        if issubclass(kind, np.ndarray):
            is_fixed = not value.flags.writeable or mapped_at(value)
            return id(value) if is_fixed else np.asarray(value)
        if issubclass(kind, torch.Tensor):
            is_copied = tensors.is_plain(plain := value.detach()) and not value.is_shared()
            return tensors.as_array(plain) if is_copied else id(value)
        if issubclass(kind, os.PathLike):
            return os.fspath(value)
        return [self.of(part) for part in _parts_of(value)]


def _parts_of(value: Any) -> list[Any]:
    kind = type(value)
    if kind is MethodType:
        return [value.__self__, id(value.__func__)]
    is_code = issubclass(kind, type | FunctionType | ModuleType)
    if is_code or str(kind.__module__).partition(".")[0] in _NOT_COPIED:
        return [id(value)]
    if issubclass(kind, dict):
        return [*dict.keys(value), *dict.values(value)]
    if issubclass(kind, list | tuple | set | frozenset):
        return list(value)
    slots = (name for base in kind.__mro__ for name in vars(base).get("__slots__", ()))
    parts = [getattr(value, name, None) for name in slots if not name.startswith("__")]
    if kind.__dictoffset__:
        parts.append(object.__getattribute__(value, "__dict__"))
    return parts or [id(value)]
