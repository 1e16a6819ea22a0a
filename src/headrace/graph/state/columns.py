"""The states for a run of counts, held by column.

They have the shape of one state. A leaf that differs between the counts is an array, and counts
whose states have unlike shapes are `Runs`. So the states of a block cost a few array operations,
however many elements it has.
"""

from bisect import bisect_right
from itertools import accumulate
from typing import Any, cast

import numpy as np

from headrace.data.keys import Positions
from headrace.graph.state.records import State, States


class Runs:
    """Several `States` end to end. Part `i` ends before row `ends[i]`."""

    __slots__ = ("ends", "parts")

    def __init__(self, ends: list[int], parts: list[States]) -> None:
        self.ends = ends
        self.parts = parts

    def find(self, index: int) -> tuple[States, int, int]:
        """The part with row `index`, and the rows that it spans."""
        number = bisect_right(self.ends, index)
        return self.parts[number], self.ends[number - 1] if number else 0, self.ends[number]


def end_to_end(lengths: list[int], parts: list[States]) -> States:
    if all(part is parts[0] for part in parts) and (len(parts) == 1 or parts[0] is None):
        return parts[0]
    if all(type(part) is np.ndarray for part in parts):
        return np.concatenate(cast(Any, parts))
    return Runs(list(accumulate(lengths)), parts)


def uniform(column: Positions) -> States:
    """One int in place of the column, if it is the same throughout."""
    return column.item(0) if (column == column.item(0)).all() else column


def pick(states: States, rows: Positions) -> States:
    """The states at `rows`, which are in ascending order."""
    if isinstance(states, tuple):
        return tuple([pick(each, rows) for each in states])
    if isinstance(states, np.ndarray):
        return states[rows]
    if not isinstance(states, Runs):
        return states
    lengths, parts, done = [], [], 0
    while done < len(rows):
        part, first, end = states.find(rows.item(done))
        stop = int(rows.searchsorted(end))
        lengths.append(stop - done)
        parts.append(pick(part, rows[done:stop] - first))
        done = stop
    return end_to_end(lengths, parts)


def row(states: States, index: int) -> State:
    if isinstance(states, tuple):
        return tuple([each if type(each) is int else row(each, index) for each in states])
    if isinstance(states, np.ndarray):
        return states.item(index)
    if isinstance(states, Runs):
        part, first, _ = states.find(index)
        return row(part, index - first)
    return states
