"""Files in memory that have no name, so that nothing is left behind however a process ends."""

import functools
import os
import tempfile
import weakref
from typing import Any

import numpy as np

from headrace.support import _native

ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class MemoryFile:
    """A loader sends its workers the descriptor. Any other pickling copies the contents."""

    def __init__(self, descriptor: int | None = None, token: bytes | None = None) -> None:
        self.descriptor = _create() if descriptor is None else descriptor
        self.token = token or os.urandom(16)
        self.close = weakref.finalize(self, os.close, self.descriptor)
        self.close.atexit = False
        self._end = 0
        self.is_inherited = token is not None
        """Whether it came from the trainer, which then has it too."""

        open_files.setdefault(self.token, self)

    @classmethod
    def on_disk(cls) -> "MemoryFile":
        """One in the temporary folder, for more than memory may hold."""
        return cls(_on_disk())

    def fileno(self) -> int:
        return self.descriptor

    def append(self, data: Any) -> int:
        """Writes a contiguous buffer at the next aligned offset, and returns that offset."""
        offset = aligned(self._end)
        self.write(data, offset)
        return offset

    def reserve(self, size: int) -> int:
        """The offset of so many bytes, which are to be written later."""
        offset = aligned(self._end)
        os.ftruncate(self.descriptor, offset + size)
        self._end = offset + size
        return offset

    def read_into(self, out: Any, offset: int) -> None:
        view = memoryview(out)
        while view and (count := os.preadv(self.descriptor, [view], offset)):
            view, offset = view[count:], offset + count

    def write(self, data: Any, offset: int) -> None:
        view = memoryview(data)
        view = view.cast("B") if view.nbytes else memoryview(b"")
        while view:
            written = os.pwrite(self.descriptor, view, offset)
            view, offset = view[written:], offset + written
        self._end = max(self._end, offset)

    def view(self) -> np.ndarray[Any, np.dtype[np.uint8]]:
        """The contents so far. Writing to the array changes neither the file nor other views."""
        size = os.fstat(self.descriptor).st_size
        return _native.map_private(self.descriptor, size) if size else np.empty(0, np.uint8)

    @functools.cached_property
    def contents(self) -> np.ndarray[Any, np.dtype[np.uint8]]:
        """A read-only `view` that is kept, for a file that is complete."""
        view = self.view()
        view.flags.writeable = False
        return view

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_contents, (self.view(),)


open_files: weakref.WeakValueDictionary[bytes, MemoryFile] = weakref.WeakValueDictionary()
"""Those of this process, by their tokens."""


def _from_contents(contents: np.ndarray[Any, np.dtype[np.uint8]]) -> MemoryFile:
    file = MemoryFile()
    file.append(contents)
    return file


def has_memfd() -> bool:
    """Whether the files are in memory. Elsewhere they are unlinked files in `TMPDIR`."""
    return hasattr(os, "memfd_create") or hasattr(_native, "memfd_create")


def _create() -> int:
    if hasattr(os, "memfd_create"):  # loading the engine now would delay the workers' start
        return os.memfd_create("headrace")
    if has_memfd():
        return _native.memfd_create("headrace")
    return _on_disk()


def _on_disk() -> int:
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
