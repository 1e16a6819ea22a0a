"""Finds the instruction of each step, wherever the episode's format keeps it."""

import re

import numpy as np

from headrace.episodes.columns import Column, layout_of, stretches
from headrace.episodes.constant import Constant
from headrace.episodes.episode import Episode

# In order of preference. Open X-Embodiment uses the others, at the top or under `observation`.
_NAMES = "task", "language_instruction", "natural_language_instruction", "instruction"


def tasks_of(episode: Episode) -> list[str] | None:
    """From a column of text, or else from `meta`. It is None if neither has one.

    A converted dataset has two such columns. If the user has replaced one, that is the one meant.
    """
    candidates = [
        (is_from_a_file(column), _NAMES.index(name), len(path), path)
        for path, column in zip(episode.paths, episode._columns, strict=True)
        if (name := re.split("[/.]", path)[-1]) in _NAMES
        if layout_of(column).shape == () and layout_of(column).dtype.kind in "OS"
    ]
    for *_, path in sorted(candidates):
        if None not in (texts := list(map(_text, episode[path].tolist()))):
            return texts  # type: ignore[return-value]
    meta = episode.meta
    listed = meta.get("tasks")
    only = listed[0] if isinstance(listed, list | np.ndarray) and len(listed) == 1 else None
    for value in (*map(meta.get, _NAMES), only):
        if (text := _text(value)) is not None:
            return [text] * len(episode)
    return None


def is_from_a_file(column: Column) -> bool:
    """Whether all of it is as a reader gave it, and none is from `replace`."""
    sources = (source for source, _ in stretches(column, np.arange(len(column))))
    return not any(isinstance(source, np.ndarray | Constant) for source in sources)


def _text(value: object) -> str | None:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value) if isinstance(value, str) else None
