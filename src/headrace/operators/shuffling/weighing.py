"""What an element counts for in a shuffle buffer that is bounded in bytes.

The order of the shuffle depends on these weights, and a saved state on that order. So a weight
depends on values alone, is the same in every process, and must not change between releases.
"""

import copyreg
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.data import sizes, trees

LEAF_BYTES = 128
"""What each leaf counts for beyond its data."""

NUMBER_BYTES = 32
"""Of each item in a list of numbers."""

# The quick weight looks through this many levels of lists and objects.
QUICK_LEVELS = 2

# Paths, dates and their like may be missed by this much.
NEGLIGIBLE_BYTES = 512

# The thorough one stops here, so that it ends on any graph.
MOST_LEVELS = 200
MOST_CONTAINERS = 100_000

_NUMBERS = frozenset({int, float, bool})
_ATOMS = (int, float, complex, type(None))
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType)


def weight(element: Any) -> int:
    """The quick weight, unless that misses more than half of the element.

    States of release 0.1 were made with the quick weight alone, and this keeps their order.
    """
    quick = _Quick()
    nbytes = quick.weigh(element, QUICK_LEVELS)
    if quick.saw_all:
        return nbytes
    thorough = _thorough_weight(element)
    return thorough if thorough > 2 * nbytes + NEGLIGIBLE_BYTES else nbytes


class _Quick:
    saw_all = True

    def weigh(self, value: Any, levels: int) -> int:
        total = 0
        for leaf in trees.flatten(value, trees.open_container)[0]:
            total += LEAF_BYTES
            if isinstance(leaf, str | bytes | bytearray):
                total += len(leaf)
            elif isinstance(leaf, list) or (isinstance(leaf, np.ndarray) and leaf.dtype == object):
                items = leaf if isinstance(leaf, list) else leaf.ravel().tolist()
                if items and isinstance(items[0], int | float):
                    total += NUMBER_BYTES * len(items)
                    self.saw_all &= _are_numbers(items)
                elif levels:
                    total += self.weigh(tuple(items), levels - 1)
                else:
                    self.saw_all = False
            elif hasattr(type(leaf), "nbytes"):
                total += _stated_bytes(leaf) or 0
                self.saw_all &= not _hides_bytes(leaf)
            elif not isinstance(leaf, _ATOMS):
                self.saw_all = False
                if levels and isinstance(getattr(leaf, "__dict__", None), dict):
                    total += self.weigh(vars(leaf), levels - 1)
        return max(total, 1)


def _are_numbers(items: list[Any]) -> bool:
    return _NUMBERS.issuperset(map(type, items))


def _stated_bytes(value: Any) -> int | None:
    try:
        return int(value.nbytes)
    except Exception:  # a sparse tensor has the attribute, and refuses to tell
        return None


def _hides_bytes(value: Any) -> bool:
    """Whether its `nbytes` leaves out the strings or the objects that it holds."""
    dtype = getattr(value, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "OT"


def _thorough_weight(element: Any) -> int:
    """Goes through all that would be pickled, which is what every process sees of the element.

    Within one object, what is referred to twice counts once. Outside any it counts twice, because
    a process that is sent the element gets two copies.
    """
    total, containers = 0, 0
    stack: list[tuple[Any, int, dict[int, Any] | None]] = [(element, 0, None)]
    while stack:
        value, level, seen = stack.pop()
        nbytes = _leaf_bytes(value)
        if nbytes is not None:
            total += nbytes
            continue
        if level > MOST_LEVELS or containers > MOST_CONTAINERS or id(value) in (seen or ()):
            continue
        containers += 1
        if (opened := trees.open_container(value)) is not None:
            children: Any = opened[1]
        elif isinstance(value, list):
            children = value
        else:
            children, seen = list(_pickled_parts(value)), {} if seen is None else seen
        if seen is not None and not isinstance(value, tuple):  # equal tuples may be one or two
            seen[id(value)] = value
        stack += ((child, level + 1, seen) for child in children)
    return total


def _leaf_bytes(value: Any) -> int | None:
    """None for a value that is the sum of its parts."""
    if isinstance(value, _ATOMS + _CODE):
        return NUMBER_BYTES
    if isinstance(value, str | bytes | bytearray):
        return LEAF_BYTES + len(value)
    if isinstance(value, list) and _are_numbers(value):
        return LEAF_BYTES + NUMBER_BYTES * len(value)
    if isinstance(value, sizes.loaded_class("PIL.Image", "Image")):  # to pickle it would decode it
        return LEAF_BYTES + sizes.image_bytes(value)
    if hasattr(type(value), "nbytes") and not _hides_bytes(value):
        nbytes = _stated_bytes(value)
        return None if nbytes is None else LEAF_BYTES + nbytes
    return None


def _pickled_parts(value: Any) -> Iterator[Any]:
    if hasattr(type(value), "nbytes") and _hides_bytes(value):
        yield np.asarray(value).ravel().tolist()
        return
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:  # it cannot leave its process, so it has one weight in any case
        reduced = None, getattr(value, "__dict__", None)
    if not isinstance(reduced, str):
        yield from reduced[1:3]  # the arguments and the state
        for items in reduced[3:5]:  # those of a list and of a dict
            yield from items or ()
