"""Image files that OpenCV wrote. It takes any array that it is given for blue, green, red."""

import contextlib

import simplejpeg

from headrace.data.keys import Array
from headrace.formats import _jpeg
from headrace.formats.media.image_headers import image_header
from headrace.formats.media.images import JPEG, decode_image
from headrace.support._native import DECODING_IMAGES


def decode_as_opencv(data: bytes, out: Array) -> None:
    """Gives back the array that OpenCV was given."""
    with DECODING_IMAGES:
        _decode(data, out)


def _decode(data: bytes, out: Array) -> None:
    if _jpeg.decode_into(data, out, True):
        return
    has_colour = out.shape[2] >= 3
    if has_colour and data.startswith(JPEG) and image_header(data) == (out.dtype, out.shape):
        with contextlib.suppress(ValueError):  # the slow way knows what to forgive and what to say
            simplejpeg.decode_jpeg(data, "BGR", buffer=out)
            return
    decode_image(data, dtype=out.dtype, out=out)
    if has_colour:
        out[..., :3] = out[..., 2::-1]
