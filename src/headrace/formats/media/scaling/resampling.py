"""Scales one image. Channels are independent: none is taken for transparency.

The bilinear filter widens as the image shrinks, so the result is antialiased. Its arithmetic is
that of the Rust crate fast_image_resize, which uses SIMD and releases the GIL. The crate's binding
has no wheel for Linux on ARM, so there the same filter is Pillow's, which is several times slower.
"""

from __future__ import annotations

import importlib.util
import threading

import numpy as np
from PIL import Image

from headrace.data.keys import Array
from headrace.formats.media.scaling.geometry import Method, Size
from headrace.support._native import SCALING

HAS_SIMD = importlib.util.find_spec("cykooz_resizer") is not None
if HAS_SIMD:
    import cykooz_resizer

_TYPE_NAMES = {np.dtype("uint8"): "U8", np.dtype("uint16"): "U16", np.dtype("float32"): "F32"}
BLENDABLE = frozenset(_TYPE_NAMES)


def resample(image: Array, out: Array, method: Method) -> None:
    """Fills `out` from `image`. Both have the shape (height, width, channels), and one dtype."""
    with SCALING:
        if image.shape == out.shape:
            out[...] = image
        elif method == "nearest":
            rows, columns = map(_nearest, image.shape[:2], out.shape[:2])
            out[...] = image.take(rows, 0).take(columns, 1)
        else:
            size, at_once = (out.shape[0], out.shape[1]), _filter.CHANNELS_AT_ONCE
            for first in range(0, image.shape[2], at_once):
                channels = np.s_[..., first : first + at_once]
                out[channels] = _filter.scaled(image[channels], size)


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

    def scaled(self, image: Array, size: Size) -> Array:
        height, width, channels = image.shape
        name = _TYPE_NAMES[image.dtype] + (f"x{channels}" if channels > 1 else "")
        kind = cykooz_resizer.PixelType[name]
        # NumPy's own `tobytes` goes value by value through a view, such as a crop.
        pixels = np.ascontiguousarray(image).tobytes()
        result = cykooz_resizer.ImageData(size[1], size[0], kind)
        source = cykooz_resizer.ImageData(width, height, kind, pixels)
        self._resizer.resize(source, result, self._options)
        return np.frombuffer(result.get_buffer(), image.dtype).reshape(*size, channels)


class PillowFilter:
    CHANNELS_AT_ONCE = 1

    def scaled(self, image: Array, size: Size) -> Array:
        is_deep = image.dtype == np.uint16  # which older releases of Pillow cannot blend
        plane = Image.fromarray(image[..., 0].astype(np.float32 if is_deep else image.dtype))
        result = np.asarray(plane.resize(size[::-1], Image.Resampling.BILINEAR))[..., None]
        return result.round() if is_deep else result


_filter = SimdFilter() if HAS_SIMD else PillowFilter()
