"""A column of images as a file for each step. Files are copied if any reader can take them."""

import io
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from headrace.data.keys import Array, Positions
from headrace.episodes import columns as lazy
from headrace.episodes.columns import Column, LazyColumn, StepLayout
from headrace.episodes.constant import Constant
from headrace.episodes.pixels.kinds import has_image_shape

_FRAMES_AT_ONCE = 8
_EXIF_ORIENTATION = 0x0112
_PNG_LEVEL = 1  # The default takes four times as long, for files that are a tenth smaller.

# Pillow's modes for each dtype and number of channels. An older Pillow opens 16 bits as "I".
_MODES = {
    ("uint8", 1): ("L",),
    ("uint8", 3): ("RGB",),
    ("uint8", 4): ("RGBA",),
    ("uint16", 1): ("I;16", "I"),
    ("float32", 1): ("F",),
}


def image_layout(column: Column) -> StepLayout | None:
    """None unless image files can hold the column with no loss."""
    dtype, shape = lazy.layout_of(column)
    if len(shape) != 3 or not has_image_shape(column):
        return None
    channels = shape[2] or lazy.one(column, 0).shape[2]
    if (dtype.name, channels) not in _MODES:
        return None
    return StepLayout(dtype.newbyteorder("="), (*shape[:2], channels))


def frames_of(column: Column, steps: Positions) -> Iterator[Array]:
    for start in range(0, len(steps), _FRAMES_AT_ONCE):
        yield from lazy.take(column, steps[start : start + _FRAMES_AT_ONCE])


def lossless(frame: Array) -> bytes:
    """PNG, or TIFF for floats."""
    if frame.dtype.kind == "f":
        return _saved(frame, "TIFF", compression="tiff_adobe_deflate")
    return _saved(frame, "PNG", compress_level=_PNG_LEVEL)


def jpeg(frame: Array, quality: int) -> bytes:
    return _saved(frame, "JPEG", quality=quality)


def _saved(frame: Array, kind: str, **options: Any) -> bytes:
    frame = frame.astype(frame.dtype.newbyteorder("="), copy=False)
    file = io.BytesIO()
    Image.fromarray(frame[..., 0] if frame.shape[2] == 1 else frame).save(file, kind, **options)
    return file.getvalue()


def image_files(
    column: Column, layout: StepLayout, encode: Callable[[Array], bytes]
) -> list[bytes]:
    """`encode` makes the file for a frame that has none to copy."""
    files: list[bytes] = []
    for source, steps in lazy.stretches(column, np.arange(len(column))):
        if isinstance(source, Constant):
            files += [encode(source.one(0))] * len(steps)
        elif isinstance(source, LazyColumn) and source.encoding == "image":
            for step in steps.tolist():
                data = source.encoded(step)
                files.append(data if _is_plain(data, layout) else encode(source.one(step)))
        else:
            files += map(encode, frames_of(source, steps))
    return files


def _is_plain(data: bytes, layout: StepLayout) -> bool:
    """Whether any library gives the pixels that we do. Some would turn it, or give its indices."""
    height, width, channels = layout.shape
    try:
        image = Image.open(io.BytesIO(data), formats=["JPEG", "PNG"])
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    return (
        image.mode in _MODES[layout.dtype.name, channels or 0]
        and (height or image.height, width or image.width) == (image.height, image.width)
        and ("exif" not in image.info or image.getexif().get(_EXIF_ORIENTATION, 1) == 1)
    )
