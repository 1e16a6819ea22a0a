"""Writes local files so that readers see all of a file or none of it.

The bytes go into a draft, which is synced to the disk and then renamed to the file's own name. So
a crash or an error leaves the old file as it was, and of two writers that race, the later wins.

A writer that is killed leaves its draft behind. An open draft is locked, which lets
`remove_abandoned` tell such a leftover from the work of a living writer.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from headrace.support.wording import printable

_BUFFER_BYTES = 1 << 20
_ABANDONED_SECONDS = 3600


class Draft:
    """A new file that `publish` will rename to `target`. Closing it before that removes it.

    Its `path` has to be on the file system of `target`. The default is a hidden name beside that.
    """

    def __init__(self, target: Path, path: Path | None = None) -> None:
        self.target = target
        self._path = path or target.with_name(f".{os.urandom(8).hex()}.unfinished")
        try:
            self.file: BinaryIO = self._path.open("x+b", _BUFFER_BYTES)
        except OSError as error:
            error.filename = str(target)  # the name that the user knows
            raise
        _set_lock(self.file, fcntl.LOCK_EX)

    def sync(self) -> None:
        """Without this, a crash could leave an empty file under the final name."""
        self.file.flush()
        os.fsync(self.file.fileno())

    def publish(self) -> None:
        self._path.replace(self.target)

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        if not self.file.closed:
            _set_lock(self.file, fcntl.LOCK_UN)  # a copy of the descriptor would keep the lock
        with contextlib.suppress(OSError):  # on a full disk, it fails to write what it has left
            self.file.close()


def _set_lock(file: BinaryIO, operation: int) -> None:
    with contextlib.suppress(OSError):  # some network file systems have no locks
        fcntl.flock(file, operation)


@contextlib.contextmanager
def only_writer(target: Path) -> Iterator[None]:
    """Waits until no other process is within this for `target`. One that dies gives up its turn.

    It only saves work: where the file system has no locks, all go on at once.
    """
    path = target.with_name(f"{target.name}.lock")
    while True:
        with path.open("ab") as file:
            with contextlib.suppress(OSError):
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    name = printable(str(target))
                    print(f"Waiting for another process, which writes {name}.", file=sys.stderr)
                    fcntl.flock(file, fcntl.LOCK_EX)
            if os.fstat(file.fileno()).st_nlink:  # or else the last holder has removed this one
                try:
                    yield
                    return
                finally:
                    path.unlink(missing_ok=True)
                    _set_lock(file, fcntl.LOCK_UN)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """For a brief change that no other process may come between. It leaves no file behind."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # as in `_set_lock`
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def write_atomically(target: Path, data: bytes) -> None:
    with contextlib.closing(Draft(target)) as draft:
        draft.file.write(data)
        draft.sync()
        draft.publish()


def remove_abandoned(drafts: Iterable[Path]) -> None:
    """Removes those that nobody has locked."""
    for path in drafts:
        with contextlib.suppress(OSError), path.open("r+b") as file:
            status = path.stat()
            # One that is new and empty is about to be locked.
            if status.st_size or time.time() - status.st_mtime > _ABANDONED_SECONDS:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
