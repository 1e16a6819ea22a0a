"""The files of a store, which are those of a folder or the members of a zip."""

import struct
import zipfile
import zlib
from typing import NamedTuple

from headrace.storage import FileRef, FileSpan, Stamp
from headrace.storage.local import unreadable
from headrace.support.errors import DataError
from headrace.support.tags import tagged

IN_FOLDER = -1
_ZIP_HEADER = struct.Struct("<4s22xHH")


class ZarrFile(NamedTuple):
    """Where one file of a store is. Its numbers fit a row of an array, as there may be millions."""

    start: int
    stop: int
    """These two bound a zip's member with its header, or in a folder the whole file."""

    size: int
    """Its size as it is stored, before any inflating."""

    version: int
    """A member's CRC-32, or the version in a file's `Stamp`."""

    method: int
    """How a member is compressed, or `IN_FOLDER`."""


MISSING = ZarrFile(0, 0, -1, 0, 0)


@tagged("episodes.zarr.stores.Store", reader="zarr_episodes")
class Store(NamedTuple):
    """Its `repr` is hashed into `Chunks.identity`, so renaming it would rebuild disk caches."""

    ref: FileRef

    stamp: Stamp | None
    """The stamp of a zip. A folder has none."""

    def span(self, key: str, place: ZarrFile) -> FileSpan:
        if self.stamp is None:
            return FileSpan(self.ref / key, Stamp(place.size, place.version), 0, place.size)
        return FileSpan(self.ref, self.stamp, place.start, place.stop)

    def read(self, key: str, place: ZarrFile) -> bytes:
        span = self.span(key, place)
        stored = _read(span)
        if place.method == IN_FOLDER:
            return stored
        start = _header_size(key, stored)
        data = stored[start : start + place.size]
        try:
            data = zlib.decompress(data, -15) if place.method == zipfile.ZIP_DEFLATED else data
        except zlib.error:
            raise _damaged(key) from None
        if zlib.crc32(data) != place.version:
            raise _damaged(key)
        return data

    def read_part(self, key: str, place: ZarrFile, part: slice) -> bytes:
        """A zip's checksum is of a whole member, so a part of one goes unchecked."""
        if place.method == zipfile.ZIP_DEFLATED:
            return self.read(key, place)[part]
        span, (start, stop, _) = self.span(key, place), part.indices(place.size)
        offset = span.start
        if place.method != IN_FOLDER:
            offset += _header_size(key, _read(span._replace(stop=offset + _ZIP_HEADER.size)))
        return _read(span._replace(start=offset + start, stop=offset + max(start, stop)))


def _read(span: FileSpan) -> bytes:
    try:
        with span.ref.open(span.stamp) as file:
            data = file.read(span.start, span.stop - span.start)
            file.check_unchanged()
    except FileNotFoundError:
        raise DataError(f"{span.ref} was deleted after it was listed. Restore it.") from None
    except OSError as error:
        raise unreadable(span.ref, error) from error
    return data


def _header_size(key: str, member: bytes) -> int:
    if len(member) < _ZIP_HEADER.size or not member.startswith(b"PK\x03\x04"):
        raise _damaged(key)
    _, name, extra = _ZIP_HEADER.unpack_from(member)
    return int(_ZIP_HEADER.size + name + extra)


def _damaged(key: str) -> DataError:
    return DataError(f"The zip's member {key!r} does not match its checksum. Download it again.")
