"""Frames of video files, by time.

Opening a file and seeking in it cost far more than decoding the next frame. So each process keeps a
pool of open decoders (see `video_decoder`), and a call borrows the one that stopped nearest to the
frames that it wants. A decoder serves one thread at a time. One that has failed is closed, and a
forked child starts with none.
"""

import contextlib
import math
import os
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.formats.media.depth import bits_of
from headrace.formats.media.frame_times import FrameTimes
from headrace.formats.media.video_decoder import EXACT_SECONDS, FrameForm, VideoDecoder, library
from headrace.storage import FileRef, FileSpan, Stamp, advice
from headrace.support._native import DECODING_VIDEO, SCALING
from headrace.support.bounded_cache import ENTRY_BYTES, BoundedCache
from headrace.support.errors import DataError

OPEN_DECODERS = 16
_DECODERS_PER_FILE = 4
_KEPT_TIME_BYTES = 64_000_000

_frame_times: BoundedCache[FrameTimes] = BoundedCache(
    _KEPT_TIME_BYTES,
    lambda times: ENTRY_BYTES + (0 if times.listed is None else times.listed.nbytes),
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
    form: FrameForm,
    *,
    tolerance: float,
    earliest: float = 0.0,
) -> None:
    """Fills `out`, of shape (times, height, width, channels), with the frame nearest each time.

    Times are in seconds from the file's first frame. But if `earliest`, the first time that anyone
    would ask of this file, is that frame's own timestamp, they are on the file's clock already.

    An `out` of uint16 gets the codes of a depth video.
    """
    av = library()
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
        with contextlib.ExitStack() as stack:
            with DECODING_VIDEO:  # With many short videos, opening them is much of the cost.
                decoder = stack.enter_context(_pool.borrowed(file, times[number]))
            shift = _shift(decoder, earliest)
            previous = None
            for number in order:
                if previous is not None and times[previous] == times[number]:
                    out[number] = out[previous]
                else:
                    with DECODING_VIDEO:
                        frame = decoder.frame_at(times[number] + shift, tolerance)
                    with SCALING if form.scaling else DECODING_VIDEO:
                        decoder.convert(frame, out[number], form)
                previous = number
    except DataError as error:
        raise FrameError(f"{path} {error}", number) from None
    except (av.FFmpegError, OSError) as error:
        raise FrameError(
            f"{path} cannot be decoded at {times[number]:.4f} s: {error.strerror}. "
            f"{advice(path, 'MP4')}",
            number,
        ) from error


def _shift(decoder: VideoDecoder, earliest: float) -> float:
    return 0.0 if abs(decoder.start - earliest) <= EXACT_SECONDS else decoder.start


def key_frames_of(path: FileRef, times: list[float], earliest: float) -> list[int]:
    """For each time, as in `read_frames`, a number for the key frame that it is decoded from."""
    # This opens the decoder that the frames will come from, so its time counts as theirs.
    with DECODING_VIDEO, _looked_at((path, path.stamp())) as decoder:
        shift = _shift(decoder, earliest)
        return decoder.key_frames_of([time + shift for time in times])


def frame_times(path: FileRef) -> FrameTimes:
    file = path, path.stamp()
    if (times := _frame_times.find(file)) is None:
        with _looked_at(file) as decoder:
            times = _frame_times.put(file, decoder.frame_times())
    return times


def bits_in(path: FileRef) -> int:
    """How many bits each value of the video's pixels has."""
    with _looked_at((path, path.stamp())) as decoder:
        return bits_of(decoder.frame_at(decoder.start, math.inf).format)


@contextlib.contextmanager
def _looked_at(file: tuple[FileRef, Stamp]) -> Iterator[VideoDecoder]:
    av, path = library(), file[0]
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
    av = library()
    file = path, path.stamp()
    if start > 0 or stop < math.inf:
        with contextlib.suppress(av.FFmpegError, OSError), _pool.borrowed(file, start) as decoder:
            return FileSpan(*file, *decoder.offsets_between(start, stop))
    return FileSpan(*file, 0, file[1].size)


class _DecoderPool:
    """At most `OPEN_DECODERS`, lent or idle. A thread holds one at a time, so waiting is safe."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._idle: list[VideoDecoder] = []  # the one used longest ago is first
        self._lent = 0
        self._returned = threading.Condition()

    @contextlib.contextmanager
    def borrowed(self, file: tuple[FileRef, Stamp], time: float) -> Iterator[VideoDecoder]:
        with self._returned:
            self._returned.wait_for(lambda: self._lent < OPEN_DECODERS)
            decoder = self._choose(file, time)
            self._lent += 1
        try:
            decoder = decoder or VideoDecoder(*file)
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

    def _choose(self, file: tuple[FileRef, Stamp], time: float) -> VideoDecoder | None:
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
