"""Statistics as LeRobot stores them, for each episode and for the whole dataset.

They are for each place on a feature's last axis. Those of a camera come from a sample of its
pixels, have the shape (channels, 1, 1), and for uint8 are scaled to the range from 0 to 1.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from headrace.data.keys import Array
from headrace.episodes import columns as lazy
from headrace.episodes.columns import Column
from headrace.episodes.summaries import RunningSummary, at_quantiles

Stats = dict[str, Any]
"""Nested lists, by the name of the statistic."""

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SAMPLED_FRAMES, _SAMPLED_SIDE = 6, 40
_MOST_VALUES = 2_000_000  # Of a feature with several axes, larger episodes are sampled.


def of_numbers(values: Array) -> Stats:
    rows = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
    if values.ndim > 2:
        rows = rows[:: 1 + rows.size // _MOST_VALUES]
    return _listed(_of_rows(rows), len(values))


def of_camera(column: Column) -> Stats:
    count = min(_SAMPLED_FRAMES, len(column))
    samples = []
    for step in ((np.arange(count) + 0.5) * len(column) / count).astype(int).tolist():
        frame = lazy.one(column, step)
        down, across = (max(1, side // _SAMPLED_SIDE) for side in frame.shape[:2])
        samples.append(frame[down // 2 :: down, across // 2 :: across].reshape(-1, frame.shape[2]))
    pixels = np.concatenate(samples)
    scale = 255 if pixels.dtype == np.uint8 else 1
    found = _of_rows(pixels)
    return _listed({key: each[:, None, None] / scale for key, each in found.items()}, len(column))


def _of_rows(rows: Array) -> dict[str, Array]:
    """NaN in a dimension makes its statistics NaN, as in LeRobot's own."""
    ordered = np.array(rows.T, np.float64, order="C")
    ordered.sort()
    with np.errstate(all="ignore"):
        return _named(ordered.mean(1), ordered.std(1), ordered.T)


def _named(mean: Array, std: Array, ordered: Array) -> dict[str, Array]:
    """`ordered` has the values at evenly spaced quantiles, from the least to the greatest."""
    between = at_quantiles(ordered, np.array([0, *_QUANTILES.values(), 1]))
    least, *quantiles, most = np.where(np.isnan(ordered[-1]), np.nan, between)
    found = {"min": least, "max": most, "mean": mean, "std": std}
    return found | dict(zip(_QUANTILES, quantiles, strict=True))


def _listed(found: dict[str, Array], count: int) -> Stats:
    return {key: each.tolist() for key, each in found.items()} | {"count": [count]}


def of_all_rows(parts: Iterable[Array]) -> Stats:
    """For a number or a vector. A mean of the episodes' quantiles would be far from the true."""
    summary = None
    with np.errstate(all="ignore"):
        for rows in parts:
            summary = summary or RunningSummary(rows.shape[1:])
            summary.add(rows)
        assert summary is not None
        found = summary.finish()
        return _listed(_named(found.mean, found.std, found.quantiles), found.rows)


class Merged:
    """For what is too large to read again. Its quantiles are the means of the episodes'."""

    def __init__(self) -> None:
        self._count = 0
        self._found: dict[str, Array] = {}

    def add(self, stats: Stats) -> None:
        [count] = stats["count"]
        new = {key: np.array(each) for key, each in stats.items() if key != "count"}
        old, self._count = self._found or new, self._count + count
        share = count / self._count
        with np.errstate(all="ignore"):
            self._found = {key: old[key] + (new[key] - old[key]) * share for key in new}
            within = old["std"] ** 2 * (1 - share) + new["std"] ** 2 * share
            between = (new["mean"] - old["mean"]) ** 2 * share * (1 - share)
            self._found["std"] = np.sqrt(within + between)
            self._found["min"] = np.minimum(old["min"], new["min"])
            self._found["max"] = np.maximum(old["max"], new["max"])

    def result(self) -> Stats:
        return _listed(self._found, self._count)
