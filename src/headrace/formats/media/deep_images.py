"""Images of more than 8 bits a value. Of those in colour, Pillow keeps 8 and does not say so."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from headrace.data.keys import Array
from headrace.support.errors import DataError

_TIFF_BITS_PER_SAMPLE = 258
_CODESTREAM = b"\xff\x4f\xff\x51"
_AV1_CONFIGURATION = b"av1C\x81"
_WHOLE_PIXELS = re.compile(r"RGBA?;16[BLN]")


def bits_of(image: Any, data: bytes) -> int:
    """How many the file has for each value. `image` is Pillow's, opened and not yet loaded."""
    if image.format == "PNG":
        return data[24]
    if image.format == "TIFF":
        return int(np.max(image.tag_v2.get(_TIFF_BITS_PER_SAMPLE, 1)))
    if image.format == "JPEG2000":
        return (data[data.index(_CODESTREAM) + 42] & 0x7F) + 1
    if image.format == "AVIF":
        flags = data[data.index(_AV1_CONFIGURATION) + 6]
        return 8 + 2 * bool(flags & 0x40) + 2 * bool(flags & 0x20)
    if image.format == "PPM" and image.mode == "RGB":
        decoder, *_, arguments = image.tile[0]
        return 8 if decoder == "raw" else int(arguments[-1]).bit_length()
    return 16 if image.format == "PPM" and image.mode == "I" else 8


def deep_pixels(data: bytes, open_image: Callable[[bytes], Any]) -> Array:
    """As uint16, with an axis for channels. Pillow is asked for each byte of colour in turn."""
    image = open_image(data)
    if image.mode.startswith("I"):
        return _unsigned(np.asarray(image))[..., None]

    def unpacked(raw_mode: str) -> Array:
        image = open_image(data)
        image.tile = [_with_raw_mode(tile, raw_mode) for tile in image.tile]
        return np.asarray(image)

    arguments = image.tile[0][3] if image.format in ("PNG", "TIFF") else ""
    raw_mode = arguments if isinstance(arguments, str) else arguments[0]
    if raw_mode == "LA;16B":  # the four bytes of grey and alpha fit one RGBA pixel
        return unpacked("RGBA").view(">u2").astype(np.uint16)
    if not _WHOLE_PIXELS.fullmatch(raw_mode):
        raise DataError(
            f"Of this {image.format} image in colour, only 8 bits a value can be decoded, and it "
            "has more. Save it as a 16-bit PNG."
        )
    other_order = raw_mode[:-1] + ("L" if raw_mode.endswith("B") else "B")
    pixels: Array = unpacked(raw_mode).astype(np.uint16) << 8 | unpacked(other_order)
    return pixels


def _unsigned(pixels: Array) -> Array:
    if pixels.dtype.kind == "i" and pixels.min(initial=0) < 0:
        raise DataError("The image has negative values, which uint16 cannot hold.")
    return pixels.astype(np.uint16)


def _with_raw_mode(tile: Any, raw_mode: str) -> Any:
    arguments = raw_mode if isinstance(tile[3], str) else (raw_mode, *tile[3][1:])
    plain = not hasattr(tile, "_replace")  # before Pillow 11
    return (*tile[:3], arguments) if plain else tile._replace(args=arguments)


def with_channels(pixels: Array, channels: int | None) -> Array:
    """Converts 16-bit pixels as Pillow does 8-bit ones."""
    own = pixels.shape[2]
    if channels is None or channels == own:
        return pixels
    colour = pixels[..., : 1 if own < 3 else 3]
    if channels < 3 <= own:
        colour = (colour @ [0.299, 0.587, 0.114]).round()[..., None]
    result = np.full((*pixels.shape[:2], channels), 65535, np.uint16)
    result[..., : 1 if channels < 3 else 3] = colour
    if own % 2 == channels % 2 == 0:
        result[..., -1] = pixels[..., -1]
    return result
