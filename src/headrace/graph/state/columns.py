"""Hints: what a stream needs, besides the count of its elements so far, to go on from there.

A hint is None, an int, a str or a tuple of hints. The hints for several counts are held by column,
in the same shape: a leaf that differs between the rows is an array, and rows of unlike shapes are
`Runs`. So a block's hints cost a few array operations, however many elements it has.
"""

from __future__ import annotations

import json
from bisect import bisect_right
from itertools import accumulate
from typing import Any

import numpy as np

from headrace.data.keys import Positions
from headrace.support.errors import StateError

Hint = Any
Hints = Any


class Runs:
    __slots__ = ("ends", "parts")

    def __init__(self, ends: list[int], parts: list[Hints]) -> None:
        self.ends = ends
        self.parts = parts

    def find(self, index: int) -> tuple[Hints, int, int]:
        """The part with row `index`, and the rows that it spans."""
        number = bisect_right(self.ends, index)
        return self.parts[number], self.ends[number - 1] if number else 0, self.ends[number]


class Unsavable(str):
    """In place of a hint: why there is none."""


def end_to_end(lengths: list[int], parts: list[Hints]) -> Hints:
    if all(part is parts[0] for part in parts) and (len(parts) == 1 or parts[0] is None):
        return parts[0]
    if all(type(part) is np.ndarray for part in parts):
        return np.concatenate(parts)
    return Runs(list(accumulate(lengths)), parts)


def uniform(column: Positions) -> Hints:
    """One int in place of the column, if it is the same throughout."""
    return column.item(0) if (column == column.item(0)).all() else column


def pick(hints: Hints, rows: Positions) -> Hints:
    """`rows` are in ascending order."""
    kind = type(hints)
    if kind is tuple:
        return tuple([pick(each, rows) for each in hints])
    if kind is np.ndarray:
        return hints[rows]
    if kind is not Runs:
        return hints
    lengths, parts, done = [], [], 0
    while done < len(rows):
        part, first, end = hints.find(rows.item(done))
        stop = int(rows.searchsorted(end))
        lengths.append(stop - done)
        parts.append(pick(part, rows[done:stop] - first))
        done = stop
    return end_to_end(lengths, parts)


def row(hints: Hints, index: int) -> Hint:
    kind = type(hints)
    if kind is tuple:
        return tuple([row(each, index) for each in hints])
    if kind is np.ndarray:
        return hints.item(index)
    if kind is Runs:
        part, first, _ = hints.find(index)
        return row(part, index - first)
    return hints


def parse(text: str) -> Hint:
    def frozen(value: Any) -> Hint:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return frozen(json.loads(text))


def as_text(hint: Hint) -> str:
    """One hint as JSON. It raises if a part of it is `Unsavable`."""
    if isinstance(hint, tuple):
        return f"[{','.join(map(as_text, hint))}]"
    if isinstance(hint, Unsavable):
        raise StateError(str(hint))
    return str(hint) if type(hint) is int else json.dumps(hint)
