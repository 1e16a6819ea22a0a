"""Holds each numeric field of JSON records to one type. Many writers spell 1.0 as `1`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from headrace.core.trees import MAX_NESTING


class Field:
    """What the first records had at one path. The items of a list share the list's path."""

    __slots__ = ("children", "kind", "path")

    def __init__(self, path: str = "") -> None:
        self.path = path
        self.kind: type | None = None
        self.children: dict[str, Field] = {}

    def child(self, name: str) -> Field:
        if name not in self.children:
            self.children[name] = Field(f"{self.path}/{name}" if self.path else name)
        return self.children[name]

    def learn(self, value: Any, floats: Sequence[str], depth: int = 0) -> None:
        kind = type(value)
        if kind is float or kind is int:
            self.kind = float if self.kind is float or self.path in floats else kind
        elif kind is dict and depth < MAX_NESTING:
            for name, each in value.items():
                if type(each) is not str:
                    self.child(name).learn(each, floats, depth + 1)
        elif kind is list and depth < MAX_NESTING:
            by_type = dict(zip(map(type, value), value, strict=True))
            for each in value if dict in by_type or list in by_type else by_type.values():
                self.learn(each, floats, depth + 1)

    def prune(self) -> bool:
        """Whether any numbers are here or below."""
        self.children = {name: each for name, each in self.children.items() if each.prune()}
        return bool(self.kind or self.children)

    def conform(self, record: dict[str, Any]) -> None:
        children = self.children
        for name in children if len(children) <= len(record) else record.keys() & children.keys():
            value, child = record.get(name), children[name]
            if value is not None and type(value) is not child.kind:
                record[name] = child._conformed(value)

    def _conformed(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind is dict:
            self.conform(value)
        elif kind is list and depth < MAX_NESTING and set(map(type, value)) != {self.kind}:
            return [self._conformed(each, depth + 1) for each in value]
        elif kind is int and self.kind is float and abs(value) <= 2**53:  # or it would be rounded
            return float(value)
        elif kind is float and self.kind is int:
            if not value.is_integer() or abs(value) > 2**53:
                raise ValueError(
                    f"expected integers in the field {self.path!r}, as in the first lines, but got "
                    f"{value!r}. Pass floats=[{self.path!r}] to make all its numbers floats, or "
                    "floats=False to get every number as it is written."
                )
            return int(value)
        return value


def fields_of(records: Iterable[Any], floats: Sequence[str]) -> Field:
    root = Field()
    for record in records:
        if type(record) is dict:
            root.learn(record, floats)
    for path in floats:  # for those that the first records lack
        field = root
        for name in path.split("/"):
            field = field.child(name)
        field.kind = float
    root.prune()
    return root
