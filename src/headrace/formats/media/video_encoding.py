"""Encodes frames into packets, and puts packets into MP4 files.

Every key frame here starts with the parameters that its decoder needs. So packets from different
encoders, or copied from different files, can follow each other in one video.
"""

import contextlib
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from headrace.data.keys import Array
from headrace.support.errors import DataError
from headrace.support.extras import require

ENCODERS = {"av1": "libsvtav1", "h264": "libx264", "hevc": "libx265"}
"""The usual encoder of each codec that can be written."""

_BARE_FORMATS = {"av1": "obu", "h264": "h264", "hevc": "hevc"}
_TEMPORAL_DELIMITER = b"\x12\x00"  # A bare AV1 stream starts with it, and MP4 leaves it out.

# The rate only steers an encoder's choice of quality, and SVT-AV1 refuses one outside these.
_SLOWEST, _FASTEST = Fraction(1), Fraction(240)


def library() -> Any:
    return require("av", extra="lerobot", purpose="Encoding video")


class Packet(NamedTuple):
    data: bytes
    frame: int
    """The place of its frame among those shown. Packets come in the order of decoding."""

    is_key: bool


class Encoding(NamedTuple):
    codec: str
    encoder: str
    pixel_format: str
    options: Mapping[str, str]
    """As FFmpeg names them."""


class Encoder:
    def __init__(
        self, encoding: Encoding, size: tuple[int, int], rate: Fraction, threads: int
    ) -> None:
        self._av = av = library()
        os.environ.setdefault("SVT_LOG", "0")  # or it prints twenty lines for each video
        if encoding.encoder not in av.codecs_available:
            raise DataError(f"this PyAV has no encoder {encoding.encoder}")
        self._context = context = av.CodecContext.create(encoding.encoder, "w")
        context.height, context.width = size
        context.pix_fmt, context.thread_count = encoding.pixel_format, threads
        context.framerate = min(max(rate, _SLOWEST), _FASTEST)
        context.time_base = 1 / context.framerate
        context.options = _with_own_parameters(encoding, threads)
        with self._explaining(), _same_priority():
            context.open()
        self.unused_options = list(context.options)
        self._reformatter = av.video.reformatter.VideoReformatter()
        has_threads = "threads" in (self._reformatter.reformat.__doc__ or "")
        self._conversion = {"threads": 1} if has_threads else {}

    def encode(self, frames: Iterable[Array]) -> list[Packet]:
        """All of a video, from RGB frames. It can be called once."""
        packets: list[Packet] = []
        count = 0
        for count, pixels in enumerate(frames, 1):
            frame = self._av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), "rgb24")
            with self._explaining():
                frame = self._reformatter.reformat(
                    frame, format=self._context.pix_fmt, **self._conversion
                )
                frame.pts = count - 1
                packets += map(_plain, self._context.encode(frame))
        with self._explaining():
            packets += map(_plain, self._context.encode(None))
        if sorted(packet.frame for packet in packets) != list(range(count)):
            raise DataError(f"{self._context.name} made {len(packets)} packets of {count} frames")
        return packets

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except self._av.FFmpegError as error:
            context = self._context
            raise DataError(
                f"{context.name} does not take {context.pix_fmt} frames of height {context.height} "
                f"and width {context.width} with these options ({error.strerror})"
            ) from None


def _plain(packet: Any) -> Packet:
    return Packet(bytes(packet), packet.pts, packet.is_keyframe)


def _with_own_parameters(encoding: Encoding, threads: int) -> dict[str, str]:
    """These two take no notice of FFmpeg's number of threads. The user's own settings come last.

    In the open groups that x265 makes by default, torchcodec seeks to the wrong frame.
    """
    options = dict(encoding.options)
    for encoder, name, own in (
        ("libsvtav1", "svtav1-params", "lp=1" if threads == 1 else ""),
        ("libx265", "x265-params", f"pools={threads}:open-gop=0:log-level=none"),
    ):
        if encoding.encoder == encoder and own:
            options[name] = ":".join(filter(None, (own, options.get(name))))
    return options


@contextlib.contextmanager
def _same_priority() -> Iterator[None]:
    """Under root, SVT-AV1 gives the thread that opens it real-time priority, and leaves it so."""
    if not hasattr(os, "sched_getscheduler"):
        yield
        return
    policy, parameters = os.sched_getscheduler(0), os.sched_getparam(0)
    try:
        yield
    finally:
        if os.sched_getscheduler(0) != policy:
            os.sched_setscheduler(0, policy, parameters)


def delay_of(packets: list[Packet]) -> int:
    """The most frames by which a packet is decoded later than its place among those shown."""
    return max(place - packet.frame for place, packet in enumerate(packets))


class Mp4Writer:
    """Clips end to end. `delay` is the greatest `delay_of` any of them."""

    def __init__(self, path: Path, codec: str, rate: Fraction, delay: int) -> None:
        self._av = library()
        self._codec, self._period, self._delay = codec, 1 / rate, delay
        self._container = self._av.open(f"file:{path}", "w", "mp4", {"movflags": "faststart"})
        self._stream: Any = None
        self.count = 0

    def add(self, packets: list[Packet]) -> None:
        if self._stream is None:
            self._stream = self._stream_like(packets[0].data)
        for place, (data, frame, is_key) in enumerate(packets, self.count):
            packet = self._av.Packet(data)
            packet.stream, packet.time_base, packet.is_keyframe = self._stream, self._period, is_key
            packet.pts, packet.dts, packet.duration = self.count + frame, place - self._delay, 1
            self._container.mux(packet)
        self.count += len(packets)

    def _stream_like(self, key_frame: bytes) -> Any:
        """FFmpeg reads the size and the codec's parameters from the frame itself."""
        if self._codec == "av1" and not key_frame.startswith(_TEMPORAL_DELIMITER):
            key_frame = _TEMPORAL_DELIMITER + key_frame
        with self._av.open(io.BytesIO(key_frame), "r", _BARE_FORMATS[self._codec]) as bare:
            stream = self._container.add_stream_from_template(bare.streams.video[0], opaque=True)
        stream.time_base = self._period
        return stream

    def close(self) -> None:
        self._container.close()
