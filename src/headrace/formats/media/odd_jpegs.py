"""Rewrites the harmless oddities of a JPEG file, at which a strict decoder would stop.

libjpeg warns alike of these and of damage, and tells only its first warning. To ignore that one
would hide any damage behind it, so the file is tidied and then decoded strictly again.
"""

import re
import struct
from typing import NamedTuple

_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd8\xff])")  # not those within a scan's data
_END, _SCAN, _JFIF, _PROFILE, _ADOBE = 0xD9, 0xDA, 0xE0, 0xE2, 0xEE
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_FRAMES = 0xC0, 0xC1
_ALL_COEFFICIENTS = b"\x00\x3f\x00"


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
