"""Reads the index at the end of an ArrayRecord file, which its library does not give out.

It tells where records lie and how large they are. So a remote file can be fetched in part, and a
read can be bounded before it is made. The library reads the records, and verifies this index.
"""

import struct
from typing import NamedTuple

import numpy as np

from headrace.data.keys import Positions
from headrace.formats.tables.arrow_values import arrow
from headrace.storage import FileHandle

SIGNATURE = b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f"
MAX_INDEX_BYTES = 1 << 30

_BLOCK = 1 << 16
_BLOCK_HEADER = 24
_CHUNK_HEADER = struct.Struct("<8xQ8xQ8x")  # the size of the data; a type and a count of records
_CODECS = {ord("b"): "brotli", ord("s"): "snappy", ord("z"): "zstd"}
_OFFSET, _SIZE, _RECORDS = 0x08, 0x10, 0x18  # the tags of an entry's fields


class ChunkIndex(NamedTuple):
    """Records are compressed by the chunk. Each array has one more entry, for the end."""

    offsets: Positions
    firsts: Positions
    """The number of each chunk's first record."""
    decoded: Positions
    """The bytes of all records before each chunk."""
    tail: bytes
    """The file from the last offset on."""

    @property
    def nbytes(self) -> int:
        return 3 * self.offsets.nbytes + len(self.tail)

    def of(self, records: Positions) -> Positions:
        return self.firsts.searchsorted(records, "right") - 1


def read_chunks(file: FileHandle) -> ChunkIndex:
    """Raises `ValueError` unless the file ends in an index."""
    size = file.stamp.size
    if size < 2 * _BLOCK or size % _BLOCK:
        raise ValueError("its size is no whole number of 64 KiB blocks, so it is cut or foreign")
    last = file.read(size - _BLOCK, _BLOCK)
    try:
        tag, start = _varints(_records(last, 0)[1])[:2].tolist()
        if tag != _OFFSET or not 0 < size - start <= MAX_INDEX_BYTES or start > size - _BLOCK:
            raise ValueError
        tail = file.read(start, size - _BLOCK - start) + last
        sizes, entries = _records(tail, start)
        tags, values = _varints(entries[sizes[0] :]).reshape(-1, 2).T  # after the writer's options
        offsets = np.append(values[tags == _OFFSET], start)
        firsts, decoded = (np.append(0, values[tags == t].cumsum()) for t in (_RECORDS, _SIZE))
        rising = all((np.diff(each) >= 0).all() for each in (offsets, firsts, decoded))
        if not (rising and offsets[0] >= 0 and len(offsets) == len(firsts) == len(decoded)):
            raise ValueError
    except (ValueError, LookupError, OSError, struct.error) as error:
        if isinstance(error, ConnectionError):
            raise
        raise ValueError("the index at its end is missing or damaged") from None
    return ChunkIndex(offsets, firsts, decoded, tail)


def _records(stored: bytes, offset: int) -> tuple[Positions, bytes]:
    """The records of the chunk at the start of `stored`: their sizes, and their bytes."""
    marks = range(-offset % _BLOCK, len(stored), _BLOCK)
    data = stored[: marks.start] + b"".join(
        stored[at + _BLOCK_HEADER : at + _BLOCK] for at in marks
    )
    size, _ = _CHUNK_HEADER.unpack_from(data)
    codec, data = data[_CHUNK_HEADER.size], data[_CHUNK_HEADER.size + 1 : _CHUNK_HEADER.size + size]
    length, data = _after_varint(data)
    return _varints(_decompressed(data[:length], codec)), _decompressed(data[length:], codec)


def _decompressed(data: bytes, codec: int) -> bytes:
    if not codec:
        return data
    size, data = _after_varint(data)
    if not 0 <= size <= MAX_INDEX_BYTES:
        raise ValueError
    return bytes(arrow().decompress(data, size, _CODECS[codec], asbytes=True)) if size else b""


def _after_varint(data: bytes) -> tuple[int, bytes]:
    length = np.flatnonzero(np.frombuffer(data[:10], np.uint8) < 0x80).item(0) + 1
    return _varints(data[:length]).item(), data[length:]


def _varints(data: bytes) -> Positions:
    octets = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(octets < 0x80)
    starts = np.append(0, ends + 1)[:-1]
    values = np.zeros(len(ends), np.int64)
    for i in range(9):
        longer = np.flatnonzero(starts + i <= ends)
        values[longer] |= (octets[starts[longer] + i] & 0x7F).astype(np.int64) << 7 * i
    return values
