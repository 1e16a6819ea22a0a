"""Keeps the buffer shallow where functions read a `Shared`, so that its updates come soon."""

import gc
import math
import time
from collections import deque
from types import CodeType, FunctionType, ModuleType
from typing import Any

from headrace.graph.context import shared
from headrace.graph.node import Node
from headrace.graph.traits import Role
from headrace.support.modules import is_installed

LEAST_SIZE = 2

# Where elements are quick, the buffer may hold what the consumer takes in this time.
DEEPEST_SECONDS = 0.05

# The search is for code and its few objects, and not through the data.
MOST_OBJECTS = 100_000
MOST_ITEMS = 1000


class Freshness:
    """The most elements to keep ahead: few, and fewer than are taken between two updates."""

    def __init__(self, pipeline: Node, workers: int) -> None:
        stages = list(pipeline.walk())
        rows = math.prod(node.demand(1) or 1 for node in stages if node.traits.role is Role.BATCH)
        calls = max(workers, *(node.traits.concurrency for node in stages))
        self._least = max(LEAST_SIZE, math.ceil(calls / rows), workers * pipeline.output.indexed)
        self.size: int = self._least
        self._updates = shared.updates
        self._since = time.monotonic()
        self._taken = self._taken_before = 0

    def after(self, elements: int) -> bool:
        """Whether `size` has changed, now that the consumer has taken so many more."""
        now = time.monotonic()
        if self._updates != shared.updates:
            self._updates, self._since = shared.updates, now
            self._taken, self._taken_before = 0, self._taken
        self._taken += elements
        quick = self._taken * DEEPEST_SECONDS / max(now - self._since, DEEPEST_SECONDS)
        wanted = max(self._least, int(min(max(self._taken, self._taken_before) / 2, 2 * quick)))
        if self.size / 2 < wanted < 2 * self.size and wanted != self._least:
            return False
        changed, self.size = wanted != self.size, wanted
        return changed


def reads_shared(pipeline: Node) -> bool:
    """Whether its stages hold a `Shared`, or code of the user's that names one.

    A source that draws from live data, as `Replay.steps` does, goes stale in a buffer likewise.
    """
    if any(node.output.live and node.output.indexed for node in pipeline.walk()):
        return True
    if not shared.any_exists():
        return False
    waiting: deque[Any] = deque([pipeline])
    seen: dict[int, Any] = {}
    while waiting and len(seen) < MOST_OBJECTS:
        value = waiting.popleft()
        if type(value) is shared.Shared:
            return True
        if id(value) not in seen and gc.is_tracked(value):
            seen[id(value)] = value
            waiting += _reached_from(value)
    return False


def _reached_from(value: Any) -> list[Any]:
    # They are slow to import, and only a program with a `Shared` gets here.
    from headrace.executors.program.bytecode import names
    from headrace.executors.program.objects import reducing

    kind = type(value)
    if kind is FunctionType:
        held = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        if not reducing.is_own(value):
            return held
        named = names.names_in(value.__code__)
        found = list(map(value.__globals__.get, named.variables))
        found += (*reducing.closure_of(value).values(), *names.imported_by(value))
        for each in found:  # It grows meanwhile, so that `package.module.name` is followed.
            if type(each) is ModuleType and not is_installed(each) and len(found) < MOST_ITEMS:
                found += (vars(each)[name] for name in named.attributes if name in vars(each))
        return [*held, *found]
    if issubclass(kind, type):
        return [*vars(value).values(), *value.__bases__] if reducing.is_own(value) else []
    if issubclass(kind, ModuleType | CodeType) or kind.__module__ == "logging":
        return []
    if kind in (list, tuple, dict, set) and len(value) > MOST_ITEMS:
        return []
    return gc.get_referents(value)
