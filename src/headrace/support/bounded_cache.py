"""A cache that forgets what was used longest ago."""

from __future__ import annotations

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from headrace.support.tags import tagged

T = TypeVar("T")

ENTRY_BYTES = 500
"""About what an entry and its key take besides the value, for caches that weigh bytes."""

_caches: weakref.WeakSet[BoundedCache[Any]] = weakref.WeakSet()


@tagged("core.bounded_cache.BoundedCache")
class BoundedCache(Generic[T]):
    """Holds values up to a total `weigh`t, and always the latest. Any thread may use it.

    A value that is dropped may still be in use, so one that holds a file closes it when it is
    collected. A forked process, and a pickled copy, start empty.
    """

    def __init__(self, capacity: int, weigh: Callable[[T], int] | None = None) -> None:
        self._capacity = capacity
        self._weigh = weigh
        self.clear()
        _caches.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundedCache, (self._capacity, self._weigh)

    def clear(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._weight = 0
        self._lock = threading.Lock()

    def find(self, key: Hashable) -> T | None:
        entries = self._entries
        try:
            entries.move_to_end(key)
            return entries[key][0]
        except KeyError:
            return None

    def put(self, key: Hashable, value: T) -> T:
        weight = self._weigh(value) if self._weigh else 1
        with self._lock:
            self._weight += weight - self._entries.pop(key, (None, 0))[1]
            while self._entries and self._weight > self._capacity:
                self._weight -= self._entries.popitem(last=False)[1][1]
            self._entries[key] = value, weight
        return value

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        value = self.find(key)
        return self.put(key, make()) if value is None else value


def _clear_all() -> None:
    for cache in list(_caches):
        cache.clear()


os.register_at_fork(after_in_child=_clear_all)
