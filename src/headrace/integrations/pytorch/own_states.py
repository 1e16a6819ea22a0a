"""The `state_dict` methods of the user's samplers, datasets and iterators, as in torchdata."""

import copy
from collections.abc import Iterator
from typing import Any

from headrace.graph.state.own_state import has_own_state


def save(iterable: Any, iterator: Any = None) -> dict[str, Any]:
    """Copies of the states of both, by role, since the originals may change in place."""
    parts = {"iterable": iterable, "iterator": None if iterator is iterable else iterator}
    return {
        name: copy.deepcopy(each.state_dict())
        for name, each in parts.items()
        if has_own_state(each)
    }


def load(iterable: Any, saved: dict[str, Any]) -> None:
    if "iterable" in saved and has_own_state(iterable):
        iterable.load_state_dict(copy.deepcopy(saved["iterable"]))


def resumed(iterable: Any, saved: dict[str, Any]) -> Iterator[Any]:
    load(iterable, saved)
    iterator: Any = iter(iterable)
    if iterator is iterable:  # Its `__iter__` may have started it over.
        load(iterable, saved)
    elif "iterator" in saved:
        iterator.load_state_dict(copy.deepcopy(saved["iterator"]))
    return iterator  # type: ignore[no-any-return]
