"""Adds the settings that a class's own pickling methods have overlooked.

A `__getstate__` or `__reduce__` that lists the constructor's arguments loses what `set_epoch` has
set since. What those methods name, and what an object manages for itself, is left to them.
"""

import functools
from typing import Any

from headrace.executors.program.bytecode import index, names, writes
from headrace.executors.program.objects import rebuilding

PICKLING_METHODS = "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"


def overlooked(value: Any, state: Any) -> dict[str, Any]:
    """The attributes that the trainer's code assigns, and that `state` lacks."""
    kind: Any = type(value)
    named, managed = _named_and_managed(kind)
    return {
        name: each
        for name, each in vars(value).items()
        if name not in named and not (type(state) is dict and name in state)
        if name not in managed and _is_set_from_outside(name, kind)
    }


@functools.lru_cache(names.MOST_REMEMBERED)
def _named_and_managed(kind: type) -> tuple[set[str], set[str]]:
    """What its pickling names, and what the methods that its special methods reach assign."""
    methods = [(name, names.names_in(each.__code__)) for name, each in names.methods_of(kind)]
    named = {each for name, its in methods if name in PICKLING_METHODS for each in its.attributes}
    reached = {name for name, _ in methods if name.startswith("__")} - set(writes.CONSTRUCTORS)
    for _ in methods:
        reached.update(*(its.attributes for name, its in methods if name in reached))
    reached -= set(writes.CONSTRUCTORS)
    assigned = (its.assigned_attributes for name, its in methods if name in reached)
    return named, set[str]().union(*assigned)


def _is_set_from_outside(name: str, kind: type) -> bool:
    constructors = [each for n, each in names.methods_of(kind) if n in writes.CONSTRUCTORS]
    in_constructor = {each for made in constructors for each in made.__code__.co_names}
    setters = {each.__code__ for n, each in names.methods_of(kind) if n not in in_constructor}
    return any(
        write.code in setters and write.code.co_name not in writes.CONSTRUCTORS
        if write.is_to_self
        else len(write.path) > 1
        for write in index.writes_to(name)
    )


def fill(made: Any, state: tuple[Any, dict[str, Any]]) -> None:
    own, settings = state
    if own is not None:
        rebuilding.set_state(made, own)
    vars(made).update(settings)
