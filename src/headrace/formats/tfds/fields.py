"""A dataset's features as fields: which keys each has, and how sequences nest its items."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from headrace.data import trees
from headrace.data.keys import Array, Positions
from headrace.formats import _records
from headrace.formats.tfds.schema import Leaf
from headrace.formats.tfds.shards import Misfit, TfdsRecord, TfdsShard, located
from headrace.formats.tfds.values import BYTES, FLOATS, INTEGERS, resolved, values_of
from headrace.support import _native
from headrace.support.errors import DataError
from headrace.support.tags import tagged

_KINDS = {BYTES: "bytes", FLOATS: "floats", INTEGERS: "integers"}
_STRIDE = 512  # integers: about how many are decoded to get at one, and share an index entry
_MAX_EMPTY_ITEMS = 1 << 24
_MISMATCH = "Check that features.json belongs to these shards."


class TfdsField:
    """A leaf, and its keys from number `key` on: its values, their shapes, and row lengths."""

    def __init__(self, leaf: Leaf, key: int, *, decode: bool) -> None:
        self.leaf = leaf
        self.path = "/".join(leaf.names)
        self.values = values_of(leaf, key, decode=decode)
        self.inner_levels = leaf.levels[1:]
        self._is_optional = leaf.optional and not leaf.levels  # TFDS leaves no sequence out
        self._has_shapes = leaf.storage in ("bytes", "zlib") and leaf.shape.count(None) > 1
        stems = [f"{self.path}/value", f"{self.path}/shape"] if self._has_shapes else [self.path]
        rows = [f"{stems[0]}/ragged_row_lengths_{i}" for i in range(len(self.inner_levels))]
        self.keys = [f"{stem}/ragged_flat_values" if rows else stem for stem in stems] + rows
        self._row_keys = range(key + len(stems), key + len(self.keys))
        self._kinds = [self.values.kind] + [INTEGERS] * (len(self.keys) - 1)
        width = self.values.width or 1
        self.strides = [-(-_STRIDE // width) * width] + [_STRIDE] * (len(self.keys) - 1)

    def is_missing(self, record: TfdsRecord) -> bool:
        return self._is_optional and record.kind(self.values.key) == _records.ABSENT

    def stored_length(self, record: TfdsRecord) -> int | None:
        """The outermost sequence's length, if this field tells it. It checks the keys' kinds."""
        for key, kind in enumerate(self._kinds, self.values.key):
            found = record.kind(key)
            if found != kind and (found == _records.ABSENT or record.count(key)):
                name = self.keys[key - self.values.key]
                got = _KINDS.get(found, "the record has no such key")
                raise Misfit(f"expected {_KINDS[kind]} under {name!r}, but got {got}. {_MISMATCH}")
        if self._row_keys:
            return record.count(self._row_keys[0])
        width = self.values.width
        return record.count(self.values.key) // width if width else None

    def check(self, record: TfdsRecord, length: int) -> None:
        """Raises unless its counts fit an outermost sequence of `length`, which is 1 for none."""
        total, values = length, self.values
        for key, level in zip(self._row_keys, self.inner_levels, strict=True):
            rows = _row_lengths(record, key)
            if len(rows) != total or not ((rows >= 0 if level is None else rows == level).all()):
                raise Misfit(f"the lengths of its rows do not fit together. {_MISMATCH}")
            total = sum(rows.tolist())
        count = record.count(values.key)
        if total > max(count, _MAX_EMPTY_ITEMS):
            raise Misfit(f"it claims {total:,} items, but has {count:,} values. {_MISMATCH}")
        if values.width is None:
            resolved(values.shape, count, total)
        elif count != total * values.width:
            raise Misfit(
                f"expected {total * values.width:,} stored values, for {total:,} of shape "
                f"{self.leaf.shape}, but got {count:,}. {_MISMATCH}"
            )
        if self._has_shapes and record.count(values.key + 1) != total * len(values.shape):
            raise Misfit(f"expected a shape for each of its {total:,} values. {_MISMATCH}")

    def take(self, record: TfdsRecord, steps: Positions, length: int) -> Array | list[Any]:
        """These elements of the outermost sequence: stacked, or a list if they can differ."""
        items, total, chosen = steps, length, []
        for key in self._row_keys:
            rows = _row_lengths(record, key)
            sizes, total = rows[items], int(rows.sum())
            shifts = rows.cumsum()[items] - sizes.cumsum()
            items = np.repeat(shifts, sizes) + np.arange(sizes.sum())
            chosen.append(sizes)
        found = self.values.take(record, items, total)
        for depth in reversed(range(len(chosen))):
            level = self.inner_levels[depth]
            if level is not None and isinstance(found, np.ndarray):
                found = found.reshape(len(chosen[depth]), level, *found.shape[1:])
            else:
                bounds = itertools.pairwise([0, *chosen[depth].cumsum().tolist()])
                found = [found[start:stop] for start, stop in bounds]
                if depth == len(chosen) - 1:
                    found = list(map(self._stacked_if_alike, found))
        return found

    def _stacked_if_alike(self, items: Array | list[Any]) -> Array | list[Any]:
        if isinstance(items, np.ndarray):
            return items
        if not items:
            return np.empty((0, *(size or 0 for size in self.values.shape)), self.values.dtype)
        stacked = _native.stack_arrays(items)
        return items if stacked is None else stacked

    def whole(self, record: TfdsRecord, length: int) -> Any:
        if self.is_missing(record):
            return None
        if not self.leaf.levels:
            return self.values.one(record, 0, 1)
        found = self.take(record, np.arange(length), length)
        return found if self.inner_levels else self._stacked_if_alike(found)

    def blame(
        self, record: TfdsRecord, error: DataError, name: str, steps: Sequence[int], length: int
    ) -> DataError:
        """`error`, which came of reading `steps`, with the place of the first that is at fault."""
        for step in steps if self.leaf.levels else ():
            try:
                self.take(record, np.array([step]), length)
            except DataError as fault:
                return record.error(fault, name, step)
        return record.error(error, name)


def _row_lengths(record: TfdsRecord, key: int) -> Positions:
    rows = np.empty(record.count(key), np.int64)
    record.numbers(key, 0, rows)
    return rows


@tagged("formats.tfds.fields.Features")
class Features:
    """All fields of a dataset. Each process has one for each description, from `features_of`."""

    def __init__(self, description: str) -> None:
        self.description = description
        decode, leaves = json.loads(description)
        self.fields: list[TfdsField] = []
        keys: list[str] = []
        for parts in leaves:
            leaf = Leaf._make(tuple(part) if isinstance(part, list) else part for part in parts)
            self.fields.append(TfdsField(leaf, len(keys), decode=decode))
            keys += self.fields[-1].keys
        if len(set(keys)) < len(keys):
            twice = next(key for i, key in enumerate(keys) if key in keys[:i])
            raise Misfit(f"two of its features are stored under one key, {twice!r}.")
        self._locator = _records.Locator(keys, [s for field in self.fields for s in field.strides])

    def __reduce__(self) -> tuple[Any, ...]:
        return _described, (self.description,)

    @functools.cached_property
    def tree(self) -> DictDecoder:
        return DictDecoder(self.fields)

    def record(self, shard: TfdsShard, number: int, start: int, stop: int) -> TfdsRecord:
        """Read whole and verified."""
        try:
            payload = shard.payload(number, start, stop)
        except DataError as error:
            raise located(shard, number, str(error)) from None
        return self.record_from(shard, number, start, payload)

    def record_from(self, shard: TfdsShard, number: int, start: int, payload: bytes) -> TfdsRecord:
        table = self._locator.table_of(payload)
        if table is None:
            raise located(shard, number, "expected an Example, but it does not parse.", "", start)
        return TfdsRecord(shard, number, start, table, payload)


def features_of(leaves: Sequence[Leaf], *, decode: bool = True) -> Features:
    return _described(json.dumps([decode, leaves], separators=(",", ":")))


@functools.lru_cache(maxsize=256)
def _described(description: str) -> Features:
    return Features(description)


def common_length(
    fields: Sequence[TfdsField], record: TfdsRecord, name: Callable[[TfdsField], str]
) -> int:
    """The length of the sequence that `fields` are in, once all are found to fit it."""
    field = fields[0]
    try:
        present, lengths = [], []
        for field in fields:
            if not field.is_missing(record):
                present.append(field)
                if (found := field.stored_length(record)) is not None:
                    lengths.append(found)
        length = fields[0].leaf.levels[0] if fields[0].leaf.levels else 1
        if length is None and not lengths and any(record.count(f.values.key) for f in present):
            raise Misfit("both its length and a dimension are unknown, and no other field tells.")
        if length is None:
            length = max(lengths, key=lengths.count, default=0)  # the odd one out is to blame
        for field in present:
            field.check(record, length)
    except Misfit as error:
        raise record.error(error, name(field)) from None
    return length


class DictDecoder:
    """Decodes some fields of a record into nested dicts."""

    def __init__(self, fields: Sequence[TfdsField]) -> None:
        tree: dict[str, Any] = {}
        groups: dict[object, list[TfdsField]] = {}
        for field in fields:
            names, levels, group, *_ = field.leaf
            branch = tree
            for name in names[:-1]:
                branch = branch.setdefault(name, {})
            branch[names[-1]] = field
            groups.setdefault(names[:group] if levels else None, []).append(field)
        self._structure = trees.flatten(tree)[1]
        self._groups = list(groups.values())
        numbers = {id(f): number for number, group in enumerate(self._groups) for f in group}
        self._fields = [(field, numbers[id(field)]) for field in fields]
        self._keys = max((field.values.key + len(field.keys) for field in fields), default=0)
        self._is_ragged = any(field.inner_levels for field in fields)
        self._latest: tuple[bytes | None, list[int]] = None, []

    def lengths(self, record: TfdsRecord) -> list[int]:
        """The length of each group. A record with the last one's counts is not checked again."""
        entries = record.entries(self._keys)
        known, lengths = self._latest
        if entries != known or self._is_ragged:
            lengths = [common_length(group, record, _path) for group in self._groups]
            self._latest = entries, lengths
        return lengths

    def decode(self, record: TfdsRecord) -> dict[str, Any]:
        lengths, leaves = self.lengths(record), []
        for field, group in self._fields:
            length = lengths[group]
            try:
                leaves.append(field.whole(record, length))
            except DataError as error:
                raise field.blame(record, error, field.path, range(length), length) from None
        tree: dict[str, Any] = trees.unflatten(self._structure, leaves)
        return tree


def _path(field: TfdsField) -> str:
    return field.path
