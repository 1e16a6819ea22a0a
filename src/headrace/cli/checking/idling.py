"""Finds the stretches in which the robot stands still.

A window of steps is idle if every dimension of the actions and the state stays within a tolerance.
That holds for absolute actions, which stay put, and for deltas, which stay at zero. A delta also
stays put in steady motion, but then the state moves. With no state, it has to be near zero.

Tolerances come from a sample of the dataset, since an episode in which nothing happens cannot tell
noise from motion.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import headrace as hr
from headrace.cli.checking.findings import Span, spans_of
from headrace.cli.checking.reading import MOST_DIMENSIONS
from headrace.cli.checking.roles import Role, role_of
from headrace.data.keys import Array

SAMPLED_EPISODES = 64

_STILL = 0.02
"""The share of its usual range within an episode that a dimension may move by."""

_NOISE_WIDTH = 8
"""In deviations. Gaussian noise all but never spreads further in a window."""

_MOST_NOISE = 0.05
"""As a share of the range of a column's wider dimensions. More than that is jerky motion."""

_CENTRED = 0.1
"""An action passes for a delta if its median is within this share of its range from zero."""

_FEWEST_STEPS, _STEPS_WITHOUT_FPS = 5, 20
# The median size of a second difference of Gaussian noise with a deviation of 1.
_SECOND_DIFFERENCE = 0.6745 * 6**0.5


class Motion(NamedTuple):
    """Of a column in one episode, for each dimension."""

    low: Array
    middle: Array
    high: Array
    noise: Array


class Stillness(NamedTuple):
    """For each dimension of a column."""

    tolerance: Array
    is_delta: Array


def motions_of(episode: hr.Episode) -> dict[str, Motion]:
    motions = {}
    for path in episode.paths if len(episode) > 2 else ():
        form = episode[:0][path]
        if (
            role_of(path) in (Role.ACTION, Role.STATE)
            and isinstance(form, np.ndarray)
            and form.dtype.kind in "iuf"
            and 0 < np.prod(form.shape[1:]) <= MOST_DIMENSIONS
            and np.isfinite(values := _table(episode[path])).all()
        ):
            # Smooth motion hardly shows in second differences, and so they measure the noise.
            noise = np.median(abs(np.diff(values, 2, axis=0)), axis=0) / _SECOND_DIFFERENCE
            low, middle, high = np.quantile(values, [0, 0.5, 1], axis=0)
            motions[path] = Motion(low, middle, high, noise)
    return motions


def stillness_of(sample: Iterable[dict[str, Motion]]) -> dict[tuple[str, int], Stillness]:
    """By path and number of dimensions. It is empty if nothing ever moves."""
    by_column = defaultdict(list)
    for motions in sample:
        for path, motion in motions.items():
            by_column[path, len(motion.low)].append(motion)
    has_state = any(role_of(path) is Role.STATE for path, _ in by_column)
    found = {}
    for column, some in by_column.items():
        low, middle, high, noise = np.median(some, axis=0)
        ranges = np.quantile([each.high - each.low for each in some], 0.75, axis=0)
        wider = np.quantile(ranges, 0.75, method="lower")
        noise = np.minimum(_NOISE_WIDTH * noise, _MOST_NOISE * wider)
        is_centred = (low < 0) & (high > 0) & (abs(middle) <= _CENTRED * ranges)
        found[column] = Stillness(np.maximum(_STILL * ranges, noise), is_centred & (not has_state))
    return found if any(each.tolerance.any() for each in found.values()) else {}


def idle_spans(
    columns: dict[str, Array], stillness: dict[tuple[str, int], Stillness], fps: float | None
) -> tuple[Span, ...]:
    window = max(_FEWEST_STEPS, round(fps)) if fps else _STEPS_WITHOUT_FPS
    tables = {(path, values[0].size): values for path, values in columns.items()}
    watched = [(_table(tables[key]), stillness[key]) for key in tables if key in stillness]
    # Whole numbers alone are choices among buttons, and to hold one is not to stand still.
    has_floats = any(tables[key].dtype.kind == "f" for key in tables if key in stillness)
    if not has_floats or len(watched[0][0]) < window:
        return ()
    starts_still = np.ones(len(watched[0][0]) - window + 1, bool)
    for values, (tolerance, is_delta) in watched:
        windows = sliding_window_view(values, window, axis=0)
        low, high = windows.min(axis=-1), windows.max(axis=-1)
        low, high = np.where(is_delta, low.clip(max=0), low), np.where(is_delta, high.clip(0), high)
        starts_still &= (high - low <= tolerance).all(axis=1)
    return spans_of(np.flatnonzero(np.convolve(starts_still, np.ones(window))))


def _table(values: Array) -> Array:
    return values.reshape(len(values), -1).astype(np.float64)
