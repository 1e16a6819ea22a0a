"""Files behind a URL, read in ranges that are fetched ahead of need."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

from headrace.core.errors import DataError
from headrace.formats.storage.refs import FileRef, Handle, Stamp, changed
from headrace.formats.storage.stores import Store, in_background, without_secrets

PIECE_BYTES = 8 << 20
PIECES_AHEAD = 4

_FIRST_PIECE_BYTES = 1 << 18  # so that a look at the first element is cheap
_LEAST_READ = 1 << 14
_SPANS_KEPT = 64
_BYTES_KEPT = 2 * PIECE_BYTES
_GAP_WORTH_READING = 1 << 14


class RemoteRef(FileRef):
    __slots__ = ("_stamp", "key", "store")

    remote = True

    def __init__(self, store: Store, key: str, stamp: Stamp | None = None) -> None:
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


class _Span(NamedTuple):
    start: int
    stop: int
    data: bytes


class RemoteFile(Handle):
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
        self._kept: deque[_Span] = deque(maxlen=_SPANS_KEPT)
        self._coming: deque[tuple[int, int, Future[bytes]]] = deque()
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
                self._coming.pop()[2].cancel()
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

    def read_ranges(self, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
        size = self.stamp.size
        wanted = [(min(offset, size), min(offset + count, size)) for offset, count in ranges]
        groups: list[list[int]] = []
        group_of = {}
        for start, stop in sorted(wanted):
            if not groups or (
                start > groups[-1][1] + _GAP_WORTH_READING or stop - groups[-1][0] > PIECE_BYTES
            ):
                groups.append([start, stop])
            groups[-1][1] = max(groups[-1][1], stop)
            group_of[start, stop] = len(groups) - 1
        fetches = [in_background(self.fetch, *group) for group in groups]
        try:
            spans = [_Span(*g, f.result()) for g, f in zip(groups, fetches, strict=True)]  # type: ignore[call-arg,arg-type]
        finally:
            for fetch in fetches:
                fetch.cancel()
        found = ((spans[group_of[each]], *each) for each in wanted)
        return [span.data[start - span.start : stop - span.start] for span, start, stop in found]

    def fetch(self, start: int, stop: int) -> bytes:
        """Exactly these bytes, which lie within the file, from the server."""
        return self.ref.store.fetch(self.ref.key, self.stamp, start, stop) if start < stop else b""

    def _kept_at(self, offset: int) -> _Span | None:
        return next((span for span in self._kept if span.start <= offset < span.stop), None)

    def _span_at(self, offset: int, stop: int) -> _Span:
        with self._lock:
            if span := self._kept_at(offset):
                return span
            piece = self._piece_at(offset)
            if piece is None:
                stop = self._rounded_up(offset, stop)
        if piece is None:
            span = _Span(offset, stop, self.fetch(offset, stop))
        else:
            span = _Span(piece[0], piece[1], piece[2].result())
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
        return min(max(stop, offset + least), self.stamp.size)

    def _piece_at(self, offset: int) -> tuple[int, int, Future[bytes]] | None:
        coming = self._coming
        if not (coming[0][0] if coming else self._unasked.start) <= offset < self._unasked.stop:
            return None
        while coming and coming[0][1] <= offset:
            coming.popleft()[2].cancel()
        if not coming:
            self._unasked = range(offset, self._unasked.stop)
        while self._unasked and len(coming) <= min(self._pieces, PIECES_AHEAD):
            size = min(_FIRST_PIECE_BYTES << 2 * min(self._pieces, 8), PIECE_BYTES)
            part, self._unasked = self._unasked[:size], self._unasked[size:]
            coming.append((part.start, part.stop, in_background(self.fetch, part.start, part.stop)))
        self._pieces += 1
        return coming.popleft()
