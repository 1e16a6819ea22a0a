"""What an array holds for each step."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from headrace.data.keys import Array
from headrace.episodes.columns import StepLayout
from headrace.episodes.fields import Names
from headrace.formats.media.image_headers import image_header
from headrace.support.errors import DataError
from headrace.support.tags import tagged

MAX_STEP_BYTES = 1_000_000_000
MAX_BAND_BYTES = 128_000_000
FRAME_VALUES = 4096
"""From this many values on two or more axes, a step is a frame, and `episode[path]` stays lazy."""

_SMALLEST_IMAGE_BYTES = 64
OBJECT, BYTE = np.dtype(object), np.dtype(np.uint8)

Kind = Literal["numbers", "frames", "text", "ragged", "image", "opencv image"]


@tagged("episodes.hdf5.fields.Field")
class ArrayField(NamedTuple):
    names: Names
    kind: Kind
    layout: StepLayout
    stored: StepLayout
    """The layout of a row as the array holds it, before any decoding."""

    rows: int

    offsets: int | Array | None = None
    """The file offset of the first row, or of each, if rows are stored as NumPy holds them."""

    band: int = 1
    """How many rows have to be read to give one."""

    problem: str | None = None
    """Why it cannot be read, which is an error only if it is asked for."""

    @property
    def name(self) -> str:
        return "/".join(self.names)

    @property
    def row_bytes(self) -> int:
        shape: Any = self.stored.shape
        return int(math.prod(shape) * self.stored.dtype.itemsize)

    def of_objects(self, kind: Kind) -> ArrayField:
        return self._replace(kind=kind, layout=_layout(OBJECT, self.stored.shape))


_layout = functools.lru_cache(maxsize=1024)(StepLayout)  # shared, so that an index stays small


def plain_field(names: Names, dtype: np.dtype[Any], shape: tuple[int, ...]) -> ArrayField:
    """Numbers or frames, for an array of this shape."""
    stored = _layout(dtype, shape[1:])
    is_frame = len(shape) >= 3 and math.prod(shape[1:]) >= FRAME_VALUES and not dtype.hasobject
    field = ArrayField(names, "frames" if is_frame else "numbers", stored, stored, shape[0])
    if field.row_bytes > MAX_STEP_BYTES:
        raise DataError(
            f"{'/'.join(names)!r} has {field.row_bytes:,} bytes a step, but the limit is "
            f"{MAX_STEP_BYTES:,}. Remove it from the file."
        )
    return field


def with_images(
    field: ArrayField, row: Callable[[int], Any], *, has_byte_strings: bool, from_opencv: bool
) -> ArrayField:
    """The field as encoded images, if it is that. One damaged frame must not decide it."""
    dtype, shape = field.stored
    is_padded = dtype == BYTE and len(shape) == 1 and field.row_bytes >= _SMALLEST_IMAGE_BYTES
    is_blob = not shape and (has_byte_strings or (dtype.kind in "SV" and not dtype.names))
    if not (is_padded or is_blob):
        return field
    kind: Kind = "opencv image" if from_opencv else "image"
    headers = []
    for number in sorted({0, field.rows // 2, field.rows - 1}) if field.rows else ():
        with contextlib.suppress(OSError, DataError):
            if header := image_header(bytes(row(number))):
                headers.append(header)
    if headers:
        return field._replace(kind=kind, layout=_layout(*max(headers, key=headers.count)))
    if from_opencv and "images" in field.names:  # a camera all the same, whose frames will fail
        return field._replace(kind=kind, layout=_layout(BYTE, (0, 0, 3)))
    return field
