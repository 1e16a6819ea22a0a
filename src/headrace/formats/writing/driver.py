"""Takes a dataset through a `Writer`, from wherever an earlier run stopped."""

from __future__ import annotations

import collections
import contextlib
import errno
import functools
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple

from headrace.api.dataset import Dataset
from headrace.api.passes import pass_over
from headrace.cache.fingerprints import fingerprint
from headrace.formats.writing.drafts import DraftFolder
from headrace.storage.atomic import only_writer
from headrace.support.errors import DataError
from headrace.support.progress import Progress
from headrace.support.wording import counted, printable

SAVE_SECONDS = 1.0
"""How often the journal is saved."""

WORTH_KEEPING_SECONDS = 10.0
"""After an error, a draft that took less time than this is removed."""

# The pieces that wait for a slower one before them.
_BUFFER = "128MB"
_PIECES_PER_THREAD = 2
_OUT_OF_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class Unwritable(DataError):
    """The format cannot hold the data as it is, so to run the same again would be of no use."""


class Writer:
    """A format's part of the work. `pack`, `finish` and `publish` may run again after a kill."""

    name: str
    unit: str
    target: Path
    draft_path: Path

    options: tuple[Any, ...]
    """All that shapes the output, other than the data."""

    encode: Callable[[Any], tuple[Any, bytes]]
    """It gives what `admit` has to know, and the piece. It runs on the workers."""

    def check_target(self) -> None:
        """Raises if something is in the way."""

    def admit(self, about: Any, draft: DraftFolder) -> None:
        """Raises unless the element is like those before it."""

    def is_full(self, draft: DraftFolder) -> bool:
        """Whether the open segment should be closed. It is asked after each piece."""
        raise NotImplementedError

    def pack(self, draft: DraftFolder, number: int) -> None:
        """Turns a closed segment into files of the format, and removes it only then."""

    def finish(self, draft: DraftFolder) -> None:
        raise NotImplementedError

    def publish(self, draft: DraftFolder) -> None:
        raise NotImplementedError


class Workers(NamedTuple):
    number: int
    mode: Literal["process", "thread"] = "process"


def length_of(data: Iterable[Any], writer: str) -> int | None:
    """None if only reading can tell. Data with no end is refused."""
    if isinstance(data, Dataset) and data._node.output.endless:
        raise ValueError(f"{writer} expected data with an end. Add take(n) after repeat().")
    with contextlib.suppress(TypeError):
        return len(data) if isinstance(data, Sized) else None
    return None


def write(data: Iterable[Any], writer: Writer, workers: Workers, total: int | None) -> None:
    """Only a `Dataset` can go on after a kill, since nothing tells what another iterable gives."""
    made_from = None
    if isinstance(data, Dataset):
        version = metadata.version("headrace")
        made_from = "".join(fingerprint((data._node, writer.name, writer.options, version))[:2])
    if not writer.draft_path.exists():  # as below, but before any folder is made
        writer.check_target()
    writer.draft_path.parent.mkdir(parents=True, exist_ok=True)
    with only_writer(writer.draft_path):
        was_left = writer.draft_path.exists()
        draft = DraftFolder(writer.draft_path, made_from)
        if draft.count and _has_changed(data, writer, draft.journal.first_piece):
            draft.remove()
            draft = DraftFolder(writer.draft_path, made_from)
        target, done = printable(str(writer.target)), counted(draft.count, writer.unit)
        if was_left:
            anew = f"Starting {target} anew, as what was left does not fit."
            print(f"Going on with {target} after {done}." if draft.count else anew, file=sys.stderr)
        _Run(writer, draft).write(data, workers, total)


def _has_changed(data: Iterable[Any], writer: Writer, first_piece: int) -> bool:
    """A fingerprint misses what a function reads for itself, such as a file of calibrations.

    So the first element is made again. If it differs each time, the data is random by nature, as
    rollouts are, and what has been written is as good as any.
    """

    def checksum() -> int | None:
        encode = functools.partial(_encoded, writer.encode)
        first = data.take(1) if isinstance(data, Dataset) else ()
        with _results(first, encode, Workers(0), None) as (results, _):
            pieces = [result[1] for result in results if type(result) is not _Refusal]
        return zlib.crc32(pieces[0]) if pieces else None

    return (now := checksum()) != first_piece and now == checksum()


class _Run:
    def __init__(self, writer: Writer, draft: DraftFolder) -> None:
        self._writer = writer
        self._draft = draft
        self._saved_count = draft.count
        self._keep_from = time.monotonic() + (0 if draft.count else WORTH_KEEPING_SECONDS)

    def write(self, data: Iterable[Any], workers: Workers, total: int | None) -> None:
        writer, draft, journal = self._writer, self._draft, self._draft.journal
        try:
            if not journal.is_finished:
                writer.check_target()
                with Progress(f"Writing {printable(writer.target.name)}", total) as progress:
                    self._pack_last()
                    if not journal.is_read:
                        self._read(data, workers, progress, total)
                    self._on_disk(writer.finish, draft)
                writer.check_target()  # Hours may have passed.
                journal.is_finished = True
                self._save()
            writer.publish(draft)
        except BaseException as error:
            self._clean_up_after(error)
            raise
        draft.remove()

    def _read(
        self, data: Iterable[Any], workers: Workers, progress: Progress, total: int | None
    ) -> None:
        writer, draft, journal = self._writer, self._draft, self._draft.journal
        encode = functools.partial(_encoded, writer.encode)
        of_total = "" if total is None else f" of {total:,}"
        next_save = time.monotonic() + SAVE_SECONDS
        with _results(data, encode, workers, journal.loader_state) as (results, state):
            for result in results:
                self._append(result)
                is_full = writer.is_full(draft)
                if is_full or time.monotonic() > next_save:
                    journal.loader_state = state()
                    self._save_or_close(is_full)
                    next_save = time.monotonic() + SAVE_SECONDS
                if progress.visible:
                    progress.show(draft.count, f"{draft.count:,}{of_total} {writer.unit}s")
        journal.is_read = True
        self._save_or_close(journal.open_count > 0)

    def _append(self, result: Any) -> None:
        writer, draft = self._writer, self._draft
        try:
            if type(result) is _Refusal:
                raise result.kind(result.reason)
            about, piece = result
            writer.admit(about, draft)
            if not draft.count:
                draft.journal.first_piece = zlib.crc32(piece)
            draft.append(piece)
        except DataError as error:
            which = f"{writer.unit.capitalize()} {draft.count}"
            raise type(error)(f"{which} cannot be written: {error}") from None
        except OSError as error:
            raise self._explained(error, draft.count) from None

    def _save_or_close(self, closes: bool) -> None:
        """Packing removes the segment, so the journal has to know first that it is closed."""
        if closes:
            self._on_disk(self._draft.close_segment)
        self._save()
        if closes:
            self._pack_last()

    def _pack_last(self) -> None:
        last = len(self._draft.journal.closed) - 1
        if self._draft.segment(last).exists():
            self._on_disk(self._writer.pack, self._draft, last)

    def _save(self) -> None:
        if self._draft.journal.made_from is not None:
            self._on_disk(self._draft.save)
            self._saved_count = self._draft.count

    def _on_disk(self, step: Callable[..., None], *arguments: Any) -> None:
        try:
            step(*arguments)
        except OSError as error:
            raise self._explained(error, max(0, self._draft.count - 1)) from None

    def _explained(self, error: OSError, number: int) -> OSError:
        if error.errno not in _OUT_OF_ROOM:
            return error
        return OSError(
            error.errno,
            f"{os.strerror(error.errno)} while {self._writer.unit} {number} was written to "
            f"{self._writer.target}. Make room, or choose another folder.",
        )

    def _clean_up_after(self, error: BaseException) -> None:
        draft = self._draft
        is_worth_it = time.monotonic() >= self._keep_from or draft.journal.is_finished
        if isinstance(error, Unwritable) or not (self._saved_count and is_worth_it):
            draft.remove()
            return
        draft.close()
        error.add_note(
            f"{draft.path} holds the first {counted(self._saved_count, self._writer.unit)}. Run "
            "the same again to go on from there, or delete that folder."
        )


class _Refusal(NamedTuple):
    kind: type[DataError]
    reason: str


def _encoded(encode: Callable[[Any], Any], element: Any) -> Any:
    """A worker does not know the element's number, so the caller is left to raise the error."""
    try:
        return encode(element)
    except DataError as error:
        return _Refusal(Unwritable if isinstance(error, Unwritable) else DataError, str(error))


@contextlib.contextmanager
def _results(
    data: Iterable[Any], encode: Callable[[Any], Any], workers: Workers, saved: Any
) -> Iterator[tuple[Iterable[Any], Callable[[], Any]]]:
    """The encoded elements, and a function that gives the position after the last one taken."""
    if isinstance(data, Dataset):
        ahead: Any = {"mode": workers.mode, "memory": _BUFFER} if workers.number else {}
        with pass_over(data.map(encode), workers=workers.number, **ahead) as loader:
            if saved is not None:
                loader.load_state_dict(saved)
            yield loader, loader.state_dict
    elif workers.number:
        pool = ThreadPoolExecutor(workers.number)
        try:
            yield _in_order(pool, encode, data, workers.number * _PIECES_PER_THREAD), lambda: None
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    else:
        yield map(encode, data), lambda: None


def _in_order(
    pool: ThreadPoolExecutor, encode: Callable[[Any], Any], data: Iterable[Any], ahead: int
) -> Iterator[Any]:
    """An iterator cannot go to a loader, and may need the caller's thread, as a renderer does."""
    waiting: collections.deque[Future[Any]] = collections.deque()
    for element in data:
        waiting.append(pool.submit(encode, element))
        while waiting and (len(waiting) > ahead or waiting[0].done()):
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()
