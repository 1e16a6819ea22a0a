"""Tells cameras from depth, from labels, and from arrays that only have the shape of images.

It goes by a column's layout and path, and never by its values, so that all episodes of a dataset
are treated alike. Where those do not tell, callers either do what loses nothing, or ask the user.
"""

import re

import numpy as np

from headrace.episodes import columns as lazy
from headrace.episodes.columns import Column
from headrace.formats.media.scaling.resampling import BLENDABLE
from headrace.formats.media.scaling.resize import MOST_COLOURS, has_channels_first

# A smaller array is more likely a grid of symbols, or a stack of matrices.
_LEAST_SIDE = 32

_LEVELS = re.compile(r"depth|segm|semantic|instance|label|mask(?!ed)|(?<![a-z])seg(?![a-z])", re.I)
_GREY_CAMERA = re.compile(r"cam|gr[ae]y|mono|infrared|thermal|pixel|screen|photo", re.I)
_CAMERA = re.compile(
    rf"{_GREY_CAMERA.pattern}|image|img|rgb|colou?r|picture|video|frame|view|wrist", re.I
)


def has_image_shape(column: Column) -> bool:
    """It is false for matrices, points, sound and embeddings."""
    dtype, shape = lazy.layout_of(column)
    is_unsigned = dtype.kind == "u" and dtype.itemsize <= 2
    if len(shape) < 3:
        return is_unsigned and _is_plane(shape)
    if has_channels_first(shape):  # to be refused, and not passed over
        return _are_large(shape[-2:])
    is_frame = lazy.is_media(column) and (is_unsigned or shape[-1] == 1)
    return (shape[-1] or 0) <= MOST_COLOURS and (is_frame or _are_large(shape[-3:-1]))


def _is_plane(shape: tuple[int | None, ...]) -> bool:
    return len(shape) == 2 and None not in shape and _are_large(shape)


def _are_large(sides: tuple[int | None, ...]) -> bool:
    return all(side is None or side >= _LEAST_SIDE for side in sides)


def holds_images(path: str, column: Column) -> bool | None:
    """None for a plain array that has the shape of images, and a path that does not confirm it."""
    if _LEVELS.search(path) and _is_plane(lazy.layout_of(column).shape):
        return True
    if not has_image_shape(column):
        return False
    is_named = _LEVELS.search(path) or _CAMERA.search(path)
    return True if is_named or lazy.is_media(column) else None


def holds_levels(path: str, column: Column) -> bool | None:
    """Whether its images are depth or labels, where a mean of two values would be neither.

    It is None for one channel of uint8 whose path does not tell a grey camera from labels.
    """
    dtype, shape = lazy.layout_of(column)
    can_blend = dtype.newbyteorder("=") in BLENDABLE or dtype.kind == "f"
    if not can_blend or _LEVELS.search(path):
        return True
    if len(shape) != 2 and shape[-1:] != (1,):
        return False
    sources = (source for source, _ in lazy.stretches(column, np.arange(len(column))))
    if dtype != np.uint8 or any(getattr(source, "palette", None) == "ids" for source in sources):
        return True
    return False if _GREY_CAMERA.search(path) else None
