"""A cache's file: how it is written, published and mapped.

    header | body | a checksum for each page of the body | summary

The header has 64 bytes, and says where the other parts lie. Version 1 lacks the pages' checksums.

A builder writes it atomically (see `storage/atomic.py`), so the cache's own name only ever has a
whole file. Readers keep it open and workers get its descriptor, so replacing it disturbs no running
job.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from headrace.data.keys import Positions
from headrace.storage.atomic import Draft, remove_abandoned
from headrace.support import _native
from headrace.support.errors import DataError
from headrace.support.system.memory_file import MemoryFile

VERSION = 2
HEADER_BYTES = 64

MAGIC = b"Headrace cache\r\n"
_HEADER = struct.Struct("<16sII16sQQQ")
_TOKEN_BYTES = 16
ALIGNMENT = 16
_BUFFER_BYTES = 1 << 20  # a whole number of pages

_open_files: weakref.WeakValueDictionary[bytes, MappedFile] = weakref.WeakValueDictionary()


class _CacheHeader(NamedTuple):
    magic: bytes
    version: int
    checksum: int
    """The CRC-32 of the summary, which ends the file."""

    token: bytes
    """Tells this file from any other that has had its name."""

    summary_offset: int
    summary_size: int
    body_end: int
    """Zero in version 1."""

    @property
    def is_known(self) -> bool:
        return self.magic == MAGIC and self.version == (VERSION if self.body_end else 1)


class CacheWriter:
    """Appends the body to a draft, and notes the checksum of each page on the way."""

    def __init__(self, draft: Draft) -> None:
        self.path = draft.target
        self._draft, self._file = draft, draft.file
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._buffered = 0
        self._checksums = bytearray()
        self._end = self._file.write(bytes(HEADER_BYTES))
        self._file.flush()  # or, if the builder were killed now, its draft would pass for a new one

    def append(self, data: Any, *, aligned: bool = False) -> tuple[int, int]:
        """Writes a contiguous buffer, and gives its offset and size."""
        if aligned and self._end % ALIGNMENT:
            self.append(bytes(-self._end % ALIGNMENT))
        rest = memoryview(data).cast("B")
        offset, size = self._end, len(rest)
        self._end += size
        while len(rest) >= (room := _BUFFER_BYTES - self._buffered):
            self._buffer[self._buffered :], rest = rest[:room], rest[room:]
            self._write_pages(_BUFFER_BYTES)
        self._buffer[self._buffered : self._buffered + len(rest)] = rest
        self._buffered += len(rest)
        return offset, size

    def _write_pages(self, size: int) -> None:
        self._checksums += _native.page_checksums(np.frombuffer(self._buffer, np.uint8, size))
        self._file.write(self._buffer[:size])
        self._buffered = 0

    def publish(self, summary: bytes) -> MappedFile:
        self._write_pages(self._buffered)
        self._file.write(self._checksums + summary)
        self._file.seek(0)
        places = self._end + len(self._checksums), len(summary), self._end
        token = os.urandom(_TOKEN_BYTES)
        self._file.write(_HEADER.pack(MAGIC, VERSION, zlib.crc32(summary), token, *places))
        self._draft.sync()
        file = _Descriptor(os.dup(self._file.fileno()), token, str(self._draft.target))
        # Where locks hold on one machine only, a builder on another may have removed the draft.
        with contextlib.suppress(FileNotFoundError):
            self._draft.publish()
        return MappedFile(file, file.path)


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[CacheWriter]:
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(path.parent.glob("*.cache.*.draft"))
    name = f"{path.name}.{os.urandom(_TOKEN_BYTES).hex()}.draft"
    with contextlib.closing(Draft(path, path.with_name(name))) as draft:
        yield CacheWriter(draft)


class _Descriptor(MemoryFile):
    """A loader sends its workers the descriptor. Any other pickling goes by the path."""

    def __init__(self, descriptor: int, token: bytes, path: str) -> None:
        super().__init__(descriptor, token)
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self.path, self.token)


def _opened(path: str) -> _Descriptor | None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return None
    with contextlib.ExitStack() as closing:
        closing.callback(os.close, descriptor)
        header = _header_of(descriptor)
        size = header.summary_offset + header.summary_size
        if not header.is_known or size != os.fstat(descriptor).st_size:
            return None
        closing.pop_all()
    return _Descriptor(descriptor, header.token, path)


def _header_of(descriptor: int) -> _CacheHeader:
    return _CacheHeader(*_HEADER.unpack(os.pread(descriptor, _HEADER.size, 0).ljust(_HEADER.size)))


def _reopened(path: str, token: bytes) -> _Descriptor:
    file = _opened(path)
    if file is None or file.token != token:
        raise DataError(
            f"The cache {path} has been removed or replaced since it was opened. Make the dataset "
            "again, and give each pipeline a folder of its own."
        )
    return file


class MappedFile:
    """It is pickled as a reference, and so are the columns of episodes that lie in it."""

    def __init__(self, file: MemoryFile, path: str) -> None:
        self.file, self.path = file, path
        mapping = mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ)
        self.bytes = np.frombuffer(mapping, np.uint8)
        header = _header_of(file.descriptor)
        self._pages = None
        if header.body_end:
            body = self.bytes[HEADER_BYTES : header.body_end]
            self._pages = _native.Pages(body, self.bytes[header.body_end : header.summary_offset])
        _open_files.setdefault(file.token, self)

    @classmethod
    def open(cls, path: str) -> MappedFile | None:
        """None unless there is a whole file of a known version."""
        file = _opened(path)
        try:
            return None if file is None else cls(file, path)
        except ValueError:  # its header is damaged
            return None

    def __reduce__(self) -> tuple[Any, ...]:
        return _found, (self.path, self.file.token)

    def summary(self) -> bytes:
        header = _header_of(self.file.descriptor)
        summary = self.unverified_span(header.summary_offset, header.summary_size).tobytes()
        if zlib.crc32(summary) != header.checksum:
            raise ValueError("its summary does not match its checksum")
        return summary

    def span(self, offset: int, size: int) -> np.ndarray[Any, Any]:
        """Bytes of the body, or a `DataError` if they are not as they were written."""
        data = self.unverified_span(offset, size)
        if self._pages is not None and not self._pages.is_sound(offset - HEADER_BYTES, size):
            raise self.damaged(offset, "what lies there does not match its checksum")
        return data

    def rows_are_sound(self, positions: Positions, row_bytes: int) -> bool:
        """Whether these rows of the table at the start of the body match their checksums."""
        return self._pages is None or self._pages.rows_are_sound(positions, row_bytes)

    def damaged(self, offset: int, why: object) -> DataError:
        return DataError(
            f"The cache {self.path} is damaged at byte {offset:,}: {why}. Delete it, and it will "
            "be built again."
        )

    def unverified_span(self, offset: int, size: int) -> np.ndarray[Any, Any]:
        if not 0 <= offset <= offset + size <= len(self.bytes):
            raise ValueError(f"{size:,} bytes at {offset:,} are outside the file")
        return self.bytes[offset : offset + size]


def _found(path: str, token: bytes) -> MappedFile:
    return _open_files.get(token) or MappedFile(_reopened(path, token), path)
