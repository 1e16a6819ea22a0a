"""Frames of video files, by time.

A thread borrows a decoder from the process's pool for one call. The decoder stays where it stopped
and keeps its last few frames, so a later call that wants frames near there needs no seek.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.formats.media.depth import Quantiser, bits_of, depth_in
from headrace.formats.media.frame_times import FrameTimes, from_index, from_packets
from headrace.formats.opening import reopened
from headrace.storage import FileRef, FileSpan, Stamp, advice
from headrace.support.bounded_cache import BoundedCache
from headrace.support.errors import DataError
from headrace.support.extras import require

OPEN_DECODERS = 16
_DECODERS_PER_FILE = 4
_KEPT_PIXELS = 3_000_000

# A frame this close to the time wanted is taken without a look at the next one.
EXACT_SECONDS = 1e-3

# A playlist would make FFmpeg open whatever files or addresses it names.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "none"}
_PIXEL_FORMATS = {1: "gray", 3: "rgb24", 4: "rgba"}

_frame_times: BoundedCache[FrameTimes] = BoundedCache(
    64_000_000, lambda times: 500 + (0 if times.listed is None else times.listed.nbytes)
)


class FrameError(DataError):
    """The frame for `times[number]` could not be had."""

    def __init__(self, message: str, number: int = 0) -> None:
        super().__init__(message)
        self.number = number


def read_frames(
    path: FileRef,
    times: list[float],
    out: np.ndarray[Any, Any],
    *,
    tolerance: float,
    earliest: float = 0.0,
    depth: Quantiser | None = None,
) -> None:
    """Fills `out`, of shape (times, height, width, channels), with the frame nearest each time.

    Times are in seconds from the file's first frame. But if `earliest`, the first time that anyone
    would ask of this file, is that frame's own timestamp, they are on the file's clock already.

    An `out` of uint16 gets the codes of a depth video. With `depth`, it is float32 distances.
    """
    av = require("av", extra="lerobot", purpose="Decoding video")
    order = sorted(range(len(times)), key=times.__getitem__)
    number = order[0]
    if not all(map(math.isfinite, times)):
        number = list(map(math.isfinite, times)).index(False)
        raise FrameError(
            f"Expected a time, but got {times[number]}. Repair the timestamps.", number
        )
    try:
        file = path, path.stamp()
    except DataError as error:
        raise FrameError(str(error), number) from None
    try:
        with _pool.borrowed(file, times[number]) as decoder:
            shift = 0.0 if abs(decoder.start - earliest) <= EXACT_SECONDS else decoder.start
            previous = None
            for number in order:
                if previous is not None and times[previous] == times[number]:
                    out[number] = out[previous]
                else:
                    frame = decoder.frame_at(times[number] + shift, tolerance)
                    decoder.convert(frame, out[number], depth)
                previous = number
    except DataError as error:
        raise FrameError(f"{path} {error}", number) from None
    except (av.FFmpegError, OSError) as error:
        raise FrameError(
            f"{path} cannot be decoded at {times[number]:.4f} s: {error.strerror}. "
            f"{advice(path, 'MP4')}",
            number,
        ) from error


def frame_times(path: FileRef) -> FrameTimes:
    file = path, path.stamp()
    if (times := _frame_times.find(file)) is None:
        with _looked_at(file) as decoder:
            times = _frame_times.put(file, decoder.frame_times())
    return times


def bits_in(path: FileRef) -> int:
    """For each value of its pixels."""
    with _looked_at((path, path.stamp())) as decoder:
        return bits_of(decoder.frame_at(decoder.start, math.inf).format)


@contextlib.contextmanager
def _looked_at(file: tuple[FileRef, Stamp]) -> Iterator[_VideoDecoder]:
    av, path = require("av", extra="lerobot", purpose="Decoding video"), file[0]
    try:
        with _pool.borrowed(file, 0.0) as decoder:
            yield decoder
    except DataError as error:
        raise DataError(f"{path} {error}") from None
    except (av.FFmpegError, OSError) as error:
        why = f"{error.strerror}. {advice(path, 'MP4')}"
        raise DataError(f"{path} cannot be decoded: {why}") from error


def span_between(path: FileRef, start: float, stop: float) -> FileSpan:
    """The bytes that frames between these times are decoded from, or all if PyAV cannot tell."""
    av = require("av", extra="lerobot", purpose="Decoding video")
    file = path, path.stamp()
    if start > 0 or stop < math.inf:
        with contextlib.suppress(av.FFmpegError, OSError), _pool.borrowed(file, start) as decoder:
            return FileSpan(*file, *decoder.offsets_between(start, stop))
    return FileSpan(*file, 0, file[1].size)


class _VideoDecoder:
    def __init__(self, path: FileRef, stamp: Stamp) -> None:
        import av.video.reformatter

        self.file = path, stamp
        self._reformatter: Any = av.video.reformatter.VideoReformatter()
        has_threads = "threads" in (self._reformatter.reformat.__doc__ or "")
        self._conversion = {"threads": 1} if has_threads else {}
        self._key_time = math.inf
        self._key_interval = 0.0
        """The longest seen so far."""
        self._needs_run_up = False
        self._open()

    def _open(self) -> None:
        import av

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
        self._period = 1 / float(stream.average_rate or 30)
        kept = min(16, max(2, _KEPT_PIXELS // max(1, codec.width * codec.height)))
        self._recent: deque[tuple[float, Any]] = deque(maxlen=kept)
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

    def is_near(self, time: float) -> bool:
        """Whether going on is cheaper than a seek, which lands half a key interval early."""
        first, last = (
            (self._recent[0][0], self._recent[-1][0]) if self._recent else [self.start] * 2
        )
        return first - EXACT_SECONDS <= time <= last + self._key_interval / 2 + 2.5 * self._period

    def frame_at(self, time: float, tolerance: float) -> Any:
        import av

        enough = time - min(tolerance, EXACT_SECONDS)
        try:
            if not self.is_near(time):
                self._seek(time)
            self._advance_to(enough)
        except av.InvalidDataError:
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
        target, back = min(time, 1e9) + EXACT_SECONDS, 4 * self._period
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
        import av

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
            with contextlib.suppress(av.InvalidDataError):
                packet.decode()
        for packet in itertools.chain([key], packets):
            yield from (frame for frame in packet.decode() if frame.pts >= key.pts)

    def convert(self, frame: Any, out: np.ndarray[Any, Any], depth: Quantiser | None) -> None:
        if (frame.height, frame.width) != out.shape[:2]:
            raise DataError(
                f"has frames of height and width {(frame.height, frame.width)}, but "
                f"{out.shape[:2]} was expected. Correct the shape in the dataset's metadata."
            )
        if out.dtype != np.uint8:
            out[...] = depth_in(frame, depth)
            return
        if frame.format.name.startswith("gray") and frame.format.name != "gray":
            raise DataError(
                f"holds {frame.format.name} depth, which uint8 would ruin. Set is_depth_map in "
                "the feature's info, and encode all of its videos alike."
            )
        pixel_format = _PIXEL_FORMATS[out.shape[2]]
        converted = self._reformatter.reformat(frame, format=pixel_format, **self._conversion)
        out[...] = converted.to_ndarray().reshape(out.shape)


class _DecoderPool:
    """At most `OPEN_DECODERS`, lent or idle. A thread holds one at a time, so waiting is safe."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._idle: list[_VideoDecoder] = []  # the one used longest ago is first
        self._lent = 0
        self._returned = threading.Condition()

    @contextlib.contextmanager
    def borrowed(self, file: tuple[FileRef, Stamp], time: float) -> Iterator[_VideoDecoder]:
        with self._returned:
            self._returned.wait_for(lambda: self._lent < OPEN_DECODERS)
            decoder = self._choose(file, time)
            self._lent += 1
        try:
            decoder = decoder or _VideoDecoder(*file)
            yield decoder
        except BaseException:
            if decoder:
                decoder.close()  # its state is unknown
            decoder = None
            raise
        finally:
            with self._returned:
                self._lent -= 1
                self._idle += [decoder] if decoder else []
                self._returned.notify()

    def _choose(self, file: tuple[FileRef, Stamp], time: float) -> _VideoDecoder | None:
        """An idle decoder of `file`; or None, with room made for a new one."""
        same = [decoder for decoder in self._idle if decoder.file == file]
        near = [each for each in same if each.is_near(time) or each.is_near(time + each.start)]
        is_full = len(self._idle) + self._lent >= OPEN_DECODERS
        # With several for one file, episodes that are read in turns each keep their place.
        if near or (same and (is_full or len(same) >= _DECODERS_PER_FILE)):
            chosen = near[-1] if near else same[0]
            self._idle.remove(chosen)
            return chosen
        if is_full:
            self._idle.pop(0).close()
        return None


_pool = _DecoderPool()
os.register_at_fork(after_in_child=_pool.clear)
