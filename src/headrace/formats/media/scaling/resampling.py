"""Scales one image. Channels are independent: none is taken for transparency.

The bilinear filter widens as the image shrinks, so the result is antialiased. Its arithmetic is
that of the Rust crate fast_image_resize, which uses SIMD and releases the GIL. The crate's binding
has no wheel for Linux on ARM, so there the same filter is Pillow's, which is several times slower.
"""

import importlib.util
import threading
from typing import Any

import numpy as np
from PIL import Image

from headrace.data.keys import Array
from headrace.formats.media.scaling.geometry import Method, Size
from headrace.support import _native

HAS_SIMD = importlib.util.find_spec("cykooz_resizer") is not None
if HAS_SIMD:
    import cykooz_resizer

_TYPE_NAMES = {np.dtype("uint8"): "U8", np.dtype("uint16"): "U16", np.dtype("float32"): "F32"}
BLENDABLE = frozenset(_TYPE_NAMES)


Window = tuple[float, float, float, float]
"""A box whose edges may lie within pixels."""


def resample(image: Array, out: Array, method: Method, window: Window | None = None) -> None:
    """Fills `out` from `image`, or for "bilinear" from a `window` of it.

    Both arrays have the shape (height, width, channels), and one dtype.
    """
    with _native.SCALING:
        if image.shape == out.shape and window is None:
            out[...] = image
        elif method == "nearest":
            rows, columns = map(_nearest, image.shape[:2], out.shape[:2])
            out[...] = image.take(rows, 0).take(columns, 1)
        else:
            size, at_once = (out.shape[0], out.shape[1]), _filter.CHANNELS_AT_ONCE
            for first in range(0, image.shape[2], at_once):
                channels = np.s_[..., first : first + at_once]
                out[channels] = _filter.scaled(image[channels], size, window)


def _nearest(before: int, after: int) -> Array:
    """For each new pixel along an axis, the old one that holds its centre."""
    return (2 * np.arange(after) + 1) * before // (2 * after)


class SimdFilter(threading.local):
    """A resizer keeps its buffers and locks them, so each thread has its own."""

    CHANNELS_AT_ONCE = 4

    def __init__(self) -> None:
        bilinear = cykooz_resizer.ResizeAlg.convolution(cykooz_resizer.FilterType.bilinear)
        self._options = cykooz_resizer.ResizeOptions(bilinear, use_alpha=False)
        self._resizer = cykooz_resizer.Resizer()

    def scaled(self, image: Array, size: Size, window: Window | None) -> Array:
        (height, width, channels), options = image.shape, self._options
        if window is not None:
            (top, left, rows, columns), options = window, options.copy()
            options.crop_box = cykooz_resizer.CropBox(left, top, columns, rows)
        name = _TYPE_NAMES[image.dtype] + (f"x{channels}" if channels > 1 else "")
        kind = cykooz_resizer.PixelType[name]
        # NumPy copies a flipped view value by value, which takes longer than to scale it.
        packed: Any = image if image.flags.c_contiguous else _native.stack_arrays([image])
        result = cykooz_resizer.ImageData(size[1], size[0], kind)
        source = cykooz_resizer.ImageData(width, height, kind, packed.tobytes())
        self._resizer.resize(source, result, options)
        return np.frombuffer(result.get_buffer(), image.dtype).reshape(*size, channels)


class PillowFilter:
    CHANNELS_AT_ONCE = 1

    def scaled(self, image: Array, size: Size, window: Window | None) -> Array:
        top, left, height, width = window or (0, 0, *image.shape[:2])
        corners = left, top, left + width, top + height
        is_deep = image.dtype == np.uint16  # which older releases of Pillow cannot blend
        plane = Image.fromarray(image[..., 0].astype(np.float32 if is_deep else image.dtype))
        result = np.asarray(plane.resize(size[::-1], Image.Resampling.BILINEAR, corners))[..., None]
        return result.round() if is_deep else result


_filter = SimdFilter() if HAS_SIMD else PillowFilter()
