"""Opens the files that Arrow, FFmpeg and HDF5 parse.

They get a file object and never a path. So they take no locks, and open nothing by themselves.
"""

import contextlib
import io
from collections.abc import Iterator

from headrace.storage import FileRef, Stamp
from headrace.storage.local import unreadable


class _LocalStream(io.FileIO):
    def __del__(self) -> None:
        self.close()  # with no warning, as a pool drops its files at a fork and at exit


def stream_of(ref: FileRef, stamp: Stamp) -> io.RawIOBase:
    """A seekable file that needs no closing. A local one is not checked against `stamp`."""
    return ref.open(stamp).seekable() if ref.remote else _LocalStream(ref.path)


@contextlib.contextmanager
def reopened(ref: FileRef, stamp: Stamp) -> Iterator[io.RawIOBase]:
    """As `stream_of`, but it stays open and its reads may be short.

    What the block reads is fetched only the first time.
    """
    if not ref.remote:
        yield _LocalStream(ref.path)
        return
    file = ref.open(stamp)
    with file.parsing_header():
        yield file.seekable(short_reads=True)


def fill(stream: io.RawIOBase, offset: int, buffer: memoryview) -> bool:
    """Reads into all of `buffer`, unless the file ends first."""
    stream.seek(offset)
    while buffer and (count := stream.readinto(buffer)):
        buffer = buffer[count:]
    return not buffer


@contextlib.contextmanager
def watched(ref: FileRef, stamp: Stamp, *, before: bool = True) -> Iterator[None]:
    """If the file is not the version with `stamp` before or after the block, that is the error."""
    if before:
        _check(ref, stamp)
    try:
        yield
    except OSError as error:
        raise unreadable(ref, error) from error
    finally:
        _check(ref, stamp)


def _check(ref: FileRef, stamp: Stamp) -> None:
    if not ref.remote and ref.stamp() != stamp:  # a remote file is checked by each read
        with ref.open(stamp) as file:
            raise file.changed()


@contextlib.contextmanager
def unchanged(ref: FileRef, stamp: Stamp | None = None) -> Iterator[io.RawIOBase]:
    """The open file. If it is not the version with `stamp` at the end, that is the error."""
    stamp = stamp or ref.stamp()
    with watched(ref, stamp, before=False), stream_of(ref, stamp) as stream:
        yield stream
