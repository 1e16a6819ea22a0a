"""States: what a stream needs, besides the count of its elements so far, to go on from there.

A state is None, an int, a str or a tuple of states. The states for several counts are held by column,
in the same shape: a leaf that differs between the rows is an array, and rows of unlike shapes are
`Runs`. So a block's states cost a few array operations, however many elements it has.
"""

from __future__ import annotations

import json
from bisect import bisect_right
from itertools import accumulate
from typing import Any

import numpy as np

from headrace.data.keys import Positions
from headrace.support.errors import StateError

State = Any
States = Any


class Runs:
    __slots__ = ("ends", "parts")

    def __init__(self, ends: list[int], parts: list[States]) -> None:
        self.ends = ends
        self.parts = parts

    def find(self, index: int) -> tuple[States, int, int]:
        """The part with row `index`, and the rows that it spans."""
        number = bisect_right(self.ends, index)
        return self.parts[number], self.ends[number - 1] if number else 0, self.ends[number]


class Unsavable(str):
    """In place of a state: why there is none."""


def end_to_end(lengths: list[int], parts: list[States]) -> States:
    if all(part is parts[0] for part in parts) and (len(parts) == 1 or parts[0] is None):
        return parts[0]
    if all(type(part) is np.ndarray for part in parts):
        return np.concatenate(parts)
    return Runs(list(accumulate(lengths)), parts)


def uniform(column: Positions) -> States:
    """One int in place of the column, if it is the same throughout."""
    return column.item(0) if (column == column.item(0)).all() else column


def pick(states: States, rows: Positions) -> States:
    """`rows` are in ascending order."""
    kind = type(states)
    if kind is tuple:
        return tuple([pick(each, rows) for each in states])
    if kind is np.ndarray:
        return states[rows]
    if kind is not Runs:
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
    kind = type(states)
    if kind is tuple:
        return tuple([row(each, index) for each in states])
    if kind is np.ndarray:
        return states.item(index)
    if kind is Runs:
        part, first, _ = states.find(index)
        return row(part, index - first)
    return states


def parse(text: str) -> State:
    def frozen(value: Any) -> State:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return frozen(json.loads(text))


def as_text(state: State) -> str:
    """One state as JSON. It raises if a part of it is `Unsavable`."""
    if isinstance(state, tuple):
        return f"[{','.join(map(as_text, state))}]"
    if isinstance(state, Unsavable):
        raise StateError(str(state))
    return str(state) if type(state) is int else json.dumps(state)
