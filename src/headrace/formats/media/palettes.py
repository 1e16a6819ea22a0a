"""Images that store an index into a table of colours for each pixel.

In a picture the colours are meant, and in a mask the indices, which are the ids of its classes.
Nothing in the file tells which. Asked for one channel, TensorFlow gives the brightness of the
colours, while Pillow and TFDS's NumPy reader give the ids. So we ask the user.
"""

from typing import Any, Literal, get_args

import numpy as np

from headrace.data.keys import Array
from headrace.support.errors import DataError

Palette = Literal["ids", "colours"]


def check_palette(palette: object, channels: int | None, dtype: np.dtype[Any]) -> None:
    if palette is not None and palette not in get_args(Palette):
        raise ValueError(f'Expected palette to be "ids" or "colours", but got {palette!r}.')
    if palette == "ids" and (channels not in (None, 1) or dtype.kind != "u"):
        raise ValueError(
            f'palette="ids" gives one channel of uint8 or uint16, but got channels={channels} and '
            f"dtype={dtype}. Leave those out."
        )


def ids_of(image: Any, bits: int) -> Array:
    """The numbers that Pillow's image of up to 8 `bits` stores, with an axis for channels.

    A grey image counts too, since a set of masks may have files of both kinds.
    """
    if image.mode not in ("P", "PA", "L", "1"):
        raise DataError(
            f'palette="ids" expected an image with a palette, or a grey one, but got '
            f"{image.format} of mode {image.mode}. Leave that option out, and map colours to ids."
        )
    ids = np.atleast_3d(image)[..., :1]
    if image.mode == "1":
        return ids.astype(np.uint8)
    # Pillow stretches grey of 2 or 4 bits to 8.
    return ids // (255 // (2**bits - 1)) if image.mode == "L" and bits < 8 else ids


def check_grey_is_clear(image: Any) -> None:
    """Refuses to make Pillow's image grey if it has ids, and those differ from its brightness."""
    if image.mode not in ("P", "PA"):
        return
    brightness = np.asarray(image.convert("RGBA").convert("L"))
    if not np.array_equal(brightness, ids_of(image, 8)[..., 0]):
        raise DataError(
            "Expected a grey image, but got one with a palette, whose one channel could be its ids "
            'or its brightness. Pass palette="ids" for a mask, or palette="colours" for a picture, '
            "to hr.decode_image or hr.frames. To give them a dataset's files, use a column's "
            ".encoded, or hr.tfds(..., decode=False)."
        )
