"""`resize`: arrays of images, cropped and scaled."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from headrace.data.keys import Array
from headrace.formats.media.scaling.geometry import (
    Box,
    Fit,
    Method,
    Scaling,
    checked_box,
    checked_scaling,
)
from headrace.formats.media.scaling.resampling import BLENDABLE, resample
from headrace.support.arguments import type_name

MOST_COLOURS = 4
MOST_CHANNELS = 32
"""Enough for satellite bands and stacked frames. A longer last axis is most likely the width."""


def resize(
    images: npt.ArrayLike,
    size: Sequence[int],
    *,
    fit: Fit = "stretch",
    box: Sequence[int] | None = None,
    method: Method | None = None,
) -> npt.NDArray[Any]:
    """Images of shape (..., height, width, channels), all cropped and scaled alike, in a new array.

    Args:
        images: uint8, uint16 or float32, with up to 32 channels.
        size: The new (height, width).
        fit: "stretch" fills `size`. "pad" keeps the proportions, and puts zeros on two sides.
            "crop" keeps them too, and cuts two sides off.
        box: The (top, left, height, width) of the part to use.
        method: "bilinear", the default, is antialiased. "nearest" blends nothing, as depth and
            labels need, and takes any dtype.

    >>> history = np.full((2, 480, 640, 3), 255, np.uint8)
    >>> hr.resize(history, (4, 4), fit="pad")[0, :, 0, 0].tolist()
    [255, 255, 255, 0]
    """
    if hasattr(images, "paths"):
        raise TypeError("resize expected an array, but got an episode. Call episode.resize(size).")
    method = "bilinear" if method is None else method
    scaling, array = checked_scaling(size, fit, method), np.asarray(images)
    if array.dtype.kind in "OSUV":
        raise TypeError(
            f"resize expected an array of pixels, but got {_described(images)}. Resize images of "
            "unequal sizes one by one, and decode a file with hr.decode_image(data, size=...)."
        )
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    check_images(array.dtype, array.shape, method, "resize expected images")
    out = np.empty((*array.shape[:-3], *scaling.size, array.shape[-1]), array.dtype)
    scale_into(checked_box(box, array.shape[-3:-1]).of(array), out, scaling)
    return out


def _described(given: object) -> str:
    return f"an array of {given.dtype}" if isinstance(given, np.ndarray) else type_name(given)


def check_images(
    dtype: np.dtype[Any], shape: Sequence[int | None], method: Method, expected: str
) -> None:
    """None in `shape` is a size that differs between images. `expected` begins the message."""
    if has_channels_first(shape):
        fix = "If the channels come first, move them: np.moveaxis(images, -3, -1)."
    elif len(shape) < 3 or _ends_in_a_width(shape):
        fix = (
            f"Grey images need an axis for their channel: images[..., None]. Of more than "
            f"{MOST_COLOURS} channels there can be {MOST_CHANNELS}, and fewer than the width."
        )
    elif 0 in shape[-3:]:
        fix = "They have no pixels."
    elif method == "bilinear" and dtype not in BLENDABLE:
        raise TypeError(
            f"{expected} of uint8, uint16 or float32, but got {dtype}. Convert them with astype. "
            'For labels or depth pass method="nearest", which takes any dtype.'
        )
    else:
        return
    raise ValueError(
        f"{expected} of shape (..., height, width, channels), but got {tuple(shape)}. {fix}"
    )


def _ends_in_a_width(shape: Sequence[int | None]) -> bool:
    width, channels = shape[-2] or MOST_CHANNELS + 1, shape[-1] or 0
    return channels > MOST_COLOURS and channels > min(MOST_CHANNELS, width - 1)


def has_channels_first(shape: Sequence[int | None]) -> bool:
    return len(shape) >= 3 and shape[-3] in (1, 3, 4) and (shape[-1] or 0) > MOST_COLOURS


def scale_into(images: Array, out: Array, scaling: Scaling) -> None:
    """Fills all of `out`, whose leading axes are those of `images`."""
    used, filled = scaling.boxes(Box(0, 0, *images.shape[-3:-1]))
    if filled[2:] != scaling.size:
        out[...] = 0
    images, out = used.of(images), filled.of(out)
    for place in itertools.product(*map(range, images.shape[:-3])):
        resample(images[place], out[place], scaling.method)
