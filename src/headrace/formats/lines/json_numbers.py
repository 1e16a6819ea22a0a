"""Holds each numeric field of JSON records to one type. Many writers spell 1.0 as `1`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from typing import Any

from headrace.support._native import MAX_NESTING
from headrace.support.tags import tagged

_MOST_COLUMNS = 64  # beyond which the keys are probably data, and each record has few of them


@tagged("formats.lines.json_numbers.Field")
class JsonField:
    """What the first records had at one path. The items of a list share the list's path."""

    __slots__ = ("children", "kind", "path")

    def __init__(self, path: str = "") -> None:
        self.path = path
        self.kind: type | None = None
        self.children: dict[str, JsonField] = {}

    def child(self, name: str) -> JsonField:
        if name not in self.children:
            self.children[name] = JsonField(f"{self.path}/{name}" if self.path else name)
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

    def conform_all(self, records: list[dict[str, Any]]) -> None:
        """It goes by column, which soon shows that most fields are right already."""
        if len(self.children) > _MOST_COLUMNS:
            for record in records:
                self._conform(record)
            return
        for name, child in self.children.items():
            if not child._is_right(list(map(dict.get, records, repeat(name)))):
                for record in records:
                    if name in record:
                        record[name] = child._conformed(record[name])

    def _is_right(self, values: list[Any]) -> bool:
        kinds = set(map(type, values))
        if kinds == {list} and self.kind is int:
            with contextlib.suppress(TypeError, OverflowError):  # they are not all numbers
                return type(sum(map(sum, values))) is int
        if kinds == {list}:
            kinds = set(map(type, chain.from_iterable(values)))
        return kinds <= {self.kind, str, bool, type(None)}

    def _conform(self, record: dict[str, Any]) -> None:
        children = self.children
        for name in children if len(children) <= len(record) else record.keys() & children.keys():
            value, child = record.get(name), children[name]
            if value is not None and type(value) is not child.kind:
                record[name] = child._conformed(value)

    def _conformed(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind is dict:
            self._conform(value)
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


def fields_of(records: Iterable[Any], floats: Sequence[str]) -> JsonField:
    root = JsonField()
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
