"""The columns of `Episode.resize`, which scale each frame when it is read."""

from __future__ import annotations

from typing import Any

import numpy as np

from headrace.data.keys import Array, Positions
from headrace.episodes import columns as lazy
from headrace.episodes.columns import Column, Joined, LazyColumn, ScalesItself, Selected, StepLayout
from headrace.episodes.constant import Constant
from headrace.episodes.pixels.kinds import holds_images, holds_levels
from headrace.formats.media.scaling.geometry import Method, Scaling
from headrace.formats.media.scaling.resize import (
    check_images,
    scale_into,
)
from headrace.storage import FileSpan
from headrace.support.tags import tagged

# Full-size frames are large, so a long read decodes only so many before it scales them.
_FRAMES_AT_ONCE = 4


@tagged("episodes.pixels.Scaled", reader="resize")
class Scaled(LazyColumn):
    __slots__ = ("_base", "_layout", "_scaling")

    is_media = True

    def __init__(self, base: Column, scaling: Scaling) -> None:
        self._base: Column = lazy.frozen(base)
        self._scaling = scaling
        dtype, shape = lazy.layout_of(base)
        scaled = scaling.size if len(shape) == 2 else (*shape[:-3], *scaling.size, shape[-1])
        self._layout = StepLayout(dtype.newbyteorder("="), scaled)

    def __reduce__(self) -> tuple[Any, ...]:
        return Scaled, (self._base, self._scaling)

    def __len__(self) -> int:
        return len(self._base)

    @property
    def layout(self) -> StepLayout:
        return self._layout

    @property
    def nbytes(self) -> int:
        return self._base.nbytes

    def spans(self) -> list[FileSpan]:
        return lazy.spans_of(self._base)

    def groups(self) -> Positions | None:
        return lazy.groups_of(self._base)

    def take(self, steps: Positions) -> Array:
        layout: Any = self._layout
        if None in layout.shape:
            return lazy.stack_steps([self._of_any_shape(step) for step in steps.tolist()])
        out = np.empty((len(steps), *layout.shape), layout.dtype)
        self.take_into(steps, out)
        return out

    def _of_any_shape(self, step: int) -> Array:
        """The number of channels, or of images in a step, is known only once it is decoded."""
        frame = lazy.one(self._base, step)
        shape = *frame.shape[:-3], *self._scaling.size, frame.shape[-1]
        self._scale(frame, out := np.empty(shape, self._layout.dtype))
        return out

    def take_into(self, steps: Positions, out: Array) -> None:
        if isinstance(self._base, ScalesItself):
            self._base.take_into(steps, out, self._scaling)
            return
        places: dict[int, list[int]] = {}
        for place, step in enumerate(steps.tolist()):
            places.setdefault(step, []).append(place)
        in_order = sorted(places)
        for start in range(0, len(in_order), _FRAMES_AT_ONCE):
            some = in_order[start : start + _FRAMES_AT_ONCE]
            for step, frame in zip(some, lazy.take(self._base, np.array(some)), strict=True):
                first, *repeats = places[step]
                self._scale(frame, out[first])
                if repeats:
                    out[repeats] = out[first]

    def _scale(self, frame: Array, out: Array) -> None:
        if frame.ndim == 2:
            frame, out = frame[..., None], out[..., None]
        scale_into(frame.astype(out.dtype, copy=False), out, self._scaling)


def image_paths(columns: dict[str, Column]) -> list[str]:
    """Those that `resize` takes unasked."""
    answers = {path: holds_images(path, column) for path, column in columns.items()}
    if unclear := [path for path, answer in answers.items() if answer is None]:
        raise ValueError(
            f"resize cannot tell whether {unclear[0]!r}, which is "
            f"{lazy.layout_of(columns[unclear[0]])}, holds images or a grid of other values. Name "
            "all the columns to scale in paths=."
        )
    return [path for path, answer in answers.items() if answer]


def method_for(path: str, column: Column) -> Method:
    if (levels := holds_levels(path, column)) is None:
        raise ValueError(
            f"resize cannot tell whether {path!r}, with one channel of uint8, is a grey camera or "
            f'labels. Scale it in a call of its own, with paths={path!r} and method="bilinear" for '
            'a camera, or method="nearest" for labels.'
        )
    return "nearest" if levels else "bilinear"


def scaled(path: str, column: Column, scaling: Scaling) -> Column:
    dtype, shape = lazy.layout_of(column)
    expected = f"resize expected {path!r} to hold images"
    if len(shape) < 2:
        fix = "For files' bytes, use hr.frames." if dtype.hasobject else "Leave it out of paths."
        raise ValueError(f"{expected}, but each step is {dtype} of shape {shape}. {fix}")
    with_channels = (*shape, 1) if len(shape) == 2 else shape
    check_images(dtype.newbyteorder("="), with_channels, scaling.method, expected)
    return _scaled(column, scaling)


def _scaled(column: Column, scaling: Scaling) -> Column:
    """Each source is scaled in its own best way, however it has been cut and stitched."""
    result = Scaled(column, scaling)
    if isinstance(column, Selected):
        return column.with_base(_scaled(column.base, scaling))
    if isinstance(column, Joined):
        return Joined([_scaled(part, scaling) for part in column.parts], result.layout)
    if not isinstance(column, Constant):
        return result
    layout: Any = result.layout
    is_blank = not column.values.any()
    values = np.zeros((), layout.dtype) if is_blank else result.take(np.zeros(1, np.int64))
    return Constant(values, (len(column), *layout.shape))
