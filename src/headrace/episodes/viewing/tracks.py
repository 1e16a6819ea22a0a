"""What all kinds of track have in common."""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.data.keys import Array
from headrace.episodes import columns as lazy
from headrace.episodes.columns import Column
from headrace.support.errors import HeadraceError
from headrace.support.wording import printable

Track = dict[str, Any]

UNREADABLE = (HeadraceError, OSError, ImportError)
"""These become a message on the page. A codec that is not installed costs only its own columns."""

LONGEST_NAME = 100
LONGEST_TEXT = 500
_BYTES_AT_ONCE = 16_000_000
_STEPS_AT_ONCE = 65_536


def as_json(value: Any) -> bytes:
    """With no "<", so that no text can end the element that holds it."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.replace("<", "\\u003c").encode()


def shown(text: object, longest: int = LONGEST_TEXT) -> str:
    return printable(str(text)[: longest + 1], longest)


def message_of(error: BaseException) -> str:
    return shown(str(error) or type(error).__name__, 2 * LONGEST_TEXT)


def stride_for(count: int, bytes_each: float, budget: float) -> int:
    """The least step between those of `count` things that are kept. The first always is."""
    return max(1, math.ceil(count / max(1, budget // max(1, bytes_each))))


def in_pieces(column: Column) -> Iterator[tuple[int, Array]]:
    """All steps, with the number of each piece's first. A whole column may not fit in memory."""
    size = max(1, min(_STEPS_AT_ONCE, _BYTES_AT_ONCE // max(1, lazy.layout_of(column).nbytes)))
    for start in range(0, len(column), size):
        yield start, lazy.take(column, np.arange(start, min(start + size, len(column))))
