"""Takes the packets of chosen frames out of a video, so that they need not be encoded again.

A frame can be copied only with all that it depends on. That holds for the first frames of a closed
group, which starts at a key frame and refers to nothing before it. So a cut costs only the frames
from there to the next key frame, which the caller has to encode.
"""

import bisect
import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from headrace.formats.media.video_decoder import EXACT_SECONDS, VideoDecoder
from headrace.formats.media.video_encoding import Packet, library
from headrace.storage import FileRef
from headrace.support.errors import DataError

PIXEL_FORMAT = "yuv420p"

# FFmpeg's numbers. With other colours, a decoder could misread the frames beside a copied one.
_BT601_OR_UNSTATED, _FULL_RANGE = (2, 5, 6), 2

# A key frame that brings its parameters: an AV1 sequence header, or an H.264 SPS and an IDR slice.
_FRESH_START = {
    "av1": re.compile(rb"(\x12\x00)?\x0a"),
    "h264": re.compile(rb".*?\x00\x00\x01[\x27\x47\x67].*?\x00\x00\x01[\x25\x45\x65]", re.S),
}


class _Stored(NamedTuple):
    time: float
    data: bytes
    is_key: bool


def copy_frames(
    path: FileRef, times: list[float], size: tuple[Any, ...], tolerance: float, earliest: float
) -> tuple[str | None, list[Packet]]:
    """The codec, and the packets of those frames that can be copied, numbered as `times` are.

    The times are as in `read_frames`. Nothing is copied from a file that cannot be read, so that
    decoding it tells what is wrong.
    """
    with (
        contextlib.suppress(DataError, OSError, library().FFmpegError),
        contextlib.closing(_PacketReader(path, path.stamp())) as reader,
    ):
        if codec := reader.codec_to_copy(size):
            shift = 0.0 if abs(reader.start - earliest) <= EXACT_SECONDS else reader.start
            times = [time + shift for time in times]
            groups = reader.groups(min(times) - tolerance, max(times) + tolerance)
            closed = (group for group in groups if _is_closed(group, codec))
            return codec, list(_copies(closed, times, tolerance))
    return None, []


def _is_closed(group: list[_Stored], codec: str) -> bool:
    key = group[0]
    return key.is_key and key == min(group) and bool(_FRESH_START[codec].match(key.data))


def _copies(
    groups: Iterator[list[_Stored]], times: list[float], tolerance: float
) -> Iterator[Packet]:
    by_time = sorted(range(len(times)), key=times.__getitem__)
    for group in groups:
        shown = sorted(packet.time for packet in group)
        ranks = [bisect.bisect_left(shown, packet.time) for packet in group]
        low, high = (
            bisect.bisect(by_time, shown[0] + side, key=times.__getitem__)
            for side in (-tolerance, tolerance)
        )
        for start in by_time[low:high]:
            pairs = zip(times[start : start + len(shown)], shown, strict=False)
            wanted = len(list(itertools.takewhile(lambda p: abs(p[0] - p[1]) <= tolerance, pairs)))
            # With B-frames, only some of the first packets hold just the first frames.
            latest = itertools.accumulate(ranks[:wanted], max)
            count = max((n + 1 for n, rank in enumerate(latest) if rank == n), default=0)
            for packet, rank in zip(group[:count], ranks, strict=False):
                yield Packet(packet.data, start + rank, packet.is_key)


class _PacketReader(VideoDecoder):
    def codec_to_copy(self, size: tuple[Any, ...]) -> str | None:
        context = self._stream.codec_context
        is_usual = (
            (context.height, context.width, context.pix_fmt) == (*size, PIXEL_FORMAT)
            and context.colorspace in _BT601_OR_UNSTATED
            and context.color_range != _FULL_RANGE
        )
        codec: str = context.codec.canonical_name
        return codec if is_usual and codec in _FRESH_START else None

    def groups(self, start: float, stop: float) -> Iterator[list[_Stored]]:
        """From the key frame before `start`, each key frame with the packets that follow it."""
        group: list[_Stored] = []
        for packet in self._packets(start):
            if packet.pts is None or packet.is_corrupt:
                raise DataError("has a packet that is cut short, or has no time.")
            time = float(packet.pts * self._stream.time_base)
            if packet.is_keyframe and group:
                yield group
                group = []
            if packet.is_keyframe and time > stop:
                return
            group.append(_Stored(time, bytes(packet), packet.is_keyframe))
        if group:
            yield group

    def _packets(self, start: float) -> Iterator[Any]:
        stream = self._stream
        if start > self.start:
            self._container.seek(int(start / stream.time_base), stream=stream)
        packets = (packet for packet in self._container.demux(stream) if packet.size)
        if stream.codec_context.codec.canonical_name != "h264":
            return packets
        # It puts the parameters, which MP4 keeps in the file's header, before each key frame.
        with_parameters = library().BitStreamFilterContext("h264_mp4toannexb", stream)
        return itertools.chain.from_iterable(map(with_parameters.filter, packets))
