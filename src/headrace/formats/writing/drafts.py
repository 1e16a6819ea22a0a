"""The hidden folder that holds a dataset while it is written, and the journal in it."""

import contextlib
import dataclasses
import json
import os
import shutil
from pathlib import Path
from typing import Any, BinaryIO

from headrace.storage.atomic import write_atomically
from headrace.support.arguments import type_name

_BUFFER_BYTES = 1 << 20


@dataclasses.dataclass
class Journal:
    """It is plain JSON. `made_from` covers Headrace's version, so only that release reads it."""

    made_from: str | None
    """The fingerprint of the data and the options, or None for data that can be read only once."""

    closed: list[int] = dataclasses.field(default_factory=list)
    """The number of pieces in each full segment."""

    first_piece: int = 0
    """Its checksum."""

    open_count: int = 0
    open_bytes: int = 0
    loader_state: dict[str, Any] | None = None
    is_read: bool = False
    """Whether the data has come to its end."""

    is_finished: bool = False
    """Whether all files are complete, and only have to be moved."""

    notes: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What the format has to remember, such as the columns of the first element."""


class DraftFolder:
    """It takes up what an earlier run left of the same data, and removes anything else."""

    def __init__(self, path: Path, made_from: str | None) -> None:
        self.path = path
        self.out = path / "out"
        """Here the format puts the files that are to be published."""

        self._file: BinaryIO | None = None
        self.journal = self._saved(made_from) or Journal(made_from)
        self.count = sum(self.journal.closed) + self.journal.open_count
        if not self.count:
            self.remove()
            self.out.mkdir(parents=True)

    def _saved(self, made_from: str | None) -> Journal | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            journal = Journal(**json.loads((self.path / "journal.json").read_bytes()))
            segment = self.segment(len(journal.closed))
            is_whole = not journal.open_bytes or segment.stat().st_size >= journal.open_bytes
            if made_from is not None and journal.made_from == made_from and is_whole:
                return journal
        return None

    def segment(self, number: int) -> Path:
        return self.path / f"segment-{number}"

    def append(self, piece: bytes) -> None:
        journal = self.journal
        if self._file is None:
            self._file = self.segment(len(journal.closed)).open("ab", _BUFFER_BYTES)
            self._file.truncate(journal.open_bytes)  # A killed run wrote beyond its journal.
        self._file.write(piece)
        journal.open_count += 1
        journal.open_bytes += len(piece)
        self.count += 1

    def close_segment(self) -> None:
        journal = self.journal
        self._sync_segment()
        self.close()
        with self.segment(len(journal.closed)).open("ab") as file:
            file.truncate(journal.open_bytes)  # as in `append`, which may not have been called
        journal.closed.append(journal.open_count)
        journal.open_count = journal.open_bytes = 0

    def save(self) -> None:
        self._sync_segment()
        write_atomically(self.path / "journal.json", json.dumps(vars(self.journal)).encode())

    def _sync_segment(self) -> None:
        if self._file is not None:
            self._file.flush()
            os.fsync(self._file.fileno())

    def close(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):  # On a full disk, it fails to write what is left.
                self._file.close()
            self._file = None

    def remove(self) -> None:
        self.close()
        (self.path / "journal.json").unlink(missing_ok=True)  # first, in case this is cut short
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.path)

    def move_to(self, folder: Path, last: str = "") -> None:
        """Publishes `out`. In a folder that exists, the entry that marks a dataset comes `last`."""
        if not self.out.exists():  # An earlier run was killed just after this.
            return
        if not folder.exists():
            self.out.rename(folder)
            return
        for entry in sorted(self.out.iterdir(), key=lambda entry: entry.name == last):
            entry.replace(folder / entry.name)


def local_path(given: object, writer: str, what: str) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"{writer} expected the path of {what}, but got {type_name(given)}.")
    if not os.fspath(given):
        raise ValueError(f"{writer} expected the path of {what}, but got an empty one.")
    if "://" in os.fspath(given):
        raise ValueError(f"{writer} writes local files. Give a path, then upload the files.")
    return Path(given).expanduser().absolute()


def draft_for(folder: Path, part: str = "dataset") -> Path:
    """It is within a folder that exists, which may be a mount point, and else beside it."""
    beside = folder.with_name(f".{folder.name}.{part}.unfinished") if folder.name else None
    if beside and (beside.exists() or not folder.exists()):
        return beside
    return folder / f".{part}.unfinished"


def visible_entries(folder: Path, writer: str) -> list[str]:
    """Hidden ones, such as a draft or `.git`, leave a folder free to be written to."""
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(
            f"{writer} expected a folder, but {folder} is a file. Choose another."
        )
    entries = folder.iterdir() if folder.exists() else ()
    return sorted(each.name for each in entries if not each.name.startswith((".", "lost+found")))


def sync(path: Path) -> None:
    """For a file that a library has written. Without this, a crash could leave it empty."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
