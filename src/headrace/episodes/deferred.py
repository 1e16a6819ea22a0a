"""An episode's columns, each made only when it is used.

A shuffled sample of a large dataset opens an episode to read two or three of its dozens of columns.
Making, slicing and unpickling all of them would cost more than the reads.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol

from headrace.data.keys import Positions
from headrace.episodes.columns import REFERENCE_BYTES, Column, Selected, frozen, select, within
from headrace.support.tags import tagged


class ColumnMaker(Protocol):
    """Small and picklable, as a `LazyColumn` is."""

    def column(self, number: int) -> Column: ...


@tagged("episodes.deferred.Deferred")
class Deferred:
    """Each of `entries` is a column, or the number of one of `maker`'s, taken at `steps`."""

    __slots__ = ("_made", "_maker", "_steps", "entries")

    def __init__(
        self,
        maker: ColumnMaker,
        entries: tuple[int | Column, ...],
        steps: range | Positions | None = None,
    ) -> None:
        self._maker = maker
        self._steps = steps
        self._made: dict[int, Column] = {}
        self.entries = entries

    def __reduce__(self) -> tuple[Any, ...]:
        return Deferred, (self._maker, self.entries, self._steps)

    def __getitem__(self, number: int) -> Column:
        column = self._made.get(number)
        if column is None:
            column = self._made[number] = self._make(self.entries[number])
        return column

    def _make(self, entry: int | Column) -> Column:
        if not isinstance(entry, int):
            return frozen(entry)
        column = self._maker.column(entry)
        return column if self._steps is None else Selected(column, self._steps)

    def __iter__(self) -> Iterator[Column]:
        return map(self.__getitem__, range(len(self.entries)))

    @property
    def nbytes(self) -> int:
        own = [REFERENCE_BYTES if isinstance(each, int) else each.nbytes for each in self.entries]
        return sum(own) + getattr(self._steps, "nbytes", 0)

    def select(self, which: range | Positions) -> Deferred:
        entries = [each if isinstance(each, int) else select(each, which) for each in self.entries]
        steps = which if self._steps is None else within(self._steps, which)
        return Deferred(self._maker, tuple(entries), steps)

    def with_entries(self, entries: list[int | Column]) -> Deferred:
        return Deferred(self._maker, tuple(entries), self._steps)
