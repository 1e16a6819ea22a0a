"""What the user's code assigns within a library, as `library.Class.limit = 1` does.

A library has too many classes and objects to compare them all. But the user's code spells out the
few that it changes, so the trainer looks those up, and workers set them after their own import.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from headrace.runtime.program import names, reducing, writes
from headrace.runtime.program.manifest import Slot
from headrace.runtime.program.variables import ABSENT, item_named, value_in

# What these hold describes the process, or travels among the settings.
_OF_THE_PROCESS = frozenset(
    {"headrace", "logging", "multiprocessing", "os", "ray", "sys", "threading", "warnings"}
)
_DEFAULTS = "__defaults__", "__kwdefaults__"


def assigned() -> Iterator[tuple[str, Slot, Any]]:
    """Each with its module, its place in that, and its value now."""
    for variables, write in writes.through_globals():
        if write.item is not None:
            path = *write.path, item_named(write.item)
        elif write.how is writes.How.ASSIGN and len(write.path) > 1:
            path = write.path
        else:
            continue
        if (found := _look_up(variables, path)) is not None:
            yield found


def _look_up(variables: dict[str, Any], path: tuple[str, ...]) -> tuple[str, Slot, Any] | None:
    value = variables.get(path[0], ABSENT)
    home = _home_of(value) or _where_imported(value, path[0])
    for name in path[1:-1]:
        if home is None:  # The program's own objects travel whole.
            return None
        value = value_in(value, name)
        home = _home_of(value) or (*home, name)
    if home is None or value is ABSENT or home[0].partition(".")[0] in _OF_THE_PROCESS:
        return None
    is_covered = not names.is_library(sys.modules[home[0]]) and not set(path) & set(_DEFAULTS)
    if is_covered or (value := value_in(value, path[-1])) is ABSENT:
        return None
    return home[0], (".".join(home[1:]), path[-1]), value


def _home_of(value: Any) -> tuple[str, ...] | None:
    """The module and the attributes by which a worker finds a module, class or function."""
    if names.is_module(value):
        name = names.variables_of(value).get("__name__")
        return (str(name),) if names.importable(name) is value else None
    is_definition = type(value) is FunctionType or reducing.is_class(value)
    if is_definition and names.is_found_by_name(value):
        return value.__module__, *value.__qualname__.split(".")
    return None


def _where_imported(value: Any, name: str) -> tuple[str, ...] | None:
    """For a library's object, as after `from library import config`."""
    module = str(type(value).__module__)
    while module and value is not ABSENT:
        found = names.importable(module)
        if found is not None and names.variables_of(found).get(name) is value:
            return (module, name) if names.is_library(found) else None
        module = module.rpartition(".")[0]
    return None
