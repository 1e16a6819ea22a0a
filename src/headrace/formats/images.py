"""Decodes image files, told apart by their content.

Common JPEG files take a native short cut. simplejpeg decodes the others, and Pillow other formats.
"""

from __future__ import annotations

import contextlib
import functools
import io
import struct
from typing import Any

import numpy as np
import numpy.typing as npt

from headrace.core.errors import DataError
from headrace.formats import _jpeg
from headrace.formats.signatures import HEAD_BYTES, likely_format

Array = np.ndarray[Any, Any]

MAX_PIXELS = 80_000_000
"""A few bytes can claim any size. This is below the size at which Pillow starts to warn."""

JPEG = b"\xff\xd8\xff"
PNG = b"\x89PNG\r\n\x1a\n"
COLORSPACES = {1: "GRAY", 3: "RGB", 4: "RGBA"}

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# Not all that Pillow knows, as it runs other programs for some.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_UINT8, _UINT16, _FLOAT32 = np.dtype("uint8"), np.dtype("uint16"), np.dtype("float32")


def decode_image(
    data: bytes,
    *,
    channels: int | None = None,
    dtype: npt.DTypeLike = np.uint8,
    out: Array | None = None,
) -> Array:
    """An image file as an array of shape (height, width, channels), or a `DataError`.

    Args:
        data: The file, of at most `MAX_PIXELS`.
        channels: 1 to 4, to convert to. By default those of `out`, or else of the file.
        dtype: `uint8`, which refuses deeper files; `uint16`, which scales 8-bit files up; or
            `float32`, for a float TIFF or an RGBA PNG whose four bytes a pixel are one float.
        out: An array of that dtype to decode into. The image has to have its shape.
    """
    kind = np.dtype(dtype)
    if kind not in (_UINT8, _UINT16, _FLOAT32):
        raise ValueError(f"Expected uint8, uint16 or float32 as an image's dtype, but got {kind}.")
    if out is not None:
        if out.dtype != kind or out.ndim != 3:
            raise ValueError(
                f"Expected out to be {kind} with 3 axes, but got {out.dtype} with {out.ndim}."
            )
        channels = channels or out.shape[2]
    if channels is not None and channels not in (_MODES if kind != _FLOAT32 else (1,)):
        raise ValueError(f"A {kind} image cannot have {channels} channels.")
    if data[:3] == JPEG and kind == _UINT8 and channels != 2:
        image = _decode_common_jpeg(data, channels, out)
        return _decode_jpeg(data, channels, out) if image is None else image
    image = _decode_other(data, channels, kind)
    if out is None:
        return image if image.flags.writeable else image.copy()
    _check_fit(image.shape, out)
    out[...] = image
    return out


def decode_into(data: bytes, out: Array) -> None:
    """As `decode_image`, for one of many images of a known shape. `out` is contiguous."""
    if _jpeg.decode_into(data, out):
        return
    colorspace = COLORSPACES.get(out.shape[2]) if out.dtype == _UINT8 else None
    if colorspace and data[:3] == JPEG:
        # This skips the header. An image that is larger than the buffer is refused all the same.
        with contextlib.suppress(ValueError, KeyError):
            if jpeg_library().decode_jpeg(data, colorspace, buffer=out).shape == out.shape:
                return
    decode_image(data, dtype=out.dtype, out=out)


def decode_each(files: list[bytes | None], out: Array) -> None:
    """Each file into its row of `out`, with no Python in between. None repeats the row before."""
    declined = set(_jpeg.decode_each(files, out))
    for number, data in enumerate(files):
        if data is None:
            out[number] = out[number - 1]
        elif number in declined:
            decode_into(data, out[number])


@functools.cache
def jpeg_library() -> Any:
    import simplejpeg

    return simplejpeg


def _decode_common_jpeg(data: bytes, channels: int | None, out: Array | None) -> Array | None:
    shape = _jpeg.shape_of(data)
    if shape is None or channels not in (None, shape[2]):
        return None
    _check_size(*shape[:2])
    image = np.empty(shape, np.uint8) if out is None else out
    return image if _jpeg.decode_into(data, image) else None


def _decode_jpeg(data: bytes, channels: int | None, out: Array | None) -> Array:
    library = jpeg_library()
    try:
        height, width, colorspace, _ = library.decode_jpeg_header(data, strict=False)
        _check_size(height, width)
        shape = height, width, channels or (1 if colorspace == "Gray" else 3)
        if out is not None:
            _check_fit(shape, out)
        image = out if out is not None and out.flags.c_contiguous else np.empty(shape, np.uint8)
        try:
            library.decode_jpeg(data, COLORSPACES[shape[2]], buffer=image)
        except ValueError as error:
            if "extraneous bytes" not in str(error):  # padding, which some cameras write
                raise
            library.decode_jpeg(data, COLORSPACES[shape[2]], buffer=image, strict=False)
    except (ValueError, KeyError) as error:
        # simplejpeg's KeyError holds only a code, for a header with no colour space.
        why = "its header is damaged or cut short" if isinstance(error, KeyError) else error
        raise DataError(f"The JPEG image cannot be decoded: {why}.") from None
    if out is None or image is out:
        return image
    out[...] = image
    return out


def _decode_other(data: bytes, channels: int | None, dtype: np.dtype[Any]) -> Array:
    from PIL import Image, UnidentifiedImageError

    is_png = data.startswith(PNG) and len(data) > 25
    if is_png:
        width, height = struct.unpack_from(">II", data, 16)
        _check_size(height, width)
    try:
        image = _open(data)
        _check_size(image.height, image.width)
        if dtype == _FLOAT32:
            return _floats(image, is_png and data[24] == 8)
        if (is_png and data[24] == 16) or image.mode.startswith("I;16"):
            if dtype != _UINT16:
                raise DataError("The image has 16 bits a value, which uint8 would cut. Use uint16.")
            pixels = _deep_png(data) if is_png and data[25] else np.asarray(image)[..., None]
            return _with_channels(pixels.astype(np.uint16), channels)
        if image.mode in ("I", "F"):
            raise DataError(f"The image has 32 bits a value, which {dtype} would cut.")
        mode = _MODES[channels or _own_channels(image)]
        if image.mode == "P" and "transparency" in image.info:
            image = image.convert("RGBA")
        pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    except UnidentifiedImageError:
        looks = likely_format(data[:HEAD_BYTES])
        raise DataError(
            f"Expected an image ({', '.join(_FORMATS)}), but these {len(data):,} bytes are none, "
            f"or are damaged at the start.{f' They look like {looks}.' if looks else ''}"
        ) from None
    except (
        OSError,
        ValueError,
        SyntaxError,
        EOFError,
        struct.error,
        Image.DecompressionBombError,
    ) as error:
        raise DataError(f"The image cannot be decoded: {error}.") from None
    pixels = pixels.reshape(image.height, image.width, len(mode))
    return pixels if dtype == _UINT8 else pixels.astype(np.uint16) * np.uint16(257)


def _open(data: bytes) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(data), formats=_FORMATS)


def _own_channels(image: Any) -> int:
    has_alpha = "A" in image.getbands() or (image.mode == "P" and "transparency" in image.info)
    return (1 if image.mode in ("1", "L", "LA") else 3) + has_alpha


def _floats(image: Any, is_plain_png: bool) -> Array:
    if image.mode == "F":
        return np.asarray(image)[..., None]
    if image.mode != "RGBA" or not is_plain_png:
        raise DataError(
            "Expected a float32 image to be an 8-bit RGBA PNG with a float in each pixel, but got "
            f"{image.format} of mode {image.mode}."
        )
    return np.asarray(image).view("<f4")


def _deep_png(data: bytes) -> Array:
    """Pillow keeps only the high byte of 16-bit colour, so it is asked for each byte in turn."""

    def unpacked(raw_mode: str) -> Array:
        image = _open(data)
        [tile] = image.tile
        plain = not hasattr(tile, "_replace")  # before Pillow 11
        image.tile = [(*tile[:3], raw_mode) if plain else tile._replace(args=raw_mode)]
        return np.asarray(image)

    if data[25] == 4:  # grey and alpha: their four bytes fit one RGBA pixel
        return unpacked("RGBA").view(">u2")
    mode = "RGB" if data[25] == 2 else "RGBA"
    pixels: Array = unpacked(f"{mode};16B").astype(np.uint16) << 8 | unpacked(f"{mode};16L")
    return pixels


def _with_channels(pixels: Array, channels: int | None) -> Array:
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


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise DataError(
            f"The image claims {height:,} by {width:,} pixels, but the limit is {MAX_PIXELS:,}."
        )


def _check_fit(shape: tuple[int, ...], out: Array) -> None:
    if shape != out.shape:
        raise DataError(f"Expected an image of shape {out.shape}, but got one of {shape}.")
