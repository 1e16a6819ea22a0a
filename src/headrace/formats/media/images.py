"""Decodes image files, told apart by their content.

Common JPEG files take a native short cut. simplejpeg decodes the others, and Pillow other formats.
"""

import contextlib
import functools
import io
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import simplejpeg
from PIL import Image, UnidentifiedImageError

from headrace.data.keys import Array
from headrace.formats import _jpeg
from headrace.formats.media.deep_images import bits_of, deep_pixels, with_channels
from headrace.formats.media.odd_jpegs import Tidied, tidied, unpadded
from headrace.formats.media.palettes import Palette, check_grey_is_clear, check_palette, ids_of
from headrace.formats.media.scaling.geometry import MAX_PIXELS, Box, Size
from headrace.storage.signatures import HEAD_BYTES, likely_format
from headrace.support._native import DECODING_IMAGES
from headrace.support.errors import DataError

JPEG = b"\xff\xd8\xff"
PNG = b"\x89PNG\r\n\x1a\n"
EXIF_ORIENTATION = 0x0112
_COLORSPACES = {1: "GRAY", 3: "RGB", 4: "RGBA"}

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# Not all that Pillow knows, as it runs other programs for some.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")
_JPEG_2000_TILE, _JPEG_2000_END = b"\xff\x90\0\x0a", b"\xff\xd9"
_UINT8, _UINT16, _FLOAT32 = np.dtype("uint8"), np.dtype("uint16"), np.dtype("float32")


def decode_image(
    data: bytes,
    *,
    channels: int | None = None,
    dtype: npt.DTypeLike = np.uint8,
    palette: Palette | None = None,
    out: Array | None = None,
) -> Array:
    """An image file as an array of shape (height, width, channels), or a `DataError`.

    Args:
        data: The file, of at most `MAX_PIXELS`.
        channels: 1 to 4, to convert to. By default those of `out`, or else of the file.
        dtype: `uint8`, which refuses deeper files; `uint16`, which scales 8-bit files up; or
            `float32`, for a float TIFF or an RGBA PNG whose four bytes a pixel are one float.
        palette: What an image with a palette stands for. By default its colours, but a request
            for grey is refused.
        out: An array of that dtype to decode into. The image has to have its shape.
    """
    if out is not None:
        if out.dtype != dtype or out.ndim != 3:
            raise ValueError(
                f"Expected out to be {np.dtype(dtype)} with 3 axes, but got {out.dtype} with "
                f"{out.ndim}."
            )
        channels = channels or out.shape[2]
    kind = checked_dtype(dtype, channels)
    if palette is not None:
        check_palette(palette, channels, kind)
    with DECODING_IMAGES:
        if data[:3] == JPEG and kind == _UINT8 and channels != 2 and palette != "ids":
            image = _decode_common_jpeg(data, channels, out)
            return _decode_jpeg(data, channels, out) if image is None else image
        if data[:3] == JPEG:
            _decode_jpeg(data, None, None)  # Pillow would pass over damage
        return _into(out, _decode_other(data, channels, kind, palette))


def checked_dtype(dtype: npt.DTypeLike, channels: int | None) -> np.dtype[Any]:
    kind = np.dtype(dtype)
    if kind not in (_UINT8, _UINT16, _FLOAT32):
        raise ValueError(f"Expected uint8, uint16 or float32 as an image's dtype, but got {kind}.")
    if channels is not None and channels not in (_MODES if kind != _FLOAT32 else (1,)):
        most = "1" if kind == _FLOAT32 else "1 to 4"
        raise ValueError(
            f"A {kind} image cannot have {channels!r} channels. Pass a number: {most}."
        )
    return kind


def decode_box(
    data: bytes,
    box: Box,
    channels: int | None,
    dtype: npt.DTypeLike,
    *,
    palette: Palette | None = None,
) -> Array:
    """As `decode_image`, for a part of the image. It may give a view of the whole."""
    shape = None if palette == "ids" else _jpeg.shape_of(data)
    if shape and channels in (None, shape[2]) and checked_dtype(dtype, channels) == _UINT8:
        part = np.empty((box.height, box.width, shape[2]), np.uint8)
        with DECODING_IMAGES:
            if _jpeg.decode_box(data, box.top, box.left, part):
                return part
    return box.of(decode_image(data, channels=channels, dtype=dtype, palette=palette))


def decode_reduced(data: bytes, factor: int, channels: int | None) -> Array | None:
    """A JPEG file at a half, a quarter or an eighth of its size, rounded up. That spares most of
    the arithmetic. It gives None for any other file, and for one that is odd or damaged."""
    if data[:3] != JPEG or channels == 2:
        return None
    _, (height, width, own_channels) = header_of(data)
    size = -(-height // factor), -(-width // factor)
    with contextlib.suppress(ValueError, KeyError), DECODING_IMAGES:
        colorspace = _COLORSPACES[channels or own_channels]
        image: Array = simplejpeg.decode_jpeg(
            data, colorspace, min_height=size[0], min_width=size[1]
        )
        return image if image.shape[:2] == size else None
    return None


def decode_into(data: bytes, out: Array) -> None:
    """As `decode_image`, for one of many images of a known shape. `out` is contiguous."""
    with DECODING_IMAGES:
        if _jpeg.decode_into(data, out):
            return
        colorspace = _COLORSPACES.get(out.shape[2]) if out.dtype == _UINT8 else None
        if colorspace and data[:3] == JPEG:
            # This skips the header. An image larger than the buffer is refused all the same.
            with contextlib.suppress(ValueError, KeyError):
                if simplejpeg.decode_jpeg(data, colorspace, buffer=out).shape == out.shape:
                    return
        decode_image(data, dtype=out.dtype, out=out)


def decode_each(files: list[bytes | None], out: Array) -> None:
    """Each file into its row of `out`, with no Python in between. None repeats the row before."""
    with DECODING_IMAGES:
        declined = set(_jpeg.decode_each(files, out))
    for number, data in enumerate(files):
        if data is None:
            out[number] = out[number - 1]
        elif number in declined:
            decode_into(data, out[number])


def header_of(data: bytes) -> tuple[np.dtype[Any], tuple[int, int, int]]:
    """The least dtype that holds the image, and its shape, or a `DataError`."""
    if shape := _jpeg.shape_of(data):
        _check_size(*shape[:2])
        return _UINT8, shape
    with _as_data_errors(data):
        image = _opened_within_limit(data)
        is_deep = bits_of(image, data) > 8 and image.format != "AVIF"
        if image.format == "TIFF" and image.tag_v2.get(EXIF_ORIENTATION, 1) != 1:
            image.load()  # It is turned as it loads, and an older Pillow knows its size only then.
    dtype = _FLOAT32 if image.mode == "F" else _UINT16 if is_deep else _UINT8
    return dtype, (image.height, image.width, _own_channels(image))


def size_of(data: bytes) -> Size:
    return header_of(data)[1][:2]


def _decode_common_jpeg(data: bytes, channels: int | None, out: Array | None) -> Array | None:
    shape = _jpeg.shape_of(data)
    if shape is None or channels not in (None, shape[2]):
        return None
    _check_size(*shape[:2])
    image = np.empty(shape, np.uint8) if out is None else out
    return image if _jpeg.decode_into(data, image) else None


def _decode_jpeg(data: bytes, channels: int | None, out: Array | None) -> Array:
    try:
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data, strict=False)
        shape = height, width, channels or (1 if colorspace == "Gray" else 3)
        return _by_library(data, shape, out)
    except (ValueError, KeyError) as error:
        # simplejpeg's KeyError holds only a code, for a header that it has no name for.
        why = "its header is damaged or cut short" if isinstance(error, KeyError) else str(error)
    if tidy := tidied(data):
        try:
            return _decode_odd_jpeg(tidy, channels, out)
        except ValueError as error:
            why = str(error)
    raise DataError(f"The JPEG image cannot be decoded: {why}.")


def _decode_odd_jpeg(tidy: Tidied, channels: int | None, out: Array | None) -> Array:
    shape = tidy.height, tidy.width, channels or (1 if tidy.components == 1 else 3)
    try:
        return _by_library(tidy.data, shape, out)
    except ValueError as error:
        if tidy.had_end and "extraneous bytes" in str(error):  # some cameras pad their scans
            return _by_library(unpadded(tidy), shape, out)
        if tidy.had_end and "subsampling" in str(error):  # TurboJPEG takes only the usual ones
            return _into(out, _decode_other(tidy.data, shape[2], _UINT8))
        raise


def _by_library(data: bytes, shape: tuple[int, int, int], out: Array | None) -> Array:
    _check_size(*shape[:2])
    if out is not None:
        _check_fit(shape, out)
    image = out if out is not None and out.flags.c_contiguous else np.empty(shape, np.uint8)
    simplejpeg.decode_jpeg(data, _COLORSPACES[shape[2]], buffer=image, strict=True)
    return _into(out, image)


def _into(out: Array | None, image: Array) -> Array:
    if out is None or image is out:
        return image if image.flags.writeable else image.copy()
    _check_fit(image.shape, out)
    out[...] = image
    return out


def _decode_other(
    data: bytes, channels: int | None, dtype: np.dtype[Any], palette: Palette | None = None
) -> Array:
    is_png = data.startswith(PNG) and len(data) > 25
    with _as_data_errors(data):
        image = _opened_within_limit(data)
        if image.format == "JPEG2000" and data.rfind(_JPEG_2000_END) <= data.rfind(_JPEG_2000_TILE):
            raise EOFError("it is cut short")  # OpenJPEG leaves the tiles that it lacks blank
        if dtype == _FLOAT32:
            return _floats(image, is_png and data[24] == 8)
        bits = bits_of(image, data)
        if bits > 16 or image.mode == "F":
            fix = "Use float32" if image.mode == "F" else "Decode it with Pillow in a map"
            raise DataError(
                f"The image has {max(bits, 32)} bits a value, which {dtype} would cut. {fix}."
            )
        if palette == "ids" and (bits <= 8 or _own_channels(image) > 1):
            return ids_of(image, bits).astype(dtype)
        if bits > 8 and dtype == _UINT16:
            return with_channels(deep_pixels(data, open_image), channels)
        if bits > 8 and image.format != "AVIF":  # whose encoders make 10 bits of ordinary photos
            raise DataError(
                f"The image has {bits} bits a value, which uint8 would cut. Use uint16."
            )
        if palette is None and channels in (1, 2):
            check_grey_is_clear(image)
        mode = _MODES[channels or _own_channels(image)]
        if image.mode == "P" and "transparency" in image.info:
            image = image.convert("RGBA")
        pixels = np.asarray(image if image.mode == mode else image.convert(mode))
    pixels = pixels.reshape(image.height, image.width, len(mode))
    return pixels if dtype == _UINT8 else pixels.astype(np.uint16) * np.uint16(257)


@contextlib.contextmanager
def _as_data_errors(data: bytes) -> Iterator[None]:
    """For whatever Pillow raises about a file."""
    try:
        yield
    except UnidentifiedImageError:
        looks = likely_format(data[:HEAD_BYTES])
        raise DataError(
            f"Expected an image ({', '.join(_formats())}), but these {len(data):,} bytes are none, "
            f"or are damaged at the start.{f' They look like {looks}.' if looks else ''}"
        ) from None
    except (
        OSError,
        ValueError,
        SyntaxError,
        EOFError,
        IndexError,
        RuntimeError,
        struct.error,
        Image.DecompressionBombError,
    ) as error:
        raise DataError(f"The image cannot be decoded: {error}.") from None


def _opened_within_limit(data: bytes) -> Any:
    if data.startswith(PNG) and len(data) > 25:  # before Pillow can warn of its size
        width, height = struct.unpack_from(">II", data, 16)
        _check_size(height, width)
    image = open_image(data)
    _check_size(image.height, image.width)
    return image


def open_image(data: bytes) -> Any:
    """Pillow's image, of which only the header has been read."""
    return Image.open(io.BytesIO(data), formats=_formats() if data[:8] != PNG else ["PNG"])


@functools.cache
def _formats() -> list[str]:
    """AVIF came with Pillow 11.3."""
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _own_channels(image: Any) -> int:
    has_alpha = "A" in image.getbands() or (image.mode == "P" and "transparency" in image.info)
    return (1 if image.mode[0] in "1LIF" and image.mode != "LAB" else 3) + has_alpha


def _floats(image: Any, is_plain_png: bool) -> Array:
    if image.mode == "F":
        return np.asarray(image)[..., None]
    if image.mode != "RGBA" or not is_plain_png:
        raise DataError(
            "Expected a float32 image to be an 8-bit RGBA PNG with a float in each pixel, but got "
            f"{image.format} of mode {image.mode}. Decode a picture as uint8, and convert it after."
        )
    return np.asarray(image).view("<f4")


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise DataError(
            f"The image claims {height:,} by {width:,} pixels, but the limit is {MAX_PIXELS:,}."
        )


def _check_fit(shape: tuple[int, ...], out: Array) -> None:
    if shape != out.shape:
        raise DataError(f"Expected an image of shape {out.shape}, but got one of {shape}.")
