"""`decode_image`, as users call it."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from headrace.formats.media import images
from headrace.support.arguments import type_name


def decode_image(
    data: bytes, *, channels: int | None = None, dtype: npt.DTypeLike = np.uint8
) -> npt.NDArray[Any]:
    """An image file's bytes as an array of shape (height, width, channels), or a `DataError`.

    JPEG, PNG, WebP, GIF, BMP, TIFF, PPM, JPEG 2000 and AVIF are told by content, up to 80 million
    pixels. A rotation that EXIF asks for is not applied.

    Args:
        data: The bytes of the file.
        channels: 1 to 4, to convert to; 3 makes grey and transparent images fit in one batch with
            the rest. By default those of the file.
        dtype: `uint8`, which refuses deeper files; `uint16`; or `float32`, for a float TIFF.

    >>> grey = b"P5 2 1 255 " + bytes([0, 200])  # a file of two pixels
    >>> hr.decode_image(grey, channels=3).tolist()
    [[[0, 0, 0], [200, 200, 200]]]
    """
    if isinstance(data, bytearray | memoryview):
        data = bytes(data)
    if not isinstance(data, bytes):
        raise TypeError(
            f"decode_image expected the bytes of one image file, but got {type_name(data)}. "
            f"{_advice(data)}"
        )
    return images.decode_image(data, channels=channels, dtype=dtype)


def _advice(given: object) -> str:
    if isinstance(given, dict):
        return 'Pick its field, as in map(lambda sample: hr.decode_image(sample["jpg"])).'
    if isinstance(given, np.ndarray | list):
        return "Decode each element before batch, and take the one value of a feature with [0]."
    return "For a path, pass Path(path).read_bytes()."
