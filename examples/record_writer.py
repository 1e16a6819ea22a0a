"""Encodes `Example`s as TFRecord records with NumPy alone, for the examples' made-up files.

Everything here works on a matrix of bytes, a record a row, so equally long records go at once.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np


def records(features: Mapping[str, np.ndarray]) -> np.ndarray:
    """Framed `Example`s of the features, which come from `floats`, `integers` or `strings`."""
    entries = [
        _field(1, _join(_field(1, _row(name.encode())), _field(2, feature)))
        for name, feature in features.items()
    ]
    example = _field(1, _join(*entries))
    length = _as_bytes(np.array([[example.shape[1]]], "<u8"))
    return _join(length, _checksum(length), example, _checksum(example))


def floats(values: np.ndarray) -> np.ndarray:
    """A feature for each row of `values`."""
    return _field(2, _field(1, _as_bytes(values.astype("<f4"))))


def integers(values: Sequence[int]) -> np.ndarray:
    """One record's feature of numbers that are not negative."""
    return _field(3, _field(1, _row(b"".join(map(_varint, values)))))


def strings(values: Sequence[bytes]) -> np.ndarray:
    """One record's feature."""
    return _field(1, _row(b"".join(_head(1, len(value)) + value for value in values)))


def _row(data: bytes) -> np.ndarray:
    return np.frombuffer(data, np.uint8)[None]


def _as_bytes(matrix: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(matrix).view(np.uint8)


def _join(*parts: np.ndarray) -> np.ndarray:
    """Puts matrices side by side; a single row stands for all records."""
    rows = max(len(part) for part in parts)
    return np.hstack([np.broadcast_to(part, (rows, part.shape[1])) for part in parts])


def _varint(number: int) -> bytes:
    return bytes([number & 127 | 128]) + _varint(number >> 7) if number > 127 else bytes([number])


def _head(number: int, size: int) -> bytes:
    return _varint(number << 3 | 2) + _varint(size)


def _field(number: int, body: np.ndarray) -> np.ndarray:
    """A length-delimited protobuf field."""
    return _join(_row(_head(number, body.shape[1])), body)


def _checksum(data: np.ndarray) -> np.ndarray:
    """TFRecord's masked CRC-32C of each row.

    A CRC is linear and blind to leading zeros, so neighbouring words can be folded in pairs until
    one is left. A loop over the bytes would take seconds for each long record.
    """
    words = _join(_row(bytes(-data.shape[1] % 4)), ~data[:, :4], data[:, 4:])
    words, level = np.ascontiguousarray(words).view("<u4"), 0
    while words.shape[1] > 1:
        if words.shape[1] % 2:
            words = _join(np.zeros((1, 1), "<u4"), words)
        words = _advance(words[:, ::2], level) ^ words[:, 1::2]
        level += 1
    crc = ~_advance(words, 0)
    return _as_bytes(((crc >> 15 | crc << 17) + 0xA282EAD8).astype("<u4"))


def _advance(crc: np.ndarray, level: int) -> np.ndarray:
    """What CRC registers hold after 2**level more words of zeros."""
    low, high = _advance_tables(level)
    return low.take(crc & 0xFFFF) ^ high.take(crc >> 16)


@functools.cache
def _advance_tables(level: int) -> np.ndarray:
    crc = np.arange(1 << 16, dtype=np.uint32) << np.array([[0], [16]], np.uint32)
    if level:
        return _advance(_advance(crc, level - 1), level - 1)
    for _ in range(32):
        crc = crc >> 1 ^ (crc & 1) * 0x82F63B78
    return crc
