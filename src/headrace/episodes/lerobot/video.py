"""Which frame of a video belongs to each row of an episode.

LeRobot's writers encode one frame for each row, at the declared rate, whatever the rows' timestamps
say. So where an episode has as many frames as rows, their order decides. Timestamps serve only
where the counts differ, and only if they give every row a frame. An encoder that drops frames
leaves no gap, so nothing tells which rows have lost theirs.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from headrace.data.keys import Array, Positions
from headrace.episodes.columns import ScalesItself, StepLayout
from headrace.episodes.file_columns import FileColumn, array_bytes
from headrace.episodes.lerobot.columns import ParquetValues
from headrace.episodes.lerobot.features import LeRobotField
from headrace.episodes.lerobot.rows import ParquetRows
from headrace.formats.media.depth import Quantiser
from headrace.formats.media.frame_times import FrameTimes
from headrace.formats.media.scaling.geometry import Scaling
from headrace.formats.media.video import (
    FrameError,
    frame_times,
    key_frames_of,
    read_frames,
    span_between,
)
from headrace.formats.media.video_decoder import EXACT_SECONDS, FrameForm
from headrace.storage import FileRef, FileSpan
from headrace.support.bounded_cache import BoundedCache
from headrace.support.errors import DataError
from headrace.support.tags import tagged

Matching = Literal["auto", "index", "time"]

_TIMESTAMP = LeRobotField("timestamp", "numbers", StepLayout(np.dtype(np.float64), ()))

# For each process: the time of each row's frame, or NaN where it has none.
_KEPT_TIME_BYTES = 64_000_000
_matches: BoundedCache[Array] = BoundedCache(_KEPT_TIME_BYTES, array_bytes)


@tagged("episodes.lerobot.video.Timing")
class Timing(NamedTuple):
    """What all videos of a dataset share."""

    matching: Matching
    tolerance: float
    fps: float
    has_timestamps: bool


@tagged("episodes.lerobot.columns.Clip")
class Clip(NamedTuple):
    """An episode's part of a video file, by the metadata. Times are in seconds."""

    path: FileRef
    start: float
    stop: float
    limit: float
    """The `start` of the next episode in the file. `stop` can be a frame short of it."""

    file_start: float
    """The `start` of the first."""

    file_stop: float
    """The `stop` of the last."""

    file_rows: int
    """How many rows all episodes in the file have together."""


@tagged("episodes.lerobot.columns.Video")
class Video(FileColumn[ParquetRows, LeRobotField], ScalesItself):
    __slots__ = ("_clip", "_timing")

    is_media = True

    def __init__(self, rows: ParquetRows, field: LeRobotField, clip: Clip, timing: Timing) -> None:
        super().__init__(rows, field)
        self._clip = clip
        self._timing = timing

    def spans(self) -> list[FileSpan]:
        clip = self._clip
        if not clip.path.remote:
            return []
        video = span_between(clip.path, clip.start, clip.limit)
        return [video, *ParquetValues(self._rows, _TIMESTAMP).spans()]

    def groups(self) -> Positions:
        file = frame_times(self._clip.path)
        times = np.nan_to_num(self._times(file), nan=file.first)
        return np.array(key_frames_of(self._clip.path, times.tolist(), file.first))

    def take_into(self, steps: Positions, out: Array, scaling: Scaling | None = None) -> None:
        path, times, tolerance, earliest, quantiser = self.frames_at(steps)
        form = FrameForm(self.layout.shape[:2], quantiser, scaling)
        try:
            read_frames(path, times, out, form, tolerance=tolerance, earliest=earliest)
        except FrameError as error:
            raise self._error(error, steps.item(error.number)) from error.__cause__

    def frames_at(
        self, steps: Positions
    ) -> tuple[FileRef, list[float], float, float, Quantiser | None]:
        """The file, the times, the tolerance, the earliest time and the depth of `read_frames`."""
        clip = self._clip
        try:
            file = frame_times(clip.path)
        except DataError as error:
            raise self._error(error, int(steps.min())) from error.__cause__
        times = self._times(file)[steps]
        if np.isnan(times).any():
            step = steps.item(int(np.isnan(times).argmax()))
            raise self._error(self._has_no_frame(file, step), step)
        tolerance = min(EXACT_SECONDS, file.period / 4)
        return clip.path, times.tolist(), tolerance, file.first, self._field.quantiser

    def _times(self, file: FrameTimes) -> Array:
        key = self._rows, self._field.name, self._clip, self._timing, file[:3]
        return _matches.get(key, lambda: self._match(file))

    def _match(self, file: FrameTimes) -> Array:
        matching, frames = self._timing.matching, self._frames(file)
        if matching == "index":
            return np.concatenate([frames, np.full(len(self), np.nan)])[: len(self)]
        times = self._by_time(file, frames)
        if matching == "auto":
            self._refuse_a_short_file(file)
            if len(frames) == len(self):  # Rows that were stored out of order keep their frames.
                return times if np.array_equal(np.sort(times), frames) else frames
        if matching == "auto" and (np.isnan(times).any() or self._is_misplaced(file, len(frames))):
            raise self._error(
                f"{self._clip.path} has {len(frames):,} frames for this episode's {len(self):,} "
                "rows, and the timestamps do not tell which frame is whose. Download it again if "
                "it is cut short. Otherwise leave out the episode, by giving the others as "
                "episodes=, or this camera, with episode.keep(paths)."
            )
        return times

    def _refuse_a_short_file(self, file: FrameTimes) -> None:
        """Frames have gone since the episodes' bounds were written, from anywhere in the file."""
        clip = self._clip
        declared = (clip.file_stop - clip.file_start) / file.period
        is_shared = clip.file_rows > len(self) and declared < math.inf
        if is_shared and file.total < clip.file_rows and file.total < declared - 0.5:
            raise self._error(
                f"{clip.path} has {file.total:,} frames, but the metadata gives its episodes "
                f"{round(declared):,}, so any of them may be shifted. Download it again, or leave "
                "out all episodes of this file, or this camera, with episode.keep(paths)."
            )

    def _frames(self, file: FrameTimes) -> Array:
        """The times of the episode's own."""
        clip = self._clip
        if clip.stop == math.inf:  # It has the file to itself.
            return file.between(-math.inf, math.inf)
        shift = _shift(file, clip.file_start) - file.period / 2
        return file.between(clip.start + shift, clip.limit + shift)

    def _by_time(self, file: FrameTimes, frames: Array) -> Array:
        if not len(frames):
            return np.full(len(self), np.nan)
        stamps = self._timestamps()
        wanted = self._clip.start + stamps + _shift(file, self._clip.file_start + stamps.min())
        nearest = frames[((frames[1:] + frames[:-1]) / 2).searchsorted(wanted)]
        return np.where(abs(nearest - wanted) <= self._timing.tolerance, nearest, np.nan)

    def _timestamps(self) -> Array:
        if self._timing.has_timestamps:
            return ParquetValues(self._rows, _TIMESTAMP).whole()
        return np.arange(len(self)) / self._timing.fps

    def _is_misplaced(self, file: FrameTimes, count: int) -> bool:
        """Whether the file has a frame for each row, and only the episodes' bounds are off."""
        clip = self._clip
        declared = (clip.stop - clip.start) / file.period
        return file.total == clip.file_rows and abs(declared - count) > 0.5

    def _has_no_frame(self, file: FrameTimes, step: int) -> str:
        has = f"{self._clip.path} has {len(self._frames(file)):,} frames for {len(self):,} rows"
        if self._timing.matching == "time":
            has += (
                f", and none within {self._timing.tolerance:.4g} s of this row's timestamp, "
                f"{self._timestamps()[step]:.4f} s"
            )
        return f"{has}. Leave the step out, or leave frames= out so that the data decides."


def _shift(file: FrameTimes, earliest: float) -> float:
    """Times count from the file's first frame, unless the earliest is that frame's own."""
    return 0.0 if abs(file.first - earliest) <= EXACT_SECONDS else file.first
