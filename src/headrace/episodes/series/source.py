"""`series`: the episodes of a table."""

from __future__ import annotations

import datetime
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from headrace.api.dataset import Dataset, Indexed
from headrace.api.sources import source
from headrace.cache.memory import CACHE_FIELDS, Cache
from headrace.data.blocks import Block, Rows
from headrace.data.keys import Positions, source_keys
from headrace.episodes.episode import Episode
from headrace.episodes.series.table import Gap, Grouping, SortedTable
from headrace.graph.context.run import Run
from headrace.graph.node import Node
from headrace.graph.prepass import PrePass
from headrace.operators.calls.calling import call_rows
from headrace.support.arguments import byte_count, type_name
from headrace.support.tags import tagged

_GAPS = Real, datetime.timedelta, np.timedelta64


def series(
    rows: Dataset[Any] | Iterable[Mapping[str, Any]],
    *,
    by: str | Sequence[str] | None = None,
    time: str | None = None,
    gap: Gap = None,
    memory: int | str = "512MB",
) -> Indexed[Episode]:
    """An episode for each series in a table of dict rows, from which `steps` makes windows.

    The rows are read and sorted once, at first need, and kept in a temporary file.

    Args:
        rows: Any finite dataset of dicts, in any order.
        by: The column or columns that name a row's series. Episodes come in the sorted order of
            those values, and have them in `meta`.
        time: The column by which each series is sorted. With none, rows keep their order.
        gap: A series is cut wherever `time` rises by more than this number or duration.
        memory: About how much the sorting may use. Beyond that, it spills to disk.

    >>> table = hr.arrays({"shop": ["b", "a", "b", "b"], "day": [2, 1, 1, 9]})
    >>> episodes = hr.series(table, by="shop", time="day", gap=1)
    >>> [(episode.meta["shop"], episode["day"].tolist()) for episode in episodes]
    [('a', [1]), ('b', [1, 2]), ('b', [9])]
    """
    if isinstance(rows, str | os.PathLike | Mapping) or hasattr(type(rows), "iloc"):
        raise TypeError(
            f"series expected a dataset of rows, but got {type_name(rows)}. For a file, pass "
            "hr.parquet(path) or hr.csv(path), and for columns hr.arrays(dict(columns))."
        )
    if isinstance(rows, Dataset) and rows._node.output.endless:
        raise ValueError("series expected rows with an end. Repeat the samples, and not the rows.")
    names = () if by is None else (by,) if isinstance(by, str) else by
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"series expected the name of a column, or a list of them, as by, but got "
            f"{type_name(by)}. To group by a function's value, add it to the rows in a map."
        )
    if not isinstance(time, str | None):
        raise TypeError(f"series expected the name of a column as time, but got {type_name(time)}.")
    if len({*names, time}) <= len(names):
        raise ValueError(f"series expected each column once in by and time, but got {by}, {time}.")
    if gap is not None:
        _check_gap(gap, time)
    grouping = Grouping(tuple(names), time, gap)
    return Indexed(Series(source(rows)._node, grouping, byte_count(memory, "series' memory")))


def _check_gap(gap: Any, time: str | None) -> None:
    if time is None:
        raise TypeError("series got a gap, but no column to measure it in. Name that as time=.")
    if isinstance(gap, bool) or not issubclass(type(gap), _GAPS):
        raise TypeError(
            'series expected a number, or a duration such as np.timedelta64(5, "m"), as gap, but '
            f"got {type_name(gap)}."
        )
    if not gap > gap * 0:
        raise ValueError(f"series expected a gap above 0, but got {gap}.")


@tagged("episodes.series.Series", f"{CACHE_FIELDS} _described")
class Series(Cache):
    def __init__(self, parent: Node, grouping: Grouping, memory: int) -> None:
        super().__init__(parent, "series")
        by, time, gap = grouping
        self._described = {"by": list(by), "time": time, "gap": None if gap is None else str(gap)}
        build = functools.partial(SortedTable, grouping, memory)
        self.prepass = PrePass(f"Sorting {parent.name} into series", parent, build)

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | self._described

    def length(self) -> int:
        return len(self.prepass.result())

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        numbers = Rows(positions.tolist(), source_keys(positions))
        return call_rows(self.name, self.prepass.result().episode, numbers, run)
