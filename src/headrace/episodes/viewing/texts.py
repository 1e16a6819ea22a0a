"""A column as text: words as they are, and a description of whatever cannot be plotted."""

from typing import Any

import numpy as np

from headrace.data.keys import Positions
from headrace.episodes import columns as lazy
from headrace.episodes.columns import Column
from headrace.episodes.viewing.tracks import Track, in_pieces, shown, stride_for

_USUAL_BYTES = 100
_NUMBERS_SHOWN = 8

# Each of these may be slow to read, as sound and point clouds are.
_MOST_DESCRIPTIONS = 1000


def text_track(column: Column, budget: float) -> Track:
    """Each text holds from its step until the next one's. With `isPartial`, some are left out."""
    if isinstance(lazy.one(column, 0), str):
        steps = changes_in(column)
    else:
        steps, budget = np.arange(len(column)), min(budget, _MOST_DESCRIPTIONS * _USUAL_BYTES)
    stride = stride_for(len(steps), _USUAL_BYTES, budget)
    changes: list[tuple[int, str]] = []
    for step in steps[::stride].tolist():
        text = described(lazy.one(column, step))
        if stride > 1 or not changes or text != changes[-1][1]:
            changes.append((step, text))
    return {
        "kind": "text",
        "steps": [step for step, _ in changes],
        "texts": [text for _, text in changes],
        "isPartial": stride > 1,
        "notes": [],
    }


def changes_in(column: Column) -> Positions:
    """The first step, and those whose value differs from the one before."""
    found, last = [], None
    for start, piece in in_pieces(column):
        if piece.dtype.hasobject:  # Its values may be of any type, so `!=` may not give a bool.
            piece = np.array([each if type(each) is str else repr(each) for each in piece], object)
        found.append(start + np.flatnonzero(np.append(piece[0] != last, piece[1:] != piece[:-1])))
        last = piece[-1]
    return np.concatenate(found)


def described(value: Any) -> str:
    if isinstance(value, bytes):
        try:
            return shown(value.decode())
        except UnicodeDecodeError:
            return f"{len(value):,} bytes"
    if not isinstance(value, np.ndarray):
        return shown(value)
    some = [
        f"{each:.5g}" if isinstance(each, float) else described(each)
        for each in value.flat[:_NUMBERS_SHOWN].tolist()
    ]
    rest = ", ..." * (value.size > _NUMBERS_SHOWN)
    return shown(f"shape {value.shape}: [{', '.join(some)}{rest}]")
