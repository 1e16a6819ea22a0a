"""Estimates which of the user's code runs in workers, which in the trainer, and which at import."""

import sys
from types import FunctionType, ModuleType

from headrace.executors.program.bytecode import index, names, writes
from headrace.support.modules import SCRIPT

NOT_FOR_WORKERS = *writes.CONSTRUCTORS, "__del__", "__repr__", "__getstate__", "__exit__"

_RUN_BY_WORKERS = "__iter__", "__next__", "__getitem__", "__getitems__", "__call__"


def attributes_in_use(functions: list[FunctionType], bound: set[str]) -> set[str]:
    """The attributes that a worker may read. `bound` names the methods that the pipeline holds."""
    found, waiting = set(bound), functions
    while True:
        reached = [each for each in waiting if _is_called(each, found)]
        if not reached:
            return found
        waiting = [each for each in waiting if not _is_called(each, found)]
        found.update(*(names.names_in(each.__code__).attributes for each in reached))


def run_by_workers(functions: list[FunctionType], bound: set[str]) -> list[FunctionType]:
    """`functions` without the methods that only the trainer calls."""
    in_use = attributes_in_use(functions, bound)
    return [each for each in functions if _is_called(each, in_use)]


def _is_called(function: FunctionType, attributes: set[str]) -> bool:
    name = function.__code__.co_name
    is_implicit = name.startswith("__") and name not in NOT_FOR_WORKERS
    return not names.is_method(function.__code__) or is_implicit or name in attributes


def counters_of(cls: type) -> set[tuple[str, str]]:
    """The attributes that only workers assign, so that the trainer cannot have reset them."""
    by_workers, by_others = set[str](), set[str]()
    for name, method in names.methods_of(cls):
        if name not in writes.CONSTRUCTORS:
            assigned = names.names_in(method.__code__).assigned_attributes
            (by_workers if name in _RUN_BY_WORKERS else by_others).update(assigned)
    return {
        (cls.__name__, name)
        for name in by_workers - by_others
        if all(each.is_to_self or len(each.path) == 1 for each in index.writes_to(name))
    }


def is_changed_after_import(module: ModuleType | None, name: str) -> bool:
    file = getattr(module, "__file__", None)
    return any(
        not index.is_called_by_import(each.code)
        if each.code.co_filename == file
        else len(each.path) > 1 or each.kind is not writes.WriteKind.ASSIGN
        for each in index.writes_to(name)
        if not each.is_to_self
    )


def is_rebound(module: ModuleType | None, name: str) -> bool:
    """Whether the script assigns the variable, or calls a function of its module that does."""
    script = names.top_level_code(sys.modules[SCRIPT])
    if module is None or script is None:
        return False
    named, variables = names.names_in(script), names.variables_of(module)
    setters = (variables.get(each) for each in (*named.variables, *named.attributes))
    return any(
        type(setter) is FunctionType and name in names.names_in(setter.__code__).assigned_variables
        for setter in setters
    ) or (
        name in named.assigned_attributes
        and any(len(each.path) > 1 and not each.is_to_self for each in index.writes_to(name))
        and id(module) in map(id, vars(sys.modules[SCRIPT]).values())
    )
