"""`webdataset`: the samples of tar shards."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from headrace.api.dataset import Dataset, wrap
from headrace.data.blocks import Block, Failure, Rows
from headrace.data.keys import Positions, first_key_of
from headrace.formats.pieces import PieceByPiece, ScanState
from headrace.formats.records.index import RecordFiles
from headrace.formats.records.reader import Stretch
from headrace.formats.webdataset.samples import (
    FoundSample,
    all_samples,
    check_order,
    is_compressed,
    samples_between,
)
from headrace.graph.access import Splitter
from headrace.graph.context.run import Run
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.logs import Marks
from headrace.graph.state.records import as_record
from headrace.operators.sources import Items
from headrace.storage import (
    CacheFolder,
    FileHandle,
    FileRef,
    FileSpan,
    Paths,
    Stamp,
    StorageOptions,
    are_compressed,
    holding,
    remote_options,
    resolve,
)
from headrace.support.errors import DataError
from headrace.support.tags import SOURCE, tagged

_NAME = "webdataset"
_SAMPLES_PER_BLOCK = 256
_HELD_BYTES = 32 << 20


def webdataset(
    paths: Paths,
    *,
    decode: bool = True,
    storage_options: StorageOptions = None,
    local_cache: CacheFolder = None,
    local_cache_size: int | str = "100GB",
) -> Dataset[dict[str, Any]]:
    """A dict for each sample in some tar shards, in file order.

    The adjacent members `a.jpg` and `a.cls` give `{"__key__": "a", "__url__": ..., "jpg": ...,
    "cls": ...}`. Unless a shard is compressed, the result is an `Indexed`: the first use of `len`,
    `[]` or a full `shuffle` then finds where the samples lie, which iterating does not need.

    Field names are in lower case. An `id` stays text to keep its leading zeros, whereas the
    webdataset package makes it an integer.

    Args:
        paths: A path, a glob, a brace range such as `"train-{000..127}.tar"`, an fsspec URL, or a
            list of them.
        decode: Whether to decode text, integers, JSON and arrays by their suffix. Images stay
            `bytes`, for `hr.decode_image` in a `map`, and so do pickles.
        storage_options: For fsspec, such as credentials.
        local_cache: A folder in which to keep what is fetched from URLs, for all ranks and runs.
        local_cache_size: The most that it holds. What was used longest ago makes room.

    >>> sample = hr.webdataset("pets-{000..001}.tar")[0]
    >>> sample["__key__"], sample["cls"], hr.decode_image(sample["jpg"]).shape
    ('cat', 0, (8, 8, 3))
    """
    options = remote_options(storage_options, local_cache, local_cache_size)
    shards = _Shards(resolve(paths, options), bool(decode))
    pieces = shards.one_by_one()
    has_compressed = any(are_compressed(shards.refs, is_compressed))
    if not (has_compressed or shards.refs[0].remote):
        with shards.refs[0].open() as file:
            check_order(file)
    dataset: Dataset[dict[str, Any]] = wrap(
        pieces if has_compressed else _PlainShards(shards, pieces)
    )
    return dataset


@tagged("formats.webdataset.source._Shards")
class _Shards:
    def __init__(self, refs: list[FileRef], decode: bool) -> None:
        self.refs = refs
        self.decode = decode

    def only(self, chosen: slice) -> _Shards:
        return _Shards(self.refs[chosen], self.decode)

    def one_by_one(self) -> PieceByPiece:
        numbers, arguments = Items("shards", range(len(self.refs))), {"decode": self.decode}
        return PieceByPiece(_NAME, numbers, self.whole, self.refs, arguments, self._some_one_by_one)

    def _some_one_by_one(self, chosen: slice) -> PieceByPiece:
        return self.only(chosen).one_by_one()

    def whole(self, number: int, run: Run) -> Iterator[Block]:
        with self.refs[number].open() as file:
            found = all_samples(file, decode=self.decode)
            yield from _blocks(enumerate(found, first_key_of(number)), run, file)

    def offsets(self, number: int) -> tuple[Stamp, Positions]:
        """The shard's stamp; and the offset of each sample, followed by the shard's size."""
        with self.refs[number].open() as file:
            found = samples_between(file, 0, file.stamp.size, decode=False, contents=False)
            offsets = np.array([*(offset for offset, _, _ in found), file.stamp.size], np.int64)
            file.check_unchanged()
        return file.stamp, offsets

    def stretch(self, stretch: Stretch) -> Iterator[tuple[int, FoundSample]]:
        with self.refs[stretch.file].open(stretch.stamp) as file:
            key = stretch.key
            for found in samples_between(file, stretch.start, stretch.stop, decode=self.decode):
                file.check_unchanged()
                yield key, found
                key += 1
            if key != stretch.key + stretch.records:
                raise file.changed()


@tagged("formats.webdataset.source._Plain", f"{SOURCE} _shards _pieces=pieces hidden=prepass")
class _PlainShards(RecordFiles):
    def __init__(self, shards: _Shards, pieces: PieceByPiece) -> None:
        super().__init__(pieces, "Indexing tar shards", shards.offsets)
        self._shards = shards

    def only_files(self, chosen: slice) -> _PlainShards:
        shards = self._shards.only(chosen)
        return _PlainShards(shards, shards.one_by_one())

    def splitter(self) -> Splitter | None:
        """To find where samples begin is most of the work, so with no index one process reads."""
        return None if self.sequential else super().splitter()

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        return self._scan(run, cursor) if self.sequential else super().stream(run, cursor)

    def _scan(self, run: Run, cursor: Cursor) -> Iterator[Block]:
        first, start, key = saved = as_record(ScanState, cursor.state)
        count, marks = cursor.count, Marks(cursor.count, saved)
        cursor.track(marks.as_states)

        def numbered(
            number: int, found: Iterator[FoundSample]
        ) -> Iterator[tuple[int, FoundSample]]:
            nonlocal key
            for i, each in enumerate(found):
                if key >= count:
                    if cursor.tracked and not i % _SAMPLES_PER_BLOCK:
                        marks.note(key + 1, ScanState(number, each[0], key))
                    yield key, each
                key += 1

        for number, ref in itertools.islice(enumerate(self._shards.refs), first, None):
            with ref.open() as file:
                found = samples_between(file, start, file.stamp.size, decode=self._shards.decode)
                yield from _blocks(numbered(number, found), run, file)
            start = 0

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        index = self.prepass.result()
        runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
        bounds = ((part.item(0), part.item(-1) + 1) for part in runs if len(part))
        stretches = (each for start, stop in bounds for each in index.stretches(start, stop))
        return _blocks(self._fetched(stretches), run)

    def _fetched(self, stretches: Iterator[Stretch]) -> Iterator[tuple[int, FoundSample]]:
        """Short stretches of remote shards are fetched many at a time."""
        refs = self._shards.refs
        while some := _up_to(_HELD_BYTES, stretches):
            short = (each for each in some if each.stop - each.start < _HELD_BYTES)
            with holding(FileSpan(refs[s.file], s.stamp, s.start, s.stop) for s in short):
                for stretch in some:
                    yield from self._shards.stretch(stretch)


def _up_to(size: int, stretches: Iterator[Stretch]) -> list[Stretch]:
    taken = []
    for stretch in stretches:
        taken.append(stretch)
        if (size := size - (stretch.stop - stretch.start)) <= 0:
            break
    return taken


def _blocks(
    samples: Iterable[tuple[int, FoundSample]], run: Run, file: FileHandle | None = None
) -> Iterator[Block]:
    """`file` is checked before each block, if the samples have not been yet."""
    rows: list[Any] = []
    keys: list[int] = []
    size, limit = 0, run.block_bytes

    def flush() -> Iterator[Block]:
        nonlocal rows, keys, size
        if file:
            file.check_unchanged()
        if rows:
            block, rows, keys, size = Rows(rows, np.array(keys, np.uint64)), [], [], 0
            yield block

    for key, (_, weight, sample) in samples:
        if isinstance(sample, DataError):
            yield from flush()
            yield Failure.at(_NAME, key, sample)
            continue
        rows.append(sample)
        keys.append(key)
        size += weight
        if size >= limit or len(rows) >= _SAMPLES_PER_BLOCK:
            yield from flush()
    yield from flush()
