"""The turn or mirroring that an image file's EXIF data asks for."""

import contextlib
from typing import NamedTuple

from headrace.data.keys import Array
from headrace.formats.media.images import EXIF_ORIENTATION, open_image
from headrace.formats.media.scaling.geometry import Box, Size


class Orientation(NamedTuple):
    """What makes the stored pixels upright, in this order."""

    swaps_axes: bool = False
    reverses_rows: bool = False
    reverses_columns: bool = False

    def turned(self, size: Size) -> Size:
        """The upright size of a stored one, or the other way round."""
        return (size[1], size[0]) if self.swaps_axes else size

    def stored_box(self, box: Box, size: Size) -> Box:
        """Where the file has `box` of the upright image of `size`."""
        top, left, height, width = box
        top = size[0] - top - height if self.reverses_rows else top
        left = size[1] - left - width if self.reverses_columns else left
        return Box(left, top, width, height) if self.swaps_axes else Box(top, left, height, width)

    def as_stored(self, upright: Array) -> Array:
        """A view, through which stored pixels can be written upright."""
        view = upright[:: -1 if self.reverses_rows else 1, :: -1 if self.reverses_columns else 1]
        return view.swapaxes(0, 1) if self.swaps_axes else view


AS_STORED = Orientation()

_BY_CODE = {
    2: Orientation(reverses_columns=True),
    3: Orientation(reverses_rows=True, reverses_columns=True),
    4: Orientation(reverses_rows=True),
    5: Orientation(swaps_axes=True),
    6: Orientation(swaps_axes=True, reverses_columns=True),
    7: Orientation(swaps_axes=True, reverses_rows=True, reverses_columns=True),
    8: Orientation(swaps_axes=True, reverses_rows=True),
}


def orientation_of(data: bytes) -> Orientation:
    # Viewers pass over damaged EXIF data too. Damage to the image shows when it is decoded.
    with contextlib.suppress(Exception):
        image = open_image(data)
        if image.format != "TIFF":  # which Pillow always turns
            return _BY_CODE.get(image.getexif().get(EXIF_ORIENTATION), AS_STORED)
    return AS_STORED
