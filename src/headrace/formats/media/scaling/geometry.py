"""Sizes and boxes: their checks, and which part of an image goes where in a scaled one."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol, get_args

from headrace.data.keys import Array
from headrace.support.arguments import type_name
from headrace.support.tags import tagged

MAX_PIXELS = 80_000_000
"""A few bytes can claim any size. This is below the size at which Pillow starts to warn."""

Size = tuple[int, int]
Fit = Literal["stretch", "pad", "crop"]
Method = Literal["bilinear", "nearest"]

_FITS, _METHODS = get_args(Fit), get_args(Method)
_BOX_DRAWS = 10  # as in torchvision and TensorFlow, so that boxes have the usual distribution


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def of(self, images: Array) -> Array:
        """A view of this part of images of shape (..., height, width, channels)."""
        top, left, height, width = self
        return images[..., top : top + height, left : left + width, :]


@tagged("formats.scaling.Scaling")
class Scaling(NamedTuple):
    size: Size
    fit: Fit
    method: Method

    def boxes(self, box: Box) -> tuple[Box, Box]:
        """The part of `box` that is used, and the part of the result that it fills."""
        whole = Box(0, 0, *self.size)
        if self.fit == "stretch":
            return box, whole
        return (box, _centred(box, whole)) if self.fit == "pad" else (_centred(whole, box), whole)


def _centred(like: Box, within: Box) -> Box:
    """The largest box with the proportions of `like`, in the middle of `within`."""
    scale = min(within.height / like.height, within.width / like.width)
    height, width = max(1, round(like.height * scale)), max(1, round(like.width * scale))
    top, left = (within.height - height) // 2, (within.width - width) // 2
    return Box(within.top + top, within.left + left, height, width)


def checked_scaling(size: Any, fit: Any, method: Any) -> Scaling:
    if fit not in _FITS:
        raise ValueError(f'Expected "stretch", "pad" or "crop" as fit, but got {fit!r:.40}.')
    if method not in _METHODS:
        raise ValueError(f'Expected "bilinear" or "nearest" as method, but got {method!r:.40}.')
    height, width = checked_size(size)
    if height * width > MAX_PIXELS:
        raise ValueError(f"Expected a size of at most {MAX_PIXELS:,} pixels, but got {size}.")
    return Scaling((height, width), fit, method)


def checked_size(size: Any) -> Size:
    if isinstance(size, numbers.Integral):
        raise TypeError(
            f"Expected a size as (height, width), but got {size}. Write ({size}, {size})."
        )
    height, width = _whole_numbers(size, "a size", "(height, width)", 2)
    if height < 1 or width < 1:
        raise ValueError(f"Expected a size of at least (1, 1), but got {(height, width)}.")
    return height, width


def checked_box(box: Any, size: Size) -> Box:
    """A box inside an image of `size`. None stands for all of it."""
    if box is None:
        return Box(0, 0, *size)
    top, left, height, width = _whole_numbers(box, "a box", "(top, left, height, width)", 4)
    if not (0 <= top < top + height <= size[0] and 0 <= left < left + width <= size[1]):
        raise ValueError(
            f"Expected a box of at least one pixel inside the image, which has height {size[0]} "
            f"and width {size[1]}, but got top {top}, left {left}, height {height} and width "
            f"{width}. A box is (top, left, height, width): rows come first, and there is no "
            "second corner."
        )
    return Box(top, left, height, width)


def _whole_numbers(given: Any, what: str, form: str, count: int) -> list[int]:
    try:
        values = list(map(operator.index, given))
        if len(values) == count:
            return values
        got = f"{len(values)} numbers"
    except TypeError:
        is_short = isinstance(given, tuple | list) and len(given) <= count
        got = f"{given!r:.80}" if is_short or isinstance(given, numbers.Real) else type_name(given)
    raise TypeError(f"Expected {what} as whole numbers of pixels, {form}, but got {got}.")


class _Generator(Protocol):
    def random(self) -> float: ...


def random_box(
    size: Sequence[int],
    rng: _Generator,
    *,
    area: tuple[float, float] = (0.08, 1),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
) -> tuple[int, int, int, int]:
    """The box of a random resized crop, as (top, left, height, width).

    If ten draws give none that fits, it is the largest box in the middle whose ratio is allowed.

    Args:
        size: The image's (height, width).
        rng: The generator that `random_map` passes, or any other with a `random()` method.
        area: The least and the most of the image's area. It is drawn evenly between them.
        ratio: The least and the most of width over height. Its logarithm is drawn evenly.

    >>> hr.random_box((100, 200), np.random.default_rng(0), area=(0.125, 0.125), ratio=(1, 1))[2:]
    (50, 50)
    """
    height, width = checked_size(size)
    least_area, most_area = _bounds(area, "area", 1)
    least_ratio, most_ratio = _bounds(ratio, "ratio", math.inf)
    if (draw := getattr(rng, "random", None)) is None:
        raise TypeError(
            f"random_box expected a random generator, but got {type_name(rng)}. Pass the one that "
            "random_map gives your function."
        )
    for _ in range(_BOX_DRAWS):
        pixels = height * width * (least_area + (most_area - least_area) * draw())
        shape = least_ratio * (most_ratio / least_ratio) ** draw()
        rows, columns = round(math.sqrt(pixels / shape)), round(math.sqrt(pixels * shape))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = int(draw() * (height - rows + 1)), int(draw() * (width - columns + 1))
            return top, left, rows, columns
    rows = max(1, min(height, round(width / least_ratio)))
    columns = max(1, min(width, round(height * most_ratio)))
    return (height - rows) // 2, (width - columns) // 2, rows, columns


def _bounds(given: Any, name: str, limit: float) -> tuple[float, float]:
    try:
        least, most = given
        if 0 < least <= most <= limit and most < math.inf:
            return least, most
    except (TypeError, ValueError):
        pass
    up_to = f" and up to {limit}" if limit < math.inf else ""
    raise ValueError(
        f"random_box expected {name} as (least, most), above 0{up_to}, but got {given!r:.80}."
    )
