"""A column of numbers as a track."""

import base64
import math
from typing import Any

import numpy as np

from headrace.data.keys import Array
from headrace.episodes import columns as lazy
from headrace.episodes.columns import Column
from headrace.episodes.viewing.tracks import LONGEST_NAME, Track, in_pieces, shown, stride_for

# A humanoid's joints all fit. A wider column is an embedding or the like, where a few tell enough.
_MOST_DIMENSIONS = 64
_DIMENSIONS_OF_A_WIDE_ONE = 16
_BASE64 = 4 / 3


def can_plot(column: Column) -> bool:
    dtype, shape = lazy.layout_of(column)
    return dtype.kind in "biuf" and all(shape) and not lazy.is_media(column)


def bytes_per_step(column: Column) -> float:
    return _dimensions(column)[0] * _stored_dtype(column).itemsize * _BASE64


def plot_track(column: Column, names: Any, budget: float) -> Track:
    """If not all steps fit, each row stands for `stride` of them.

    A row then also has the least and the greatest of its steps, so that no spike is lost. `flaws`
    marks the rows that have NaN or infinity in any dimension, shown or not.
    """
    length, (count, width) = len(column), _dimensions(column)
    stride = stride_for(length, bytes_per_step(column), budget)
    if stride > 1:
        stride = stride_for(length, 3 * bytes_per_step(column) + _BASE64, budget)
    rows = math.ceil(length / stride)
    values, least, greatest = np.full((3, rows, count), np.nan, _stored_dtype(column))
    flaws, flaw_count = np.zeros(rows, bool), 0
    first, is_constant = lazy.take(column, np.zeros(1, np.int64)).reshape(1, -1), True
    for start, piece in in_pieces(column):
        piece = piece.reshape(len(piece), -1)
        is_constant = is_constant and bool((piece == first).all())
        row, place = np.divmod(np.arange(start, start + len(piece)), stride)
        values[row[place == 0]] = piece[place == 0, :count]
        is_finite = np.isfinite(piece)
        flaws[row[~is_finite.all(1)]] = True
        flaw_count += piece.size - int(is_finite.sum())
        if stride > 1:
            finite = np.where(is_finite[:, :count], piece[:, :count], np.nan)
            touched, starts = np.unique(row, return_index=True)
            for bounds, better in (least, np.fmin), (greatest, np.fmax):
                bounds[touched] = better(bounds[touched], better.reduceat(finite, starts))
    track: Track = {
        "kind": "plot",
        "names": _names(names, lazy.layout_of(column).shape, count),
        "isBool": first.dtype.kind == "b",
        "isConstant": is_constant,
        "itemBytes": values.itemsize,
        "stride": length if is_constant else stride,
        "values": _encoded(values[:1] if is_constant else values),
        "notes": [],
    }
    if count < width:
        track["notes"].append(
            f"The first {count} of {width:,} dimensions. To see others, slice the column with "
            "episode.replace, and call show()."
        )
    if flaw_count:
        track["flaws"] = _encoded(flaws)
        track["notes"].append(f"NaN or infinite values, marked in red: {flaw_count:,}.")
    if stride > 1 and not is_constant:
        track |= {"least": _encoded(least), "greatest": _encoded(greatest)}
    return track


def _dimensions(column: Column) -> tuple[int, int]:
    """How many are shown, and how many there are."""
    width = math.prod(size or 0 for size in lazy.layout_of(column).shape)
    return width if width <= _MOST_DIMENSIONS else _DIMENSIONS_OF_A_WIDE_ONE, width


def _stored_dtype(column: Column) -> np.dtype[Any]:
    return np.dtype("<f4" if np.can_cast(lazy.layout_of(column).dtype, np.float32) else "<f8")


def _names(given: Any, shape: tuple[Any, ...], count: int) -> list[str]:
    """Names of another count were meant for the column as it was before some `replace`."""
    is_list = isinstance(given, list | tuple) or np.ndim(given) == 1
    if is_list and len(given) == math.prod(shape):
        return [shown(name, LONGEST_NAME) for name in list(given)[:count]]
    return [f"[{','.join(map(str, np.unravel_index(n, shape)))}]" for n in range(count)]


def _encoded(array: Array) -> str:
    return base64.b64encode(array.tobytes()).decode()
