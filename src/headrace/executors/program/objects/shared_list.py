"""A long list that all workers read from one copy.

Python writes to an object whenever it uses it, so processes cannot share a list's elements. Here
each element is a pickle in shared memory, and is made when it is asked for.
"""

from __future__ import annotations

import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np

from headrace.support import _native

Array = np.ndarray[Any, Any]

# Code that edits an element of a list does so soon after it has taken it.
WATCHED_ELEMENTS = 256
ELEMENTS_AT_ONCE = 1024

CANNOT_CHANGE = frozenset({str, bytes, int, float, bool, type(None)})


class SharedList:
    """It passes for a list. It keeps the elements that are edited, and at any use but reading it
    turns into a private list. It is no subclass of `list`, which native code would find empty.

    Without `ends`, `data` is an array of the list's numbers.
    """

    def __init__(self, data: Array, ends: Array | None) -> None:
        self._numbers = data if ends is None else None
        self._data = data.data
        self._ends = memoryview(b"") if ends is None else ends.data
        self._length = len(data) if ends is None else len(ends) - 1
        self._watched: OrderedDict[int, tuple[Any, int | None]] = OrderedDict()
        self._edited: dict[int, Any] = {}
        self._private: list[Any] | None = None

    def copy_of(self, index: int) -> Any:
        """An element whose edits need not be kept."""
        if self._private is not None or self._numbers is not None:
            return self[index]
        return pickle.loads(self._data[self._ends[index] : self._ends[index + 1]])

    def __len__(self) -> int:
        return self._length if self._private is None else len(self._private)

    def __getitem__(self, which: Any) -> Any:
        if self._private is not None:
            return self._private[which]
        if self._numbers is not None:
            return self._data[which].tolist() if type(which) is slice else self._data[which]
        if isinstance(which, slice):
            return list(map(self._element, range(self._length)[which]))
        return self._element(range(self._length)[which])

    def __iter__(self) -> Iterator[Any]:
        done = 0
        while done < len(self):
            part = self[done : done + (1 if self._numbers is None else ELEMENTS_AT_ONCE)]
            yield from part
            done += len(part)

    def _element(self, index: int) -> Any:
        if index in self._edited:
            return self._edited[index]
        if (watched := self._watched.get(index)) is not None:
            return watched[0]
        element = self.copy_of(index)
        kind = type(element)
        if kind in CANNOT_CHANGE or (kind is tuple and set(map(type, element)) <= CANNOT_CHANGE):
            return element
        self._watched[index] = element, _digest(element)
        if len(self._watched) > WATCHED_ELEMENTS:
            oldest, (value, before) = self._watched.popitem(last=False)
            if before is None or _digest(value) != before:
                self._edited[oldest] = value
        return element

    def _as_list(self) -> list[Any]:
        if self._private is None:
            elements = list(map(self.copy_of, range(self._length)))
            taken = {index: value for index, (value, _) in self._watched.items()} | self._edited
            for index, value in taken.items():
                elements[index] = value
            self._private = elements
        return self._private

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (self[:],)

    def __radd__(self, other: list[Any]) -> list[Any]:
        return other + self._as_list()

    def __getattr__(self, name: str) -> Any:
        getattr(list, name)  # A look for what no list has must not cost a private copy.
        return getattr(self._as_list(), name)

    __hash__ = None  # type: ignore[assignment]


def _digest(element: Any) -> int | None:
    try:
        return _native.digest(element, _contents)
    except (TypeError, ValueError):  # It cannot be looked into, so it may have been edited.
        return None


def _contents(value: Any) -> Any:
    if isinstance(value, dict | list | tuple | set):
        return list(value.items() if isinstance(value, dict) else value)
    return None if isinstance(value, type | PurePath | Enum) else object.__getstate__(value)


def _by_private_list(name: str) -> Callable[..., Any]:
    def method(self: SharedList, *arguments: Any) -> Any:
        plain = [each._as_list() if type(each) is SharedList else each for each in arguments]
        return getattr(self._as_list(), name)(*plain)

    return method


for _name in "setitem delitem contains add iadd mul rmul imul eq ne lt le gt ge repr".split():  # noqa: SIM905
    setattr(SharedList, f"__{_name}__", _by_private_list(f"__{_name}__"))
