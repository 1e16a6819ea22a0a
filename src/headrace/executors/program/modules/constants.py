"""Compares and applies libraries' constants, which `libraries.py` has marshalled by module."""

import marshal
from types import FunctionType, ModuleType
from typing import Any

from headrace.executors.program.bytecode import names

TYPES = frozenset({type(None), bool, int, float, str})

_SETTERS = "set", "enable", "disable", "use_", "config"


def public_ones_differ(before: dict[str, bytes], now: dict[str, bytes]) -> bool:
    """Whether a public constant has changed, in a module that both snapshots have."""
    for name, old in before.items():
        if (new := now.get(name, old)) != old:
            then, current = marshal.loads(old), marshal.loads(new)
            for variable in then.keys() & current.keys():
                if not variable.startswith("_") and repr(then[variable]) != repr(current[variable]):
                    return True
    return False


def apply(module: ModuleType, marshalled: bytes, before: bytes | None) -> None:
    """Sets in a worker what differs from `before`, so the worker's other changes last."""
    variables = names.variables_of(module)
    earlier = {} if before is None else marshal.loads(before)
    for name, value in marshal.loads(marshalled).items():
        own = variables.get(name, variables)
        if own is variables or _is_same(own, value) or _is_same(earlier.get(name, earlier), value):
            continue
        if type(value) is dict:
            if type(own) is dict:
                own.update(value)
        elif (value is not None or type(own) in TYPES) and _is_a_setting(variables, name):
            variables[name] = value


def _is_same(first: Any, second: Any) -> bool:
    return type(first) is type(second) and type(first) is not dict and bool(first == second)


def _is_a_setting(variables: dict[str, Any], name: str) -> bool:
    """A variable that the library's own functions assign is its state, unless they are setters."""
    assigners = [
        function.__name__
        for function in variables.values()
        if type(function) is FunctionType
        and name in function.__code__.co_names
        and name in names.names_in(function.__code__).assigned_variables
    ]
    return any(each.startswith(_SETTERS) for each in assigners) or not (
        assigners or name.startswith("_")
    )
