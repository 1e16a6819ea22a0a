"""TFRecord files, whose features have to be worked out from their records."""

from __future__ import annotations

import itertools
from typing import Any

import headrace as hr
from headrace.cli.inspecting.code import call_text, load
from headrace.cli.inspecting.finding import Found
from headrace.cli.inspecting.reading import blocks, read, read_fields
from headrace.cli.inspecting.summary import FieldSummary, Shape, Summary
from headrace.cli.inspecting.values import MOST_FIELDS, glimpse, missing_note
from headrace.data.blocks import Failure

_BLOCKS_TRIED = 20
_VALUES_SEEN = 8
_VALUES_SHOWN = 50


def describe_tfrecord(found: Found, summary: Summary, *, verify: bool) -> None:
    if _holds_examples(found.paths):
        _describe_examples(found, summary, verify=verify)
        return
    dataset, summary.load = load("tfrecord", found.paths, raw=True)
    read_fields(dataset, summary, verify=verify)
    if summary.examined:
        summary.notes.append("The records are not Examples, so they come as bytes.")


def _holds_examples(paths: str | list[str]) -> bool:
    """Another kind of message can parse as an Example with no features."""
    first = itertools.islice(blocks(hr.tfrecord(paths)), _BLOCKS_TRIED)
    return any(any(block.rows()) for block in first if not isinstance(block, Failure))


def _describe_examples(found: Found, summary: Summary, *, verify: bool) -> None:
    keys: dict[str, _Key] = {}

    def examine(record: dict[str, Any]) -> None:
        for name, value in record.items():
            if name not in keys and len(keys) < MOST_FIELDS:
                keys[name] = _Key()
            if key := keys.get(name):
                key.add(value)

    read(hr.tfrecord(found.paths), summary, examine, verify=verify)
    summary.fields = [keys[name].field(name, summary.examined) for name in sorted(keys)]
    features = {
        field.path: hr.Feature(field.dtype, field.shape)
        for field in summary.fields
        if keys[field.path].is_uniform
    }
    is_whole = len(features) == len(keys) < MOST_FIELDS
    summary.load = call_text("tfrecord", found.paths, *[features] * is_whole)
    if any(key.step_sizes for key in keys.values()):
        summary.details["message"] = "SequenceExample"
    if not is_whole:
        why = "Some keys vary in kind" if len(features) < len(keys) else "There are too many keys"
        summary.notes.append(f"{why}, so they are read with no Features.")
    elif summary.examined != summary.count and not summary.faults:
        summary.notes.append("If a later record has another size for a key, give that (None,).")


class _Key:
    """What the records so far have held under one key."""

    def __init__(self) -> None:
        self._kinds: set[str] = set()
        self._sizes: set[int] = set()
        self.step_sizes: set[int] = set()
        self._is_list = False
        self._is_text = True
        self._present = 0
        self._first: Any = None

    def add(self, value: Any) -> None:
        is_list = isinstance(value, list)
        self._is_list |= is_list
        for values in value if is_list else [value]:
            kind = values.dtype.kind  # "b" for a feature with no kind
            if is_list:
                self.step_sizes.add(len(values))
            if kind == "b":
                continue
            self._kinds.add(kind)
            if not is_list:
                self._sizes.add(len(values))
            if kind == "O" and self._is_text:
                self._is_text = all(map(_is_text, values[:_VALUES_SEEN]))
        if is_list or value.dtype.kind != "b":
            self._present += 1
        if self._first is None and len(value):
            self._first = value

    @property
    def is_uniform(self) -> bool:
        return len(self._kinds) < 2 and not (self._is_list and self._sizes)

    def field(self, name: str, records: int) -> FieldSummary:
        names = {"f": "float32", "i": "int64", "O": "str" if self._is_text else "bytes"}
        dtype = " or ".join(names[kind] for kind in sorted(self._kinds)) or "float32"
        shape = self._shape(always=self._present == records)
        notes = ["a feature list" * self._is_list, missing_note(records - self._present, records)]
        return FieldSummary(
            name, dtype, shape, self._sample(dtype, shape), "; ".join(filter(None, notes))
        )

    def _shape(self, *, always: bool) -> Shape:
        """A key that may be missing varies in size, as a default would pass for data."""
        sizes = self.step_sizes if self._is_list else self._sizes
        size = min(sizes) if len(sizes) == 1 and 0 not in sizes else None
        if self._is_list:
            return (None,) if size == 1 else (None, size)
        if not always:
            return (None,)
        return () if size == 1 else (size,)

    def _sample(self, dtype: str, shape: Shape) -> str:
        def shown(values: Any) -> Any:
            return [each.decode(errors="replace") for each in values] if dtype == "str" else values

        if self._first is None:
            return "[]"
        if not isinstance(self._first, list):
            values = shown(self._first[:_VALUES_SHOWN])
            return glimpse(values if shape else values[0])
        steps = [shown(step[:_VALUES_SHOWN]) for step in self._first[:_VALUES_SHOWN]]
        return glimpse(steps if len(shape) > 1 else [each for step in steps for each in step])


def _is_text(value: bytes) -> bool:
    try:
        return "".join(value.decode().split()).isprintable()
    except UnicodeDecodeError:
        return False
