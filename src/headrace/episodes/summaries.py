"""Moments and quantiles of a stream of rows, in bounded memory."""

import math

import numpy as np

from headrace.data.keys import Array

QUANTILE_POINTS = 1001

_VALUES_PER_LEVEL = 4_000_000
_FEWEST_ROWS, _MOST_ROWS = 4096, 131_072


class RunningSummary:
    """Sorted runs of rows are halved as they fill, each row then standing for twice as many.

    Halving a run whose rows weigh `w` moves any rank by at most `w`, which gives the error bound.
    Until the first halving, all is exact.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        width = math.prod(shape)
        self._capacity = min(_MOST_ROWS, max(_FEWEST_ROWS, _VALUES_PER_LEVEL // max(1, width)))
        self._levels: list[list[Array]] = [[]]
        self._pending = 0
        self._halvings = 0
        self._rank_error = 0
        self.count = 0
        self.mean, self._squares = np.zeros(width), np.zeros(width)
        self.least, self.greatest = np.full(width, np.inf), np.full(width, -np.inf)

    def add(self, rows: Array) -> None:
        self._levels[0].append(rows.reshape(len(rows), len(self.mean)))
        self._pending += len(rows)
        if self._pending > self._capacity:
            self._push(0, self._absorb_pending())

    def _absorb_pending(self) -> Array:
        rows: Array = np.concatenate(self._levels[0], dtype=np.float64)
        self._levels[0], self._pending = [], 0
        # Merging sums of squared deviations loses nothing when the mean dwarfs the spread.
        mean, total = rows.mean(0), self.count + len(rows)
        shift = mean - self.mean
        self._squares += ((rows - mean) ** 2).sum(0) + shift**2 * self.count * len(rows) / total
        self.mean += shift * len(rows) / total
        self.least = np.minimum(self.least, rows.min(0))
        self.greatest = np.maximum(self.greatest, rows.max(0))
        self.count = total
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

    def finish(self) -> tuple[Array, Array, float]:
        """The standard deviation, the values at evenly spaced quantiles, and their rank error."""
        if self._pending:
            self._levels[0] = [self._absorb_pending()]
        std = np.sqrt(self._squares / self.count)
        parts = [(rows, 2**level) for level, held in enumerate(self._levels) for rows in held]
        values = np.concatenate([rows for rows, _ in parts])
        if not self._halvings:
            if len(values) <= QUANTILE_POINTS:
                return std, np.sort(values, axis=0), 0.0
            return std, np.quantile(values, np.linspace(0, 1, QUANTILE_POINTS), axis=0), 0.0
        weights = np.concatenate([np.full(len(rows), weight) for rows, weight in parts])
        ranks = np.linspace(0, weights.sum() - 1, QUANTILE_POINTS)
        table = np.empty((QUANTILE_POINTS, values.shape[1]))
        for i, column in enumerate(values.T):
            order = column.argsort()
            table[:, i] = column[order[weights[order].cumsum().searchsorted(ranks, "right")]]
        table[0], table[-1] = self.least, self.greatest
        # A run of odd length also changes the total, by as much again at most.
        return std, table, (2 * self._rank_error + 2) / self.count
