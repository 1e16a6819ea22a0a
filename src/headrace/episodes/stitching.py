"""`stitch`: episodes end to end."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from headrace.episodes.columns import Column, Joined, StepLayout, layout_of
from headrace.episodes.episode import SEGMENT, SEGMENT_STEP, Episode, assembled
from headrace.episodes.fields import schema_of
from headrace.episodes.meta import LazyMeta, Meta, loaded
from headrace.support.arguments import type_name
from headrace.support.errors import DataError
from headrace.support.tags import tagged


def stitch(episodes: Iterable[Episode]) -> Episode:
    """One episode of several with the same columns, end to end, with no data copied.

    It has two more columns: `segment` numbers the inputs, and `segment_step` counts within each.
    Its `meta` is the first input's, with all of theirs under "segments".
    It has no "fps" if theirs differ.

    An input that was itself stitched becomes one segment.

    >>> episode = hr.Episode({"x": [1, 2, 3]})
    >>> stitched = hr.stitch([episode[:2], episode[2:], episode[:1]])
    >>> stitched["x"].tolist(), stitched["segment"].tolist(), stitched["segment_step"].tolist()
    ([1, 2, 3, 1], [0, 0, 1, 2], [0, 1, 0, 0])
    """
    if isinstance(episodes, Episode):
        raise TypeError("stitch expected a list of episodes, but got one. Write stitch([a, b]).")
    parts = [_unstitched(number, episode) for number, episode in enumerate(episodes)]
    if not parts:
        raise ValueError("stitch expected at least one episode, but got none.")
    # An empty episode may have been made with no columns, or of empty lists, which have no dtype.
    filled = [(number, part) for number, part in enumerate(parts) if len(part)] or [(0, parts[0])]
    _check_paths(filled)
    first = filled[0][1]
    columns = [_joined(path, filled) for path in first.paths]
    lengths = np.array([len(part) for part in parts])
    segments = np.repeat(np.arange(len(parts)), lengths)
    steps = np.arange(len(segments)) - (lengths.cumsum() - lengths)[segments]
    schema = schema_of((*first._schema.names, (SEGMENT,), (SEGMENT_STEP,)))
    meta = _StitchedMeta([part._latest_meta() for part in parts])
    return assembled(schema, [*columns, segments, steps], len(segments), meta)


def _unstitched(number: int, episode: Any) -> Episode:
    if not isinstance(episode, Episode):
        raise TypeError(f"stitch expected episodes, but input {number} is {type_name(episode)}.")
    own = [path for path in (SEGMENT, SEGMENT_STEP) if path in episode]
    if len(own) == 1:
        raise DataError(
            f"stitch adds the column {own[0]!r}, but input {number} has its own. "
            f"Rename it: episode.replace({{'other': episode[{own[0]!r}], {own[0]!r}: None}})."
        )
    return episode.replace(dict.fromkeys(own)) if own else episode


def _check_paths(parts: list[tuple[int, Episode]]) -> None:
    first_number, first = parts[0]
    for number, part in parts[1:]:
        if part._schema is not first._schema and set(part.paths) != set(first.paths):
            sides = ((first_number, first, part), (number, part, first))
            differences = [
                f"only input {which} has {', '.join(map(repr, extra))}"
                for which, one, other in sides
                if (extra := [path for path in one.paths if path not in other.paths])
            ]
            raise DataError(
                f"stitch expected the same columns, but {' and '.join(differences)}. "
                "Choose the common ones with keep(paths)."
            )


def _joined(path: str, parts: list[tuple[int, Episode]]) -> Column:
    columns = [part._columns[part._schema.numbers[path]] for _, part in parts]
    layout = layout_of(columns[0])
    for (number, _), column in zip(parts[1:], columns[1:], strict=True):
        other = layout_of(column)
        if other == layout:
            continue
        sizes = list(zip(layout.shape, other.shape, strict=False))
        same_kind = (other.dtype, len(other.shape)) == (layout.dtype, len(layout.shape))
        if not same_kind or any(a != b and None not in (a, b) for a, b in sizes):
            raise DataError(
                f"stitch expected {path!r} to be alike in all, but it is {layout} in input "
                f"{parts[0][0]} and {other} in input {number}. Convert it with replace first, or "
                "scale cameras with resize."
            )
        layout = StepLayout(layout.dtype, tuple(a if a == b else None for a, b in sizes))
    return Joined(columns, layout) if len(columns) > 1 else columns[0]


@tagged("episodes.stitching._StitchedMeta")
class _StitchedMeta(LazyMeta):
    def __init__(self, parts: list[Meta]) -> None:
        self._parts = parts

    def load(self) -> dict[str, Any]:
        metas = list(map(loaded, self._parts))
        meta = {**metas[0], "segments": metas}
        if any(np.any(each.get("fps", meta.get("fps")) != meta.get("fps")) for each in metas):
            meta.pop("fps", None)
        return meta
