"""ArrayRecord files as a dataset."""

from __future__ import annotations

import contextlib
import tempfile
import threading
from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from headrace.api.dataset import Indexed
from headrace.data.blocks import Block, Rows
from headrace.data.keys import Positions
from headrace.formats.pieces import CountedFiles
from headrace.formats.records.riegeli import SIGNATURE, ChunkIndex, read_chunks
from headrace.graph.context.run import Run
from headrace.storage import (
    CacheFolder,
    FileHandle,
    FileRef,
    Paths,
    Stamp,
    StorageOptions,
    advice,
    remote_options,
    resolve,
)
from headrace.support.bounded_cache import BoundedCache
from headrace.support.errors import DataError
from headrace.support.extras import require
from headrace.support.tags import SOURCE, tagged

MAX_CHUNK_BYTES = 2 << 30
PIECE_BYTES = 8 << 20
"""The order of `shuffle(buffer=)` depends on this, so it is fixed."""

_OPTIONS = "readahead_buffer_size:0,max_parallelism:0"
_BUFFER_BYTES = 1 << 15
_KEPT_INDEX_BYTES, _OPEN_READERS = 256 << 20, 96

_indexes: BoundedCache[ChunkIndex] = BoundedCache(_KEPT_INDEX_BYTES, attrgetter("nbytes"))
_readers: BoundedCache[Any] = BoundedCache(_OPEN_READERS)


def array_record(
    paths: Paths,
    *,
    storage_options: StorageOptions = None,
    local_cache: CacheFolder = None,
    local_cache_size: int | str = "100GB",
) -> Indexed[bytes]:
    """The bytes of each record in some ArrayRecord files, in file order.

    Args:
        paths: A path, a glob, a brace range, an fsspec URL or a list of them.
        storage_options: For the fsspec file system of URLs.
        local_cache: A folder in which to keep what is fetched from URLs, for all ranks and runs.
        local_cache_size: The most that it holds. What was used longest ago makes room.

    >>> records = hr.array_record("words.array_record")
    >>> len(records), records[-1]
    (2, b'race')
    """
    library()
    options = remote_options(storage_options, local_cache, local_cache_size)
    return Indexed(ArrayRecords(resolve(paths, options)))


def library() -> Any:
    purpose = "Reading ArrayRecord"
    require("pyarrow", extra="array-record", purpose=purpose)
    return require("array_record.python.array_record_module", extra="array-record", purpose=purpose)


@tagged("formats.array_record.ArrayRecordFile")
class ArrayRecordFile(NamedTuple):
    ref: FileRef
    stamp: Stamp

    def chunks(self) -> ChunkIndex:
        return _indexes.get(self, self._read_chunks)

    def _read_chunks(self) -> ChunkIndex:
        library()
        with self.ref.open(self.stamp) as file:
            try:
                if not self.ref.remote and not file.head().startswith(SIGNATURE):
                    raise ValueError("it does not start as one")
                chunks = read_chunks(file)
                with self._reader(file, chunks, np.empty(0, np.int64)) as reader:
                    if not reader.ok() or reader.num_records() != chunks.firsts[-1]:
                        raise ValueError("the index at its end is damaged")
            except ValueError as error:
                raise DataError(
                    f"{self.ref} cannot be read as an ArrayRecord file: {error}. "
                    f"{advice(self.ref, 'ArrayRecord')}"
                ) from None
            finally:
                file.check_unchanged()
        return chunks

    def cuts(self) -> list[int]:
        """Records at which pieces of about `PIECE_BYTES` begin, and then their number."""
        chunks = self.chunks()
        sizes = chunks.decoded + chunks.firsts  # so that empty records count too
        starts = np.flatnonzero(np.diff(sizes // PIECE_BYTES)) + 1
        return sorted({0, *chunks.firsts[starts].tolist(), chunks.firsts.item(-1)})

    def read(self, records: Positions, most_bytes: int) -> Iterator[list[bytes] | DataError]:
        """The records a few at a time, with an error in place of each bad one."""
        chunks = self.chunks()
        within = chunks.of(records)
        sizes = chunks.decoded[within + 1] - chunks.decoded[within]
        # A chunk is decoded once a read, so one that is read in order is not cut.
        ends = np.cumsum(np.where(np.diff(within, prepend=-1) == 0, 0, sizes))
        start = 0
        while start < len(records):
            stop = int(ends.searchsorted(ends[start] + most_bytes, "right"))
            yield from self._read_or_halve(chunks, records[start:stop], sizes[start:stop])
            start = stop

    def _read_or_halve(
        self, chunks: ChunkIndex, records: Positions, sizes: Positions
    ) -> Iterator[list[bytes] | DataError]:
        within = chunks.of(records)
        try:
            if sizes.max() > MAX_CHUNK_BYTES:
                raise ValueError(f"its chunk has {sizes.max():,} bytes, over {MAX_CHUNK_BYTES:,}")
            with self.ref.open(self.stamp) as file, self._reader(file, chunks, within) as reader:
                try:
                    found: list[bytes] = reader.read(records.tolist())
                finally:
                    file.check_unchanged()
        except (RuntimeError, ValueError, IndexError) as error:
            fault = str(error).partition(";")[0].strip()
        else:
            yield found
            return
        if (within == within[0]).all():
            for number in records.tolist():
                yield DataError(
                    f"{self.ref}, record {number} in the chunk at byte offset "
                    f"{chunks.offsets[within[0]]}: {fault}. Restore the file, or add "
                    "skip_errors(limit) to read past the damage."
                )
        else:
            for half in slice(len(records) // 2), slice(len(records) // 2, None):
                yield from self._read_or_halve(chunks, records[half], sizes[half])

    @contextlib.contextmanager
    def _reader(self, file: FileHandle, chunks: ChunkIndex, wanted: Positions) -> Iterator[Any]:
        """The library opens only paths, so of a remote file it gets a copy with holes."""
        open_path = partial(
            library().ArrayRecordReader, options=_OPTIONS, file_reader_buffer_size=_BUFFER_BYTES
        )
        if not self.ref.remote:
            key = self, threading.get_ident()
            reader = _readers.find(key)
            if reader is None or not reader.ok():
                path = f"/dev/fd/{file.source}"  # a path need not be text, and may change hands
                reader = _readers.put(key, open_path(path))
            yield reader
            return
        wanted = np.unique(wanted)
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1) if len(wanted) else []
        bounds = [chunks.offsets[[run[0], run[-1] + 1]].tolist() for run in runs]
        parts = file.read_ranges([(start, stop - start) for start, stop in bounds])
        with tempfile.TemporaryFile() as copy:
            for (start, _), part in zip(bounds, parts, strict=True):
                copy.seek(start)
                copy.write(part)
            copy.seek(chunks.offsets.item(-1))
            copy.write(chunks.tail)
            copy.flush()
            yield open_path(f"/dev/fd/{copy.fileno()}")


def _cuts(files: list[ArrayRecordFile], number: int) -> list[int]:
    return files[number].cuts()


@tagged("formats.array_record.ArrayRecords", f"_files {SOURCE} refs hidden=prepass")
class ArrayRecords(CountedFiles):
    def __init__(self, refs: list[FileRef]) -> None:
        self._files = [ArrayRecordFile(ref, ref.stamp()) for ref in refs]
        super().__init__("array_record", refs, partial(_cuts, self._files))

    def only_files(self, chosen: slice) -> ArrayRecords:
        return ArrayRecords(self.refs[chosen])

    def read_piece(
        self, piece: int, rows: Positions, run: Run, *, scattered: bool
    ) -> Iterator[Block]:
        pieces, keys = self.prepass.result(), self.keys(piece, rows)
        file = self._files[pieces.files[piece]]
        most_bytes = PIECE_BYTES if file.ref.remote else run.block_bytes
        for found in file.read(rows + pieces.starts[piece], most_bytes):
            if isinstance(found, DataError):
                yield from self.failures(found, keys[:1])
                keys = keys[1:]
            else:
                yield Rows(found, keys[: len(found)])
                keys = keys[len(found) :]
