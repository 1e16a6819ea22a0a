"""Text files as nodes. There are three ways to read them, which give the same records.

- In order, with no index: `_Scanner` cuts the files into stretches just ahead of the workers.
- By position, once a pre-pass has found where each record lies (`_LineIndex`).
- Piece by piece in any order, for `shuffle(buffer=)`. A compressed file is one piece, and can be
  read in no other way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from headrace.data.blocks import Block, Failure, raising
from headrace.data.keys import Positions, counted_keys, first_key_of, source_keys
from headrace.formats.lines.files import LineFiles, Records
from headrace.formats.lines.scanning import WINDOW_BYTES, TextWindow
from headrace.formats.pieces import (
    EVERY_FILE,
    EachFile,
    PieceByPiece,
    PieceNumbers,
    ScannedFiles,
    ScanState,
    cutting,
)
from headrace.graph.access import Split, Splitter
from headrace.graph.context.run import Run
from headrace.graph.node import Node
from headrace.graph.prepass import PrePass
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.logs import Marks
from headrace.graph.state.records import State, as_record
from headrace.operators.combining import read_routed
from headrace.operators.sources import Items, is_consecutive
from headrace.storage import FileRef
from headrace.support.errors import DataError
from headrace.support.tags import SOURCE, tagged

PIECE_BYTES = 4 << 20
"""The order of `shuffle(buffer=)` depends on this and the next, so they are fixed."""

UNSCANNED_PIECES = 8
"""A CSV file of up to so many is left whole, as it takes a pass to find where to cut one."""

_LINE_SEARCH_BYTES = 1 << 14
_NOWHERE = np.empty(0, np.int64)


def node_of(files: LineFiles) -> Node:
    return _file_by_file(files, EVERY_FILE) if any(files.compressed) else Lines(files)


def _file_by_file(files: LineFiles, chosen: slice) -> Node:
    files = files if chosen == EVERY_FILE else files.only(chosen)
    numbers = Items("files", list(range(len(files.refs))))
    read, of_files = partial(_whole_file, files), partial(_file_by_file, files)
    return PieceByPiece(files.grammar.name, numbers, read, files.refs, _arguments(files), of_files)


def _lines_of(files: LineFiles, chosen: slice) -> Node:
    return Lines(files.only(chosen))


def _arguments(files: LineFiles) -> dict[str, Any]:
    return {"encoding": files.encoding, **files.grammar.arguments()}


def _whole_file(files: LineFiles, number: int, run: Run) -> Iterator[Block]:
    """A fault that ends a file is its last element, so that `skip_errors` can go on."""
    key = first_key_of(number)
    try:
        for block in files.stream(number, key):
            key += len(block)
            yield block
    except DataError as error:
        yield Failure.at(files.grammar.name, key, error)


@tagged("formats.lines.nodes._Ranges")
class _Ranges:
    """Plain files in pieces of about `PIECE_BYTES`."""

    def __init__(self, files: LineFiles) -> None:
        self._files = files
        self.pieces = cutting(files.grammar.name, len(files.refs), partial(_cuts, files))

    def __call__(self, piece: int, run: Run) -> Iterator[Block]:
        pieces = self.pieces.result()
        number = pieces.files.item(piece)
        start, stop = (
            self._line_from(number, at.item(piece)) for at in (pieces.starts, pieces.stops)
        )
        return self._files.stream(number, first_key_of(piece), start, stop)

    def _line_from(self, number: int, offset: int) -> int:
        """The first offset from this one on at which a record can begin."""
        layout = self._files.layout(number)
        if layout.quoted or offset <= layout.start or offset == self._files.stamps[number].size:
            return offset
        before = offset - layout.units(b"").itemsize
        windows = self._files.windows(
            number, layout._replace(blank=""), before, size=_LINE_SEARCH_BYTES, ahead=False
        )
        return before + next(windows).stops.item(0)


def _cuts(files: LineFiles, number: int) -> list[int]:
    size = files.stamps[number].size
    if not files.grammar.has_quotes:
        return [*range(0, size, PIECE_BYTES), size]
    cuts = [0]
    if size > UNSCANNED_PIECES * PIECE_BYTES:
        for window in files.windows(number, files.layout(number)):
            if window.offset >= cuts[-1] + PIECE_BYTES:
                cuts.append(window.offset)
    return [*cuts, size]


class _LineIndex(NamedTuple):
    firsts: Positions
    """The position of each file's first record, and then the total."""
    starts: Positions
    sizes: np.ndarray[Any, np.dtype[np.int32]]

    @classmethod
    def build(cls, blocks: Iterator[Block]) -> _LineIndex:
        starts, sizes = zip(*(row for b in raising(blocks) for row in b.rows()), strict=True)
        firsts = np.cumsum([0, *map(len, starts)], dtype=np.int64)
        return cls(firsts, np.concatenate(starts), np.concatenate(sizes))


def _survey(files: LineFiles, number: int) -> tuple[Any, Any]:
    starts, sizes = [_NOWHERE], [np.empty(0, np.int32)]
    for window in files.windows(number, files.layout(number)):
        starts.append(window.starts + window.offset)
        sizes.append((window.stops - window.starts).astype(np.int32))
    return np.concatenate(starts), np.concatenate(sizes)


class _LineStretch(NamedTuple):
    file: int
    start: int
    stop: int
    key: int


class _Scanner:
    """Cuts files into stretches just ahead of the workers. It holds no file open between calls."""

    def __init__(self, files: LineFiles) -> None:
        self._files = files
        self._go_to(0, 0, 0)

    def _go_to(self, file: int, offset: int, key: int) -> None:
        self._file, self._offset, self._key = file, offset, key
        self._starts = self._stops = _NOWHERE
        self._size = WINDOW_BYTES // 4

    @property
    def state(self) -> ScanState:
        return ScanState(self._file, self._offset, self._key)

    def seek(self, count: int, state: State) -> None:
        saved = as_record(ScanState, state)
        if saved.key > self._key:
            self._go_to(*saved)
        while self._key < count and self.take(count - self._key):
            pass

    def take(self, count: int) -> Split | None:
        while not len(self._starts):
            if self._file == len(self._files.refs):
                return None
            if (window := self._next_window()) is None:
                self._go_to(self._file + 1, 0, self._key)
            else:
                self._starts = window.starts + window.offset
                self._stops = window.stops + window.offset
        state, count = tuple(self.state), min(max(count, 1), len(self._starts))
        stretch = _LineStretch(
            self._file, self._starts.item(0), self._stops.item(count - 1), self._key
        )
        self._starts, self._stops = self._starts[count:], self._stops[count:]
        self._offset, self._key = stretch.stop, self._key + count
        return Split(stretch, count, state)

    def _next_window(self) -> TextWindow | None:
        files, self._size = self._files, min(2 * self._size, PIECE_BYTES)
        layout = files.layout(self._file)
        windows = files.windows(self._file, layout, self._offset, size=self._size, ahead=False)
        return next((window for window in windows if len(window.starts)), None)


@tagged("formats.lines.nodes.Lines", f"{SOURCE} _files hidden=prepass")
class Lines(ScannedFiles):
    """The records of uncompressed files. A record's key is its position among them all."""

    prepass: PrePass[_LineIndex]

    def __init__(self, files: LineFiles) -> None:
        super().__init__(files.grammar.name)
        self._files = files
        each = EachFile(self.name, len(files.refs), partial(_survey, files))
        self.prepass = PrePass(f"Indexing {len(files.refs):,} text files", each, _LineIndex.build)

    @property
    def has_fixed_cost(self) -> bool:
        return self._files.grammar.is_wide

    def arguments(self) -> dict[str, Any]:
        return _arguments(self._files)

    def file_paths(self) -> list[FileRef]:
        return self._files.refs

    def only_files(self, chosen: slice) -> Node:
        return _lines_of(self._files, chosen)

    def with_pieces_permuted(self, permute: Callable[[Node], Node]) -> Node:
        files, ranges = self._files, _Ranges(self._files)
        pieces = permute(PieceNumbers(ranges.pieces))
        of_files = partial(
            _lines_of, files
        )  # A method would take this node's index to the workers.
        return PieceByPiece(self.name, pieces, ranges, files.refs, self.arguments(), of_files)

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        return self._scan(cursor) if self.sequential else super().stream(run, cursor)

    def _scan(self, cursor: Cursor) -> Iterator[Block]:
        scanner, files = _Scanner(self._files), self._files
        scanner.seek(cursor.count, cursor.state)
        first, offset, key = scanner.state
        marks = Marks(cursor.count, scanner.state)
        cursor.track(marks.as_states)
        for number in range(first, len(files.refs)):
            layout = files.layout(number)
            for window in files.windows(number, layout, offset, size=layout.window_bytes):
                if cursor.tracked:
                    marks.note(key + 1, ScanState(number, window.offset, key))
                keys = counted_keys(key, len(window.starts))
                key += len(keys)
                yield from files.blocks(number, Records.of(window), keys)
            offset = 0

    def splitter(self) -> Splitter | None:
        return _Scanner(self._files) if self.sequential else super().splitter()

    def read_split(
        self, split: _LineStretch | range, run: Run, cursor: Cursor = START
    ) -> Iterator[Block]:
        if isinstance(split, range):
            return super().read_split(split, run)
        return self._files.stream(split.file, split.key, split.start, split.stop)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        if not len(positions):
            return iter(())
        numbers = self.prepass.result().firsts.searchsorted(positions, "right") - 1
        return read_routed(numbers, positions, self._read_in_file, run, wide=self.has_fixed_cost)

    def _read_in_file(self, number: int, positions: Positions) -> Iterator[Block]:
        index, files = self.prepass.result(), self._files
        starts, sizes = index.starts[positions], index.sizes[positions]
        if is_consecutive(positions):
            stop = starts.item(-1) + sizes.item(-1)
            yield from files.stream(number, positions.item(0), starts.item(0), stop)
            return
        ends, done = np.cumsum(sizes, dtype=np.int64), 0
        window_bytes = files.layout(number).window_bytes
        while done < len(positions):
            stop = max(done + 1, int(ends.searchsorted(ends[done] + window_bytes)))
            records = self._gathered(number, starts[done:stop], sizes[done:stop])
            yield from files.blocks(number, records, source_keys(positions[done:stop]))
            done = stop

    def _gathered(self, number: int, starts: Positions, sizes: Any) -> Records:
        with self._files.open(number) as file:
            parts = file.read_ranges(zip(starts.tolist(), sizes.tolist(), strict=True))
            file.check_unchanged()
        return Records(b"".join(parts), np.append(0, np.cumsum(sizes, dtype=np.int64)), starts)
