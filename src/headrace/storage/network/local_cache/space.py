"""Keeps a cache's folder within its bound, whichever processes write to it.

Writers take turns by a lock on the ledger, a file that holds how many bytes the chunks take and a
CRC-32 of that. A writer books its bytes before it writes them, so a kill can only leave the count
too high. Once the count passes the bound, the folder is counted anew, and the chunks that were used
longest ago are removed. Nothing but chunks is ever counted or removed.
"""

import contextlib
import errno
import fcntl
import os
import struct
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from headrace.storage.network.local_cache.chunks import CHUNK_NAME

LEDGER = "ledger"
BLOCK_BYTES = 4096
"""A file counts with whole blocks, as it does for the disk."""

SPARE_BYTES = 1 << 30
"""So much of a disk is left free for others, such as checkpoints; or a twentieth of a small one."""

WAIT_SECONDS = 10.0
"""A process that is stopped in its turn must not hold up the others for longer."""

_POLL_SECONDS = 0.001
_SPARE_ONE_IN = 20
_SHARE_KEPT = 0.95  # Counting the folder is slow, so each time makes room for many writes.
_COUNT = struct.Struct("<q")

_stuck: set[Path] = set()
"""The folders whose lock was waited for in vain. It is not waited for again until it was free."""


def in_blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES


class Ledger:
    """One writer's turn."""

    def __init__(self, folder: Path, file: int) -> None:
        self._folder = folder
        self._file = file
        stored = os.pread(file, _COUNT.size + 4, 0)
        count = stored[: _COUNT.size]
        is_sound = len(count) == _COUNT.size and stored == _with_checksum(count)
        self._used: int = _COUNT.unpack(count)[0] if is_sound else self._evict_down_to(None)

    def reserve(self, size: int, bound: int) -> bool:
        """Makes room for `size` bytes and books them, unless they alone exceed the bound."""
        if size > bound:
            return False
        room = min(bound, self._used + self._free_bytes())
        if self._used + size > room:
            self._used = self._evict_down_to(int(room * _SHARE_KEPT) - size)
            if size > self._free_bytes():
                self.book(0)
                raise OSError(errno.ENOSPC, "Its disk is nearly full")
        self.book(size)
        return True

    def book(self, size: int) -> None:
        self._used += size
        os.pwrite(self._file, _with_checksum(_COUNT.pack(self._used)), 0)

    def _free_bytes(self) -> int:
        disk = os.fstatvfs(self._file)
        if not disk.f_blocks:  # Some network file systems do not say.
            return 1 << 62
        spare = min(SPARE_BYTES, disk.f_blocks * disk.f_frsize // _SPARE_ONE_IN)
        return disk.f_bavail * disk.f_frsize - spare

    def _evict_down_to(self, most: int | None) -> int:
        """Gives the bytes that are left."""
        chunks = sorted(_chunks_in(self._folder))
        used = sum(size for _, size, _ in chunks)
        for _, size, name in chunks:
            if most is None or used <= most:
                break
            (self._folder / name).unlink(missing_ok=True)
            used -= size
        return used


@contextlib.contextmanager
def turn_to_write(folder: Path) -> Iterator[Ledger]:
    folder.mkdir(parents=True, exist_ok=True)
    file = os.open(folder / LEDGER, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        _lock(folder, file)
        yield Ledger(folder, file)
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)  # A fork's copy of the descriptor would keep the lock.
        os.close(file)


def _lock(folder: Path, file: int) -> None:
    deadline = time.monotonic() + (0 if folder in _stuck else WAIT_SECONDS)
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                continue
            _stuck.add(folder)
            raise OSError(errno.EBUSY, "Another process keeps it locked") from None
        except OSError:
            pass  # Some network file systems have no locks. Races there lose only pages or counts.
        _stuck.discard(folder)
        return


def _with_checksum(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(4, "little")


def _chunks_in(folder: Path) -> Iterator[tuple[int, int, str]]:
    """When each was last used, what it takes, and its name."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if CHUNK_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat()
                    yield status.st_mtime_ns, in_blocks(status.st_size), entry.name
