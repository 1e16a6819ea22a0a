"""Turns blocks of rows into chunks: an array of a fixed width for each column."""

from __future__ import annotations

import collections
import datetime
import itertools
import numbers
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from headrace.data import trees
from headrace.data.blocks import Block, Columns, join, raising
from headrace.data.exact_arrays import has_mask
from headrace.data.keys import Array
from headrace.data.stacking import collate
from headrace.episodes.fields import Names, named_values, unknown_path
from headrace.support.arguments import type_name
from headrace.support.errors import DataError
from headrace.support.system.memory_file import MemoryFile

# A generator gives blocks of one row, and NumPy is slow on those.
_LEAST_ROWS, _ENOUGH_BYTES = 1024, 1_000_000
_EXACT_INTEGERS = 2**53  # of float64


class Chunk(NamedTuple):
    groups: Array
    """The number of each row's series, in the order in which they were first met."""

    times: Array
    """With no column of times, these are the rows' numbers."""

    values: list[Array]
    """The other columns, as `ChunkMaker.stored` lists them."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.groups, self.times, *self.values))


class ChunkMaker:
    """It pickles objects into `file` as they come, and keeps only where they lie."""

    def __init__(self, by: tuple[str, ...], time: str | None, file: MemoryFile) -> None:
        self._by, self._time, self._file = by, time, file
        self.count = 0
        self.names: dict[str, Names] = {}
        self.stored: list[str] = []
        self.dtypes: dict[str, np.dtype[Any]] = {}
        """Each holds all values so far. A file of text may have whole numbers before fractions."""

        self.groups: dict[Any, int] = collections.defaultdict(itertools.count().__next__)
        """By the value of `by`, or by a tuple of them if there is not just one."""

        self._shapes: dict[str, tuple[int, ...]] = {}
        self._has_zone: set[bool] = set()
        self._has_large_integers: set[str] = set()

    def chunks(self, blocks: Iterator[Block]) -> Iterator[Chunk]:
        held: list[Block] = []
        rows = nbytes = 0
        for block in raising(blocks):
            held.append(block)
            rows, nbytes = rows + len(block), nbytes + block.nbytes()
            if rows >= _LEAST_ROWS or nbytes >= _ENOUGH_BYTES:
                yield self._chunk(join(held))
                held, rows, nbytes = [], 0, 0
        if held:
            yield self._chunk(join(held))

    def _chunk(self, block: Block) -> Chunk:
        count, columns = len(block), self._columns(block)
        if self._time is not None:
            columns[self._time] = self._as_times(columns[self._time])
        for path, array in columns.items():
            self._note(path, array)
        times = columns[self._time] if self._time else np.arange(self.count, self.count + count)
        values = [self._of_fixed_width(columns[path]) for path in self.stored]
        chunk = Chunk(self._groups_of(columns, count), times, values)
        self.count += count
        return chunk

    def _columns(self, block: Block) -> dict[str, Array]:
        try:
            tree = _stacked(block)
        except DataError as error:
            raise DataError(
                f"series expected rows that are alike, but those from row {self.count:,} on are "
                f"not: {error} For nulls among whole numbers, give the reader fill=."
            ) from None
        if not isinstance(tree, dict):
            raise DataError(
                f"series expected each row to be a dict, but got {type_name(tree)}. Name the "
                "parts in a map first."
            )
        named = list(named_values(tree))
        if not self.names:
            self._start({"/".join(names): names for names, _ in named})
        columns = {"/".join(names): _plain(names, values) for names, values in named}
        if odd := columns.keys() ^ self.names.keys():
            raise DataError(
                f"series expected the same columns in all rows, but {min(odd)!r} comes or goes at "
                f"about row {self.count:,}. Make them alike in a map first."
            )
        return columns

    def _start(self, names: dict[str, Names]) -> None:
        keys = [*self._by, *filter(None, [self._time])]
        for path in keys:
            if path not in names:
                raise unknown_path(path, list(names))
        self.names, self.stored = names, [path for path in names if path not in keys]

    def _note(self, path: str, array: Array) -> None:
        held = set(map(type, array.flat)) if array.dtype.hasobject else set()
        if type(None) in held and any(issubclass(each, numbers.Number) for each in held):
            raise DataError(
                f"series expected a number in each row of {path!r}, but some from row "
                f"{self.count:,} on have None. Give the reader fill=, or fill them in a map."
            )
        known = self.dtypes.setdefault(path, array.dtype)
        shape = self._shapes.setdefault(path, array.shape[1:])
        kinds = {known.kind, array.dtype.kind}
        if shape != array.shape[1:] or not (len(kinds) == 1 or kinds <= set("iuf")):
            raise DataError(
                f"series expected one kind of value in {path!r}, but got {known} of shape {shape} "
                f"and, at about row {self.count:,}, {array.dtype} of shape {array.shape[1:]}. Make "
                "them alike in a map, or for nulls give the reader fill=."
            )
        self.dtypes[path] = np.result_type(known, array.dtype)
        is_wide = array.dtype.kind in "iu" and array.itemsize == 8 and array.size
        if is_wide and max(int(array.max()), -int(array.min())) > _EXACT_INTEGERS:
            self._has_large_integers.add(path)
        if self.dtypes[path].kind == "f" and path in self._has_large_integers:
            raise DataError(
                f"series got both floats and very large integers in {path!r}, which no dtype "
                "holds exactly. Convert them in a map first."
            )

    def _as_times(self, values: Array) -> Array:
        if values.ndim == 1 and values.dtype.hasobject:
            values = np.array(
                list(map(self._as_time, values.tolist(), itertools.count())), "M8[us]"
            )
        if values.ndim != 1 or values.dtype.kind not in "iufmM":
            raise DataError(
                f"series expected a number or a time in {self._time!r}, but got {values.dtype} of "
                f"shape {values.shape[1:]}."
            )
        if not (is_known := np.isfinite(values)).all():
            raise self._no_time(int(is_known.argmin()), values[is_known.argmin()])
        return values

    def _as_time(self, value: Any, row: int) -> Any:
        """Text is not sorted as it is, since "10/1" would come before "9/1"."""
        try:
            if isinstance(value, str):
                value = datetime.datetime.fromisoformat(value)
        except ValueError:
            pass
        if not isinstance(value, datetime.date):
            raise self._no_time(row, value)
        self._has_zone.add(has_zone := getattr(value, "tzinfo", None) is not None)
        if len(self._has_zone) > 1:
            raise DataError(
                f"series got times with and without a time zone in {self._time!r}, such as {value} "
                f"in row {self.count + row:,}. Give all of them a zone in a map first."
            )
        if has_zone:
            return value.astimezone(datetime.UTC).replace(tzinfo=None)  # type: ignore[attr-defined]
        return value

    def _no_time(self, row: int, value: object) -> DataError:
        shown = f"{value!r:.40}" if isinstance(value, str) else f"{value!s:.40}"
        return DataError(
            f"series expected a number, a time, or text such as 2024-01-31 08:00 in {self._time!r}"
            f", but row {self.count + row:,} has {shown}. Filter such rows out, or convert them in "
            "a map."
        )

    def _groups_of(self, columns: dict[str, Array], count: int) -> Array:
        if not self._by:
            return np.full(count, self.groups[()], np.int32)
        for path in self._by:
            if columns[path].ndim != 1:
                raise DataError(
                    f"series expected one value in {path!r} to group by, but got the shape "
                    f"{columns[path].shape[1:]}. Take it out of the array in a map first."
                )
        first, *others = (columns[path] for path in self._by)
        if not others and not first.dtype.hasobject:
            distinct, places = np.unique(first, return_inverse=True)
            return self._numbered(_as_keys(distinct))[places]
        keys = list(map(_as_keys, (first, *others)))
        return self._numbered(list(zip(*keys, strict=True)) if others else keys[0])

    def _numbered(self, keys: list[Any]) -> Array:
        known = len(self.groups)
        try:
            groups = np.fromiter(map(self.groups.__getitem__, keys), np.int32, len(keys))
        except TypeError as error:
            raise DataError(f"series cannot group by {', '.join(self._by)}: {error}.") from None
        for key in itertools.islice(reversed(self.groups), len(self.groups) - known):
            for path, value in zip(self._by, key if self._by[1:] else [key], strict=True):
                if value is None or value != value:
                    raise DataError(
                        f"series expected a value in {path!r} to group by, but a row from "
                        f"{self.count:,} on has {value}. Filter such rows out, or fill them."
                    )
        return groups

    def _of_fixed_width(self, values: Array) -> Array:
        if not values.dtype.hasobject:
            return values
        items = values.ravel().tolist()
        places = np.arange(len(items))
        if set(map(type, items)) <= {str, bytes, type(None)}:  # Most text repeats.
            codes = dict(zip(dict.fromkeys(items), itertools.count()))
            places, items = np.fromiter(map(codes.__getitem__, items), int), list(codes)
        pickles = list(map(pickle.dumps, items))
        sizes = np.fromiter(map(len, pickles), np.int64)
        offsets = self._file.append(b"".join(pickles)) + sizes.cumsum() - sizes
        return np.stack([offsets, sizes], 1)[places].reshape(*values.shape, 2)


def _stacked(block: Block) -> Any:
    if not isinstance(block, Columns):
        return collate(block.rows(), optional=True)
    paths = trees.paths(block.structure)
    columns = [
        collate([{path: value} for value in column])[path]
        if isinstance(column, list) and not set(map(type, column)) <= {str, bytes, type(None)}
        else column
        for path, column in zip(paths, block.columns, strict=True)
    ]
    return trees.unflatten(block.structure, columns)


def _plain(names: Names, values: Any) -> Array:
    if has_mask(values):
        raise DataError(f"series would lose the mask of {'/'.join(names)!r}. Fill it in a map.")
    if isinstance(values, list):
        return np.fromiter(values, object, len(values))
    array = np.asarray(values)
    return array.astype(object) if array.dtype.kind in "SUT" else array


def _as_keys(values: Array) -> list[Any]:
    """`tolist` would turn some times into integers."""
    return list(values) if values.dtype.kind in "mM" else values.tolist()
