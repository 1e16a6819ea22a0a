"""What `episode[path]` gives for images and video: a sequence that decodes on demand."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from headrace.data.keys import Array, Positions
from headrace.episodes import columns
from headrace.episodes.columns import LazyColumn
from headrace.support.arguments import refuse_numbers_as_mask, type_name
from headrace.support.tags import tagged


@tagged("episodes.media.Media")
class Media(Sequence[Any]):
    """An index gives one decoded frame, and a slice or an array of indices gives them stacked."""

    __slots__ = ("_column",)

    def __init__(self, column: LazyColumn) -> None:
        self._column = column

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, which: Any) -> Any:
        if isinstance(which, int | np.integer):
            return columns.one(self._column, step_at(which, len(self._column)))
        steps = steps_at(which, len(self), may_be_a_mask=True)
        return columns.take(self._column, np.asarray(steps, np.int64))

    def __iter__(self) -> Iterator[Any]:
        return (columns.one(self._column, step) for step in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return (np.array if copy else np.asarray)(columns.whole(self._column), dtype)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._column.layout.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        """None stands for a size that only decoding can tell."""
        return len(self), *self._column.layout.shape

    @property
    def encoded(self) -> Sequence[bytes]:
        """Each step's file, as it is stored."""
        return _Encoded(self._column)

    def __repr__(self) -> str:
        return f"<{len(self)} frames: {self._column.layout}>"


class _Encoded(Sequence[bytes]):
    def __init__(self, column: LazyColumn) -> None:
        self._column = column

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, which: Any) -> Any:
        if isinstance(which, int | np.integer):
            return self._column.encoded(step_at(which, len(self)))
        return [self._column.encoded(int(step)) for step in steps_at(which, len(self))]


def step_at(index: Any, length: int) -> int:
    if not -length <= index < length:
        raise IndexError(f"Step {index} is outside an episode of {length} steps.")
    return int(index % length)


def steps_at(which: Any, length: int, *, may_be_a_mask: bool = False) -> range | Positions:
    """The steps that a slice, a list of indices or a mask chooses."""
    if isinstance(which, slice):
        return range(length)[which]
    given = np.asarray(which)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "biu"):
        got = f"{given.dtype} of shape {given.shape}" if given.ndim else type_name(which)
        raise TypeError(
            f"Expected a step, a slice, a list of steps or a mask, but got {got}. "
            "For several columns use keep(paths), and for steps of any shape at(indices, paths)."
        )
    if given.dtype == bool:
        if len(given) != length:
            raise IndexError(f"Expected a mask of {length} steps, but got one of {len(given)}.")
        return given.nonzero()[0]
    if may_be_a_mask:
        refuse_numbers_as_mask(given, length)
    for extreme in (given.min(), given.max()) if given.size else ():
        step_at(int(extreme), length)
    steps = given.astype(np.int64)
    steps[steps < 0] += length
    return steps
