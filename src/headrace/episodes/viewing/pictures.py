"""A frame of any dtype and layout as a small JPEG file."""

import base64
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from headrace.data.keys import Array
from headrace.formats.media.scaling.resize import has_channels_first

_QUALITY = 75

# The page enlarges a small picture, and with it every artefact.
_SMALL_SIDE, _SMALL_QUALITY = 128, 90

# Viridis, which `viewer.css` repeats in the key. Black is kept for NaN and infinity.
_STOPS = np.array([[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]])
_COLOURS = np.stack(
    [np.interp(np.arange(256), np.linspace(0, 255, len(_STOPS)), part) for part in _STOPS.T], -1
).astype(np.uint8)


class Shading(NamedTuple):
    """How values become colours. It holds for all of a camera's frames, so they do not flicker."""

    darkest: float = 0
    brightest: float = 255
    is_false_colour: bool = False


def shading_of(frames: list[Array], *, holds_levels: bool) -> Shading:
    is_false_colour = holds_levels and plane_of(frames[0]).shape[2] == 1
    if frames[0].dtype == np.uint8 and not is_false_colour:
        return Shading()
    values = np.concatenate([plane_of(frame).ravel() for frame in frames]).astype(np.float64)
    values = values[np.isfinite(values)]
    if not values.size:
        return Shading(0, 1, is_false_colour)
    least, greatest = float(values.min()), float(values.max())
    if not is_false_colour:
        usual = [(0, 1), (-1, 1), (0, 255)]
        fitting = [(low, high) for low, high in usual if low <= least and greatest <= high]
        return Shading(*(fitting[0] if fitting else (least, greatest)))
    # Sensors mark a missing distance with an extreme. Labels are few, and each of them counts.
    if len(distinct := np.unique(values)) > len(_COLOURS):
        inner = values[(distinct[0] < values) & (values < distinct[-1])]
        least, greatest = np.quantile(inner, [0.005, 0.995]).tolist()
    return Shading(least, greatest, is_false_colour=True)


def channels_last(frame: Array) -> Array:
    if frame.ndim == 2:
        return frame[..., None]
    return np.moveaxis(frame, -3, -1) if has_channels_first(frame.shape) else frame


def plane_of(frame: Array) -> Array:
    """What is shown of a step: its first image, with one channel or three."""
    frame = channels_last(frame)
    first: Array = frame[(0,) * (frame.ndim - 3)]
    return first[..., : 3 if frame.shape[2] >= 3 else 1]


def size_within(frame: Array, side: int) -> tuple[int, int]:
    height, width = plane_of(frame).shape[:2]
    scale = min(1, side / max(height, width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def picture_of(frame: Array, shading: Shading, side: int) -> str:
    """In base64, and at most `side` pixels high and wide."""
    pixels, size = plane_of(frame), size_within(frame, side)
    if pixels.dtype != np.uint8 or shading != Shading():
        pixels = _shaded(pixels, shading)
    pixels = np.ascontiguousarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))
    if size != pixels.shape[:2]:
        pixels = np.array(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR))
    quality = _SMALL_QUALITY if max(size) <= _SMALL_SIDE else _QUALITY
    return base64.b64encode(simplejpeg.encode_jpeg(pixels, quality, "RGB", "420")).decode()


def _shaded(pixels: Array, shading: Shading) -> Array:
    is_finite = np.isfinite(pixels)
    with np.errstate(all="ignore"):
        span = shading.brightest - shading.darkest or 1
        shares = np.nan_to_num((pixels.astype(np.float32) - shading.darkest) / span).clip(0, 1)
    levels = (shares * 255 + 0.5).astype(np.uint8)
    shaded: Array = (_COLOURS[levels[..., 0]] if shading.is_false_colour else levels) * is_finite
    return shaded
