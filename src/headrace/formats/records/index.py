"""Finds where the records of plain TFRecord files lie, by hopping from header to header.

Random access needs every offset, so it makes a `RecordIndex` once. Sharing a pass among workers
needs only a few offsets, just ahead of them, which `ScanningSplitter` finds as it goes.
"""

from __future__ import annotations

import random
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from headrace.data.blocks import Block
from headrace.data.keys import Positions
from headrace.formats._records import Reader
from headrace.formats.pieces import EachFile, PieceByPiece, ScannedFiles
from headrace.formats.records.reader import RECORDS_PER_SCAN, Stretch
from headrace.graph.access import Split
from headrace.graph.node import Node
from headrace.graph.prepass import PrePass
from headrace.graph.state.records import State, as_record
from headrace.storage import FileRef, Stamp

_BYTES_PER_LANDMARK = 1 << 16
_LANDMARK_MEMORY = 16 << 20
_BYTES_PER_ENTRY = 512  # what a remembered file costs besides its landmarks


class RecordIndex(NamedTuple):
    stamps: list[Stamp]
    firsts: Positions
    """The position of each file's first record, and then the total."""
    offsets: Positions
    """File after file: the offset of each record, and then the file's size."""

    @classmethod
    def build(cls, blocks: Iterator[Block]) -> RecordIndex:
        stamps, offsets = zip(*(row for block in blocks for row in block.rows()), strict=True)
        firsts = np.cumsum([0, *(len(bounds) - 1 for bounds in offsets)], dtype=np.int64)
        return cls(list(stamps), firsts, np.concatenate(offsets))

    def locate(self, positions: Positions) -> tuple[Positions, Positions, Positions]:
        """The file, offset and size of each record."""
        files = self.firsts.searchsorted(positions, "right") - 1
        slots = positions + files
        starts = self.offsets[slots]
        return files, starts, self.offsets[slots + 1] - starts

    def stretches(self, start: int, stop: int) -> Iterator[Stretch]:
        while start < stop:
            file = int(self.firsts.searchsorted(start, "right")) - 1
            end = min(stop, self.firsts.item(file + 1))
            offsets = self.offsets.item(start + file), self.offsets.item(end + file)
            number = start - self.firsts.item(file)
            yield Stretch(file, self.stamps[file], *offsets, number, end - start, start)
            start = end


class RecordFiles(ScannedFiles):
    """Uncompressed files whose records lie end to end. A record's key is its position in them all.

    `offsets` gives, for the number of a file, its stamp and its part of `RecordIndex.offsets`.
    """

    prepass: PrePass[RecordIndex]

    def __init__(
        self, pieces: PieceByPiece, title: str, offsets: Callable[[int], tuple[Stamp, Positions]]
    ) -> None:
        super().__init__(pieces.name)
        self.pieces = pieces
        """The same records as an expansion of the files, whose order can then be changed."""
        each = EachFile(self.name, len(self.file_paths()), offsets)
        self.prepass = PrePass(title, each, RecordIndex.build)

    def with_pieces_permuted(self, permute: Callable[[Node], Node]) -> Node:
        return self.pieces.with_pieces_permuted(permute)

    def arguments(self) -> dict[str, Any]:
        return self.pieces.arguments()

    def file_paths(self) -> list[FileRef]:
        return self.pieces.file_paths()


class RecordScanState(NamedTuple):
    """A record at or before the stream's count."""

    file: int = 0
    number: int = 0
    """The record's number within that file."""

    offset: int = 0
    key: int = 0


class ScanningSplitter:
    """Cuts files into `Stretch`es. It holds no file open between calls."""

    _file: int
    _stamp: Stamp | None
    _number: int
    _offset: int
    _passed: list[Positions]

    def __init__(self, files: list[FileRef]) -> None:
        self._files = files
        self._key = 0
        self._start_file(0)

    def seek(self, count: int, state: State) -> None:
        saved = as_record(RecordScanState, state)
        if saved.key > self._key:
            self._start_file(saved.file)
            self._number, self._offset, self._key = saved.number, saved.offset, saved.key
        while self._key < count and self.take(count - self._key):
            pass

    @property
    def state(self) -> RecordScanState:
        return RecordScanState(self._file, self._number, self._offset, self._key)

    def take(self, count: int) -> Split | None:
        while self._file < len(self._files):
            if self._stamp is None:
                with self._files[self._file].open() as file:
                    self._stamp = file.stamp
                self._passed = [np.zeros((2, 1), np.int64)]
            if self._offset < self._stamp.size:
                state = tuple(self.state)
                stretch = self._next_stretch(self._stamp, min(max(count, 1), RECORDS_PER_SCAN))
                return Split(stretch, stretch.records, state)
            self._start_file(self._file + 1)
        return None

    def _start_file(self, file: int) -> None:
        self._file = file
        self._stamp = None
        self._number = self._offset = 0

    def _next_stretch(self, stamp: Stamp, count: int) -> Stretch:
        version = self._files[self._file], stamp
        known = _LANDMARKS.get(version)
        if known is not None:
            nearest = known[0].searchsorted(self._number + count, "right") - 1
            number, offset = known[:, nearest].tolist()
        if known is None or (2 * (number - self._number) < count and offset < stamp.size):
            bounds = self._scan(stamp, count)
            number, offset = self._number + len(bounds) - 1, bounds.item(-1)
            if known is None:
                self._note_landmarks(version, bounds)
        records = number - self._number
        stretch = Stretch(self._file, stamp, self._offset, offset, self._number, records, self._key)
        self._number, self._offset = number, offset
        self._key += records
        return stretch

    def _scan(self, stamp: Stamp, count: int) -> Positions:
        with self._files[self._file].open(stamp) as file:
            file.read_ahead(self._offset)
            bounds = Reader(file.source, size=stamp.size, start=self._offset).scan(count)
            file.check_unchanged()
            if len(bounds) < 2:
                raise file.changed()
        return bounds

    def _note_landmarks(self, version: tuple[FileRef, Stamp], bounds: Positions) -> None:
        size = version[1].size
        gap = max(_BYTES_PER_LANDMARK, size >> 16)
        start, stop = bounds.item(0), bounds.item(-1)
        targets = list(range(-(-start // gap) * gap, stop, gap)) + [size] * (stop == size)
        if targets:
            picked = bounds.searchsorted(targets)
            self._passed.append(np.stack([picked + self._number, bounds[picked]]))
        if stop == size:
            passed = np.concatenate(self._passed, axis=1)
            _LANDMARKS.put(version, passed.take(np.unique(passed[0], return_index=True)[1], axis=1))


class _Landmarks:
    """The numbers and offsets of some records, in files that a splitter has been through.

    With them, later passes in the same process need not read the file to cut it up.
    """

    def __init__(self) -> None:
        self._files: dict[tuple[FileRef, Stamp], Positions] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, version: tuple[FileRef, Stamp]) -> Positions | None:
        return self._files.get(version)

    def put(self, version: tuple[FileRef, Stamp], landmarks: Positions) -> None:
        with self._lock:
            if self._files.setdefault(version, landmarks) is not landmarks:
                return
            self._bytes += landmarks.nbytes + _BYTES_PER_ENTRY
            if self._bytes > _LANDMARK_MEMORY:
                # At random, as passes go round in a cycle: the oldest is the next to be needed.
                for dropped in random.Random().sample(list(self._files), len(self._files) // 8 + 1):
                    self._bytes -= self._files.pop(dropped).nbytes + _BYTES_PER_ENTRY


_LANDMARKS = _Landmarks()
