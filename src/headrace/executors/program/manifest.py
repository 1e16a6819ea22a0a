"""The user's program at one moment, in the form in which it travels. Both sides import this."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

Key: TypeAlias = Hashable
"""Names a record or a blob. The record of an object has that object's `id` in the trainer."""

Slot: TypeAlias = tuple[str, str]
"""A variable of a module: the dotted name of what holds it, or "" for none, and its own name."""

PLAN = "plan"
"""The key of what the coordinator runs."""

SUBCLASSES = "subclasses"
"""The key of the classes that the pipeline's code finds only by `__subclasses__()`, if it does."""


class PickleRecord(NamedTuple):
    """One object, or one variable's value, without the parts that have records of their own."""

    data: bytes
    """Two pickles: how to make the object, and how to fill it. So records may form cycles."""

    holds: frozenset[Key]
    """The records, blobs and memory files that it refers to."""

    bulk: Key | None = None
    """The blob with its long containers, in one pickle, so that they may share elements."""


class BlobExtent(NamedTuple):
    """Where a blob lies. A blob is a large buffer, of which all workers map one copy."""

    file: bytes
    offset: int
    size: int


class Constant(NamedTuple):
    """A variable that holds a number, text or the like."""

    marshalled: bytes
    """As bytes, 1, 1.0 and True differ, and NaN equals itself."""


class InRecord(NamedTuple):
    """A variable whose value is a record."""

    key: Key
    merged: bool = False
    """Whether it is a library's registry, whose entries are added to the worker's own."""


class Parts(NamedTuple):
    """A value that cannot travel whole. Its items or attributes are set on the worker's own."""

    whole: Missing
    parts: dict[Any, Value]


class Missing(NamedTuple):
    """A value that cannot travel, such as a lock or a connection."""

    kind: str
    reason: str
    made_on_demand: bool
    """Whether the pipeline's code assigns it, and so will make its own."""

    replaced: bool
    """Whether the trainer's is known to differ from the one that a worker's import makes."""


Value: TypeAlias = Constant | InRecord | Parts | Missing


class ModuleOrigin(NamedTuple):
    file: str
    folders: list[str] | None
    """The `__path__` of a package, or None for a plain module."""


class DrawnBy(enum.Enum):
    """Who draws from a random generator that the program keeps."""

    WORKERS = enum.auto()
    ONE_ELEMENT = enum.auto()


class Manifest(NamedTuple):
    """It stands alone, so a worker that starts late needs no earlier one."""

    records: dict[Key, PickleRecord]
    blobs: dict[Key, BlobExtent]
    variables: dict[str, dict[Slot, Value]]
    """By module. No worker imports a script, so it has only those that its functions name."""

    library_constants: dict[str, bytes]
    """By module, marshalled, since a worker imports few of them."""

    settings: dict[str, bytes]
    origins: dict[str, ModuleOrigin]
    plugins: list[str]
    """Modules that the program imports only for what that registers."""

    classes: dict[int, Key]
    """The classes that travel by value, by the token under which their instances come back."""

    memos: dict[Key, int]
    """For each `functools.cache`, how often the trainer has cleared it."""

    counters: frozenset[Slot]
    """The attributes in which only workers count, each with the name of its class."""

    generators: dict[Key, tuple[DrawnBy, int]]
    """The random generators that need a stream of their own in each worker, each with a salt."""

    keeps_global_draws: int | None
    """The segment whose generator function goes on with the global generators as they are."""

    rank: int
    loader: int
    """How many loaders the trainer has started before this one."""


class Shipment(NamedTuple):
    """The small message that tells workers where to find a manifest."""

    manifest: bytes
    """The token of the memory file that holds it."""

    files: list[bytes]
    """The tokens of all memory files that a worker needs before it can open the shipment."""

    segments: int
    changes: dict[Key, PickleRecord]
    """Records to take in place of the manifest's. Between most epochs, only a few differ."""


def program_key(segment: int) -> Key:
    """The key of what the workers run for that segment of the plan."""
    return "program", segment


def reachable(starts: Iterable[Key], edges: Mapping[Key, Iterable[Key]]) -> set[Key]:
    reached, waiting = set(), list(starts)
    while waiting:
        if (key := waiting.pop()) not in reached:
            reached.add(key)
            waiting += edges.get(key, ())
    return reached


def records_in(value: Value | None) -> list[Key]:
    """The keys of the records that a variable's value is made of."""
    if isinstance(value, Parts):
        return [key for part in value.parts.values() for key in records_in(part)]
    return [value.key] if isinstance(value, InRecord) else []


def kind_of(value: object) -> str:
    """Describes a value well enough to tell whether a worker's import has made one like it."""
    kind = type(value)
    size = f" of {len(value):,}" if isinstance(value, dict | list | tuple | set) else ""
    return f"{kind.__qualname__}{size}"
