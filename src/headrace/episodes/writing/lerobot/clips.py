"""One camera of one episode as video. What can be copied is, and the rest is encoded."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from headrace.data.keys import Array
from headrace.episodes import columns as lazy
from headrace.episodes.columns import Column
from headrace.episodes.lerobot.video import Video
from headrace.episodes.on_disk.reading import CachedVideo
from headrace.episodes.writing.images import frames_of
from headrace.formats.media.video_copying import PIXEL_FORMAT, copy_frames
from headrace.formats.media.video_encoding import ENCODERS, Encoder, Encoding, Packet, library
from headrace.formats.writing.driver import Unwritable
from headrace.support.errors import DataError

_DEFAULT_CODEC = "av1"
_DEFAULTS = {"g": 2, "crf": 30}
_SVT_DEFAULTS = {"preset": 12}
_TRIAL_SIZE = 256, 256


def encoding_of(options: Mapping[str, Any]) -> Encoding:
    """LeRobot's settings, with `options` over them. None removes one."""
    given = dict(options)
    name = str(given.pop("codec", None) or given.pop("vcodec", None) or _DEFAULT_CODEC)
    encoder, codec = ENCODERS.get(name, name), name
    if name not in ENCODERS:
        with contextlib.suppress(ValueError):
            codec = library().Codec(encoder, "w").canonical_name
    if codec not in ENCODERS:
        raise ValueError(
            f"Expected {', '.join(ENCODERS)} or an encoder of theirs that PyAV has as the video's "
            f"codec, but got {name!r}."
        )
    pixel_format = str(given.pop("pix_fmt", PIXEL_FORMAT))
    merged = _DEFAULTS | (_SVT_DEFAULTS if encoder == ENCODERS["av1"] else {}) | given
    texts = {key: str(value) for key, value in merged.items() if value is not None}
    return Encoding(codec, encoder, pixel_format, texts)


def check_options(options: Mapping[str, Any]) -> None:
    """Tries them on an encoder, so that a slip shows before any work is done."""
    encoding = encoding_of(options)
    if encoding.encoder == ENCODERS["av1"] and encoding.options.get("crf") == "0":
        raise ValueError(
            "Expected a crf from 1 to 63 for AV1, but got 0, which its encoder takes for 35. The "
            "best is 1, and video=False loses nothing."
        )
    try:
        unused = Encoder(encoding, _TRIAL_SIZE, Fraction(30), 1).unused_options
    except (DataError, ValueError) as error:
        raise ValueError(f"The video options {dict(options)} do not work: {error}.") from None
    if unknown := [key for key in unused if key in options]:
        raise ValueError(
            f"{encoding.encoder} has no option {unknown[0]!r}. Expected codec, pix_fmt, or "
            "FFmpeg's options for that encoder, such as crf, g and preset."
        )


def clip_of(
    name: str,
    column: Column,
    size: tuple[int, int],
    rate: Fraction,
    options: Mapping[str, Any] | None,
    threads: int,
) -> tuple[Encoding, list[Packet]]:
    """With no `options`, video keeps its codec, and its frames are copied where they can be."""
    codec, copied = _copied(column, size) if options is None else (None, [])
    encoding = encoding_of(options or {"codec": codec})
    is_copied = np.zeros(len(column), bool)
    is_copied[[packet.frame for packet in copied]] = True
    edges = [0, *(np.flatnonzero(np.diff(is_copied)) + 1).tolist(), len(column)]
    runs = {run[0].frame: run for run in _groups(copied)}
    for start, stop in itertools.pairwise(edges):
        if not is_copied[start]:
            frames = _all_of_size(frames_of(column, np.arange(start, stop)), name, size, start)
            encoded = _encoder(name, encoding, size, rate, threads).encode(frames)
            runs[start] = [packet._replace(frame=packet.frame + start) for packet in encoded]
    return encoding, [packet for start in sorted(runs) for packet in runs[start]]


def _copied(column: Column, size: tuple[int, int]) -> tuple[str | None, list[Packet]]:
    """The first video that can be copied decides the codec."""
    chosen, copied, start = None, [], 0
    for source, steps in lazy.stretches(column, np.arange(len(column))):
        if isinstance(source, Video | CachedVideo):
            path, times, tolerance, earliest, _ = source.frames_at(steps)
            codec, packets = copy_frames(path, times, size, tolerance, earliest)
            if codec == (chosen := chosen or codec):
                copied += [packet._replace(frame=packet.frame + start) for packet in packets]
        start += len(steps)
    return chosen, copied


def _groups(packets: list[Packet]) -> Iterator[list[Packet]]:
    keys = [place for place, packet in enumerate(packets) if packet.is_key]
    return (packets[start:stop] for start, stop in itertools.pairwise([*keys, len(packets)]))


def _encoder(
    name: str, encoding: Encoding, size: tuple[int, int], rate: Fraction, threads: int
) -> Encoder:
    try:
        return Encoder(encoding, size, rate, threads)
    except DataError as error:
        raise Unwritable(
            f"{name!r} cannot be video, as {error}. Encoders may need even sizes, of 64 or more: "
            "scale it with episode.resize, or store image files with video=False."
        ) from None


def _all_of_size(
    frames: Iterator[Array], name: str, size: tuple[int, int], start: int
) -> Iterator[Array]:
    for step, frame in enumerate(frames, start):
        if frame.shape != (*size, 3):
            raise unequal_frames(name, (*size, 3), frame.shape, step)
        yield frame


def unequal_frames(name: str, first: object, other: object, step: int) -> Unwritable:
    return Unwritable(
        f"{name!r} has frames of shape {first} and, at step {step}, {other}. LeRobot needs one "
        "size, so scale them with episode.resize."
    )
