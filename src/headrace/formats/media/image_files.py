"""`decode_image` and `image_size`, as users call them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from headrace.formats.media import images
from headrace.formats.media.orientation import AS_STORED, orientation_of
from headrace.formats.media.palettes import Palette, check_palette
from headrace.formats.media.scaling.geometry import Box, Fit, Method, checked_box, checked_scaling
from headrace.formats.media.scaling.resampling import resample
from headrace.support.arguments import type_name

# libjpeg-turbo can reduce a JPEG image as it decodes. That is slower than our own decoder, until
# the full image is so large that the allocator has to ask the system for fresh pages each time.
_LARGE_PIXELS = 10_000_000
_REDUCTIONS = 8, 4, 2
_LEFT_TO_THE_FILTER = 2  # With less, the blocks' plain averages would show as aliasing.


def decode_image(
    data: bytes,
    *,
    channels: int | None = None,
    dtype: npt.DTypeLike = np.uint8,
    box: Sequence[int] | None = None,
    size: Sequence[int] | None = None,
    fit: Fit = "stretch",
    method: Method | None = None,
    upright: bool = False,
    palette: Palette | None = None,
) -> npt.NDArray[Any]:
    """An image file's bytes as an array of shape (height, width, channels), or a `DataError`.

    JPEG, PNG, WebP, GIF, BMP, TIFF, PPM, JPEG 2000 and AVIF are told by content, up to 80 million
    pixels.

    With `dtype=np.uint16`, 8-bit values are multiplied by 257, so that white stays white. `size`
    gives the pixels that `resize` would, except for small differences in a rotated image, or in a
    JPEG box of over 10 million pixels.

    Args:
        data: The bytes of the file.
        channels: 1 to 4, to convert to; 3 makes grey and transparent images fit in one batch with
            the rest. By default those of the file.
        dtype: `uint8`, which refuses deeper files; `uint16`; or `float32`, for a float TIFF.
        box: The (top, left, height, width) of the part to use. It is quicker than a crop after.
        size: The (height, width) to scale to. `fit` and `method` are as in `resize`.
        upright: Whether to turn the image as its EXIF data asks. `box` and `size` then refer to
            the upright image.
        palette: "ids" gives the indices of a mask that has a palette, and scales by "nearest".
            By default such a file gives its colours, and needs "colours" to be made grey.

    >>> grey = b"P5 2 1 255 " + bytes([0, 200])  # a file of two pixels
    >>> hr.decode_image(grey, channels=3).tolist()
    [[[0, 0, 0], [200, 200, 200]]]
    >>> hr.decode_image(grey, size=(1, 1)).tolist()
    [[[100]]]
    """
    data = file_bytes(data, "decode_image expected the bytes of one image file")
    if palette is not None:
        check_palette(palette, channels, np.dtype(dtype))
    if palette == "ids" and method == "bilinear":
        raise ValueError('method="bilinear" would blend ids into other ids. Leave method out.')
    usual: Method = "nearest" if palette == "ids" else "bilinear"
    method = usual if method is None else method
    if size is None and (fit != "stretch" or method != usual):
        raise ValueError("decode_image got fit or method, but no size. Pass size=(height, width).")
    turn = orientation_of(data) if upright else AS_STORED
    if box is None and size is None and turn is AS_STORED:
        return images.decode_image(data, channels=channels, dtype=dtype, palette=palette)
    whole = turn.turned(images.size_of(data))
    used = checked_box(box, whole)
    scaling = checked_scaling(used[2:] if size is None else size, fit, method)
    used, filled = scaling.boxes(used)
    stored, window = turn.stored_box(used, whole), None
    may_reduce = method == "bilinear" and np.dtype(dtype) == np.uint8
    factor = _reduction(used, filled) if may_reduce else None
    if factor and (reduced := images.decode_reduced(data, factor, channels)) is not None:
        top, left, height, width = (side / factor for side in stored)
        pixels, window = reduced, (top, left, height, width)
    else:
        pixels = images.decode_box(data, stored, channels, dtype, palette=palette)
        if turn is AS_STORED and pixels.shape[:2] == filled[2:] == scaling.size:
            return pixels if pixels.base is None else pixels.copy()  # A view keeps all the image.
    blank = np.empty if filled[2:] == scaling.size else np.zeros
    result = blank((*scaling.size, pixels.shape[2]), pixels.dtype)
    resample(pixels, turn.as_stored(filled.of(result)), method, window)
    return result


def _reduction(used: Box, filled: Box) -> int | None:
    """By how much a large photograph may be reduced as it is decoded, if that is worth it."""
    if used.height * used.width < _LARGE_PIXELS:
        return None
    shrinking = min(used.height / filled.height, used.width / filled.width)
    return next((each for each in _REDUCTIONS if shrinking >= each * _LEFT_TO_THE_FILTER), None)


def image_size(data: bytes, *, upright: bool = False) -> tuple[int, int]:
    """An image file's (height, width), from its header alone. `upright` is as in `decode_image`.

    >>> hr.image_size(b"P5 2 1 255 " + bytes([0, 200]))
    (1, 2)
    """
    data = file_bytes(data, "image_size expected the bytes of one image file")
    size = images.size_of(data)
    return orientation_of(data).turned(size) if upright else size


def file_bytes(data: object, expected: str) -> bytes:
    if isinstance(data, bytearray | memoryview):
        return bytes(data)
    if not isinstance(data, bytes):
        raise TypeError(f"{expected}, but got {type_name(data)}. {_advice(data)}")
    return data


def _advice(given: object) -> str:
    if isinstance(given, dict):
        return 'Pick its field, as in map(lambda sample: hr.decode_image(sample["jpg"])).'
    if isinstance(given, np.ndarray) and given.ndim >= 3:
        return "Pixels need no decoding. Their size is shape[-3:-1], and hr.resize scales them."
    if isinstance(given, np.ndarray) and given.dtype == np.uint8:
        return "For a file that an array holds, pass array.tobytes()."
    if isinstance(given, np.ndarray | list):
        return "Decode each element before batch, and take the one value of a feature with [0]."
    return "For a path, pass Path(path).read_bytes()."
