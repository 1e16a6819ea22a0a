"""Tells which members of a module or class are data, and which a worker's import makes anyway."""

import functools
from types import FunctionType
from typing import Any

from headrace.executors.program.bytecode import names
from headrace.executors.program.bytecode.names import is_class
from headrace.executors.program.manifest import Slot
from headrace.support.modules import SCRIPT


def is_special(name: str) -> bool:
    return (name.startswith("__") and name.endswith("__")) or name == "_abc_impl"


def is_descriptor(value: Any) -> bool:
    """A `partial` has `__get__` from Python 3.13 on, but its arguments are values as before."""
    return hasattr(type(value), "__get__") and not issubclass(type(value), functools.partial)


def is_made_by_import(value: Any, slot: Slot) -> bool:
    """Annotations are taken to be, and so is code under its own name, unless it is the script's."""
    if type(value) is FunctionType and names.module_of(value) is None:
        return is_generated(value)
    if type(value) is FunctionType and "<locals>" in value.__qualname__ and not slot[0]:
        return False  # Its closure may have changed.
    if is_class(value) or is_descriptor(value):
        owner, name = slot
        return bool(owner) or getattr(value, "__name__", name) == name
    return type(value).__module__ in ("typing", "__future__")


def is_defined_there(value: Any, module: str, slot: Slot) -> bool:
    if not (type(value) is FunctionType or is_class(value)) or value.__module__ != module:
        return False
    return bool(value.__qualname__ == ".".join(filter(None, slot)))


def is_generated(method: Any) -> bool:
    """Whether a library has compiled it from text, as for a dataclass or a named tuple."""
    function = getattr(method, "__func__", method)
    return (
        type(function) is FunctionType
        and function.__code__.co_filename == "<string>"
        and function.__globals__.get("__name__") != SCRIPT
    )
