"""A `threading.local`, whose every thread in a worker starts with what the trainer's thread has."""

import copy
import enum
import threading
from typing import Any

from headrace.executors.program.bytecode import index, names

_PLAIN = type(None), bool, int, float, str, bytes, enum.Enum


def is_plain_subclass(kind: type) -> bool:
    """The arguments of a subclass's constructor cannot be read back."""
    if kind.__base__ is not threading.local:
        return False
    constructor = getattr(vars(kind).get("__init__"), "__code__", None)
    return constructor is None or constructor.co_argcount == 1


def reduce_local(local: Any) -> tuple[Any, ...]:
    values = {
        name: value
        for name, value in vars(local).items()
        if isinstance(value, _PLAIN) or not _is_made_by_each_thread(name, type(local))
    }
    return _starting_with, (type(local), values)


def _is_made_by_each_thread(name: str, kind: type) -> bool:
    """Whether the constructor makes it, or code that first asks if it is there."""
    for write in index.writes_to(name):
        code = write.code
        if code.co_qualname == f"{kind.__qualname__}.__init__" and len(index.writes_to(name)) == 1:
            return True
        if code.co_name != "<module>":
            named = names.names_in(code)
            asked = named.probed_attributes | named.tested_attributes
            if name in asked or "AttributeError" in named.variables:
                return True
    return False


def _starting_with(kind: Any, values: dict[str, Any]) -> Any:
    def start_thread(local: Any) -> None:
        kind.__init__(local)
        for name, value in values.items():
            vars(local)[name] = copy.copy(value) if type(value) in (dict, list, set) else value

    return type(kind.__name__, (kind,), {"__init__": start_thread})()
