"""Elements as trees: mappings, tuples, named tuples and dataclasses around leaves.

A structure is None for a leaf, or `(kind, children)`. The kind is None for a tuple, the keys for a
dict, and a `Container` for the rest.
"""

import copy
import dataclasses
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from headrace.data import tensors
from headrace.support import _native
from headrace.support.errors import DataError
from headrace.support.tags import tagged

T = TypeVar("T")

Structure = tuple[Any, tuple[Any, ...]] | None
Opener = Callable[[Any], tuple[Any, tuple[Any, ...]] | None]


@tagged("core.trees.Container")
class Container:
    """Builds a named tuple, a dataclass or a mapping from its children."""

    def __init__(self, cls: Any, names: tuple[Any, ...], default_factory: Any = None) -> None:
        self.cls = cls
        self.names = names
        self.default_factory = default_factory

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Container) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.cls, self.names))

    def __call__(self, children: tuple[Any, ...]) -> Any:
        if issubclass(self.cls, tuple):
            return tuple.__new__(self.cls, children)
        items = zip(self.names, children, strict=True)
        if issubclass(self.cls, defaultdict):
            return self.cls(self.default_factory, items)
        if issubclass(self.cls, dict | UserDict):
            # Subclasses differ in what their constructors take; most take nothing.
            try:
                mapping = self.cls()
            except TypeError:
                mapping = {}
            for name, child in items:
                mapping[name] = child
            return mapping
        # Without `__init__`, whose checks were written for single values and have run on them.
        instance = object.__new__(self.cls)
        for name, child in items:
            object.__setattr__(instance, name, child)
        return instance


def open_container(value: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """The kind and the children of a container; None for a leaf."""
    cls = type(value)
    if cls is dict:
        return tuple(value), tuple(value.values())
    if cls is tuple:
        return None, value
    if issubclass(cls, dict):
        factory = value.default_factory if isinstance(value, defaultdict) else None
        return Container(cls, tuple(value), factory), tuple(value.values())
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return Container(cls, cls._fields), tuple(value)
    if hasattr(cls, "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(cls) if hasattr(value, field.name)]
        names += [name for name in getattr(value, "__dict__", ()) if name not in names]
        return Container(cls, tuple(names)), tuple(getattr(value, name) for name in names)
    return None


def open_fields(value: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """As `open_container`, and for any other mapping, such as a tokeniser's output.

    A `UserDict` is rebuilt as its own class with only its items, and the others as a dict.
    """
    opened = open_container(value)
    if opened is None and isinstance(value, Mapping):
        cls = type(value) if isinstance(value, UserDict) else dict
        return Container(cls, tuple(value)), tuple(value[name] for name in value)
    return opened


def open_plain_container(value: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """As `open_container`, for those that are sure to be rebuilt with nothing lost."""
    cls = type(value)
    if cls is dict or cls is tuple:
        plain = True
    elif issubclass(cls, dict | tuple):
        known = cls is OrderedDict or issubclass(cls, tuple)
        plain = known and not getattr(value, "__dict__", None)
    else:
        plain = hasattr(cls, "__dataclass_fields__") and all(
            getattr(cls, method, None) is getattr(object, method, None)
            for method in ("__new__", "__reduce__", "__reduce_ex__", "__getstate__")
        )
    return open_container(value) if plain else None


def flatten(tree: Any, opener: Opener = open_fields) -> tuple[list[Any], Structure]:
    flat = _native.flatten(tree, opener)
    if flat is None:
        raise DataError(
            f"Expected an element with at most {_native.MAX_NESTING} levels of dicts, tuples and "
            "dataclasses, but got a deeper one, or one that contains itself. "
            "Keep only the fields that you need."
        )
    return flat


def unflatten(structure: Structure, leaves: list[Any]) -> Any:
    return _native.assemble_row(structure, [[leaf] for leaf in leaves], 0)


def transpose(
    rows: list[Any], opener: Opener = open_fields
) -> tuple[Structure, list[list[Any]]] | None:
    """The first row's structure and a list for each of its leaves; None if other rows differ."""
    leaves, structure = flatten(rows[0], opener)
    columns = _native.transpose(rows, structure, len(leaves), opener)
    return None if columns is None else (structure, columns)


def child_names(kind: Any, count: int) -> tuple[Any, ...]:
    if kind is None:
        return tuple(range(count))
    return kind if isinstance(kind, tuple) else tuple(kind.names)


def paths(structure: Structure, prefix: str = "") -> Iterator[str]:
    """The path of each leaf. That of an element which is itself a leaf is empty."""
    if structure is None:
        yield prefix
        return
    kind, children = structure
    for name, child in zip(child_names(kind, len(children)), children, strict=True):
        yield from paths(child, f"{prefix}/{name}" if prefix else str(name))


def describe_path(path: str) -> str:
    return f"field {path!r}" if path else "the element"


def copy_other(value: Any) -> Any:
    """A private copy of a value that is none of the built-in kinds the native code copies."""
    try:
        leaves, structure = flatten(value, open_plain_container)
    except DataError:
        structure = None
    if structure is not None:
        _native.own(leaves, _deep_copy)
        return unflatten(structure, leaves)
    return _deep_copy(value)


def _deep_copy(value: Any) -> Any:
    if tensors.is_plain(value):
        return value.clone()  # a deep copy of one row would copy all the rows that it is a view of
    if type(value) is np.ndarray and value.dtype.kind == "T":
        return value.copy()  # NumPy 2.0 to 2.2.4 crash in a deep copy of such strings.
    try:
        return copy.deepcopy(value)
    except Exception:
        return value  # a handle, such as an open file, of which there is no such thing as a copy


def owned(value: T) -> T:
    """A copy whose arrays and containers are writable, and that nothing else refers to."""
    box = [value]
    _native.own(box, copy_other)
    return box[0]
