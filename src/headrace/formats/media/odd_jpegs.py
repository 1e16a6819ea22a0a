"""Rewrites the harmless oddities of a JPEG file, at which a strict decoder would stop.

libjpeg warns alike of these and of damage, and tells only its first warning. To ignore that one
would hide any damage behind it, so the file is tidied and then decoded strictly again.
"""

import itertools
import re
import struct
from typing import NamedTuple

import simplejpeg

_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd8\xff])")  # not those within a scan's data
_END, _SCAN, _JFIF, _PROFILE, _ADOBE = 0xD9, 0xDA, 0xE0, 0xE2, 0xEE
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_FRAMES = 0xC0, 0xC1
_ALL_COEFFICIENTS = b"\x00\x3f\x00"
_TABLES, _RESTART_INTERVAL = (0xC4, 0xCC, 0xDB), 0xDD
_RESTART = re.compile(rb"(\xff[\xd0-\xd7])")

# Encoders pad with zeros or with ones. Logitech's webcams put a byte of ones before restart
# markers, and two files of ImageNet end in 0x7F. What damage leaves over is ordinary data instead.
_PADDING = b"\x00\x7f\xff"
_PADDING_BYTE = re.compile(rb"\xff\x00|[\x00\x7f]")  # In a scan, a zero follows each 0xFF.
_MOST_LOOKALIKES = 4
"""How many bytes at the end of true data may look like padding. A decoder that needs more of them
is making up blocks from padding, in place of some that were lost."""

_MOST_SCANS = 32  # The trial of each scan decodes all those before it.


class Tidied(NamedTuple):
    data: bytes
    height: int
    width: int
    components: int
    had_end: bool
    """Whether the file had its end marker. If not, only a strict decoder can tell it is whole."""


def tidied(data: bytes) -> Tidied | None:
    """None if its structure shows that it is damaged or cut short."""
    segments, had_end = _segments(data)
    frames = [each for each in segments if each[1] in _FRAMES]
    scans = [each for each in segments if each[1] == _SCAN]
    if len(frames) != 1 or len(frames[0]) < 10 or not scans or min(map(len, scans)) < 10:
        return None
    height, width, components = struct.unpack_from(">HHB", frames[0], 5)
    is_sequential = frames[0][1] in _SEQUENTIAL_FRAMES
    # A file of several scans that is cut between two of them would decode without a warning.
    if not (had_end or (is_sequential and scans[0][4] == components)):
        return None
    for segment in segments:
        marker = segment[1]
        if marker == _SCAN and is_sequential:  # Some phones leave these unused fields at zero.
            end = 2 + int.from_bytes(segment[2:4])
            segment[end - 3 : end] = _ALL_COEFFICIENTS
        elif marker == _JFIF and segment.startswith(b"JFIF\0", 4) and len(segment) > 9:
            segment[9] = 1  # the major version
        elif marker == _ADOBE and segment.startswith(b"Adobe", 4) and any(segment[15:16]):
            segment[15] = 2 if components == 4 else 1  # the colour transform that libjpeg assumes
    kept = (segment for segment in segments if segment[1] != _PROFILE)  # which is never applied
    return Tidied(b"".join([data[:2], *kept, b"\xff\xd9"]), height, width, components, had_end)


def unpadded(tidy: Tidied) -> bytes:
    """The file without the padding in its scans. Any other surplus stays, for a decoder to refuse.

    Damage often makes a decoder finish before the data does, and libjpeg has the same words for
    that as for padding. Only the bytes that are left over tell the two apart.
    """
    segments, _ = _segments(tidy.data)
    scans = [each for each in segments if each[1] == _SCAN]
    if len(scans) > _MOST_SCANS:
        return tidy.data
    done = tidy.data[:2]
    for segment in segments:
        if segment[1] != _SCAN:
            done += segment
            continue
        start = 2 + int.from_bytes(segment[2:4])
        done, data = done + segment[:start], bytes(segment[start:])
        if len(scans) == 1 and _RESTART.search(data):
            done += _trimmed_intervals(_segments(done)[0], data, tidy)
        else:
            done += _trimmed(done, data)
    return done + b"\xff\xd9"


def _trimmed_intervals(header: list[bytearray], data: bytes, tidy: Tidied) -> bytes:
    """A scan with restart markers. Each interval is tried alone, as an image of one row."""
    by_marker = {segment[1]: segment for segment in header}
    frame = next((each for each in header if each[1] in _SEQUENTIAL_FRAMES), b"")
    interval = int.from_bytes(by_marker.get(_RESTART_INTERVAL, b"")[4:6])
    sampling = frame[11::3] if tidy.components > 1 else b"\x11"
    unit_height = 8 * max((each & 15 for each in sampling), default=0)
    unit_width = 8 * max((each >> 4 for each in sampling), default=0)
    if not (frame and interval and unit_height and unit_width):
        return data
    units = -(-tidy.height // unit_height) * -(-tidy.width // unit_width)
    tables = b"".join([b"\xff\xd8", *(each for each in header if each[1] in _TABLES)])
    # Some scanners go on below the image's last row. Those intervals hold none of its pixels.
    parts = _RESTART.split(data)[: 2 * -(-units // interval) - 1]
    for number, part in enumerate(parts[::2]):
        width = min(interval, units - number * interval) * unit_width
        if width <= 0xFFFF:
            row = [frame[:5], struct.pack(">HH", unit_height, width), frame[9:]]
            parts[2 * number] = _trimmed(b"".join([tables, *row, header[-1]]), part)
    return b"".join(parts)


def _trimmed(before: bytes, data: bytes) -> bytes:
    """`data` with no more of what looks like padding than its blocks need, or else unchanged."""
    start = len(data.rstrip(_PADDING))
    lookalikes = itertools.islice(_PADDING_BYTE.finditer(data, start), _MOST_LOOKALIKES)
    for stop in start, *(each.end() for each in lookalikes):
        if stop < len(data) and _is_whole(before + data[:stop]):
            # libjpeg overlooks a surplus of a few bytes, so the last one has to prove needed.
            return data if _is_whole(before + data[: stop - 1]) else data[:stop]
    return data


def _is_whole(file: bytes) -> bool:
    """Whether it decodes with no warning, once it has an end marker."""
    try:
        simplejpeg.decode_jpeg(file + b"\xff\xd9", "GRAY", min_height=1, min_width=1)  # least work
    except (ValueError, KeyError):
        return False
    return True


def _segments(data: bytes) -> tuple[list[bytearray], bool]:
    """Each scan with its data, but no stray bytes between the others; and whether the end came."""
    segments: list[bytearray] = []
    found = _MARKER.search(data, 2)
    while found and found[1][0] != _END:
        start, is_scan = found.start(), found[1][0] == _SCAN
        stop = start + 2 + max(2, int.from_bytes(data[start + 2 : start + 4]))
        found = _MARKER.search(data, stop)
        if is_scan:
            stop = found.start() if found else len(data)
        segments.append(bytearray(data[start:stop]))
    return segments, found is not None
