"""Hints: what a stream needs, besides the count of its elements so far, to go on from there.

A hint is None, an int, a str or a tuple of hints. The hints for several counts are held by column,
in the same shape: a leaf that differs between the rows is an array, and rows of unlike shapes are
`Runs`. So a block's hints cost a few array operations, however many elements it has.
"""

from __future__ import annotations

import pickle
from bisect import bisect_right
from itertools import accumulate
from typing import Any

from headrace.core.errors import StateError
from headrace.core.keys import Positions
from headrace.core.late import np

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


def sealed(hints: Hints) -> Hints:
    """For `Texts` in another process. Most hints are never looked at, and arrays load slowly."""
    return None if hints is None else pickle.dumps(hints, 5)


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
    import json

    def frozen(value: Any) -> Hint:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return frozen(json.loads(text))


class Texts:
    """Rows of hints as JSON. Neighbours share a template, so that each takes a microsecond."""

    __slots__ = ("_columns", "_hints", "_start", "_stop", "_template")

    def __init__(self, hints: Hints) -> None:
        self._hints = hints
        self._start = self._stop = 0

    @property
    def hints(self) -> Hints:
        hints = self._hints
        if type(hints) is bytes:
            hints = self._hints = pickle.loads(hints)
        return hints

    def at(self, index: int) -> str:
        if not self._start <= index < self._stop:
            self._columns: list[tuple[Any, int]] = []
            self._start, self._stop = 0, 2**63
            try:
                self._template = self._compile(self.hints, index, 0)
            except BaseException:
                self._stop = 0
                raise
        if not self._columns:
            return self._template % ()
        return self._template % tuple([item(index - first) for item, first in self._columns])

    def _compile(self, hints: Hints, index: int, first: int) -> str:
        kind = type(hints)
        if kind is int:
            return str(hints)
        if kind is tuple:
            return f"[{','.join([self._compile(each, index, first) for each in hints])}]"
        if kind is np.ndarray:
            item = (lambda i: _text(hints[i])) if hints.dtype.hasobject else hints.item
            self._columns.append((item, first))
            return "%s"
        if kind is Runs:
            part, start, stop = hints.find(index - first)
            self._start, self._stop = max(self._start, first + start), min(self._stop, first + stop)
            return self._compile(part, index, first + start)
        return _text(hints).replace("%", "%%")


def _text(leaf: Hint) -> str:
    import json

    if isinstance(leaf, Unsavable):
        raise StateError(str(leaf))
    return json.dumps(leaf)
