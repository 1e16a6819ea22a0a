"""How an input file counts in the fingerprint of a pipeline."""

from __future__ import annotations

import mmap
import os
import stat
from typing import Any, NamedTuple

import numpy as np


class FileVersion(NamedTuple):
    path: str
    version: tuple[int, int] | None
    """Its size, and its time of modification or the like. None if it is no file."""

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> FileVersion:
        """Of a local file."""
        try:
            status = os.stat(path)  # noqa: PTH116 (there may be millions)
        except (OSError, ValueError):
            return cls(os.fspath(path), None)
        version = (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None
        return cls(os.fspath(path), version)


def mapped_at(array: Any) -> tuple[Any, int] | None:
    """The `np.memmap` that `array` is a view of, if any, and the view's offset in that file."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap) and whole.filename):
        return None
    return whole, whole.offset + array.ctypes.data - whole.ctypes.data
