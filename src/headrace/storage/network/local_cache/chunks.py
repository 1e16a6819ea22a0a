"""A chunk: the file that holds what has been fetched of one 8 MiB of a remote file.

It starts with a table that has two little-endian 32-bit numbers for each page of 16 KiB: where in
this file the page lies, or zero; and its CRC-32C, xored with the CRC-32 of the chunk's name and
with the page's number. The pages follow in the order in which they came.

Pages are only ever appended, and each read checks those that it uses. So readers need no lock and
writers no sync: what a kill, a crash or a bad disk has left reads as pages that are missing.
"""

import contextlib
import os
import re
import zlib
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import TypeAlias

import numpy as np

from headrace.support import _native

PAGE_BYTES = 1 << 14
"""It is that of `page_checksums`."""

CHUNK_BYTES = 1 << 23
CHUNK_NAME = re.compile(r"[0-9a-f]{32}-[0-9]+\.chunk")

_ENTRY_BYTES = 8

Pages: TypeAlias = dict[int, memoryview]
"""By their numbers within a chunk."""


class Chunk:
    def __init__(self, folder: Path, name: str, number: int, file_size: int) -> None:
        self.path = folder / f"{name}-{number}.chunk"
        self.start = number * CHUNK_BYTES
        self._size = min(CHUNK_BYTES, file_size - self.start)
        self._salt = zlib.crc32(self.path.name.encode())
        self.table_bytes = -(-self._size // PAGE_BYTES) * _ENTRY_BYTES

    def pages_between(self, start: int, stop: int) -> range:
        """The pages that have any of these bytes of the remote file."""
        start, stop = max(start - self.start, 0), min(stop - self.start, self._size)
        return range(start // PAGE_BYTES, -(-stop // PAGE_BYTES))

    def read(self, wanted: range) -> Pages:
        """Those that are there and sound. Finding any counts as a use of the chunk."""
        found: Pages = {}
        with contextlib.suppress(OSError), self._opened(os.O_RDONLY) as file:
            size = len(wanted) * _ENTRY_BYTES
            table = os.pread(file, size, wanted.start * _ENTRY_BYTES).ljust(size, b"\0")
            places, checks = np.frombuffer(table, "<u4").reshape(-1, 2).T.tolist()
            for first, stop in _runs(places):
                pages = wanted[first:stop]
                size = min(pages.stop * PAGE_BYTES, self._size) - pages.start * PAGE_BYTES
                data = memoryview(os.pread(file, size, places[first]))
                for i, check in enumerate(self._checks(pages.start, data)):
                    if check == checks[first + i]:
                        found[pages[i]] = data[i * PAGE_BYTES : (i + 1) * PAGE_BYTES]
            if found:
                os.utime(file)
        return found

    def append(self, first: int, data: memoryview) -> tuple[int, int]:
        """Adds whole pages from `first` on, and gives the file's size before and after."""
        checks = self._checks(first, data)
        with self._opened(os.O_WRONLY | os.O_CREAT) as file:
            before = os.fstat(file).st_size
            place = max(before, self.table_bytes)
            table = np.array([range(place, place + len(data), PAGE_BYTES), checks], "<u4")
            try:
                _write_all(file, data, place)
                _write_all(file, memoryview(table.T.tobytes()), first * _ENTRY_BYTES)
            except OSError:
                os.ftruncate(file, before)  # The disk may be full.
                raise
        return before, place + len(data)

    def _checks(self, first: int, data: memoryview) -> list[int]:
        sums = np.frombuffer(_native.page_checksums(np.frombuffer(data, np.uint8)), "<u4")
        return [each ^ self._salt ^ page for page, each in enumerate(sums.tolist(), first)]

    @contextlib.contextmanager
    def _opened(self, flags: int) -> Iterator[int]:
        file = os.open(self.path, flags | os.O_NOFOLLOW, 0o666)
        try:
            yield file
        finally:
            os.close(file)


def _runs(places: list[int]) -> Iterator[tuple[int, int]]:
    """The bounds of the entries whose pages lie end to end, and so take one read."""
    cuts = [i for i in range(1, len(places)) if places[i] != places[i - 1] + PAGE_BYTES]
    return ((first, stop) for first, stop in pairwise([0, *cuts, len(places)]) if places[first])


def _write_all(file: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(file, data, offset)
        data, offset = data[count:], offset + count
