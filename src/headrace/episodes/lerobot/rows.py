"""An episode's rows in a Parquet file, and the caches of the process that they are read through.

Only the row groups that hold the rows are read. One that other episodes share is kept for them.
In version 3 the metadata may name the wrong file, so the first read checks that the rows are the
episode's own, and otherwise finds them by counting the rows of all files.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from headrace.episodes.columns import StepLayout
from headrace.episodes.file_columns import KEPT_BYTES, error_in
from headrace.episodes.lerobot import files
from headrace.episodes.lerobot.features import BadValue, LeRobotField, to_numpy
from headrace.storage import FileRef, FileSpan, Stamp
from headrace.support.bounded_cache import ENTRY_BYTES, BoundedCache
from headrace.support.errors import DataError
from headrace.support.tags import tagged

_SMALL_FILE_BYTES = 1_000_000
_KEPT_FOOTER_BYTES, _KEPT_ENTRIES = 64_000_000, 100_000
_FOOTER_GROWTH = 8  # Parsed, a footer takes several times its size in the file.

_EPISODE_INDEX = LeRobotField("episode_index", "numbers", StepLayout(np.dtype(np.int64), ()))


class _Footer(NamedTuple):
    metadata: Any
    names: frozenset[str]
    firsts: list[int]
    """The first row of each row group, and then the number of rows."""
    leaves: list[str]
    """The path of each stored column."""


_row_groups: BoundedCache[Any] = BoundedCache(KEPT_BYTES, lambda each: ENTRY_BYTES + each.nbytes)
_footers: BoundedCache[_Footer] = BoundedCache(
    _KEPT_FOOTER_BYTES, lambda footer: _FOOTER_GROWTH * footer.metadata.serialized_size
)
_placed: BoundedCache[ParquetRows] = BoundedCache(_KEPT_ENTRIES)
_row_counts: BoundedCache[int] = BoundedCache(_KEPT_ENTRIES)


def footer_of(path: FileRef, stamp: Stamp) -> _Footer:
    def read() -> _Footer:
        with files.parquet_file(path, stamp) as file:
            metadata = file.metadata
            counts = [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]
            leaves = [metadata.schema.column(n).path for n in range(metadata.num_columns)]
            names = frozenset(file.schema_arrow.names)
        return _Footer(metadata, names, [0, *itertools.accumulate(counts)], leaves)

    return _footers.get((path, stamp), read)


@tagged("episodes.lerobot.columns.Rows", reader="lerobot")
class ParquetRows(NamedTuple):
    """An episode's rows in a Parquet file."""

    root: FileRef
    episode: int
    path: FileRef
    stamp: Stamp
    start: int
    length: int
    file_length: int
    """How many rows the file has, according to the metadata."""

    template: str | None = None
    """The pattern of the files' paths in version 3, whose metadata may name the wrong file."""

    dataset_start: int = 0
    """The place of its first row among those of all files."""

    def error(self, problem: object, field: str, step: int | None) -> DataError:
        return error_in(self.root, problem, self.episode, field, step)

    def footer(self) -> _Footer:
        footer = footer_of(self.path, self.stamp)
        if footer.firsts[-1] != self.file_length:
            raise DataError(
                f"The metadata gives {self.path} {self.file_length} rows, but it has "
                f"{footer.firsts[-1]}. Download both again, or correct the episodes' lengths."
            )
        return footer

    def values(self, name: str, first: int, stop: int, *, keep: bool = False) -> Any:
        """Steps of a column as one Arrow array. Only the row groups that hold them are read."""
        rows = self if self.template is None else _placed.get(self, self._checked)
        return rows._read(name, first, stop, keep)

    def _read(self, name: str, first: int, stop: int, keep: bool) -> Any:
        footer = self.footer()
        if name not in footer.names:
            raise DataError(
                f"{self.path} has no such column, only {', '.join(sorted(footer.names))}. Correct "
                "meta/info.json, or leave this field out with episode.keep(paths)."
            )
        first, stop, parts = first + self.start, stop + self.start, []
        group = bisect.bisect_right(footer.firsts, first) - 1
        while (low := footer.firsts[group]) < stop:
            high = footer.firsts[group + 1]
            values = self._row_group(footer, name, group, keep or low < first or high > stop)
            parts += values.slice(max(first - low, 0), min(stop, high) - max(first, low)).chunks
            group += 1
        return parts[0] if len(parts) == 1 else files.arrow().concat_arrays(parts)

    def spans(self, field: LeRobotField) -> list[FileSpan]:
        """What `values` would have to fetch for all steps."""
        if not self.path.remote:
            return []
        if (placed := _placed.find(self)) is not None and placed != self:
            return placed.spans(field)
        if self.length == self.file_length and self.stamp.size <= _SMALL_FILE_BYTES:
            return [FileSpan(self.path, self.stamp, 0, self.stamp.size)]
        footer, spans = self.footer(), []
        first = bisect.bisect_right(footer.firsts, self.start) - 1
        for group in range(first, bisect.bisect_left(footer.firsts, self.start + self.length)):
            for each in {field.name, "episode_index"} if self.template else {field.name}:
                if _row_groups.find((self.path, self.stamp, each, group)) is None:
                    spans += self._chunks(footer, each, group)
        return spans

    def _chunks(self, footer: _Footer, name: str, group: int) -> list[FileSpan]:
        leaves = [n for n, leaf in enumerate(footer.leaves) if f"{leaf}.".startswith(f"{name}.")]
        ranges = files.chunk_ranges(footer.metadata, self.stamp.size, group, leaves)
        return [FileSpan(self.path, self.stamp, *each) for each in ranges]

    def _row_group(self, footer: _Footer, name: str, group: int, keep: bool) -> Any:
        key = self.path, self.stamp, name, group
        if (values := _row_groups.find(key)) is None:
            with files.parquet_file(self.path, self.stamp, footer.metadata) as file:
                values = file.read_row_group(group, [name], use_threads=False)[name]
            if keep:
                _row_groups.put(key, values)
        return values

    def _checked(self) -> ParquetRows:
        """These rows if they belong to the episode, or else the rows that do."""
        try:
            self._check_owner()
        except DataError:
            if (found := self.counted_off()) is None:
                raise
            return found
        return self

    def _check_owner(self) -> None:
        if "episode_index" in self.footer().names:
            owners = to_numpy(self._read("episode_index", 0, self.length, False), _EPISODE_INDEX)
            if (strange := owners != self.episode).any():
                step = int(strange.argmax())
                raise BadValue(
                    f"Row {self.start + step} of {self.path} belongs to episode {owners[step]}. "
                    "Correct dataset_from_index and dataset_to_index in meta/episodes.",
                    step,
                )

    def counted_off(self) -> ParquetRows | None:
        """Where the files' own row counts put it, if the rows there are the episode's.

        LeRobot's reader joins all files and never looks at `data/file_index`. So its converter and
        its merging could write wrong ones for many releases.
        """
        start = self.dataset_start
        with contextlib.suppress(DataError):
            for path in files.numbered(self.root, self.template) if self.template else ():
                stamp = path.stamp()
                count = _row_counts.get((path, stamp), functools.partial(_count, path, stamp))
                if start + self.length <= count:
                    found = self._replace(path=path, stamp=stamp, start=start, file_length=count)
                    found._check_owner()
                    return found
                if (start := start - count) < 0:
                    break
        return None


def _count(path: FileRef, stamp: Stamp) -> int:
    return footer_of(path, stamp).firsts[-1]
