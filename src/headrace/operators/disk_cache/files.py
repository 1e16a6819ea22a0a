"""A cache's file: how it is written, published and mapped.

It starts with a header of 64 bytes, which says where its summary is. A builder writes a draft,
which it keeps locked, and renames that once it is on the disk. So the cache's own name only ever
has a whole file, and a draft that nobody has locked is that of a builder that was killed.

Readers keep the file open and workers get its descriptor, so replacing it disturbs no running job.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import struct
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from headrace.core.errors import DataError
from headrace.core.memory_file import MemoryFile

VERSION = 1
HEADER_BYTES = 64

MAGIC = b"Headrace cache\r\n"
_HEADER = struct.Struct("<16sII16sQQ")
_ALIGNMENT = 16
_BUFFER_BYTES = 1 << 20

_open_files: weakref.WeakValueDictionary[bytes, MappedFile] = weakref.WeakValueDictionary()


class _Header(NamedTuple):
    magic: bytes
    version: int
    checksum: int
    """Of the summary, which ends the file."""

    token: bytes
    """Tells this file from any other that has had its name."""

    summary_offset: int
    summary_size: int


class Draft:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._token = os.urandom(16)
        self.name = path.with_name(f"{path.name}.{self._token.hex()}.draft")
        self._file = self.name.open("x+b", _BUFFER_BYTES)
        self._end = 0

    def begin(self) -> None:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(self._file, fcntl.LOCK_EX)
        self._end = self._file.write(bytes(HEADER_BYTES))
        self._file.flush()

    def append(self, data: Any, *, aligned: bool = False) -> tuple[int, int]:
        """Writes a contiguous buffer, and gives its offset and size."""
        if aligned and self._end % _ALIGNMENT:
            self._end += self._file.write(bytes(-self._end % _ALIGNMENT))
        offset = self._end
        self._end += self._file.write(data)
        return offset, self._end - offset

    def publish(self, summary: bytes) -> MappedFile:
        place = self.append(summary)
        self._file.seek(0)
        self._file.write(_HEADER.pack(MAGIC, VERSION, zlib.crc32(summary), self._token, *place))
        self._file.flush()
        os.fsync(self._file.fileno())
        file = _Descriptor(os.dup(self._file.fileno()), self._token, str(self._path))
        # Where locks hold on one machine only, a builder on another may have removed the draft.
        with contextlib.suppress(FileNotFoundError):
            self.name.replace(self._path)
        with contextlib.suppress(OSError):
            fcntl.flock(self._file, fcntl.LOCK_UN)
        return MappedFile(file, file.path)

    def close(self) -> None:
        self.name.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # on a full disk, it fails to write what it has left
            self._file.close()


@contextlib.contextmanager
def drafting(path: Path) -> Iterator[Draft]:
    path.parent.mkdir(parents=True, exist_ok=True)
    for other in path.parent.glob("*.cache.*.draft"):
        with contextlib.suppress(OSError), other.open("r+b") as file:
            if other.stat().st_size:  # an empty one is about to be locked
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                other.unlink()
    with contextlib.closing(Draft(path)) as draft:
        draft.begin()
        yield draft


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
        if header[:2] != (MAGIC, VERSION) or size != os.fstat(descriptor).st_size:
            return None
        closing.pop_all()
    return _Descriptor(descriptor, header.token, path)


def _header_of(descriptor: int) -> _Header:
    return _Header(*_HEADER.unpack(os.pread(descriptor, _HEADER.size, 0).ljust(_HEADER.size)))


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
        _open_files.setdefault(file.token, self)

    @classmethod
    def open(cls, path: str) -> MappedFile | None:
        """None unless there is a whole file of this version."""
        file = _opened(path)
        return None if file is None else cls(file, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return _found, (self.path, self.file.token)

    def summary(self) -> bytes:
        header = _header_of(self.file.descriptor)
        summary = self.span(header.summary_offset, header.summary_size).tobytes()
        if zlib.crc32(summary) != header.checksum:
            raise ValueError("its summary does not match its checksum")
        return summary

    def span(self, offset: int, size: int) -> np.ndarray[Any, Any]:
        if not 0 <= offset <= offset + size <= len(self.bytes):
            raise ValueError(f"{size:,} bytes at {offset:,} are outside the file")
        return self.bytes[offset : offset + size]


def _found(path: str, token: bytes) -> MappedFile:
    return _open_files.get(token) or MappedFile(_reopened(path, token), path)
