"""Decodes one block of a Blosc chunk.

Diffusion Policy's chunks hold 2 MB or more, often over a hundred frames, and a shuffled sample
wants one or two. Blosc compresses a chunk in independent blocks, but numcodecs decodes only whole
chunks. So the block that is wanted gets a header of its own, and is decoded as a small chunk.

A chunk is a header, the offset of each block, and the blocks, which may be in any order.
"""

import struct
from typing import NamedTuple

_HEADER = struct.Struct("<2sBBiii")
_NOT_COMPRESSED = 0x02


class BloscHeader(NamedTuple):
    versions: bytes
    flags: int
    item_size: int
    size: int
    """The chunk's size once it is decoded."""

    block_size: int
    stored_size: int


def header_of(chunk: bytes) -> BloscHeader:
    """Blosc trusts its header, and would read on past the end of a chunk that was cut."""
    if len(chunk) < _HEADER.size:
        raise ValueError(f"it has only {len(chunk)} bytes")
    header = BloscHeader(*_HEADER.unpack_from(chunk))
    if not _HEADER.size <= header.stored_size <= len(chunk) or header.block_size <= 0:
        raise ValueError(f"it has {len(chunk):,} bytes, but its header says {header.stored_size:,}")
    return header


def decode_block(chunk: bytes, header: BloscHeader, number: int) -> bytes:
    from numcodecs.blosc import decompress

    start = number * header.block_size
    size = min(header.block_size, header.size - start)
    if header.flags & _NOT_COMPRESSED:
        return chunk[_HEADER.size + start : _HEADER.size + start + size]
    count = -(-header.size // header.block_size)
    offsets = struct.unpack_from(f"<{count}i", chunk, _HEADER.size)

    # A short last block is stored in another way, which Blosc expects only after a full one.
    first = number - 1 if number and size < header.block_size else number
    blocks, positions = [], []
    position = _HEADER.size + 4 * (number - first + 1)
    for offset in offsets[first : number + 1]:
        stop = min((each for each in offsets if each > offset), default=header.stored_size)
        blocks.append(memoryview(chunk)[offset:stop])
        positions.append(struct.pack("<i", position))
        position += len(blocks[-1])
    skipped = (number - first) * header.block_size
    own = _HEADER.pack(*header._replace(size=skipped + size, stored_size=position))
    decoded: bytes = decompress(b"".join([own, *positions, *blocks]))
    return decoded[skipped:]
