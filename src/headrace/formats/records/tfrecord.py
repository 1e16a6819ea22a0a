"""TFRecord files as a dataset."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from headrace.api.dataset import Dataset, wrap
from headrace.data.blocks import Block
from headrace.data.keys import Positions, first_key_of, source_keys
from headrace.formats import _records
from headrace.formats.pieces import EVERY_FILE, PieceByPiece
from headrace.formats.records.examples import SelectedFeatures, WholeRecords
from headrace.formats.records.features import Feature
from headrace.formats.records.index import (
    RecordFiles,
    RecordScanState,
    ScanningSplitter,
)
from headrace.formats.records.reader import RecordReader, Stretch, offsets_in, sniff
from headrace.graph.access import Splitter
from headrace.graph.context.run import Run
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.logs import Marks
from headrace.operators.sources import Items, is_consecutive
from headrace.storage import (
    CacheFolder,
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
from headrace.support.tags import SOURCE, tagged

_NAME = "tfrecord"


def tfrecord(
    paths: Paths,
    features: Mapping[str, Feature] | None = None,
    *,
    raw: bool = False,
    storage_options: StorageOptions = None,
    local_cache: CacheFolder = None,
    local_cache_size: int | str = "100GB",
) -> Dataset[Any]:
    """A dict for each Example or SequenceExample in some TFRecord files, in file order.

    Compressed files are recognised by their content. Unless there is one, the result is an
    `Indexed`: the first use of `len`, `[]` or a full `shuffle` then finds where the records lie,
    which iterating does not need.

    Both checksums of every record are verified. A record that is damaged, or does not match
    `features`, raises `DataError` at its place; `skip_errors` counts it and reads on.

    If a feature and a feature list share a key, the list is named `"feature_lists/<key>"`, in
    `features` too. Without `features`, a key that holds no list at all gives an empty bool array.

    Args:
        paths: A path, a glob, a brace range such as `"data-{000..127}.tfrecord"`, an fsspec URL,
            or a list of them. The matches of each are sorted, and having none is an error.
        features: The features to read, by name. Without it, each key that a record has comes as a
            flat array, and a feature list as a list of them.
        raw: Give each record's bytes, which can then be anything.
        storage_options: For fsspec, such as credentials.
        local_cache: A folder in which to keep what is fetched from URLs, for all ranks and runs.
        local_cache_size: The most that it holds. What was used longest ago makes room.

    >>> paths = hr.write_tfrecord([{"x": [0.5, 1.5]}, {"x": [2.5, 3.5]}], "rows.tfrecord")
    >>> rows = hr.tfrecord("*.tfrecord", {"x": hr.Feature("float32", (2,))})
    >>> len(rows), rows[1]
    (2, {'x': array([2.5, 3.5], dtype=float32)})
    """
    if raw and features is not None:
        raise ValueError("raw=True gives each record's bytes unparsed, so it takes no features.")
    reader = RecordReader(
        _NAME, WholeRecords(raw=raw) if features is None else SelectedFeatures(features)
    )
    options = remote_options(storage_options, local_cache, local_cache_size)
    files = resolve(paths, options)
    arguments = {"features": features and list(features), "raw": raw}
    pieces = _file_by_file(files, reader, arguments)
    has_compressed = any(are_compressed(files, sniff))
    dataset: Dataset[Any] = wrap(pieces if has_compressed else PlainFiles(files, reader, pieces))
    return dataset


def _file_by_file(
    files: list[FileRef],
    reader: RecordReader,
    arguments: dict[str, Any],
    chosen: slice = EVERY_FILE,
) -> PieceByPiece:
    # A disk cache's fingerprint tells a copy of the list from the list itself.
    files = files if chosen == EVERY_FILE else files[chosen]
    numbered = Items("files", list(enumerate(files)))
    of_files = partial(_file_by_file, files, reader, arguments)
    return PieceByPiece(_NAME, numbered, _FileOpener(reader), files, arguments, of_files)


def _offsets_of(files: list[FileRef], number: int) -> tuple[Stamp, Positions]:
    with files[number].open() as file:
        return file.stamp, offsets_in(file)


@tagged("formats.tfrecord._FileOpener")
class _FileOpener:
    def __init__(self, reader: RecordReader) -> None:
        self._reader = reader

    def __call__(self, element: tuple[int, FileRef], run: Run) -> Iterator[Block]:
        number, path = element
        with path.open() as file:
            if compression := sniff(file):
                yield from self._reader.compressed(file, compression, first_key_of(number), run)
            else:
                yield from self._reader.plain(file, first_key_of(number), run)


@tagged("formats.tfrecord.PlainFiles", f"{SOURCE} _paths _remote _reader pieces hidden=prepass")
class PlainFiles(RecordFiles):
    def __init__(self, paths: list[FileRef], reader: RecordReader, pieces: PieceByPiece) -> None:
        super().__init__(pieces, "Indexing TFRecord files", partial(_offsets_of, paths))
        self._paths = paths
        self._remote = any(path.remote for path in paths)
        self._reader = reader

    def only_files(self, chosen: slice) -> PlainFiles:
        pieces = _file_by_file(self._paths, self._reader, self.arguments(), chosen)
        return PlainFiles(pieces.file_paths(), self._reader, pieces)

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        if not self.sequential:
            return self._read_range(cursor.count, self.length(), run)
        return self._scan(run, cursor)

    def _scan(self, run: Run, cursor: Cursor) -> Iterator[Block]:
        splitter = ScanningSplitter(self._paths)
        splitter.seek(cursor.count, cursor.state)
        first, number, offset, key = splitter.state
        marks = Marks(cursor.count, splitter.state)
        cursor.track(marks.as_states)
        for i in range(first, len(self._paths)):
            marks.note(key + 1, RecordScanState(i, number, offset, key))
            with self._paths[i].open() as file:
                for block in self._reader.plain(file, key, run, number, offset):
                    key += len(block)
                    yield block
            number = offset = 0

    def splitter(self) -> Splitter | None:
        if not self.sequential:
            return super().splitter()
        # To cut up remote files would be to fetch them twice, so one process reads them ahead.
        return None if self._remote else ScanningSplitter(self._paths)

    def read_split(
        self, split: Stretch | range, run: Run, cursor: Cursor = START
    ) -> Iterator[Block]:
        if isinstance(split, range):
            return self._read_range(split.start, split.stop, run)
        return self._read_stretch(split, run)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        if not len(positions):
            return iter(())
        if is_consecutive(positions):
            return self._read_range(positions.item(0), positions.item(-1) + 1, run)
        return self._read_scattered(positions, run)

    def _read_stretch(self, stretch: Stretch, run: Run) -> Iterator[Block]:
        with self._paths[stretch.file].open(stretch.stamp) as file:
            yield from self._reader.stretch(file, stretch, run)

    def _read_range(self, start: int, stop: int, run: Run) -> Iterator[Block]:
        for stretch in self.prepass.result().stretches(start, stop):
            yield from self._read_stretch(stretch, run)

    def _read_scattered(self, positions: Positions, run: Run) -> Iterator[Block]:
        files, starts, sizes = self.prepass.result().locate(positions)
        bounds = np.concatenate([[0], sizes.cumsum()])
        decoding, limit = self._reader.decoding, run.block_bytes
        decoder = decoding.decoder()
        done = 0
        while done < len(positions):
            first, stop = done, int(bounds.searchsorted(bounds[done] + limit, "right")) - 1
            if stop > first:
                places = bounds[first : stop + 1] - bounds[first]
                records = self._gather(files[first:stop], starts[first:stop], places)
            while done < max(stop, first + 1):
                if stop > first:
                    _records.decode_records(records, places[done - first :], decoder, limit)
                if rows := decoder.rows:
                    yield decoding.take(decoder, source_keys(positions[done : done + rows]))
                else:  # it is bad or huge, and reading in order knows what to do about both
                    yield from self._read_range(positions.item(done), positions.item(done) + 1, run)
                done += rows or 1

    def _gather(self, files: Positions, starts: Positions, places: Positions) -> Any:
        """The records at `starts`, end to end at `places`. Each file is opened once."""
        stamps = self.prepass.result().stamps
        records = np.empty(places[-1], np.uint8)
        order = files.argsort(kind="stable")
        files = files[order]
        spans = np.stack([starts, np.diff(places), places[:-1]], axis=1)[order]
        changes = (np.flatnonzero(files[1:] != files[:-1]) + 1).tolist()
        with holding(self._spans(files, spans) if self._remote else ()):
            for first, stop in pairwise([0, *changes, len(files)]):
                number = files.item(first)
                with self._paths[number].open(stamps[number]) as file:
                    if not _records.read_spans(file.source, spans[first:stop], records):
                        raise file.changed()
                    file.check_unchanged()
        return records

    def _spans(self, files: Positions, spans: Positions) -> Iterator[FileSpan]:
        stamps = self.prepass.result().stamps
        for number, (start, size, _) in zip(files.tolist(), spans.tolist(), strict=True):
            yield FileSpan(self._paths[number], stamps[number], start, start + size)
