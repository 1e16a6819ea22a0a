"""Readers of a format that is the user's own."""

from __future__ import annotations

import contextlib
import inspect
import io
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from headrace.api.dataset import Dataset, Indexed
from headrace.data.blocks import Block, Failure, Rows, raising
from headrace.data.keys import Positions, first_key_of
from headrace.formats.pieces import CountedFiles, PieceByPiece, Pieces
from headrace.graph.context.run import BLOCK_SECONDS, Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.live import LiveIterator
from headrace.graph.node import Node
from headrace.graph.prepass import PrePass
from headrace.operators.calls.calling import call_rows
from headrace.operators.calls.iterating import iterator_of
from headrace.operators.sources import Items
from headrace.storage import (
    CacheFolder,
    FileHandle,
    FileRef,
    Paths,
    Stamp,
    StorageOptions,
    Unreachable,
    remote_options,
    resolve,
)
from headrace.storage.refs import Seekable
from headrace.support.arguments import stage_name
from headrace.support.bounded_cache import BoundedCache
from headrace.support.tags import SOURCE, tagged

T = TypeVar("T")

ROWS_PER_PIECE = 1024
"""The order of `shuffle(buffer=)` depends on this, so it is fixed."""

_IN_ORDER_BYTES = 1 << 18
_OPEN_CONTAINERS = 32

_containers: BoundedCache[tuple[OpenFile, Any]] = BoundedCache(_OPEN_CONTAINERS)


def stream_files(
    paths: Paths,
    read: Callable[[BinaryIO], Iterable[T]],
    *,
    storage_options: StorageOptions = None,
    local_cache: CacheFolder = None,
    local_cache_size: int | str = "100GB",
) -> Dataset[T]:
    """The rows that `read(file)` yields for each of some files, which it gets open as bytes.

    Each file goes to one worker. `shuffle(buffer=)` permutes the files too, and a resume reads the
    open ones again from their start. An exception ends its file, and counts as one failed element.

    Args:
        paths: A path, a glob, a brace range, an fsspec URL or a list of them.
        read: It has to give the same rows each time.
        storage_options: For the fsspec file system of URLs.
        local_cache: A folder in which to keep what is fetched from URLs, for all ranks and runs.
        local_cache_size: The most that it holds. What was used longest ago makes room.

    >>> _ = open("part-0.words", "w").write("mill race")
    >>> list(hr.ext.stream_files("part-*.words", lambda file: file.read().split()))
    [b'mill', b'race']
    """
    name = stage_name("stream_files", read)
    refs = resolve(paths, remote_options(storage_options, local_cache, local_cache_size))
    return Dataset(_file_by_file(name, _stamped(refs), read, slice(None)))


def index_files(
    paths: Paths,
    index: Callable[[Any], Iterable[int]],
    read: Callable[[Any, int], T],
    *,
    opener: Callable[[BinaryIO], Any] | None = None,
    storage_options: StorageOptions = None,
    local_cache: CacheFolder = None,
    local_cache_size: int | str = "100GB",
) -> Indexed[T]:
    """The rows of some files, in a format that lets each be read on its own.

    The result has `len` and `[]`, shuffles fully, and resumes without reading anything again.

    Args:
        paths: A path, a glob, a brace range, an fsspec URL or a list of them.
        index: `index(file)` gives a whole number for each row, such as its offset. It runs once
            for each file, on the workers.
        read: `read(file, number)` returns that row. It gets the file at its start.
        opener: For a container that is slow to open, such as `zipfile.ZipFile`. `index` and `read`
            get `opener(file)` in place of the file, and a worker keeps that for later rows.
        storage_options: For the fsspec file system of URLs.
        local_cache: A folder in which to keep what is fetched from URLs, for all ranks and runs.
        local_cache_size: The most that it holds. What was used longest ago makes room.

    >>> _ = open("part-0.words", "w").write("millrace")
    >>> def read(file, offset):
    ...     file.seek(offset)
    ...     return file.read(4)
    >>> words = hr.ext.index_files("part-*.words", lambda file: range(0, file.seek(0, 2), 4), read)
    >>> len(words), words[-1]
    (2, b'race')
    """
    stage_name("index_files", index)
    name = stage_name("index_files", read)
    if inspect.isgeneratorfunction(read):
        raise TypeError(f"{name} expected a function that returns one row, but this one yields.")
    refs = resolve(paths, remote_options(storage_options, local_cache, local_cache_size))
    return Indexed(_IndexedRows(name, _stamped(refs), index, read, opener))


@tagged("ext.readers.File")
class _File(NamedTuple):
    ref: FileRef
    stamp: Stamp

    @contextlib.contextmanager
    def open(self, *, scattered: bool = False) -> Iterator[OpenFile]:
        with self.ref.open(self.stamp) as handle:
            yield OpenFile(handle, io.DEFAULT_BUFFER_SIZE if scattered else _IN_ORDER_BYTES)

    @contextlib.contextmanager
    def open_with(self, opener: Any, *, scattered: bool) -> Iterator[tuple[OpenFile, Any]]:
        """The file, and what the user's functions get. Each thread has containers of its own."""

        def kept() -> tuple[OpenFile, Any]:
            handle = self.ref.open(self.stamp)
            weakref.finalize(file := OpenFile(handle, io.DEFAULT_BUFFER_SIZE), handle.close)
            return file, opener(file)

        if opener is not None:
            yield _containers.get((self, opener, threading.get_ident()), kept)
            return
        with self.open(scattered=scattered) as file:
            yield file, file

    def name_in(self, error: BaseException, where: str) -> None:
        """A store that cannot be reached says nothing of the data, so that is never skipped."""
        if isinstance(error, Unreachable):
            raise error
        error.add_note(f"Raised for {self.ref}, {where}.")


class _SeekingLate(Seekable):
    """It seeks only to read, so a rewind before each row keeps what the buffer has fetched."""

    def __init__(self, file: io.BufferedReader[Any], size: int) -> None:
        super().__init__(0, size)
        self._file = file

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._position)
        count = self._file.readinto(buffer)
        self._position += count
        return count


class OpenFile(io.BufferedReader):
    """What the user's functions get. Python's errors show its name, as for `open(file)`."""

    def __init__(self, handle: FileHandle, buffer_bytes: int) -> None:
        fetching = io.BufferedReader(handle.seekable(), buffer_bytes)
        super().__init__(_SeekingLate(fetching, handle.stamp.size))
        self.check_unchanged, self._path = handle.check_unchanged, handle.path

    @property
    def name(self) -> str:
        return self._path

    def close(self) -> None:
        """A wrapper such as `TextIOWrapper` closes its file, which later rows still need."""


def _stamped(refs: list[FileRef]) -> list[_File]:
    return [_File(ref, ref.stamp()) for ref in refs]


def _file_by_file(name: str, files: list[_File], read: Callable[..., Any], chosen: slice) -> Node:
    files = files[chosen]
    numbers, refs = Items("files", list(range(len(files)))), [file.ref for file in files]
    whole = partial(_whole_file, name, files, read)
    of_files = partial(_file_by_file, name, files, read)
    return PieceByPiece(name, numbers, whole, refs, {}, of_files)


def _whole_file(
    name: str, files: list[_File], read: Callable[..., Any], number: int, run: Run
) -> Iterator[Block]:
    first, live = first_key_of(number), None
    try:
        with files[number].open() as file:
            rows = iterator_of(read(file), run, f"The function of {name}")
            live = LiveIterator(rows, first, lambda key, counts: counts + np.uint64(key))
            try:
                while not live.ended:
                    live.pull(ROWS_PER_PIECE, run.block_bytes, BLOCK_SECONDS)
                    file.check_unchanged()
                    if (block := live.cut()) is not None:
                        yield block
            finally:
                close_iterator(rows)
            if live.error is not None:
                raise live.error
    except Exception as error:
        made = live.made if live else 0
        files[number].name_in(error, f"after {made:,} rows")
        yield Failure.at(name, first + made, error)


class _Index(Pieces):
    numbers_of_rows: Positions
    """What the user's `index` gave, for all files end to end."""

    @classmethod
    def build(cls, blocks: Iterator[Block]) -> _Index:
        rows = [row for block in raising(blocks) for row in block.rows()]
        index = cls(
            *Pieces.of([[*range(0, len(each), ROWS_PER_PIECE), len(each)] for each in rows])
        )
        index.numbers_of_rows = np.concatenate(rows)
        return index


def _index_of(files: list[_File], index: Callable[..., Any], opener: Any, number: int) -> Positions:
    try:
        with files[number].open_with(opener, scattered=True) as (file, opened):
            given = index(opened)
            numbers = np.asarray(list(given) if isinstance(given, Iterator) else given)
            file.check_unchanged()
        if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
            raise TypeError(
                "index_files expected its index to give a whole number for each row, but got "
                f"{numbers.dtype} of the shape {numbers.shape}. Yield each row's offset, or return "
                "range(count)."
            )
    except Exception as error:
        files[number].name_in(error, "in its index")
        raise
    return numbers.astype(np.int64)


@tagged("ext.readers.IndexedRows", f"{SOURCE} _files _index _read _opener refs hidden=prepass")
class _IndexedRows(CountedFiles):
    prepass: PrePass[Any]

    def __init__(
        self,
        name: str,
        files: list[_File],
        index: Callable[..., Any],
        read: Callable[..., Any],
        opener: Any,
    ) -> None:
        survey = partial(_index_of, files, index, opener)
        super().__init__(name, [file.ref for file in files], survey, _Index.build)
        self._files, self._index, self._read, self._opener = files, index, read, opener

    def only_files(self, chosen: slice) -> Node:
        return _IndexedRows(self.name, self._files[chosen], self._index, self._read, self._opener)

    def read_piece(
        self, piece: int, rows: Positions, run: Run, *, scattered: bool
    ) -> Iterator[Block]:
        index, keys = self.prepass.result(), self.keys(piece, rows)
        source, numbers = self._files[index.files[piece]], index.numbers_of_rows[keys].tolist()
        with source.open_with(self._opener, scattered=scattered) as (file, opened):

            def read(number: int) -> Any:
                if opened is file:
                    file.seek(0)
                return self._read(opened, number)

            done = 0
            for block in call_rows(self.name, read, Rows(numbers[:], keys), run):
                file.check_unchanged()
                if isinstance(block, Failure):
                    source.name_in(block.error, f"at {numbers[done]:,}")
                done += len(block)
                yield block
