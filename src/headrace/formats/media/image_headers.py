"""What a JPEG or PNG file would decode to, from its header alone.

This tells whether bytes are an image at all, so it reads only the first fields, and never raises.
`images.header_of` cannot stand in: it refuses a PNG with a damaged chunk, which would turn a column
of frames into bytes, and it counts a palette's transparency as a fourth channel.
"""

import struct
from typing import Any

import numpy as np
import simplejpeg

from headrace.formats.media.images import JPEG, PNG
from headrace.formats.media.scaling.geometry import MAX_PIXELS

_CHANNELS_BY_COLOUR_TYPE = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}


def image_header(data: bytes) -> tuple[np.dtype[Any], tuple[int, int, int]] | None:
    """The dtype and the shape; None for another format, a damaged header or an absurd size."""
    bits = 8
    try:
        if data.startswith(JPEG):
            height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data, strict=False)
            channels = 1 if colorspace == "Gray" else 3
        elif data.startswith(PNG):
            width, height, bits, colour_type = struct.unpack_from(">IIBB", data, 16)
            channels = _CHANNELS_BY_COLOUR_TYPE[colour_type]
        else:
            return None
    except (ValueError, KeyError, struct.error):
        return None
    if height * width > MAX_PIXELS:
        return None
    return np.dtype(np.uint16 if bits == 16 else np.uint8), (height, width, channels)
