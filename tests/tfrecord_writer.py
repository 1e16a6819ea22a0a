"""Writes TFRecord files and Examples for tests, sharing no code with the reader."""

import gzip
import struct
import zlib
from pathlib import Path

import numpy as np


def _crc_of_byte(crc):
    for _ in range(8):
        crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _TABLE[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    return crc ^ 0xFFFFFFFF


def checksum(data):
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def header(length):
    packed = struct.pack("<Q", length)
    return packed + checksum(packed)


def frame(payload):
    """One record: 12 bytes of header, the payload, and 4 of checksum."""
    return header(len(payload)) + payload + checksum(payload)


def write_tfrecord(path, payloads, compression=None):
    """Write `payloads` to `path` and return it. `compression` is None, "gzip" or "zlib"."""
    compress = {None: bytes, "gzip": gzip.compress, "zlib": zlib.compress}[compression]
    Path(path).write_bytes(compress(b"".join(map(frame, payloads))))
    return path


def varint(value):
    value &= 2**64 - 1
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*out, value])


def field(number, body):
    """A length-delimited protobuf field."""
    return varint(number << 3 | 2) + varint(len(body)) + body


def feature(values):
    """A Feature of floats, ints, bytes or text, one or many. None gives one with no kind."""
    if values is None:
        return b""
    items = np.array(values, object).ravel().tolist()
    if items and isinstance(items[0], (bytes, str)):
        encoded = [item.encode() if isinstance(item, str) else item for item in items]
        return field(1, b"".join(field(1, item) for item in encoded))
    kind = np.asarray(values).dtype.kind
    if kind == "O":
        return field(1, b"")
    if kind == "f":
        return field(2, field(1, np.array(items, "<f4").tobytes()) if items else b"")
    return field(3, field(1, b"".join(varint(int(item)) for item in items)) if items else b"")


def entry(key, value):
    return field(1, field(1, key.encode()) + field(2, value))


def example(features):
    """A serialised Example, from a dict of what `feature` takes."""
    return field(1, b"".join(entry(key, feature(values)) for key, values in features.items()))


def sequence_example(context, feature_lists):
    """A serialised SequenceExample. Each feature list is a list of what `feature` takes."""
    entries = [
        entry(key, b"".join(field(1, feature(step)) for step in steps))
        for key, steps in feature_lists.items()
    ]
    return example(context) + field(2, b"".join(entries))
