"""Sets of text that keep the trainer's order.

Each interpreter hashes text in a way of its own. So `list(classes)`, which many programs number
their labels by, would be another list in a worker.
"""

from collections.abc import Iterator
from typing import Any

LARGEST = 1000


def is_text_set(value: Any) -> bool:
    is_set = type(value) in (set, frozenset)
    return is_set and 1 < len(value) < LARGEST and all(type(each) is str for each in value)


def in_order(kind: type, members: list[str]) -> Any:
    made: Any = (_Set if kind is set else _FrozenSet)(members)
    made.order = dict.fromkeys(members)
    return made


class _InOrder:
    """It leaves the worker as the built-in kind."""

    plain: Any
    order: dict[str, None]

    def __iter__(self: Any) -> Iterator[Any]:
        order = getattr(self, "order", {})  # User code may call `type(classes)(...)`.
        yield from (each for each in order if each in self)
        yield from (each for each in self.plain.__iter__(self) if each not in order)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.plain, (list(self),)


class _Set(_InOrder, set[Any]):
    plain = set


class _FrozenSet(_InOrder, frozenset[Any]):
    plain = frozenset
