"""Local files, opened for reading at any offset and watched for changes."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any

from headrace.storage.refs import FileHandle, FileRef, Stamp, changed
from headrace.support.errors import DataError
from headrace.support.tags import tagged

_refs: weakref.WeakValueDictionary[str, LocalRef] = weakref.WeakValueDictionary()
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@tagged("formats.storage.local.LocalRef")
class LocalRef(FileRef):
    """There is one for each path, as caches hash them for each sample and identity is quickest."""

    __slots__ = ("__weakref__",)

    def __new__(cls, path: str) -> LocalRef:
        with _lock:
            if (ref := _refs.get(path)) is None:
                ref = _refs[path] = super().__new__(cls)
                ref.path = path
        return ref

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalRef, (self.path,)

    def __truediv__(self, name: str) -> LocalRef:
        return LocalRef(f"{self.path.rstrip('/')}/{name}")

    def find(self) -> Stamp | None:
        try:
            status = os.stat(self.path)  # noqa: PTH116 (this runs for every sample)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise unreadable(self, error) from None
        return Stamp(status.st_size, status.st_mtime_ns)

    def entries(self) -> dict[str, bool]:
        try:
            with os.scandir(self.path) as entries:
                return {entry.name: is_folder(entry) for entry in entries}
        except OSError:
            return {}

    def open(self, stamp: Stamp | None = None) -> LocalFile:
        return LocalFile(self, stamp)


class LocalFile(FileHandle):
    __slots__ = ("descriptor",)

    def __init__(self, ref: LocalRef, stamp: Stamp | None) -> None:
        self.ref = ref
        self.path = ref.path
        self.descriptor = os.open(ref.path, os.O_RDONLY)
        self.stamp = stamp or Stamp(*self._now())

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    @property
    def source(self) -> int:
        return self.descriptor

    def read(self, offset: int, count: int) -> bytes:
        data = os.pread(self.descriptor, count, offset)
        while len(data) < count and offset + len(data) < self.stamp.size:  # over 2 GiB
            if not (more := os.pread(self.descriptor, count - len(data), offset + len(data))):
                break
            data += more
        return data

    def read_into(self, offset: int, buffer: memoryview) -> int:
        return os.preadv(self.descriptor, [buffer], offset)

    def check_unchanged(self) -> None:
        if self._now() != self.stamp:
            raise self.changed()

    def changed(self) -> DataError:
        return changed(self.path, self.stamp, self._now()[0])

    def _now(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns


def is_folder(entry: os.DirEntry[str]) -> bool:
    """A link that cannot be followed is none, and must not hide the entries beside it."""
    try:
        return entry.is_dir()
    except OSError:
        return False


def unreadable(ref: FileRef, error: OSError) -> DataError:
    return DataError(
        f"{ref} cannot be read: {error.strerror or error}. Check the file and its name."
    )
