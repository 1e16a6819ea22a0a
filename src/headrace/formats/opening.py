"""Opens the files that Arrow, FFmpeg and HDF5 parse.

They get a file object and never a path. So they take no locks, and only this module knows where
the bytes are.
"""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator

from headrace.core.errors import DataError
from headrace.formats.local import LocalFile, Stamp
from headrace.formats.signatures import HEAD_BYTES, likely_format


def stamp_of(path: str) -> Stamp:
    try:
        status = os.stat(path)  # noqa: PTH116 (this runs for every sample)
    except (FileNotFoundError, NotADirectoryError):
        raise DataError(f"{path} is missing. Download the rest of the dataset.") from None
    except OSError as error:
        raise _unreadable(path, error) from None
    return Stamp(status.st_size, status.st_mtime_ns)


def _unreadable(path: str, error: OSError) -> DataError:
    return DataError(f"{path} cannot be read: {error.strerror}. Check the file and its name.")


class Stream(io.FileIO):
    def __del__(self) -> None:
        self.close()  # with no warning, as a pool drops its files at a fork and at exit

    def fill(self, offset: int, buffer: memoryview) -> bool:
        """Reads into all of `buffer`, unless the file ends first."""
        self.seek(offset)
        while buffer and (count := self.readinto(buffer)):
            buffer = buffer[count:]
        return not buffer


@contextlib.contextmanager
def watched(path: str, stamp: Stamp, *, before: bool = True) -> Iterator[None]:
    """If the file is not the version with `stamp` before or after the block, that is the error."""
    if before:
        _check(path, stamp)
    try:
        yield
    except OSError as error:
        raise _unreadable(path, error) from error
    finally:
        _check(path, stamp)


def _check(path: str, stamp: Stamp) -> None:
    if stamp_of(path) != stamp:
        with LocalFile(path, stamp) as file:
            raise file.changed()


@contextlib.contextmanager
def unchanged(path: str, stamp: Stamp | None = None) -> Iterator[Stream]:
    """The open file. If it is not the version with `stamp` at the end, that is the error."""
    with watched(path, stamp or stamp_of(path), before=False), Stream(path) as stream:
        yield stream


def advice(path: str, expected: str) -> str:
    """What to say of a file that does not parse."""
    try:
        with Stream(path) as stream:
            head = stream.read(HEAD_BYTES)
    except OSError:
        return "Check the file and its name."
    if not head:
        return "It is empty. Download it again."
    found = likely_format(head)
    return f"It looks like {found}." if found and expected not in found else "Download it again."
