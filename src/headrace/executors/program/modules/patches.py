"""What the user's code assigns within a library, as `library.Class.limit = 1` does.

A library has too many classes and objects to compare them all. But the user's code spells out the
few that it changes, so the trainer looks those up, and workers set them after their own import.
"""

import functools
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from headrace.executors.program.bytecode import index, names, writes
from headrace.executors.program.manifest import Slot
from headrace.executors.program.modules.variables import ABSENT, item_named, value_in
from headrace.executors.program.objects import reducing

# What these hold describes the process, or travels among the settings.
_OF_THE_PROCESS = frozenset(
    {"headrace", "logging", "multiprocessing", "os", "ray", "sys", "threading", "warnings"}
)
_DEFAULTS = "__defaults__", "__kwdefaults__"


def assigned() -> Iterator[tuple[str, Slot, Any]]:
    """Each assigned value as it is now, after its module and its slot."""
    yield from _by_dotted_names()
    yield from _aliases()
    words = index.words()
    for cls in _classes_named(words, len(sys.modules)):
        for name in sorted(words.intersection(vars(cls))):
            if _is_the_programs(value := vars(cls)[name], cls.__module__):
                yield cls.__module__, (cls.__qualname__, name), value


@functools.lru_cache(1)
def _classes_named(words: frozenset[str], modules: int) -> list[type]:
    """The libraries' classes that a helper or `mock.patch` may have changed, by a name in a text.

    The count of `modules` only tells when to look again.
    """
    if "setattr" not in words and not any("patch" in word for word in words):
        return []
    found: dict[int, Any] = {}
    for name, module in list(sys.modules.items()):
        if name.rpartition(".")[2] in words and names.is_module(module) and _is_carried(module):
            variables = names.variables_of(module)
            for value in map(variables.get, sorted(words.intersection(variables))):
                if names.is_class(value) and not reducing.is_own(value) and _home_of(value):
                    found[id(value)] = value
    return list(found.values())


def _is_carried(module: ModuleType) -> bool:
    package = str(names.variables_of(module).get("__name__")).partition(".")[0]
    return names.is_library(module) and package not in _OF_THE_PROCESS


def _is_the_programs(value: Any, home: str) -> bool:
    """`home` is the module of the class that has it."""
    if type(value) is property:
        value = value.fget
    elif type(value) in (staticmethod, classmethod):
        value = value.__func__
    if type(value) is FunctionType:
        if value.__globals__.get("__name__") == home:
            return False
        is_generated = value.__code__.co_filename == "<string>" and "mock" not in vars(value)
        return reducing.is_own(value) and not is_generated
    return type(value).__module__ == "unittest.mock"


def _aliases() -> Iterator[tuple[str, Slot, Any]]:
    """Finds the aliases that a loop of `setattr(numpy, name, kind)` makes for an older library."""
    for variables, named, texts in index.beside_setattr():
        for module in map(variables.get, named):
            if names.is_module(module) and _is_carried(module):
                own = names.variables_of(module)
                for name in sorted(texts.intersection(own)):
                    if names.is_class(own[name]) or type(own[name]) is FunctionType:
                        yield own["__name__"], ("", name), own[name]


def _by_dotted_names() -> Iterator[tuple[str, Slot, Any]]:
    for variables, write in index.through_globals():
        if write.item is not None:
            path = *write.path, item_named(write.item)
        elif write.kind is writes.WriteKind.ASSIGN and len(write.path) > 1:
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
    is_definition = type(value) is FunctionType or names.is_class(value)
    if is_definition and names.is_found_by_name(value):
        return value.__module__, *value.__qualname__.split(".")
    return None


def _where_imported(value: Any, name: str) -> tuple[str, ...] | None:
    """Where a worker finds a library's object, as after `from library import config`."""
    module = str(type(value).__module__)
    while module and value is not ABSENT:
        found = names.importable(module)
        if found is not None and names.variables_of(found).get(name) is value:
            return (module, name) if names.is_library(found) else None
        module = module.rpartition(".")[0]
    return None
