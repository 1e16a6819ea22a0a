"""Serves a range of a remote file from the local disk, and fetches and keeps what that lacks."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from headrace.storage.network.local_cache.chunks import CHUNK_BYTES, PAGE_BYTES, Chunk
from headrace.storage.network.local_cache.space import in_blocks, turn_to_write
from headrace.support.arguments import byte_count, type_name

FOLDER = "headrace-remote-v1"
"""All that the cache writes is in this folder within the user's."""

_GAP_WORTH_FETCHING = 64
"""To fetch so many pages again takes about as long as one more request."""

_warned: set[tuple[Path, str]] = set()


class LocalCache(NamedTuple):
    """It holds no state, so it can travel to any process. Each machine has its own folder."""

    folder: Path
    bound: int

    @classmethod
    def checked(cls, place: object, size: object) -> LocalCache | None:
        """From a reader's `local_cache` and `local_cache_size`. It creates nothing yet."""
        bound = byte_count(size, "local_cache_size")
        if place is None:
            return None
        if not isinstance(place, str | os.PathLike):
            raise TypeError(
                'Expected the path of a folder as local_cache, such as "/scratch/cache", but got '
                f"{type_name(place)}."
            )
        text = os.fsdecode(place)
        if not text or "://" in text:
            raise ValueError(
                "Expected the path of a local folder as local_cache, but got "
                f"{'a URL' if text else 'an empty string'}. For no cache, leave it out."
            )
        folder = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (as `resolve` does)
        if os.path.isfile(folder):  # noqa: PTH113 (Path's raises where it may not look)
            raise NotADirectoryError(
                f"Expected a folder as local_cache, but {folder} is a file. Choose another."
            )
        return cls(folder / FOLDER, bound)

    def read(
        self, name: str, size: int, start: int, stop: int, fetch: Callable[[int, int], bytes]
    ) -> bytes:
        """The bytes from `start` to `stop` of the file with this name and size."""
        wanted = range(start // PAGE_BYTES, -(-stop // PAGE_BYTES))
        pages: dict[int, memoryview] = {}
        for chunk in self._chunks(name, size, start, stop):
            found, first = chunk.read(chunk.pages_between(start, stop)), chunk.start // PAGE_BYTES
            pages |= {first + number: page for number, page in found.items()}
        for run in _runs((page for page in wanted if page not in pages), _GAP_WORTH_FETCHING):
            offset = run.start * PAGE_BYTES
            fetched = fetch(offset, min(run.stop * PAGE_BYTES, size))
            data = memoryview(fetched)
            self._keep(name, size, offset, data)
            if (offset, len(data)) == (start, stop - start):
                return fetched
            pages |= {n: data[i * PAGE_BYTES : (i + 1) * PAGE_BYTES] for i, n in enumerate(run)}
        parts = [pages[number] for number in wanted]
        parts[-1] = parts[-1][: stop - wanted[-1] * PAGE_BYTES]
        parts[0] = parts[0][start % PAGE_BYTES :]
        return b"".join(parts)

    def warn_once(self, kind: str, message: str) -> None:
        if (self.folder, kind) not in _warned:
            _warned.add((self.folder, kind))
            warnings.warn(message, stacklevel=1)

    def _chunks(self, name: str, size: int, start: int, stop: int) -> Iterator[Chunk]:
        numbers = range(start // CHUNK_BYTES, -(-stop // CHUNK_BYTES))
        return (Chunk(self.folder, name, number, size) for number in numbers)

    def _keep(self, name: str, size: int, offset: int, data: memoryview) -> None:
        try:
            for chunk in self._chunks(name, size, offset, offset + len(data)):
                pages = chunk.pages_between(offset, offset + len(data))
                self._add(chunk, pages, data[max(0, chunk.start - offset) :])
        except OSError as error:
            self.warn_once(
                "unwritable",
                f"The local cache {self.folder.parent} cannot be written to: "
                f"{error.strerror or error}. What it lacks is fetched each time. Put that right, "
                "or give local_cache another folder.",
            )

    def _add(self, chunk: Chunk, pages: range, data: memoryview) -> None:
        """`data` starts with the first of `pages`."""
        with turn_to_write(self.folder) as ledger:
            present = chunk.read(pages)  # Another process may have been quicker.
            for run in _runs((page for page in pages if page not in present), 0):
                part = data[(run.start - pages.start) * PAGE_BYTES :][: len(run) * PAGE_BYTES]
                most = in_blocks(chunk.table_bytes + len(part))
                if ledger.reserve(most, self.bound):
                    before, after = chunk.append(run.start, part)
                    ledger.book(in_blocks(after) - in_blocks(before) - most)


def _runs(pages: Iterable[int], gap: int) -> list[range]:
    """Ranges that cover these rising numbers, and any gap between them of up to `gap`."""
    runs: list[range] = []
    for page in pages:
        first = runs.pop().start if runs and page - runs[-1].stop <= gap else page
        runs.append(range(first, page + 1))
    return runs
