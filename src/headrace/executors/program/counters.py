"""In a worker: keeps what an object has counted, when a change in the trainer replaces the object.

A stream that counts its passes, and seeds its order from that, would otherwise repeat one order. A
count is carried over only if the trainer's own value of it is still the same.
"""

from collections.abc import Iterator
from typing import Any

from headrace.executors.program.bytecode import names
from headrace.executors.program.manifest import Key, Slot

MOST_LEVELS = 3
"""How deep within an object's attributes a counter is looked for."""


_Path = tuple[str, ...]


class WorkerCounters:
    """The replica calls `update` with the objects that it drops, and `adopt` with each new one."""

    def __init__(self) -> None:
        self._slots: frozenset[Slot] = frozenset()
        self._given: dict[Key, dict[_Path, float]] = {}
        self._reached: dict[Key, dict[_Path, tuple[float, float]]] = {}
        """For each replaced object, what it was given and what it had counted up to."""

    def update(self, slots: frozenset[Slot], dropped: dict[Key, Any]) -> None:
        self._slots, self._reached = slots, {}
        for key, old in dropped.items():
            given = self._given.pop(key, {})
            now = {path: holder[path[-1]] for path, holder in self._find(old)}
            self._reached[key] = {path: (given[path], now[path]) for path in given.keys() & now}

    def adopt(self, key: Key, made: Any) -> None:
        reached = self._reached.pop(key, {})
        for path, holder in self._find(made):
            given = self._given.setdefault(key, {})[path] = holder[path[-1]]
            if path in reached and reached[path][0] == given:
                holder[path[-1]] = reached[path][1]

    def _find(self, value: Any, path: _Path = ()) -> Iterator[tuple[_Path, dict[str, Any]]]:
        kind = type(value)
        if self._slots and kind.__dictoffset__ and len(path) < MOST_LEVELS:
            is_object = not (issubclass(kind, type) or names.is_module(value))
            attributes = object.__getattribute__(value, "__dict__") if is_object else {}
            for name, each in attributes.items():
                if type(each) not in (int, float):
                    yield from self._find(each, (*path, name))
                elif (kind.__name__, name) in self._slots:
                    yield (*path, name), attributes
