"""The members of a tar file in the ustar, PAX or GNU dialect.

`tarfile` takes ten times as long over a header, and takes a cut or damaged one for the end.
"""

import io
import zlib
from collections.abc import Iterator

from headrace.storage.signatures import likely_format

MAX_EXTENDED_HEADER_BYTES = 1 << 20
MAX_PADDING_BYTES = 2 << 20

_BLOCK = 512
_ZEROS = bytes(_BLOCK)
_FILE_TYPES = b"0\x007"
_EXTENSIONS = b"xXL"
_WITHOUT_DATA = b"123456"  # links, devices and folders, whatever size they claim
_LINKS = b"12"
_SPARSE = "a member is sparse, which is not read. Make the archive again without --sparse."
_CUT = "the file is cut short, {}. Download it again."

Member = tuple[int, str, int, bytes | None]
"""The offset of its first header, its name, its size and its contents, of which a link has none."""


class Fault(Exception):
    """Nothing from this offset on can be read."""

    def __init__(self, offset: int, problem: str) -> None:
        self.offset = offset
        self.problem = problem


def is_header(block: bytes) -> bool:
    """Whether its checksum holds. Some old writers summed signed bytes."""
    stored = block[148:156]
    try:
        checksum = int(stored.strip(b"\0 "), 8) + sum(stored) - 256
    except ValueError:
        return False
    if (zlib.adler32(block) & 0xFFFF) == (checksum + 1) % 65521:  # its low half is the sum, quickly
        return len(block) == _BLOCK
    return len(block) == _BLOCK and checksum == sum(memoryview(block).cast("b"))


def members(
    stream: io.BufferedIOBase, offset: int, *, limit: int, to_end: bool, contents: bool = True
) -> Iterator[Member]:
    """The files and links from `offset`, where the stream stands, each of at most `limit` bytes.

    Unless it goes `to_end` of the archive, the stream may stop between members.
    """
    read = stream.read
    start, zeros = offset, 0
    extended: dict[bytes, bytes] = {}
    while header := read(_BLOCK):
        if header == _ZEROS or (zeros and not header.strip(b"\0")):
            zeros += len(header)  # more may follow, as `cat` joins archives
            if zeros > MAX_PADDING_BYTES or extended:
                raise Fault(start, "expected a member, but got a run of zeros. Download it again.")
            offset += len(header)
            continue
        if zeros == _BLOCK or not is_header(header):
            raise Fault(offset, _not_a_header(header, offset))
        if zeros:
            start, zeros = offset, 0
        kind, at = header[156], offset
        try:
            size = _number(header[124:136])
            if kind in _EXTENSIONS:
                extended |= _extension(kind, _data(stream, at, size, MAX_EXTENDED_HEADER_BYTES))
                offset += _BLOCK + size + -size % _BLOCK
                continue
            if b"size" in extended:
                size = _whole(int(extended[b"size"]))
        except ValueError:
            raise Fault(at, "a member's header does not parse. Make the archive again.") from None
        if kind == ord("S") or b"GNU.sparse.major" in extended or b"GNU.sparse.size" in extended:
            raise Fault(at, _SPARSE)
        size = 0 if kind in _WITHOUT_DATA else size
        data = _data(stream, at, size, limit, contents)
        offset += _BLOCK + size + -size % _BLOCK
        if (is_file := kind in _FILE_TYPES) or kind in _LINKS:
            name = extended.get(b"path") or _name(header)
            yield start, name.decode(errors="surrogateescape"), size, data if is_file else None
        start, extended = offset, {}
    if to_end and not zeros:
        raise Fault(offset, _CUT.format("with no end marker" if offset else "with no bytes at all"))


def _data(stream: io.BufferedIOBase, at: int, size: int, limit: int, wanted: bool = True) -> bytes:
    if size > limit:
        raise Fault(
            at,
            f"a member claims {size:,} bytes, but the limit is {limit:,}. In a compressed archive "
            "that is sound, decompress it first.",
        )
    padding = -size % _BLOCK
    if wanted or not size:
        data = stream.read(size)
        is_whole = len(data) == size and len(stream.read(padding)) == padding
    else:
        stream.seek(size + padding - 1, io.SEEK_CUR)
        data, is_whole = b"", bool(stream.read(1))
    if not is_whole:
        raise Fault(at, _CUT.format(f"inside a member of {size:,} bytes"))
    return data


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's, for 8 GiB and more
        return int.from_bytes(field[1:])
    return _whole(int(field.strip(b"\0 ") or b"0", 8))


def _whole(number: int) -> int:
    if number < 0:
        raise ValueError
    return number


def _extension(kind: int, data: bytes) -> dict[bytes, bytes]:
    """A GNU long name, or PAX records: each its own length, a space, `key=value` and a newline."""
    if kind == ord("L"):
        return {b"path": data.partition(b"\0")[0]}
    found, at = {}, 0
    while at < len(data) and data[at]:
        space = data.index(b" ", at)
        stop = at + int(data[at:space])
        if stop <= space or data[stop - 1 : stop] != b"\n":
            raise ValueError
        key, _, found[key] = data[space + 1 : stop - 1].partition(b"=")
        at = stop
    return found


def _not_a_header(block: bytes, offset: int) -> str:
    looks = None if offset else likely_format(block)
    if looks and "tar archive" not in looks:
        return f"this is not a tar file. It looks like {looks}."
    if len(block) < _BLOCK:
        return _CUT.format("inside a member's header")
    if offset or looks:
        return "a member's header does not match its checksum. Download the file again."
    return f"this is not a tar file, or its start is damaged. It begins {block[:12].hex(' ')}."
