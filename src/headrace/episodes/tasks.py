"""Finds the instruction of each step, wherever the episode's format keeps it."""

import re

import numpy as np

from headrace.episodes.columns import layout_of
from headrace.episodes.episode import Episode

# In order of preference. Open X-Embodiment uses the others, at the top or under `observation`.
_NAMES = "task", "language_instruction", "natural_language_instruction", "instruction"


def tasks_of(episode: Episode) -> list[str] | None:
    """From a column of text, or else from `meta`. It is None if neither has one."""
    paths = {
        path: re.split("[/.]", path)[-1]
        for path, column in zip(episode.paths, episode._columns, strict=True)
        if layout_of(column).shape == () and layout_of(column).dtype.kind in "OS"
    }
    for name in _NAMES:
        for path in sorted((path for path in paths if paths[path] == name), key=len):
            if None not in (texts := list(map(_text, episode[path].tolist()))):
                return texts  # type: ignore[return-value]
    meta = episode.meta
    listed = meta.get("tasks")
    only = listed[0] if isinstance(listed, list | np.ndarray) and len(listed) == 1 else None
    for value in (*map(meta.get, _NAMES), only):
        if (text := _text(value)) is not None:
            return [text] * len(episode)
    return None


def _text(value: object) -> str | None:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value) if isinstance(value, str) else None
