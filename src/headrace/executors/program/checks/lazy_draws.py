"""Refuses a value that is drawn once, at its first use, from a generator that the program keeps.

Each worker has a stream of its own, and would draw another value. That is right for the seed of an
environment and wrong for a fixed projection, and only the user knows which of them it is.
"""

import functools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from headrace.executors.program.bytecode import names, writes
from headrace.executors.program.objects import generators
from headrace.support.errors import PipelineError


def refuse(holders: list[Any], functions: list[FunctionType], branched: set[Any]) -> None:
    """`holders` are the objects that hold generators, and `branched` the ids of the generators."""
    for holder in holders:
        kind = type(holder)
        methods = [method for _, method in names.methods_of(kind) if method in functions]
        drawn = dict(each for method in methods for each in _made_once(method.__code__))
        for base in kind.__mro__:
            for name, member in vars(base).items():
                if type(member) is functools.cached_property:
                    drawn[name] = set(member.func.__code__.co_names)
        _refuse_among(drawn, vars(holder), methods, branched, f"{kind.__name__}.")
    for function in functions:
        drawn = dict(_made_once(function.__code__, "STORE_GLOBAL"))
        _refuse_among(drawn, function.__globals__, functions, branched, "")


def _refuse_among(
    drawn: dict[str, set[str]],
    values: dict[str, Any],
    functions: list[FunctionType],
    branched: set[Any],
    owner: str,
) -> None:
    for name, read in drawn.items():
        used = (each for each in read if id(values.get(each)) in branched)
        generator = next((each for each in used if generators.is_generator(values[each])), None)
        if generator is None or values.get(name) is not None:
            continue
        stores = [
            write
            for function in functions
            for write in writes.writes_in(function.__code__)
            if write.path[-1] == name and function.__code__.co_name not in writes.CONSTRUCTORS
        ]
        if len(stores) <= 1:  # Else it is drawn again and again, as an epoch's order is.
            raise PipelineError(
                f"{owner}{name} is drawn from {owner}{generator} at its first use, so each worker "
                "would draw another. If all must have the same one, draw it before the epoch, or "
                "from a generator that is seeded on the spot. If each should have its own, make "
                "it with hr.per_worker(factory)."
            )


@functools.lru_cache(names.MOST_REMEMBERED)
def _made_once(code: CodeType, store: str = "STORE_ATTR") -> list[tuple[str, set[str]]]:
    """The names that `code` assigns after testing them, each with those that its value reads."""
    return [] if code.co_name in writes.CONSTRUCTORS else list(_conditional_stores(code, store))


def _conditional_stores(code: CodeType, store: str) -> Iterator[tuple[str, set[str]]]:
    tested: set[str] = set()
    read: set[str] = set()
    for step in names.steps_of(code):
        if "_IF_" in step.opname:
            tested, read = tested | read, set()
        elif step.opname == store and step.argval in tested:
            yield step.argval, set(read)
        elif step.opname.startswith("LOAD") and type(step.argval) is str:
            read.add(step.argval)
