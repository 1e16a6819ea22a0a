"""A column of images as a track."""

import itertools
from collections.abc import Iterator

import numpy as np

from headrace.data.keys import Array
from headrace.episodes import columns as lazy
from headrace.episodes.columns import Column
from headrace.episodes.constant import Constant
from headrace.episodes.pixels.kinds import holds_images, holds_levels
from headrace.episodes.pixels.scaled import scaled
from headrace.episodes.viewing import pictures
from headrace.episodes.viewing.tracks import UNREADABLE, Track, message_of
from headrace.formats.media.scaling.geometry import Method, Scaling

_PROBES = 8
_FRAMES_AT_ONCE = 4

# About what a real scene takes. Plainer ones count for as much, which bounds the time to decode.
_LEAST_BYTES_PER_PIXEL = 0.1
_MARGIN = 1.1

Frame = str | dict[str, str]
"""A picture, or {"error": why there is none}."""


def is_camera(path: str, column: Column) -> bool:
    dtype, shape = lazy.layout_of(column)
    if dtype.hasobject and not shape:  # maybe images of unequal sizes
        try:
            first = lazy.one(column, 0)
        except UNREADABLE:
            return False
        return isinstance(first, np.ndarray) and first.ndim == 3 and is_camera(path, first[None])
    return dtype.kind in "biuf" and 0 not in shape and holds_images(path, column) is not False


class Camera:
    """Making it decodes one frame, or a few if their range of values has to be found."""

    def __init__(self, path: str, column: Column) -> None:
        self._path = path
        self._column = column
        self._error = ""
        readable = self._probes()
        self._first = next(readable, None)
        if self._first is not None:
            levels = bool(holds_levels(path, pictures.plane_of(self._first)[None]))
            others = list(readable) if levels or self._first.dtype != np.uint8 else []
            self._shading = pictures.shading_of([self._first, *others], holds_levels=levels)

    def _probes(self) -> Iterator[Array]:
        steps = np.unique(np.linspace(0, len(self._column) - 1, _PROBES).astype(int))
        for frame in (_read(self._column, [step])[0] for step in steps.tolist()):
            if isinstance(frame, str):
                self._error = self._error or f"No frame of {len(steps)} tried can be read. {frame}"
            else:
                yield frame

    @property
    def can_move(self) -> bool:
        """If not, its first step tells all."""
        return self._first is not None and not isinstance(self._column, Constant)

    def thumbnail(self, side: int) -> str | None:
        if self._first is None or not self._first.any():
            return None
        return pictures.picture_of(self._first, self._shading, side)

    def bytes_per_frame(self, side: int) -> float:
        assert self._first is not None
        height, width = pictures.size_within(self._first, side)
        own = len(pictures.picture_of(self._first, self._shading, side))
        return max(own * _MARGIN, height * width * _LEAST_BYTES_PER_PIXEL)

    def frames(self, steps: range, side: int) -> list[Frame]:
        if self._first is None:
            return [{"error": self._error}] * len(steps)
        column, (dtype, shape) = self._column, lazy.layout_of(self._column)
        size = pictures.size_within(self._first, side)
        if dtype == np.uint8 and shape == pictures.plane_of(self._first).shape != (*size, 3):
            # A decoder that scales is quicker than one that makes whole frames.
            method: Method = "nearest" if self._shading.is_false_colour else "bilinear"
            column = scaled(self._path, column, Scaling(size, "stretch", method))
        return [
            {"error": frame}
            if isinstance(frame, str)
            else pictures.picture_of(frame, self._shading, side)
            for start in range(0, len(steps), _FRAMES_AT_ONCE)
            for frame in _read(column, list(steps[start : start + _FRAMES_AT_ONCE]))
        ]

    def track(self, steps: range, frames: list[Frame], unit: str) -> Track:
        """Each frame holds until the next one's step. A run of errors has the first's message."""
        runs = itertools.groupby(
            zip(steps, frames, strict=True), lambda each: isinstance(each[1], dict) or each[1]
        )
        kept = [next(run) for _, run in runs]
        track: Track = {
            "kind": "camera",
            "steps": [step for step, _ in kept],
            "frames": [frame for _, frame in kept],
            "stride": steps.step if self.can_move else 1,
            "errors": sum(isinstance(frame, dict) for frame in frames),
            "notes": [],
        }
        if self._first is None:
            return track
        shape, plane = pictures.channels_last(self._first).shape, pictures.plane_of(self._first)
        track["size"] = plane.shape[:2]
        if shape != plane.shape:
            track["notes"].append(f"The first {plane.shape} of {shape} are shown.")
        if len(kept) == 1 and (len(steps) > 1 or not self.can_move):
            track["isBlank"] = not self._first.any()
            what = "Blank" if track["isBlank"] else "The same"
            track["notes"].append(f"{what} at every step{' shown' * (track['stride'] > 1)}.")
        if self._shading != pictures.Shading():
            low, high, track["isFalseColour"] = self._shading
            track["range"] = f"{low:.5g} to {high:.5g} {unit}".strip()
        return track


def _read(column: Column, steps: list[int]) -> list[Array | str]:
    """A frame or a message for each step."""
    try:
        frames = lazy.take(column, np.array(steps))
    except UNREADABLE as error:
        if len(steps) == 1:
            return [message_of(error)]
        return [_read(column, [step])[0] for step in steps]
    return [
        frame
        if np.ndim(frame) >= 2 and frame.size
        else f"Expected an image at step {step}, but got a value of shape {np.shape(frame)}."
        for step, frame in zip(steps, frames, strict=True)
    ]
