"""One open video file, decoded with PyAV.

A decoder stays where it stopped and keeps its last few frames. A request for a time near there
decodes onwards, and any other seeks to the key frame before that time. It gives the frame nearest
to the time, or raises: a damaged or missing frame is never replaced by another. The messages of
its `DataError`s follow the file's name, which the caller adds.
"""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from headrace.data.keys import Array
from headrace.formats.media.depth import Quantiser, depth_in
from headrace.formats.media.frame_times import FrameTimes, from_index, from_packets
from headrace.formats.media.scaling.geometry import Scaling
from headrace.formats.media.scaling.resize import scale_into
from headrace.formats.media.video_shrinking import Shrinker
from headrace.formats.opening import reopened
from headrace.storage import FileRef, Stamp
from headrace.support.errors import DataError
from headrace.support.extras import require

EXACT_SECONDS = 1e-3
"""A frame this close to the time wanted is taken without a look at the next one."""

_KEPT_PIXELS, _MOST_KEPT_FRAMES = 3_000_000, 16
_USUAL_RATE = 30  # frames a second, for a file that does not say
_NEAR_FRAMES = 2.5  # Decoding so many is always cheaper than a seek.
_FIRST_STEP_BACK = 4  # frames, after a seek that landed too late
_LATEST_SECONDS = 1e9  # A later time could overflow FFmpeg's timestamps.

# A playlist would make FFmpeg open whatever files or addresses it names.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "none"}
_PIXEL_FORMATS = {1: "gray", 3: "rgb24", 4: "rgba"}


def library() -> Any:
    return require("av", extra="lerobot", purpose="Decoding video")


class FrameForm(NamedTuple):
    """What a video's frames are, and what is to be made of them."""

    size: tuple[Any, ...]
    """Their height and width in the file."""

    depth: Quantiser | None = None
    """Turns the codes of a depth video into float32 distances."""

    scaling: Scaling | None = None


class VideoDecoder:
    def __init__(self, path: FileRef, stamp: Stamp) -> None:
        self.file = path, stamp
        self._reformatter: Any = library().video.reformatter.VideoReformatter()
        has_threads = "threads" in (self._reformatter.reformat.__doc__ or "")
        self._conversion = {"threads": 1} if has_threads else {}
        self._shrinker = Shrinker(library(), self._conversion)
        self._key_time = math.inf
        self._key_interval = 0.0
        """The longest time between two key frames that has been seen so far."""
        self._needs_run_up = False
        self._open()

    def _open(self) -> None:
        av = library()
        # Before PyAV 19, which has no such option, a title that is not UTF-8 would raise.
        is_strict = int(av.__version__.partition(".")[0]) < 19
        lenient: Any = {"metadata_errors": "replace"} if is_strict else {}
        with reopened(*self.file) as self._bytes:
            self._container: Any = av.open(
                self._bytes, "r", container_options=dict(_CONTAINERS), **lenient
            )
        streams: Any = self._container.streams.video
        if not streams or streams[0].codec_context is None:
            self.close()
            raise DataError("has no video stream that PyAV can decode. Encode it again.")
        self._stream = stream = streams[0]
        codec = stream.codec_context
        if self._container.format.name == "avi" and codec.has_b_frames:
            self.close()
            raise DataError("is AVI, which keeps no times for its B-frames. Encode it as MP4.")
        codec.thread_count = 1  # workers are the parallelism, and frame threads delay each seek
        codec.options = {"err_detect": "explode"}  # or damage would be painted over
        self.start = float((stream.start_time or 0) * stream.time_base)
        self._period = 1 / float(stream.average_rate or _USUAL_RATE)
        kept = max(2, _KEPT_PIXELS // max(1, codec.width * codec.height))
        self._recent: deque[tuple[float, Any]] = deque(maxlen=min(kept, _MOST_KEPT_FRAMES))
        self._frames: Iterator[Any] = self._container.decode(stream)

    def close(self) -> None:
        self._container.close()
        self._bytes.close()

    def frame_times(self) -> FrameTimes:
        if (times := from_index(self._stream)) is None:
            self._reopen()
            times = from_packets(self._container, self._stream)
            self._reopen()
        return times

    def _reopen(self) -> None:
        self.close()
        self._key_time = math.inf
        self._open()

    def offsets_between(self, start: float, stop: float) -> tuple[int, int]:
        entries: Any = getattr(self._stream, "index_entries", ())
        size = self.file[1].size
        if not len(entries):
            return 0, size
        ticks = 1 / float(self._stream.time_base)
        first = entries.search_timestamp(int(start * ticks))
        after = -1
        if stop < math.inf:
            after = entries.search_timestamp(int((self.start + stop) * ticks), backward=False)
        return entries[max(first, 0)].pos, size if after < 0 else entries[after].pos

    def key_frames_of(self, times: list[float]) -> list[int]:
        """Their places in the file's index. Where PyAV shows no index, all are the same."""
        entries: Any = getattr(self._stream, "index_entries", ())
        if not len(entries):
            return [0] * len(times)
        ticks = 1 / float(self._stream.time_base)
        # The index has the times of decoding, which with B-frames come before those of showing.
        origin = entries[0].timestamp + (EXACT_SECONDS - self.start) * ticks
        return [entries.search_timestamp(math.floor(origin + time * ticks)) for time in times]

    def is_near(self, time: float) -> bool:
        """Whether going on is cheaper than a seek, which lands half a key interval early."""
        first, last = (
            (self._recent[0][0], self._recent[-1][0]) if self._recent else [self.start] * 2
        )
        reach = self._key_interval / 2 + _NEAR_FRAMES * self._period
        return first - EXACT_SECONDS <= time <= last + reach

    def frame_at(self, time: float, tolerance: float) -> Any:
        enough = time - min(tolerance, EXACT_SECONDS)
        try:
            if not self.is_near(time):
                self._seek(time)
            self._advance_to(enough)
        except library().InvalidDataError:
            if self._needs_run_up:
                raise
            self._needs_run_up = True
            self._seek(time)
            self._advance_to(enough)
        if not self._recent:
            raise DataError("has no frames. Download it again.")
        found, frame = min(self._recent, key=lambda each: abs(each[0] - time))
        if abs(found - time) > tolerance:
            raise DataError(
                f"has no frame within {tolerance:.4g} s of {time:.4f} s: the nearest is at "
                f"{found:.4f} s. Download it again if it is cut short."
            )
        if frame.is_corrupt:
            raise DataError(f"has a damaged frame at {found:.4f} s. Download it again.")
        return frame

    def _advance_to(self, time: float) -> None:
        while (not self._recent or self._recent[-1][0] < time) and self._advance():
            pass

    def _advance(self) -> bool:
        frame = next(self._frames, None)
        if frame is None:
            return False
        time = frame.time
        if time is None or (self._recent and time < self._recent[-1][0]):
            raise DataError("has frames whose timestamps are missing or go back. Encode it again.")
        self._key_interval = max(self._key_interval, time - self._key_time)
        if frame.key_frame:
            self._key_time = time
        self._recent.append((time, frame))
        return True

    def _seek(self, time: float) -> None:
        """Goes to a key frame at or before `time`, or to the beginning.

        Containers seek by the order of decoding, so with B-frames they may land too late.
        """
        target, back = min(time, _LATEST_SECONDS) + EXACT_SECONDS, _FIRST_STEP_BACK * self._period
        while target >= self.start:
            self._container.seek(int(target / self._stream.time_base), stream=self._stream)
            self._frames = (
                self._after_run_up(time)
                if self._needs_run_up
                else self._container.decode(self._stream)
            )
            self._recent.clear()
            self._key_time = math.inf
            while self._advance() and not self._recent[-1][1].key_frame:
                self._recent.clear()  # it refers to frames that were skipped
            if self._recent and self._recent[0][0] <= time + EXACT_SECONDS:
                return
            target, back = target - back, 2 * back
        self._reopen()

    def _after_run_up(self, time: float) -> Iterator[Any]:
        """The frames from the second key frame on; none if that is after `time`.

        Straight after a seek, an open group of H.264 looks damaged, as it mentions frames that were
        skipped. So the group before it is decoded first, with its errors and its frames dropped.
        """
        packets, run_up = self._container.demux(self._stream), list[Any]()
        for key in packets:
            if key.pts is None or key.pts * key.time_base > time + EXACT_SECONDS:
                return
            if run_up and key.is_keyframe:
                break
            run_up.append(key)
        else:
            return
        for packet in run_up:
            with contextlib.suppress(library().InvalidDataError):
                packet.decode()
        for packet in itertools.chain([key], packets):
            yield from (frame for frame in packet.decode() if frame.pts >= key.pts)

    def convert(self, frame: Any, out: Array, form: FrameForm) -> None:
        height, width = form.size
        if (frame.height, frame.width) != (height, width):
            raise DataError(
                f"has frames of height and width {(frame.height, frame.width)}, but "
                f"{(height, width)} was expected. Correct the shape in the dataset's metadata."
            )
        if form.scaling is None:
            out[...] = self._pixels(frame, out, form.depth)
        elif not self._shrinker.shrink(frame, out, form.scaling):
            scale_into(self._pixels(frame, out, form.depth), out, form.scaling)

    def _pixels(self, frame: Any, out: Array, depth: Quantiser | None) -> Array:
        """At full size, with the dtype and the channels of `out`."""
        if out.dtype != np.uint8:
            return depth_in(frame, depth).astype(out.dtype, copy=False)
        if frame.format.name.startswith("gray") and frame.format.name != "gray":
            raise DataError(
                f"holds {frame.format.name} depth, which uint8 would ruin. Set is_depth_map in "
                "the feature's info, and encode all of its videos alike."
            )
        pixel_format = _PIXEL_FORMATS[out.shape[2]]
        converted = self._reformatter.reformat(frame, format=pixel_format, **self._conversion)
        return np.reshape(converted.to_ndarray(), (frame.height, frame.width, -1))
