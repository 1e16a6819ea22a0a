"""A column whose steps are all the same, such as a task's text or a camera that is absent."""

from __future__ import annotations

from typing import Any

import numpy as np

from headrace.data.keys import Array, Positions
from headrace.episodes.columns import LazyColumn, StepLayout, frozen
from headrace.support.tags import tagged


@tagged("episodes.constant.Constant")
class Constant(LazyColumn):
    """`values` broadcast to `shape`, whose first axis is the steps.

    A broadcast array would do within one process, but pickling or storing it expands it.
    """

    __slots__ = ("shape", "values")

    def __init__(self, values: Array, shape: tuple[int, ...]) -> None:
        self.values = frozen(values)
        self.shape = shape

    @classmethod
    def of(cls, array: Array) -> Constant:
        """For an array that is broadcast along its first axis, and maybe along others."""
        distinct = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
        values = distinct.astype(object) if array.dtype.kind in "UT" else distinct.copy()
        return cls(values, array.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return Constant, (self.values, self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def layout(self) -> StepLayout:
        return StepLayout(self.values.dtype, self.shape[1:])

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def select(self, which: range | Positions) -> Constant:
        return Constant(self.values, (len(which), *self.shape[1:]))

    def take(self, steps: Positions) -> Array:
        return np.broadcast_to(self.values, (len(steps), *self.shape[1:]))

    def take_into(self, steps: Positions, out: Array) -> None:
        out[...] = self.values
