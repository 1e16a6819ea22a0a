"""A short cut for common JPEG files. It declines all else; see native/jpeg/decode.h.

While `HEADRACE_USE_LIBJPEG` is set to anything but 0, it declines every file unread.
"""

from typing import Any

import numpy as np

KERNELS: list[str]
"""Those that this processor can run. The first is in use; with none, every file is declined."""

def use_kernels(name: str | None, /) -> None:
    """For tests, while nothing is being decoded."""

def shape_of(file: bytes, /) -> tuple[int, int, int] | None:
    """The height, width and channels; None if the header alone is reason to decline."""

def decode_into(file: bytes, out: np.ndarray[Any, Any], blue_first: bool = False, /) -> bool:
    """False if it declines the file, or `out` is not contiguous uint8 of the file's shape."""

def decode_box(file: bytes, top: int, left: int, out: np.ndarray[Any, Any], /) -> bool:
    """As `decode_into`, for the part of the image that starts there and has the shape of `out`."""

def decode_each(files: list[bytes | None], out: np.ndarray[Any, Any], /) -> list[int]:
    """Each file into its row of `out`, passing over None. Gives the numbers of those declined."""
