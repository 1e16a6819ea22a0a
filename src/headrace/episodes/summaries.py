"""Moments and quantiles of a stream of rows, in bounded memory."""

import math
from typing import NamedTuple

import numpy as np

from headrace.data.keys import Array

QUANTILE_POINTS = 1001

_VALUES_PER_LEVEL = 4_000_000
_FEWEST_ROWS, _MOST_ROWS = 4096, 131_072


class Summary(NamedTuple):
    """Each array has a value for each dimension, along its last axis."""

    rows: int
    mean: Array
    std: Array
    least: Array
    greatest: Array
    quantiles: Array
    """The values at evenly spaced quantiles, from 0 to 1."""

    rank_error: float


def _capacity(width: int) -> int:
    return min(_MOST_ROWS, max(_FEWEST_ROWS, _VALUES_PER_LEVEL // max(1, width)))


class RunningSummary:
    """Sorted runs of rows are halved as they fill, each row then standing for twice as many.

    Halving a run whose rows weigh `w` moves any rank by at most `w`, which gives the error bound.
    Until the first halving, all is exact.
    """

    def __init__(self, shape: tuple[int, ...], capacity: int | None = None) -> None:
        self.shape = shape
        width = math.prod(shape)
        self._capacity = capacity or _capacity(width)
        self._levels: list[list[Array]] = [[]]
        self._pending = self._absorbed = 0
        self._halvings = 0
        self._rank_error = 0
        self._mean, self._squares = np.zeros(width), np.zeros(width)
        self._least, self._greatest = np.full(width, np.inf), np.full(width, -np.inf)

    @property
    def count(self) -> int:
        return self._absorbed + self._pending

    def add(self, rows: Array) -> None:
        self._levels[0].append(rows.reshape(len(rows), len(self._mean)))
        self._pending += len(rows)
        if self._pending > self._capacity:
            self._push(0, self._absorb_pending())

    def add_each(self, rows: Array) -> None:
        """As if they came one by one, so that the result does not depend on where blocks end."""
        while len(rows):
            room = self._capacity + 1 - self._pending
            self.add(rows[:room])
            rows = rows[room:]

    def _absorb_pending(self) -> Array:
        rows: Array = np.concatenate(self._levels[0], dtype=np.float64)
        self._levels[0], self._pending = [], 0
        # Merging sums of squared deviations loses nothing when the mean dwarfs the spread.
        mean, before, total = rows.mean(0), self._absorbed, self._absorbed + len(rows)
        shift = mean - self._mean
        self._squares += ((rows - mean) ** 2).sum(0) + shift**2 * before * len(rows) / total
        self._mean += shift * len(rows) / total
        self._least = np.minimum(self._least, rows.min(0))
        self._greatest = np.maximum(self._greatest, rows.max(0))
        self._absorbed = total
        return rows

    def _push(self, level: int, rows: Array) -> None:
        rows.sort(axis=0)
        self._halvings += 1
        self._rank_error += 2**level
        if level + 1 == len(self._levels):
            self._levels.append([])
        above = self._levels[level + 1]
        above.append(rows[self._halvings % 2 :: 2].copy())  # alternating, so that errors cancel
        if sum(map(len, above)) > self._capacity:
            self._levels[level + 1] = []
            self._push(level + 1, np.concatenate(above))

    def finish(self) -> Summary:
        if self._pending:
            self._levels[0] = [np.sort(self._absorb_pending(), axis=0)]
        std = np.sqrt(self._squares / self.count)
        # A run of odd length also changes the total, by as much again at most.
        error = (2 * self._rank_error + 2) / self.count if self._halvings else 0.0
        extremes = self._least, self._greatest
        return Summary(self.count, self._mean, std, *extremes, self._quantiles(), error)

    def _quantiles(self) -> Array:
        parts = [(rows, 2**level) for level, held in enumerate(self._levels) for rows in held]
        values = np.concatenate([rows for rows, _ in parts])
        if not self._halvings:
            return values if len(values) <= QUANTILE_POINTS else at_quantiles(values, _POINTS)
        weights = np.concatenate([np.full(len(rows), weight) for rows, weight in parts])
        ranks = _POINTS * (weights.sum() - 1)
        table = np.empty((QUANTILE_POINTS, values.shape[1]))
        for i, column in enumerate(values.T):
            order = column.argsort(kind="stable")  # which only has to merge the sorted runs
            table[:, i] = column[order[weights[order].cumsum().searchsorted(ranks, "right")]]
        table[0], table[-1] = self._least, self._greatest
        return table


_POINTS = np.linspace(0, 1, QUANTILE_POINTS)


def at_quantiles(ordered: Array, shares: Array) -> Array:
    """As `np.quantile` on the first axis, for values that are sorted along it."""
    places = shares * (len(ordered) - 1)
    below, above = (ordered[side(places).astype(int)] for side in (np.floor, np.ceil))
    part = (places % 1).reshape(places.shape + (1,) * (ordered.ndim - 1))
    return np.asarray(np.where(below == above, below, below + (above - below) * part))


class SummaryWithGaps:
    """It leaves out NaN, so each dimension has rows of its own."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        width = math.prod(shape)
        self._dimensions = [RunningSummary((), _capacity(width)) for _ in range(width)]

    @property
    def count(self) -> int:
        """That of the dimension with the fewest values."""
        return min((each.count for each in self._dimensions), default=0)

    def add(self, rows: Array) -> None:
        for summary, values in zip(self._dimensions, rows.reshape(len(rows), -1).T, strict=True):
            summary.add_each(values[~np.isnan(values)])

    add_each = add

    def finish(self) -> Summary:
        _, *moments, tables, errors = zip(
            *(each.finish() for each in self._dimensions), strict=True
        )
        if len(set(map(len, tables))) > 1:
            tables = tuple(at_quantiles(table, _POINTS) for table in tables)
        mean, std, least, greatest = map(np.concatenate, moments)
        return Summary(self.count, mean, std, least, greatest, np.hstack(tables), max(errors))
