"""Files behind a URL, read in ranges that are fetched ahead of need.

A request costs tens of milliseconds whatever its size, so a read is served by the first of these:

1. A piece that some thread of the process is `holding`, for readers that know all their ranges.
2. Bytes that this handle has fetched lately.
3. The next piece of the span that `read_ahead` promised. Those pieces start small and grow, and up
   to `PIECES_AHEAD` of them are fetched in the background.
4. A request of its own, which is rounded up for the reads that may follow.

Threads may share a handle: its lock guards its lists, and is never held during a request. Every
fetch checks the file's version, so the bytes of two versions are never mixed.
"""

from __future__ import annotations

import bisect
import contextlib
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError, Future
from operator import attrgetter
from typing import Any, NamedTuple

from headrace.storage.network.credentials import without_secrets
from headrace.storage.network.stores import RemoteStore, in_background
from headrace.storage.refs import FileHandle, FileRef, Stamp, changed
from headrace.support.bounded_cache import ENTRY_BYTES, BoundedCache
from headrace.support.errors import DataError
from headrace.support.tags import tagged

PIECE_BYTES = 8 << 20
PIECES_AHEAD = 4

_FIRST_PIECE_BYTES = 1 << 18  # so that a look at the first element is cheap
_GROWTH, _MOST_GROWTHS = 4, 8
_LEAST_READ = 1 << 14
_SPANS_KEPT = 64
_BYTES_KEPT = 2 * PIECE_BYTES
_HEADER_BYTES_KEPT = 128 << 20
_GAP_WORTH_READING = 1 << 14


@tagged("formats.storage.remote.RemoteRef")
class RemoteRef(FileRef):
    __slots__ = ("_stamp", "key", "store")

    remote = True

    def __init__(self, store: RemoteStore, key: str, stamp: Stamp | None = None) -> None:
        self.store = store
        self.key = key
        """The path within the file system."""
        self.path = without_secrets(store.url_of(key))
        self._stamp = stamp

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteRef, (self.store, self.key, self._stamp)

    def __eq__(self, other: object) -> bool:
        return type(other) is RemoteRef and (other.key, other.store) == (self.key, self.store)

    def __hash__(self) -> int:
        return hash(self.key)

    def __truediv__(self, name: str) -> RemoteRef:
        return RemoteRef(self.store, self.store.join(self.key, name))

    @property
    def address(self) -> str:
        return self.store.url_of(self.key)

    def find(self) -> Stamp | None:
        self._stamp = self._stamp or self.store.stamp(self.key)
        return self._stamp

    def entries(self) -> dict[str, bool]:
        return self.store.entries(self.key)

    def open(self, stamp: Stamp | None = None) -> RemoteFile:
        return RemoteFile(self, stamp or self.stamp())


class FileSpan(NamedTuple):
    ref: FileRef
    stamp: Stamp
    start: int
    stop: int


class _Request(NamedTuple):
    start: int
    stop: int
    coming: Future[bytes]

    def wait(self) -> _Fetched:
        return _Fetched(self.start, self.stop, self.coming.result())


class _Fetched(NamedTuple):
    start: int
    stop: int
    data: bytes


_headers: BoundedCache[list[_Fetched]] = BoundedCache(
    _HEADER_BYTES_KEPT, lambda spans: ENTRY_BYTES + sum(len(span.data) for span in spans)
)


class RemoteFile(FileHandle):
    """Each fetch checks the version, so there is nothing left for `check_unchanged`.

    Outside a span promised by `read_ahead`, small reads are rounded up, and by more the longer they
    follow each other. Parsers that hop about a header then cost few requests.
    """

    ref: RemoteRef

    def __init__(self, ref: RemoteRef, stamp: Stamp) -> None:
        self.ref = ref
        self.path = ref.path
        self.stamp = stamp
        self._lock = threading.Lock()
        self._kept: deque[_Fetched] = deque(maxlen=_SPANS_KEPT)
        self._coming: deque[_Request] = deque()
        self._unasked = range(0)
        """What is left of the promised span, after the pieces that are coming."""
        self._pieces = 0
        self._run = 0
        """How many bytes have been fetched in a row without a promise."""

    def close(self) -> None:
        self.read_ahead(0, 0)
        self._kept.clear()

    def changed(self) -> DataError:
        return changed(self.path, self.stamp, None)

    def read_ahead(self, start: int = 0, stop: int | None = None) -> None:
        stop = self.stamp.size if stop is None else min(stop, self.stamp.size)
        with self._lock:
            while self._coming:
                self._coming.pop().coming.cancel()
            while span := self._kept_at(start):
                start = span.stop
            self._unasked, self._pieces = range(start, stop), 0

    def read(self, offset: int, count: int) -> bytes:
        stop, parts = min(offset + count, self.stamp.size), []
        while offset < stop:
            span = self._span_at(offset, stop)
            parts.append(span.data[offset - span.start : stop - span.start])
            offset = span.stop
        return b"".join(parts)

    def read_some(self, offset: int, count: int) -> bytes:
        span = self._span_at(offset, min(offset + count, self.stamp.size))
        return span.data[offset - span.start : offset + count - span.start]

    def read_ranges(self, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
        ranges = list(ranges)
        spans = [FileSpan(self.ref, self.stamp, offset, offset + count) for offset, count in ranges]
        with holding(spans):
            return [self.read(offset, count) for offset, count in ranges]

    @contextlib.contextmanager
    def parsing_header(self) -> Iterator[None]:
        """What is fetched in this block is remembered for the next handle that does the same."""
        self._kept.extend(_headers.find((self.ref, self.stamp)) or ())
        yield
        _headers.put((self.ref, self.stamp), list(self._kept))

    def fetch(self, start: int, stop: int) -> bytes:
        """Exactly these bytes, which lie within the file, from the server or the local cache."""
        return self.ref.store.fetch(self.ref.key, self.stamp, start, stop) if start < stop else b""

    def start_fetching(self, start: int, stop: int) -> _Request:
        return _Request(start, stop, in_background(self.fetch, start, stop))

    def _kept_at(self, offset: int) -> _Fetched | None:
        return next((span for span in self._kept if span.start <= offset < span.stop), None)

    def _span_at(self, offset: int, stop: int) -> _Fetched:
        if held := _held.find(self.ref, self.stamp, offset):
            with contextlib.suppress(CancelledError):  # its holder has just let go
                return held.wait()
        with self._lock:
            if span := self._kept_at(offset):
                return span
            piece = self._piece_at(offset)
            if piece is None:
                stop = self._rounded_up(offset, stop)
        span = piece.wait() if piece else _Fetched(offset, stop, self.fetch(offset, stop))
        with self._lock:
            self._kept.appendleft(span)
            while len(self._kept) > 1 and sum(len(s.data) for s in self._kept) > _BYTES_KEPT:
                self._kept.pop()
        return span

    def _rounded_up(self, offset: int, stop: int) -> int:
        last = self._kept[0] if self._kept else None
        follows = last is not None and 0 <= offset - last.stop <= _GAP_WORTH_READING
        self._run = self._run + len(last.data) if last and follows else 0
        least = max(_LEAST_READ, min(self._run // 2, PIECE_BYTES))
        stop = min(max(stop, offset + least), self.stamp.size)
        # Arrow asks for a long footer's end, and then for all of it.
        known = (span.start for span in self._kept if offset < span.start < stop <= span.stop)
        return min(known, default=stop)

    def _piece_at(self, offset: int) -> _Request | None:
        coming = self._coming
        if not (coming[0].start if coming else self._unasked.start) <= offset < self._unasked.stop:
            return None
        while coming and coming[0].stop <= offset:
            coming.popleft().coming.cancel()
        if not coming:
            self._unasked = range(offset, self._unasked.stop)
        while self._unasked and len(coming) <= min(self._pieces + 1, PIECES_AHEAD):
            grown = _FIRST_PIECE_BYTES * _GROWTH ** min(self._pieces, _MOST_GROWTHS)
            size = min(grown, PIECE_BYTES)
            part, self._unasked = self._unasked[:size], self._unasked[size:]
            coming.append(self.start_fetching(part.start, part.stop))
        self._pieces += 1
        return coming.popleft()


@contextlib.contextmanager
def holding(spans: Iterable[FileSpan]) -> Iterator[None]:
    """Starts to fetch the remote ones in large pieces, from which any handle reads meanwhile."""
    by_file: dict[tuple[FileRef, Stamp], list[tuple[int, int]]] = {}
    for ref, stamp, start, stop in spans:
        if ref.remote and start < min(stop, stamp.size):
            by_file.setdefault((ref, stamp), []).append((start, min(stop, stamp.size)))
    mine = []
    try:
        for (ref, stamp), ranges in by_file.items():
            assert isinstance(ref, RemoteRef)
            file = ref.open(stamp)
            pieces = [file.start_fetching(*each) for each in _in_pieces(ranges)]
            _held.add((ref, stamp), pieces)
            mine.append(((ref, stamp), pieces))
        yield
    finally:
        for version, pieces in mine:
            _held.remove(version, pieces)


def _in_pieces(ranges: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    joined: list[list[int]] = []
    for start, stop in sorted(ranges):
        if joined and start <= joined[-1][1] + _GAP_WORTH_READING:
            joined[-1][1] = max(joined[-1][1], stop)
        else:
            joined.append([start, stop])
    for start, stop in joined:
        yield from ((at, min(at + PIECE_BYTES, stop)) for at in range(start, stop, PIECE_BYTES))


class _HeldPieces:
    """For each version of a file, the pieces of each `holding` in this process."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._files: dict[tuple[FileRef, Stamp], list[list[_Request]]] = {}
        self._lock = threading.RLock()  # a collected generator may let go at any time

    def add(self, version: tuple[FileRef, Stamp], pieces: list[_Request]) -> None:
        with self._lock:
            self._files[version] = [*self._files.get(version, ()), pieces]

    def remove(self, version: tuple[FileRef, Stamp], pieces: list[_Request]) -> None:
        for _, _, fetch in pieces:
            fetch.cancel()
        with self._lock:
            if others := [each for each in self._files.get(version, ()) if each is not pieces]:
                self._files[version] = others
            else:
                self._files.pop(version, None)

    def find(self, ref: FileRef, stamp: Stamp, offset: int) -> _Request | None:
        for pieces in self._files.get((ref, stamp), ()):
            piece = pieces[bisect.bisect_right(pieces, offset, key=attrgetter("start")) - 1]
            if piece.start <= offset < piece.stop:
                return piece
        return None


_held = _HeldPieces()
os.register_at_fork(after_in_child=_held.clear)
