"""The functions that records call while a worker unpickles them."""

import importlib
import marshal
import operator
from collections.abc import Callable
from contextvars import ContextVar
from types import CellType, FunctionType
from typing import Any, Protocol, cast

import numpy as np

from headrace.executors.program.manifest import Key
from headrace.executors.program.objects.shared_list import SharedList
from headrace.support.system.memory_file import MemoryFile

Reduced = tuple[Any, ...]
"""What `__reduce__` returns: a function, its arguments, and up to four parts that fill it."""


class RecordSource(Protocol):
    """What records are read from."""

    def value(self, key: Key) -> Any: ...
    def blob(self, key: Key) -> np.ndarray[Any, Any]: ...
    def file(self, token: bytes) -> MemoryFile: ...
    def cell(self, key: Key) -> CellType: ...
    def globals_of(self, module: str, *, imported: bool) -> dict[str, Any]: ...
    def provide(self, variables: dict[str, Any], module: str, names: tuple[str, ...]) -> None: ...


source: RecordSource = cast(RecordSource, None)
"""A process is a worker of one loader only."""


def value(key: Key) -> Any:
    return source.value(key)


def file(token: bytes) -> MemoryFile:
    return source.file(token)


def by_name(module: str, name: str = "") -> Any:
    found = importlib.import_module(module)
    return operator.attrgetter(name)(found) if name else found


def array(key: Key, dtype: Any, shape: tuple[int, ...], order: Any, writable: bool) -> Any:
    made = np.ndarray(shape, dtype, source.blob(key), order=order)
    made.flags.writeable = writable and made.flags.writeable
    return made


def same(given: Any) -> Any:
    return given


def shared_list(data: Key, ends: Key | None, dtype: str) -> SharedList:
    offsets = None if ends is None else source.blob(ends).view(np.int64)
    return SharedList(source.blob(data).view(dtype), offsets)


def function(code: bytes, module: str, imported: bool, cells: tuple[Key, ...]) -> FunctionType:
    variables = source.globals_of(module, imported=imported)
    return FunctionType(marshal.loads(code), variables, closure=tuple(map(source.cell, cells)))


def fill_function(made: FunctionType, state: tuple[Any, ...]) -> None:
    attributes, contents, module, names = state
    for name, each in attributes.items():
        setattr(made, name, each)
    for number, each in contents.items():
        (made.__closure__ or ())[number].cell_contents = each
    source.provide(made.__globals__, module, names)


def fill_enum(made: Any, state: tuple[Any, ...]) -> None:
    fill_class, of_class, of_members = state
    fill_class(made, of_class)
    for name, attributes in of_members.items():
        vars(made[name]).update(attributes)


def fill_dispatcher(made: Any, registry: dict[type, Callable[..., Any]]) -> None:
    for kind, implementation in registry.items():
        made.register(kind, implementation)


def context_variable(name: str, current: Any) -> ContextVar[Any]:
    """As its default, the value holds on every thread."""
    return ContextVar(name, default=current)


def set_state(made: Any, state: Any) -> None:
    getattr(type(made), "__setstate__", fill_attributes)(made, state)


def fill_attributes(made: Any, state: Any) -> None:
    """As pickle would, but with no look for `__setstate__`, which a `__getattr__` may answer."""
    attributes, slots = state if type(state) is tuple else (state, {})
    if attributes:
        object.__getattribute__(made, "__dict__").update(attributes)
    for name, each in slots.items():
        object.__setattr__(made, name, each)
