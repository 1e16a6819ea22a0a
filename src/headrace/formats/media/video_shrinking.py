"""Shrinks a frame of video before its colours are converted, which halves the work on its pixels.

FFmpeg can do both in one call, but its quick conversion gives each pair of pixels one chroma. That
smears strong colours, by five levels on average, and its exact conversion is slower than to convert
first and scale afterwards. So the planes are scaled with chroma for each pixel. Each pixel is then
written twice, to make a pair of its own for the quick conversion, and one of the two is kept.
"""

import functools
from typing import Any

import numpy as np

from headrace.data.keys import Array
from headrace.formats.media.scaling.geometry import Box, Scaling
from headrace.support import _native

_LEAST_SIDE = 16  # With fewer pixels, FFmpeg's filter is not exact enough.
_TWICE = np.array([0x0101], np.uint16)  # A byte times this is that byte, twice.


class Shrinker:
    """For one decoder. `options` are those of its own conversions."""

    def __init__(self, av: Any, options: dict[str, Any]) -> None:
        self._blank = functools.lru_cache(2)(functools.partial(_blank, av))
        self._options = options
        # Each keeps what it has prepared for its last pair of formats and sizes.
        self._scaler, self._converter = (av.video.reformatter.VideoReformatter() for _ in range(2))

    def shrink(self, frame: Any, out: Array, scaling: Scaling) -> bool:
        """Fills `out`. False unless all of a usual frame is to shrink to under half its size."""
        whole = Box(0, 0, frame.height, frame.width)
        used, filled = scaling.boxes(whole)
        is_usual = frame.format.name == "yuv420p" and (out.dtype, out.shape[2]) == (np.uint8, 3)
        sides = zip(filled[2:], whole[2:], strict=True)
        is_small = all(_LEAST_SIDE <= after < before / 2 for after, before in sides)
        if not (is_usual and is_small and used == whole and scaling.method == "bilinear"):
            return False
        if filled[2:] != scaling.size:
            out[...] = 0
        filled.of(out)[...] = self._pixels(frame, filled.height, filled.width)
        return True

    def _pixels(self, frame: Any, height: int, width: int) -> Any:
        # H.264 says that its chroma lies to the left. Scaling heeds that and a plain conversion
        # does not, so the planes are copied to a frame that says nothing, to keep the two alike.
        plain, planes = self._blank(frame.width, frame.height, "yuv420p")
        for source, target in zip(frame.planes, planes, strict=True):
            target[...] = _samples(source)
        small = self._scaler.reformat(plain, width, height, "yuv444p", **self._options)
        # The quick conversion works on two rows and sixteen columns at a time.
        pairs, planes = self._blank(2 * (width + -width % 8), height + height % 2, "yuv422p")
        pairs.colorspace, pairs.color_range = frame.colorspace, frame.color_range
        luma, blue, red = map(_samples, small.planes)
        doubled = planes[0].view(np.uint16)[:height, :width]
        np.multiply(luma, _TWICE, out=doubled)
        planes[1][:height, :width], planes[2][:height, :width] = blue, red
        converted = self._converter.reformat(pairs, format="rgb24", **self._options).to_ndarray()
        return _native.stack_arrays([converted[:height, : 2 * width : 2]])  # quicker than NumPy


def _blank(av: Any, width: int, height: int, pixel_format: str) -> tuple[Any, list[Array]]:
    """A frame to write into, and its planes."""
    frame = av.VideoFrame(width, height, pixel_format)
    return frame, list(map(_samples, frame.planes))


def _samples(plane: Any) -> Array:
    return np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]
