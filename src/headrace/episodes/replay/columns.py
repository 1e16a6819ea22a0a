"""The columns of a ring, which the first steps decide and all later ones must have."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from headrace.data.keys import Array
from headrace.episodes import columns as lazy
from headrace.episodes.episode import Episode
from headrace.episodes.fields import Names, schema_of
from headrace.support.arguments import type_name
from headrace.support.errors import DataError

_KINDS = "biufcmM"
_FLAGS = "is_first", "is_last"

Layout = tuple[np.dtype[Any], tuple[int, ...]]


class RingColumns:
    def __init__(self, layouts: Mapping[Names, Layout]) -> None:
        if not layouts:
            raise DataError("Expected at least one column in the steps of a Replay, but got none.")
        self.schema = schema_of(tuple(layouts))
        self.layouts = {"/".join(names): layouts[names] for names in self.schema.names}
        for path, (dtype, shape) in self.layouts.items():
            if dtype.kind not in _KINDS:
                raise DataError(
                    f"A Replay holds numbers of a fixed shape, but {path!r} has text, objects or "
                    f"shapes that vary ({dtype}). Store a number for it, pad it, or leave it out: "
                    f"episode.replace({{{path!r}: None}})."
                )
            if path in _FLAGS and (dtype.kind != "b" or shape):
                raise DataError(
                    f"Expected one bool for each step in {path!r}, but got {dtype} of shape "
                    f"{shape}. Convert it with .astype(bool). Add each environment of a vector to "
                    "a stream of its own."
                )
        self.row_bytes = sum(d.itemsize * math.prod(shape) for d, shape in self.layouts.values())

    @classmethod
    def of(cls, arrays: Mapping[Names, Array]) -> RingColumns:
        return cls({names: (array.dtype, array.shape[1:]) for names, array in arrays.items()})

    def description(self) -> str:
        """JSON, which other processes and saved rings read."""
        each = zip(self.schema.names, self.layouts.values(), strict=True)
        return json.dumps([[names, dtype.str, shape] for names, (dtype, shape) in each])

    @classmethod
    def parse(cls, description: str) -> RingColumns:
        layouts = {}
        for names, dtype, shape in json.loads(description):
            sizes_fit = all(type(size) is int and size >= 0 for size in shape)
            if not (sizes_fit and names and all(type(text) is str for text in [*names, dtype])):
                raise ValueError("a column has no proper name, dtype or shape")
            layouts[tuple(names)] = np.dtype(dtype), tuple(shape)
        return cls(layouts)

    def checked(self, arrays: Mapping[Names, Array]) -> dict[str, Array]:
        """The same by path, if they are these columns."""
        by_path = {"/".join(names): array for names, array in arrays.items()}
        if by_path.keys() != self.layouts.keys():
            raise DataError(
                f"This Replay has the columns {', '.join(self.layouts)} of its first steps, but "
                f"add got {', '.join(by_path) or 'none'}. Give each call the same columns."
            )
        for path, (dtype, shape) in self.layouts.items():
            array = by_path[path]
            if (array.dtype, array.shape[1:]) != (dtype, shape):
                fix = "Give the first steps too a dtype that holds all values"
                if "f" == dtype.kind == array.dtype.kind or np.can_cast(array.dtype, dtype):
                    fix = f"Convert it with np.asarray(values, {str(dtype)!r})"
                if array.shape[1:] != shape:
                    fix = "The first axis counts the steps, so give a single one as [value]"
                raise DataError(
                    f"Expected {dtype} of shape {shape} for each step in {path!r}, as in the first "
                    f"steps of this Replay, but add got {array.dtype} of shape {array.shape[1:]}. "
                    f"{fix}."
                )
        return by_path


def arrays_of(steps: object) -> dict[Names, Array] | None:
    """The columns of what a user adds, with media decoded. It is None if there are no steps."""
    if not isinstance(steps, Episode | Mapping):
        raise TypeError(
            f"add expected an Episode or a dict of columns, but got {type_name(steps)}. For a list "
            "of steps, write add(hr.Episode(steps))."
        )
    try:
        episode = steps if isinstance(steps, Episode) else Episode(steps)
    except TypeError as error:
        expected = str(error).partition(". ")[0]  # The rest is advice for an Episode.
        raise TypeError(
            f"{expected}. add takes a list or an array for each column. Give one step as [value]."
        ) from None
    if episode.paths and not len(episode):
        return None
    each = zip(episode._schema.names, episode._columns, strict=True)
    return {names: np.asarray(lazy.whole(column)) for names, column in each}
