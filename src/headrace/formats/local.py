"""Local files, opened for reading at any offset and watched for changes."""

from __future__ import annotations

import os
import zlib
from typing import NamedTuple, Self

from headrace.core.errors import DataError


class Stamp(NamedTuple):
    """Tells one version of a file from another, on any machine that mounts it."""

    size: int
    modified_ns: int


class LocalFile:
    """An open file. It has to be the version with `stamp`, if that is given."""

    __slots__ = ("descriptor", "path", "stamp")

    def __init__(self, path: str, stamp: Stamp | None = None) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        self.stamp = stamp or Stamp(*self._now())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        os.close(self.descriptor)
        if isinstance(error, OSError) and error.errno and error.filename is None:
            error.filename = self.path

    def read(self, offset: int, count: int) -> bytes:
        return os.pread(self.descriptor, count, offset)

    def check_unchanged(self) -> None:
        """Call this after reading, and before trusting what was read."""
        if self._now() != self.stamp:
            raise self.changed()

    def changed(self) -> DataError:
        size, _ = self._now()
        how = "was modified" if size == self.stamp.size else f"has {size:,} now"
        return DataError(
            f"{self.path} has changed since it was first read: it had {self.stamp.size:,} bytes, "
            f"and {how}. Let its writer finish, then make the dataset again."
        )

    def _now(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns


def file_sizes(paths: list[str]) -> dict[str, int]:
    """What a saved state knows of a source's files. They may move, but not change in size."""
    sizes = []
    for path in paths:
        with LocalFile(path) as file:
            sizes.append(file.stamp.size)
    return {"files": len(sizes), "bytes": sum(sizes), "digest": zlib.crc32(str(sizes).encode())}
