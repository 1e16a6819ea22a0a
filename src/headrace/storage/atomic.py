"""Writes local files so that readers see all of a file or none of it.

The bytes go into a draft, which is synced to the disk and then renamed to the file's own name. So
a crash or an error leaves the old file as it was, and of two writers that race, the later wins.

    write_atomically(path, data)                 # one small file

    with writing_together() as create:           # many, which appear only once all are complete
        with create(path) as file: ...

A writer that is killed leaves its draft behind. An open draft is locked, which lets
`remove_abandoned` tell such a leftover from the work of a living writer.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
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


def write_atomically(target: Path, data: bytes) -> None:
    with writing_together() as create, create(target) as file:
        file.write(data)


@contextlib.contextmanager
def writing_together() -> Iterator[Callable[[Path], contextlib.AbstractContextManager[BinaryIO]]]:
    """Gives a function that opens each file. All are published if the block ends with no error."""
    drafts: list[Draft] = []
    with contextlib.ExitStack() as closing:

        @contextlib.contextmanager
        def create(target: Path) -> Iterator[BinaryIO]:
            draft = closing.enter_context(contextlib.closing(Draft(target)))
            yield draft.file
            draft.sync()
            draft.file.close()  # a dataset may have more files than a process can keep open
            drafts.append(draft)

        yield create
        for draft in drafts:
            draft.publish()


def remove_abandoned(drafts: Iterable[Path]) -> None:
    """Removes those that nobody has locked. Do not pass it the drafts of `writing_together`."""
    for path in drafts:
        with contextlib.suppress(OSError), path.open("r+b") as file:
            status = path.stat()
            # One that is new and empty is about to be locked.
            if status.st_size or time.time() - status.st_mtime > _ABANDONED_SECONDS:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
