"""What local and remote files have in common."""

from __future__ import annotations

import contextlib
import errno
import io
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from headrace.storage.signatures import HEAD_BYTES, likely_format
from headrace.support.errors import DataError
from headrace.support.system.file_version import FileVersion
from headrace.support.tags import tagged

_STREAM_BUFFER = 1 << 18


@tagged("formats.storage.refs.Stamp")
class Stamp(NamedTuple):
    """Tells one version of a file from another, on any machine that can read it."""

    size: int
    version: int
    """A local file's time of modification, or a hash of what a server says of its version."""


class FileRef:
    """Where a file or a folder is, or would be."""

    __slots__ = ("path",)

    path: str
    """It has no credentials. Only a local one is fit to be opened."""

    remote = False

    def __str__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return f"<file {self.path}>"

    def __truediv__(self, name: str) -> FileRef:
        raise NotImplementedError

    @property
    def name(self) -> str:
        return self.path.partition("::")[0].rstrip("/").rpartition("/")[2]

    @property
    def address(self) -> str:
        """What the user would open it by. Unlike `path`, this may hold credentials."""
        return self.path

    def find(self) -> Stamp | None:
        """The stamp, if there is such a file."""
        raise NotImplementedError

    def stamp(self) -> Stamp:
        if stamp := self.find():
            return stamp
        raise DataError(f"{self.path} is missing. Download the rest of the dataset.")

    def made_from(self) -> FileVersion:
        """What a cache on disk knows this file by."""
        return FileVersion(self.path, self.find()) if self.remote else FileVersion.of(self.path)

    def entries(self) -> dict[str, bool]:
        """For each name in this folder, whether that is a folder. Empty if it cannot be listed."""
        raise NotImplementedError

    def open(self, stamp: Stamp | None = None) -> FileHandle:
        raise NotImplementedError


class FileHandle:
    """One version of a file, open for reading at any offset. Threads may share it."""

    __slots__ = ("path", "ref", "stamp")

    ref: FileRef
    path: str
    stamp: Stamp

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.close()
        if isinstance(error, OSError) and error.errno and error.filename is None:
            error.filename = self.path

    def close(self) -> None:
        raise NotImplementedError

    @property
    def source(self) -> Any:
        """What native code reads from: a descriptor, or `read`."""
        return self.read

    def read(self, offset: int, count: int) -> bytes:
        raise NotImplementedError

    def read_some(self, offset: int, count: int) -> bytes:
        """As `read`, at an offset within the file. It may give less, to save a request."""
        return self.read(offset, count)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        data = self.read(offset, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def read_ranges(self, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
        """The bytes of each `(offset, count)`."""
        return [self.read(offset, count) for offset, count in ranges]

    def read_ahead(self, start: int = 0, stop: int | None = None) -> None:
        """Says that this span will now be read in order. It replaces any such span before it."""

    def parsing_header(self) -> contextlib.AbstractContextManager[None]:
        """Marks the reads that each opening of this file repeats."""
        return contextlib.nullcontext()

    def head(self) -> bytes:
        """Enough of the start to tell the format by."""
        return self.read(0, HEAD_BYTES)

    def seekable(self, *, short_reads: bool = False) -> io.RawIOBase:
        """A file object with a position of its own, which works while this handle is open."""
        return (_Sparing if short_reads else _Positioned)(self, 0, self.stamp.size)

    def stream(self, start: int = 0, stop: int | None = None) -> io.BufferedReader:
        """A span, to be read in order. `tell` gives offsets in the file."""
        stop = self.stamp.size if stop is None else min(stop, self.stamp.size)
        self.read_ahead(start, stop)
        return io.BufferedReader(_Positioned(self, start, stop), _STREAM_BUFFER)

    def check_unchanged(self) -> None:
        """Call this after reading, and before trusting what was read."""

    def changed(self) -> DataError:
        raise NotImplementedError


class Seekable(io.RawIOBase):
    """A file object whose `seek` only notes the position. A subclass reads from there."""

    def __init__(self, start: int, stop: int) -> None:
        self._position = start
        self._stop = stop

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._stop)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "Invalid argument")
        self._position = position
        return position


class _Positioned(Seekable):
    def __init__(self, file: FileHandle, start: int, stop: int) -> None:
        super().__init__(start, stop)
        self._file = file

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._stop - self._position)
        count = left if size is None or size < 0 else min(size, left)
        data = self._file.read(self._position, count) if count else b""
        if len(data) < count:
            raise self._file.changed()
        self._position += count
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        view = view[: max(0, self._stop - self._position)]
        count = self._file.read_into(self._position, view) if view else 0
        if view and not count:
            raise self._file.changed()
        self._position += count
        return count


class _Sparing(_Positioned):
    """For a parser that fills its buffer with more than it needs, as FFmpeg does."""

    def read(self, size: int = -1) -> bytes:
        if size is None or size <= 0 or self._position >= self._stop:
            return super().read(size)
        data = self._file.read_some(self._position, size)
        if not data:
            raise self._file.changed()
        self._position += len(data)
        return data


def changed(path: str, before: Stamp, size: int | None) -> DataError:
    how = "was modified" if size in (before.size, None) else f"has {size:,} now"
    return DataError(
        f"{path} has changed since it was first read: it had {before.size:,} bytes, "
        f"and {how}. Let its writer finish, then make the dataset again."
    )


def file_sizes(files: Sequence[FileRef]) -> dict[str, int]:
    """What a saved state knows of a source's files. They may move, but not change in size."""
    sizes = [file.stamp().size for file in files]
    return {"files": len(sizes), "bytes": sum(sizes), "digest": zlib.crc32(str(sizes).encode())}


def advice(ref: FileRef, expected: str) -> str:
    """What to say of a file that does not parse as the format `expected`."""
    try:
        with ref.open() as file:
            head = file.head()
    except (OSError, DataError):
        return "Check the file and its name."
    if not head:
        return "It is empty. Download it again."
    found = likely_format(head)
    return f"It looks like {found}." if found and expected not in found else "Download it again."
