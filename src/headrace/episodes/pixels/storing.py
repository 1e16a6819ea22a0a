"""Divides the scaled frames that a cache stores into jobs, which can run side by side."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from headrace.cache.disk_runs import Made
from headrace.data.keys import Positions
from headrace.episodes.columns import LazyColumn, groups_of
from headrace.support.errors import DataError

# A job of video goes on to the next key frame, up to the larger size, as the next job starts there.
_JOB_BYTES, _MOST_JOB_BYTES = 4_000_000, 64_000_000
_MOST_JOB_FRAMES = 32


def jobs_for(column: LazyColumn) -> Iterator[Callable[[], Made]]:
    """Together they make all steps of `column`, in order."""
    groups, size, start = groups_of(column), max(1, column.layout.nbytes), 0
    usual, most = min(_MOST_JOB_FRAMES, 1 + _JOB_BYTES // size), 1 + _MOST_JOB_BYTES // size
    while start < len(column):
        stop, limit = min(start + usual, len(column)), min(start + most, len(column))
        while groups is not None and stop < limit and groups[stop] == groups[stop - 1]:
            stop += 1
        yield partial(_made, column, np.arange(start, stop))
        start = stop


def _made(column: LazyColumn, steps: Positions) -> Made:
    layout: Any = column.layout
    frames, failures = np.empty((len(steps), *layout.shape), layout.dtype), {}
    try:
        column.take_into(steps, frames)
    except DataError:
        for number in range(len(steps)):
            try:
                column.take_into(steps[number : number + 1], frames[number : number + 1])
            except DataError as error:
                frames[number], failures[number] = 0, str(error)
    return Made(frames, failures)
