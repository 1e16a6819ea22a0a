"""What of an episode is data to be stored, and what is bookkeeping that a writer remakes."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np

from headrace.data.keys import Array
from headrace.episodes import columns as lazy
from headrace.episodes.columns import Column, StepLayout
from headrace.episodes.episode import SEGMENT, SEGMENT_STEP, Episode
from headrace.episodes.fields import Names
from headrace.episodes.tasks import is_from_a_file
from headrace.formats.writing.driver import Unwritable
from headrace.support.arguments import type_name

LEROBOT_COLUMNS = "timestamp", "frame_index", "episode_index", "index", "task_index"
SEAM_COLUMNS = SEGMENT, SEGMENT_STEP

# What `hr.lerobot` says of an episode's place in its old dataset, and `stitch` of its inputs.
_OLD_PLACE = "episode_index", "tasks", "stats", "splits"
_MOST_META_LEVELS = 16
_COUNTS = StepLayout(np.dtype(np.int64), ())


class Contents:
    def __init__(self, episode: object) -> None:
        if not isinstance(episode, Episode):
            raise Unwritable(
                f"expected an hr.Episode, but got {type_name(episode)}. Make one of a dict of "
                "columns with hr.Episode(columns)."
            )
        if not len(episode) or not episode.paths:
            raise Unwritable(
                f"it has no {'columns' if len(episode) else 'steps'}. Leave such episodes out, "
                "as with filter(lambda episode: len(episode) > 0)."
            )
        self.episode, self.length = episode, len(episode)
        self.columns: dict[Names, Column] = dict(
            zip(episode._schema.names, episode._columns, strict=True)
        )
        self.meta = dict(episode.meta)
        if isinstance(self.meta.get("segments"), list):
            del self.meta["segments"]
        is_from_lerobot = {"episode_index", "tasks", "fps"} <= self.meta.keys()
        for key in _OLD_PLACE if is_from_lerobot else ():
            self.meta.pop(key, None)

        self.old_bookkeeping = _bookkeeping_in(self.columns, is_from_lerobot)
        for name in self.old_bookkeeping:
            del self.columns[name,]

        self.is_stitched = all(
            (name,) in self.columns and lazy.layout_of(self.columns[name,]) == _COUNTS
            for name in SEAM_COLUMNS
        )
        self.seams: dict[str, Array] = {}
        """An episode that was not stitched is one segment, in case others in the dataset were."""
        if self.is_stitched:
            self.seams = {name: lazy.whole(self.columns.pop((name,))) for name in SEAM_COLUMNS}
        elif not any(name in episode for name in SEAM_COLUMNS):
            self.seams = one_segment(self.length)

    def flags(self) -> dict[Names, Column]:
        steps = np.arange(self.length)
        return {("is_first",): steps == 0, ("is_last",): steps == self.length - 1}


def _bookkeeping_in(columns: dict[Names, Column], is_from_lerobot: bool) -> list[str]:
    """LeRobot's own columns. Other data may have a clock or a camera's counter of the same name."""
    names = [name for name in LEROBOT_COLUMNS if (name,) in columns]
    if {"timestamp", "frame_index"} <= set(names):
        stamps, frames = (lazy.whole(columns[name,]) for name in ("timestamp", "frame_index"))
        if _are_made_from(stamps, frames):
            return names if is_from_lerobot else ["timestamp", "frame_index"]
    if not is_from_lerobot:
        return []
    return [name for name in names if name != "timestamp" or is_from_a_file(columns[name,])]


def _are_made_from(stamps: Array, frames: Array) -> bool:
    """Whether the times are just the frames' numbers over some rate, as a writer makes them."""
    if (stamps.dtype, frames.dtype, stamps.shape[1:], frames.shape[1:]) != ("f4", "i8", (), ()):
        return False
    period = float(stamps.max()) / max(1, frames.max())
    return np.allclose(stamps, frames * period, rtol=1e-6, atol=0)


def one_segment(length: int) -> dict[str, Array]:
    return {SEGMENT: np.zeros(length, np.int64), SEGMENT_STEP: np.arange(length)}


def as_rate(value: object) -> int | float | None:
    """Steps a second as a plain number, or None if `value` cannot be that."""
    value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        return None
    return int(float(value)) if float(value).is_integer() else float(value)


def values_of(names: Names, column: Column) -> Array:
    """All steps, as numbers or as objects: text, bytes or arrays of unequal shapes."""
    values = lazy.whole(column)
    if values.dtype.kind in "SO":
        return values.astype(object, copy=False)
    if not is_number(values.dtype):
        raise Unwritable(
            f"{'/'.join(names)!r} is {values.dtype}, but only bools, integers, floats of up to 64 "
            "bits and text can be stored. Convert it with episode.replace."
        )
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def is_number(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def is_text(values: Array) -> bool:
    return values.dtype.hasobject and all(isinstance(each, str | bytes) for each in values.flat)


def meta_leaves(meta: Mapping[Any, Any], prefix: Names = ()) -> Iterator[tuple[Names, Array]]:
    """Each value as an array of numbers or of text. None is left out."""
    for key, value in meta.items():
        names = (*prefix, str(key))
        if isinstance(value, Mapping) and len(names) < _MOST_META_LEVELS:
            yield from meta_leaves(value, names)
        elif value is not None:
            yield names, _as_array(value, names)


def _as_array(value: Any, names: Names) -> Array:
    """What is neither, such as a list of dicts, becomes JSON text."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    try:
        if not isinstance(value, np.ndarray | np.number) or value.dtype.kind in "OSUT":
            objects = np.array(value, object)
            if objects.size and is_text(objects):
                return objects
        if is_number((numbers := np.asarray(value)).dtype):
            return numbers.astype(numbers.dtype.newbyteorder("="))
    except ValueError:  # Its rows differ in length.
        pass
    try:
        return np.array(json.dumps(value, default=_listed), object)
    except (TypeError, ValueError, RecursionError):
        raise Unwritable(
            f"expected numbers, text, or lists and dicts of those in its meta, but "
            f"{'/'.join(names)!r} is {type_name(value)}. Convert it, or remove it with "
            f"episode.replace({{}}, meta={{{names[0]!r}: None}})."
        ) from None


def _listed(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError
    return value.tolist()


def refuse_unlike(
    own: Mapping[str, str], first: Mapping[str, str], whose: str, what: str, fix: str
) -> None:
    """Both describe, by path, what is stored. `whose` is where `first` is from."""
    if missing := [path for path in first if path not in own]:
        raise Unwritable(f"it lacks the {what} {missing[0]!r}, which {whose} has. {fix}")
    if extra := [path for path in own if path not in first]:
        raise Unwritable(f"it has the {what} {extra[0]!r}, which {whose} lacks. {fix}")
    for path, description in own.items():
        if description != first[path]:
            raise Unwritable(
                f"its {what} {path!r} is {description}, but in {whose} it is {first[path]}. {fix}"
            )


UNLIKE_COLUMNS = "Make the episodes alike with episode.keep, episode.replace or episode.resize."
