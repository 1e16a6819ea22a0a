"""How an input file counts in the fingerprint of a pipeline."""

from __future__ import annotations

import os
import stat
from typing import NamedTuple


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
