"""One thing that is wrong, and the kinds of such things."""

import enum
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from headrace.data.keys import Array

Span = tuple[int, int]
"""A start, and a stop that is left out."""

MOST_PLACES = 100
"""A finding names at most this many spans of steps, and as many dimensions."""


class Kind(enum.Enum):
    """In the order of the report."""

    MISSING = True, "Missing files", "Download the missing files, or drop their episodes."
    UNREADABLE = (
        True,
        "Unreadable data",
        "Restore the files from a sound copy, or drop their episodes.",
    )
    FRAME_COUNT = (
        True,
        "Frames that do not match rows",
        "Restore the video, or drop these episodes.",
    )
    NOT_FINITE = True, "NaN or infinity", "Repair these values, or drop the steps or the episodes."
    UNLIKE_COLUMNS = (
        True,
        "Unlike columns",
        "Convert them, or choose the common ones with episode.keep.",
    )
    SPARE_FRAME = False, "A spare frame", "Rows get frames by timestamp. Look whether they fit."
    TIME_JUMP = False, "Jumps in time", "Cut the episodes there, so that no window spans a jump."
    WRONG_RATE = False, "Timestamps that contradict fps", "Correct fps, or the timestamps."
    EMPTY = False, "No steps", "Drop empty episodes, and look whether their recording failed."
    DUPLICATE = False, "Duplicates", "Drop the copies, above all those in another split."
    CONSTANT = False, "Constant dimensions", "Leave them out, or do not divide by their deviation."
    IDLE = False, "Idle stretches", "Drop these steps, or a policy may learn to stand still."

    def __init__(self, is_damage: bool, title: str, fix: str) -> None:
        self.is_damage, self.title, self.fix = is_damage, title, fix

    @property
    def severity(self) -> str:
        return "damage" if self.is_damage else "warning"


class Place(NamedTuple):
    """Which episode. It is all None for a finding about the dataset as a whole."""

    split: str | None = None
    episode: int | None = None
    """Its position in the split, which `--episodes` and `[]` go by."""

    name: str | int | None = None
    """What its format calls it, such as an `episode_index` or the name of a group."""

    file: str | None = None

    def __str__(self) -> str:
        words = [f"split {self.split}"] * (self.split is not None)
        if self.episode is not None:
            is_renamed = self.name not in (None, self.episode)
            words.append(f"episode {self.episode}" + f" (named {self.name})" * is_renamed)
        return ", ".join(words)


class Finding(NamedTuple):
    kind: Kind
    problem: str
    column: str | None = None
    steps: tuple[Span, ...] = ()
    dimensions: tuple[str | int, ...] = ()
    file: str | None = None
    """The one at fault, if it is not the episode's own."""

    place: Place = Place()

    def as_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind.name.lower(),
            "severity": self.kind.severity,
            **self.place._asdict(),
            "file": self.file or self.place.file,
            "column": self.column,
            "steps": self.steps[:MOST_PLACES],
            "dimensions": self.dimensions[:MOST_PLACES],
            "problem": self.problem,
            "fix": self.kind.fix,
        }


def spans_of(numbers: Iterable[int] | Array) -> tuple[Span, ...]:
    """The stretches of consecutive numbers among some that rise."""
    found = np.fromiter(numbers, np.int64)
    runs = np.split(found, np.flatnonzero(np.diff(found) != 1) + 1)
    return tuple((run.item(0), run.item(-1) + 1) for run in runs if len(run))


def dimensions_of(mask: Array, names: object) -> tuple[str | int, ...]:
    """Those that `mask` marks in one step's value. On several axes, they are counted flat."""
    marked = np.flatnonzero(mask)[:MOST_PLACES].tolist() if mask.ndim else []
    if isinstance(names, list) and len(names) == mask.size:
        return tuple(str(names[number]) for number in marked)
    return tuple(marked)
