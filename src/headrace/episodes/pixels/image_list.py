"""`frames`: a column of image files that are held in memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from headrace.data.keys import Array, Positions
from headrace.episodes.columns import StepLayout, stack_steps
from headrace.episodes.file_columns import FilledColumn, each_step_once
from headrace.episodes.media import Media
from headrace.formats.media.image_files import file_bytes
from headrace.formats.media.images import checked_dtype, decode_image, header_of
from headrace.formats.media.palettes import Palette, check_palette
from headrace.support.arguments import type_name
from headrace.support.errors import DataError
from headrace.support.tags import tagged


def frames(
    files: Iterable[bytes],
    *,
    channels: int | None = None,
    dtype: npt.DTypeLike | None = None,
    palette: Palette | None = None,
) -> Media:
    """A column for an `Episode`, from the bytes of an image file for each step.

    Only the headers are read now. A frame is decoded when it is asked for, and a damaged one raises
    `DataError` then. By default `channels` and `dtype` are the least that hold every file.
    `palette` is as in `decode_image`: pass "ids" for masks.

    >>> files = [b"P5 2 1 255 " + bytes([0, grey]) for grey in (100, 200)]
    >>> episode = hr.Episode({"camera": hr.frames(files)})
    >>> episode["camera"].shape, episode[1]["camera"].tolist()
    ((2, 1, 2, 1), [[[0], [200]]])
    """
    if isinstance(files, bytes | str) or not isinstance(files, Iterable):
        raise TypeError(
            f"frames expected a list with the bytes of an image file for each step, but got "
            f"{type_name(files)}."
        )
    held = tuple(
        file_bytes(data, f"frames expected the bytes of an image file for step {step}")
        for step, data in enumerate(files)
    )
    dtypes, shapes = zip(*_headers(held), strict=True)
    heights, widths, own_channels = map(set, zip(*shapes, strict=True))
    height, width = (sizes.pop() if len(sizes) == 1 else None for sizes in (heights, widths))
    if channels is None and palette == "ids":
        channels = 1
    elif channels is None:
        has_colour, has_alpha = max(own_channels) > 2, bool(own_channels & {2, 4})
        channels = 1 + 2 * has_colour + has_alpha
    kind = checked_dtype(np.result_type(*set(dtypes)) if dtype is None else dtype, channels)
    check_palette(palette, channels, kind)
    layout = StepLayout(kind, (height, width, channels))
    return Media(ImageList(held, layout, palette if channels < 3 else None))


def _headers(files: tuple[bytes, ...]) -> list[tuple[np.dtype[Any], tuple[int, int, int]]]:
    """Those that can be read. One damaged frame must not cost the whole episode."""
    headers, failure = [], None
    for data in files:
        try:
            headers.append(header_of(data))
        except DataError as error:
            failure = failure or error
    if failure and not headers:
        raise DataError(f"frames expected image files, but can read none. At step 0: {failure}")
    return headers or [(np.dtype(np.uint8), (1, 1, 3))]


@tagged("episodes.pixels.ImageList")
class ImageList(FilledColumn):
    __slots__ = ("_files", "_layout", "palette")

    is_media = True

    def __init__(
        self, files: tuple[bytes, ...], layout: StepLayout, palette: Palette | None = None
    ) -> None:
        self._files = files
        self._layout = layout
        self.palette = palette

    def __len__(self) -> int:
        return len(self._files)

    @property
    def layout(self) -> StepLayout:
        return self._layout

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._files))

    @property
    def encoding(self) -> str | None:
        """A cache would decode the files without our `palette`, so with one it stores pixels."""
        return None if self.palette else "image"

    def encoded(self, step: int) -> bytes:
        return self._files[step]

    def take(self, steps: Positions) -> Array:
        if None in self._layout.shape:
            return stack_steps([self._decoded(step, None) for step in steps.tolist()])
        return super().take(steps)

    def take_into(self, steps: Positions, out: Array) -> None:
        for place, step in each_step_once(steps, out):
            self._decoded(step, out[place])

    def _decoded(self, step: int, out: Array | None) -> Array:
        dtype, shape = self._layout
        data = self._files[step]
        try:
            return decode_image(data, channels=shape[2], dtype=dtype, palette=self.palette, out=out)
        except DataError as error:
            raise DataError(f"In file {step} of those given to hr.frames: {error}") from None
