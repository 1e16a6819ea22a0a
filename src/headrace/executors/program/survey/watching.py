"""Tells in a moment that none of many small objects has changed.

It compares the addresses of all that they refer to, which the garbage collector lists natively. So
it may report a change where a value was only replaced by an equal one.
"""

import collections
import functools
import gc
import itertools
import types
from collections.abc import Iterable
from typing import Any

from headrace.executors.program.bytecode import names
from headrace.executors.program.objects import memos, reducing
from headrace.executors.program.records.recording import LIGHT_OBJECTS, LONG_CONTAINER
from headrace.support import _native

_PARTS = dict, tuple, types.CellType
_SIZED = dict, list, set, tuple, collections.deque

# The native types that keep nothing which may change outside their references.
_TRANSPARENT = {
    *(object, type, int, float, str, frozenset, property, staticmethod, classmethod, *_SIZED),
    *(collections.OrderedDict, collections.defaultdict, functools.partial, memos.Memoised),
    *(types.FunctionType, types.CellType, types.ModuleType, types.SimpleNamespace),
    *(types.GenericAlias, types.EllipsisType),
}


class ChangeWatch:
    """Watches `objects` in depth, but of `namespaces` only the names and the values' ids."""

    def __init__(self, objects: Iterable[Any], namespaces: Iterable[Any]) -> None:
        self._transparent: dict[int, Any] = {}
        self._opaque: list[Any] = []
        for value in objects:
            self._add(value)
        self._shallow = list(namespaces)
        small = (each for each in self._shallow if _is_shorter(each, LIGHT_OBJECTS))
        self._transparent.update((id(each), each) for each in small)
        watched = self._transparent.values()
        self._dicts = [each for each in watched if issubclass(type(each), dict)]
        self._sized = [each for each in (*watched, *self._shallow) if type(each) in _SIZED]
        self._before = self._look()  # It keeps its objects alive, so that no address is reused.

    def _add(self, value: Any) -> None:
        if id(value) in self._transparent:
            return
        if not (_is_transparent(type(value)) and _is_shorter(value, LONG_CONTAINER)):
            self._opaque.append(value)
            return
        self._transparent[id(value)] = value
        is_function = type(value) is types.FunctionType
        others = (value.__globals__, value.__builtins__) if is_function else ()
        for part in gc.get_referents(value):
            if type(part) in _PARTS and not any(part is each for each in others):
                self._add(part)

    def _look(self) -> tuple[list[Any], list[int], int]:
        found = gc.get_referents(*self._transparent.values())
        found += itertools.chain.from_iterable(map(dict.keys, self._dicts))
        return found, list(map(len, self._sized)), _native.digest(self._opaque, _describe)

    def has_changed(self) -> bool:
        (found, *rest), (before, *rest_before) = self._look(), self._before
        return rest != rest_before or _native.identities(found) != _native.identities(before)


def _is_shorter(value: Any, length: int) -> bool:
    return type(value) not in _SIZED or len(value) < length


def _is_transparent(kind: type) -> bool:
    constructors = ((base, vars(base).get("__new__")) for base in kind.__mro__)
    native = (base for base, new in constructors if type(new) is types.BuiltinFunctionType)
    return _TRANSPARENT.issuperset(native)


def _describe(value: Any) -> Any:
    kind = type(value)
    is_code = kind in (types.FunctionType, types.BuiltinFunctionType) or names.is_class(value)
    return id(value) if is_code or names.is_module(value) else reducing.contents_of(value)
