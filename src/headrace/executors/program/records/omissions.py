"""Lets an object travel without an attribute that cannot be pickled.

A bound method brings its whole object along, with a log file, a trainer or the loader itself, which
the pipeline never uses. And a handle that is opened at first use can be opened again in a worker.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from headrace.executors.program.bytecode import names, usage
from headrace.executors.program.modules.variables import NotCarried
from headrace.executors.program.objects import reducing


class OmittedAttribute(NamedTuple):
    owner: type
    name: str
    kind: type
    """The type of its value. All objects of `owner` go without it, so many cost only one try."""

    def __str__(self) -> str:
        return f"{self.owner.__name__}.{self.name}, which is a {self.kind.__name__}"


def may_have_omissions(kind: type) -> bool:
    """Only the user's own objects may, as half of a library's object would be of no use."""
    return reducing.is_namespace(kind) or (bool(kind.__dictoffset__) and reducing.is_own(kind))


def without(
    omitted: dict[OmittedAttribute, str], owner: type, state: dict[str, Any]
) -> dict[str, Any]:
    """An object's `state` without its `omitted` attributes, which come with their reasons."""
    state = dict(state)
    for attribute, reason in omitted.items():
        name = attribute.name
        if attribute.owner is not owner or type(state.get(name)) is not attribute.kind:
            continue
        if not is_made_on_demand(attribute):
            state[name] = _Omitted(f"{attribute},", reason)
        elif any(name in each.tested_attributes for each in _methods_of(owner)):
            state[name] = None
        else:  # The class asks with `hasattr`.
            del state[name]
    return state


class _Omitted:
    def __init__(self, what: str, reason: str) -> None:
        self._arguments = what, reason

    def __reduce__(self) -> tuple[Any, ...]:
        return NotCarried, self._arguments


def is_made_on_demand(attribute: OmittedAttribute) -> bool:
    """Whether its class asks if it is there, and makes it elsewhere than in its constructor."""
    name, methods = attribute.name, list(_methods_of(attribute.owner))
    return any(name in each.filled_attributes for each in methods) and any(
        name in each.tested_attributes or name in each.probed_attributes for each in methods
    )


def _methods_of(cls: type) -> Iterator[names.CodeNames]:
    for name, method in names.methods_of(cls):
        if name not in usage.NOT_FOR_WORKERS:
            yield names.names_in(method.__code__)
