"""Takes objects apart as pickle's `__reduce__` does, and tells which are the user's."""

import contextlib
import enum
import functools
import io
import marshal
import pickle
import sys
import threading
import weakref
from contextvars import ContextVar
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

from headrace.data import tensors
from headrace.executors.program.bytecode import names
from headrace.executors.program.bytecode.names import is_class
from headrace.executors.program.objects import (
    finalizers,
    generators,
    handles,
    own_pickling,
    rebuilding,
    thread_locals,
)
from headrace.executors.program.objects.rebuilding import Reduced
from headrace.support.system.file_views import FileView

_PICKLE_METHODS = "__reduce__", "__reduce_ex__", "__getstate__"
CONSTANTS = frozenset({type(None), bool, int, float, complex, str, bytes})


cloudpickler = cloudpickle.Pickler(io.BytesIO(), 5)


def is_constant(value: Any) -> bool:
    kind = type(value)
    return kind in CONSTANTS or (kind is tuple and all(map(is_constant, value)))


def is_namespace(kind: type) -> bool:
    """Whether it is one of the standard library's plain holders of attributes."""
    return kind in (SimpleNamespace, getattr(sys.modules.get("argparse"), "Namespace", None))


def is_engine(kind: type) -> bool:
    """Whether it is one of Headrace's own classes."""
    return str(kind.__module__).partition(".")[0] == "headrace"


def is_own(definition: Any) -> bool:
    """Whether a function or class is the user's: from a script, or a module that is no library."""
    if type(definition) is FunctionType:
        module = names.module_of(definition)
        is_made_up = module is None and definition.__code__.co_filename == "<string>"
        home = names.importable(definition.__module__) if is_made_up else module
    else:
        home = names.importable(getattr(definition, "__module__", None))
    return home is None or not names.is_library(home)


def closure_of(function: FunctionType) -> dict[int, Any]:
    """The contents of its cells, by number, but for those that have no value yet."""
    contents = {}
    for number, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):
            contents[number] = cell.cell_contents
    return contents


@functools.lru_cache(names.MOST_REMEMBERED)
def marshalled(code: CodeType, file: str) -> bytes:
    """Once, since the bytes depend on reference counts. Equal code may be from another `file`."""
    return marshal.dumps(code)


def reduce_object(value: Any) -> Reduced | str:
    """Reduces anything but a function, a class and the built-in containers."""
    kind = type(value)
    if names.is_module(value):
        return _reduce_module(value)
    if kind is ContextVar and (current := value.get(value)) is not value:
        return rebuilding.context_variable, (value.name, current)
    if kind is weakref.WeakValueDictionary:  # In a worker, nothing else would hold the values.
        return dict, (), None, None, iter(list(value.items()))
    if kind is threading.local or (thread_locals.is_plain_subclass(kind) and is_own(kind)):
        return thread_locals.reduce_local(value)
    if tensors.is_plain(value):
        return tensors.reduced(value)
    if isinstance(value, FileView):
        return value.by_reference(value.file)
    if generators.is_generator(value):
        for home, generator in generators.global_generators().items():
            if value is generator:  # as through `from random import choice`
                return rebuilding.by_name, home
    if kind is MethodType and _is_found_on_its_class(value):
        return getattr, (value.__self__, value.__name__)
    if kind is functools.cached_property:  # which holds a lock
        return kind, (value.func,), {"attrname": value.attrname}
    if kind is CodeType:
        return marshal.loads, (marshalled(value, value.co_filename),)
    try:
        return handles.reduce_handle(value) or _as_pickle_would(value)
    except Exception:
        if (found := _home_in_library(value)) is None:
            raise
        return rebuilding.by_name, found


def _is_found_on_its_class(method: Any) -> bool:
    cls = method.__self__ if is_class(method.__self__) else type(method.__self__)
    found = getattr(cls, getattr(method, "__name__", ""), None)
    return names.is_found_by_name(cls) and getattr(found, "__func__", found) is method.__func__


def _reduce_module(module: ModuleType) -> Reduced:
    variables = names.variables_of(module)
    name = variables.get("__name__")
    if names.importable(name) is not None:
        return rebuilding.by_name, (name,)
    # It was made at run time, as a config that is loaded by its path is.
    state = {name: each for name, each in variables.items() if not name.startswith("__")}
    return ModuleType, (str(name),), state


def _as_pickle_would(value: Any) -> Reduced | str:
    kind = type(value)
    reducer = cloudpickler.dispatch_table.get(kind)
    reduced: Reduced | str = reducer(value) if reducer else value.__reduce_ex__(5)
    if isinstance(reduced, str):
        return reduced
    if finalizers.has_finalizer(kind):
        reduced = finalizers.make_copy, reduced[:2], *reduced[2:]
    if len(reduced) > 5:  # It has its own function that sets the state.
        return reduced
    state, *items = [*reduced[2:], None, None, None][:3]
    if settings := _settings_beside(value, state):
        return *reduced[:2], (state, settings), *items, own_pickling.fill
    if hasattr(kind, "__getattr__") and not hasattr(kind, "__setstate__"):
        return *reduced, *[None] * (5 - len(reduced)), rebuilding.fill_attributes
    return reduced


def _settings_beside(value: Any, state: Any) -> dict[str, Any]:
    """The attributes that its own way of pickling would lose."""
    kind = type(value)
    if type(state) is dict and "_ezpickle_args" in state:
        # Gymnasium would only construct the environment again, and lose a level set later.
        return {n: v for n, v in vars(value).items() if n[0] != "_" and is_constant(v)}
    if not kind.__dictoffset__ or issubclass(kind, enum.Enum):
        return {}
    methods = (getattr(kind, name) for name in _PICKLE_METHODS)
    has_own = any(type(each) is FunctionType and is_own(each) for each in methods)
    return own_pickling.overlooked(value, state) if has_own else {}


def contents_of(value: Any) -> Any:
    """All that a pickle of `value` would hold, in a form that the native digest can read."""
    kind = type(value)
    if kind is set or kind is frozenset:
        return list(value)
    if issubclass(kind, PurePath):
        return str(value)
    if kind is pickle.PickleBuffer:
        return np.frombuffer(value.raw(), np.uint8)
    if kind is np.memmap:
        return handles.reduce_mapped(value) or np.asarray(value)
    reduced = reduce_object(value)
    if isinstance(reduced, str):
        return reduced
    return vars(value) if is_only_attributes(value, reduced) else with_lists(reduced)


def is_only_attributes(value: Any, reduced: Reduced | str) -> bool:
    """Whether pickle takes it, and so any object of its class, for its `__dict__` and no more."""
    kind = type(value)
    return (
        len(reduced) == 5
        and reduced[2] is getattr(value, "__dict__", ())
        and len(reduced[1]) == 1
        and reduced[3:] == (None, None)
        and not vars(kind).get("__slotnames__")
        and all(getattr(kind, name) is getattr(object, name) for name in _PICKLE_METHODS)
    )


def _home_in_library(value: Any) -> tuple[str, str] | None:
    """Where a library keeps its one such object, as absl does its flags. A worker has its own."""
    package = str(type(value).__module__).partition(".")[0]
    if package in sys.stdlib_module_names or is_own(type(value)) or is_engine(type(value)):
        return None
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] == package and names.is_module(module):
            for attribute, each in names.variables_of(module).items():
                if each is value and not attribute.startswith("_"):
                    return name, attribute
    return None


def with_lists(reduced: Reduced) -> Reduced:
    """`reduced` with all six parts, and with lists in place of its iterators."""
    create, arguments, state, items, pairs, fill = [*reduced, None, None, None, None][:6]
    return create, arguments, state, list(items or ()), list(pairs or ()), fill
