"""Files as pieces that can be read apart from each other: row groups, or ranges of a file.

A reader's node extends one of two classes. `CountedFiles` is for formats that store how many rows
each piece has, and needs only `read_piece`. `ScannedFiles` is for formats whose records have to be
found by reading, which random access does once, in a pre-pass. For `shuffle(buffer=)`, both turn
into a `PieceByPiece`, whose pieces can come in any order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from headrace.data.blocks import Block, Failure, Rows, raising
from headrace.data.keys import Keys, Positions, counted_keys, source_keys
from headrace.graph.access import RandomAccess
from headrace.graph.context.run import Run
from headrace.graph.interfaces import ReadsFiles
from headrace.graph.node import Node, on_top
from headrace.graph.prepass import NeedsPrePass, PrePass, has_prepass
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.remainder import InputSpan, Remainder
from headrace.operators.adjacency import FileEnds
from headrace.operators.calls.calling import call_rows
from headrace.operators.combining import read_routed
from headrace.operators.expand import Expand
from headrace.operators.file_sharding import DivisibleByFiles
from headrace.storage import FileRef, file_sizes
from headrace.support.errors import DataError, PipelineError
from headrace.support.tags import NODE, SOURCE, STAGE, tagged

EVERY_FILE = slice(None)

_ROWS_PER_READ = 1 << 20


@tagged("formats.pieces.EachFile", f"{SOURCE} _count _survey")
class EachFile(RandomAccess):
    """What `survey` gives for each file's number, as the work of a pre-pass."""

    def __init__(self, name: str, count: int, survey: Callable[[int], Any]) -> None:
        super().__init__(name)
        self._count = count
        self._survey = survey

    def length(self) -> int:
        return self._count

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        for number in positions.tolist():
            yield Rows([self._survey(number)], counted_keys(number, 1))


class OneAtATime(RandomAccess):
    """A source that makes each element on its own, so that any order is as quick as another."""

    def element_at(self, position: int) -> Any:
        raise NotImplementedError

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        numbers = Rows(positions.tolist(), source_keys(positions))
        return call_rows(self.name, self.element_at, numbers, run)

    def with_pieces_permuted(self, permute: Callable[[Node], Node]) -> Node:
        return permute(self)


class Pieces(NamedTuple):
    """An entry for each piece of all files. Its bounds count rows or bytes within its file."""

    files: Positions
    numbers: Positions
    """The number of each piece within its file."""
    starts: Positions
    stops: Positions
    firsts: Positions
    """The sizes of all pieces before it, summed; and then the total."""

    @classmethod
    def build(cls, blocks: Iterator[Block]) -> Pieces:
        """Each element of `blocks` has the bounds of one file's pieces."""
        return cls.of([row for block in raising(blocks) for row in block.rows()])

    @classmethod
    def of(cls, bounds: list[Any]) -> Pieces:
        cuts = [np.asarray(each, np.int64) for each in bounds]
        files = np.repeat(np.arange(len(cuts)), [len(each) - 1 for each in cuts])
        numbers = np.concatenate([np.arange(len(each) - 1) for each in cuts])
        starts = np.concatenate([each[:-1] for each in cuts])
        stops = np.concatenate([each[1:] for each in cuts])
        return cls(files, numbers, starts, stops, np.concatenate([[0], np.cumsum(stops - starts)]))


Build = Callable[[Iterator[Block]], Pieces]


def cutting(
    name: str, count: int, cuts: Callable[[int], Any], build: Build = Pieces.build
) -> PrePass[Pieces]:
    return PrePass(f"Indexing {count:,} {name} files", EachFile(name, count, cuts), build)


@tagged("formats.pieces.PieceNumbers", f"{SOURCE} hidden=prepass")
class PieceNumbers(NeedsPrePass, RandomAccess):
    prepass: PrePass[Pieces]

    def __init__(self, pieces: PrePass[Pieces]) -> None:
        super().__init__("pieces")
        self.prepass = pieces

    def length(self) -> int:
        return len(self.prepass.result().files)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        yield Rows(positions.tolist(), positions.astype(np.uint64))


class FileSource(ReadsFiles, DivisibleByFiles):
    """A source whose saved states hold the sizes of its files."""

    def file_count(self) -> int:
        return len(self.file_paths())

    def only_files(self, chosen: slice) -> Node:
        raise PipelineError(
            f'shard(by="files") expected a reader that can leave out files, but {self.name} '
            'cannot. Write hr.files(paths).shard(by="files").flat_map(reader), or shard with '
            'by="elements".'
        )

    def file_paths(self) -> list[FileRef]:
        raise NotImplementedError

    def size(self) -> dict[str, Any]:
        return file_sizes(self.file_paths())


class IndexedFiles(FileSource, NeedsPrePass, RandomAccess):
    """Files whose pre-pass counts their records. Its result's `firsts` end in the total."""

    def length(self) -> int:
        return int(self.prepass.result().firsts.item(-1))

    def file_starts(self) -> Positions:
        starts: Positions = self.prepass.result().firsts[:-1]
        return starts

    def with_keys_in_runs(self) -> Node:
        return FileEnds(self, self) if len(self.file_paths()) > 1 else self


class ScanState(NamedTuple):
    """The state of a scan: a record at or before its count."""

    file: int = 0
    offset: int = 0
    key: int = 0


class ScannedFiles(IndexedFiles):
    """Files that can be read in order with no index, which only random access needs."""

    @property
    def sequential(self) -> bool:
        return self.prepass.node is not None


@tagged("formats.pieces.PieceByPiece", f"{STAGE} _open_inner _refs _arguments")
class PieceByPiece(FileSource, Expand):
    """The elements of `source` as an expansion of its pieces, whose order can then be changed.

    `of_files` gives the source over some of its files, with its pieces in order.
    """

    def __init__(
        self,
        name: str,
        pieces: Node,
        read_piece: Callable[[Any, Run], Iterator[Block]],
        refs: list[FileRef],
        arguments: dict[str, Any],
        of_files: Callable[[slice], Node],
    ) -> None:
        super().__init__(name, pieces, read_piece)
        self._refs = refs
        self._arguments = arguments
        self._of_files = of_files

    def only_files(self, chosen: slice) -> Node:
        return permuted_like(self, self._of_files(chosen))

    def arguments(self) -> dict[str, Any]:
        return self._arguments

    def with_keys_in_runs(self) -> Node | None:
        """Where it is a reader itself, each piece is a whole file with keys of its own."""
        return None if has_prepass(self.parent) else self

    def file_paths(self) -> list[FileRef]:
        return self._refs


def permuted_like(expansion: Expand, source: Node) -> Node:
    """`source` with its pieces permuted by the same stages as those of `expansion`, if any."""
    stages = [node for node in expansion.parent.walk() if node.inputs][::-1]
    return source.with_pieces_permuted(partial(on_top, stages)) if stages else source


class CountedFiles(IndexedFiles):
    """Files that tell how many rows each of their pieces has. A row's key is its position."""

    prepass: PrePass[Pieces]

    def __init__(
        self,
        name: str,
        refs: list[FileRef],
        cuts: Callable[[int], Any],
        build: Build = Pieces.build,
    ) -> None:
        super().__init__(name)
        self.refs = refs
        self.prepass = cutting(name, len(refs), cuts, build)

    def read_piece(
        self, piece: int, rows: Positions, run: Run, *, scattered: bool
    ) -> Iterator[Block]:
        """`rows` count within the piece. If `scattered`, other reads will come back to it."""
        raise NotImplementedError

    def file_paths(self) -> list[FileRef]:
        return self.refs

    def with_pieces_permuted(self, permute: Callable[[Node], Node]) -> Node:
        numbers = permute(PieceNumbers(self.prepass))
        return PieceByPiece(
            self.name, numbers, self._whole_piece, self.refs, self.arguments(), self.only_files
        )

    def file_starts(self) -> Positions:
        pieces = self.prepass.result()
        starts: Positions = pieces.firsts[:-1][pieces.numbers == 0]
        return starts

    def _whole_piece(self, piece: int, run: Run) -> Iterator[Block]:
        firsts = self.prepass.result().firsts
        count = firsts.item(piece + 1) - firsts.item(piece)
        for start in range(0, count, _ROWS_PER_READ):
            rows = np.arange(start, min(count, start + _ROWS_PER_READ))
            yield from self.read_piece(piece, rows, run, scattered=False)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        if not len(positions):
            return iter(())
        firsts = self.prepass.result().firsts
        scattered = not (positions[1:] > positions[:-1]).all()
        first, last = (firsts.searchsorted(positions[[0, -1]], "right") - 1).tolist()
        if first == last and not scattered:
            return self.read_piece(first, positions - firsts[first], run, scattered=False)

        def read(piece: int, rows: Positions) -> Iterator[Block]:
            return self.read_piece(piece, rows, run, scattered=scattered)

        pieces = firsts.searchsorted(positions, "right") - 1
        return read_routed(pieces, positions - firsts[pieces], read, run, wide=self.has_fixed_cost)

    def piece_by_piece(self) -> Node:
        """The same elements, in a node whose stream gives each piece to one worker."""
        numbers = PieceNumbers(self.prepass)
        pieces = PieceByPiece("pieces", numbers, self._whole_piece, [], {}, self.only_files)
        return _InPieces(self, pieces)

    def keys(self, piece: int, rows: Positions) -> Keys:
        return (rows + self.prepass.result().firsts.item(piece)).view(np.uint64)

    def failures(self, fault: DataError, keys: Keys) -> Iterator[Block]:
        for key in keys.tolist():
            yield Failure.at(self.name, key, DataError(str(fault)))


@tagged("formats.pieces._InPieces", f"{NODE} _files")
class _InPieces(FileSource, RandomAccess):
    """Splits of positions would have all workers decode a large piece, each for a part of it."""

    def __init__(self, files: CountedFiles, expansion: Node) -> None:
        super().__init__(files.name, expansion)
        self.output = self.output._replace(indexed=True, has_length=True)
        self._files = files

    def with_inputs(self, *inputs: Node) -> Self:
        """Positions go to the files, and not to the input, which is a stream."""
        clone = super().with_inputs(*inputs)
        clone.output = self.output
        return clone

    @property
    def sequential(self) -> bool:
        return True

    @property
    def has_fixed_cost(self) -> bool:
        return self._files.has_fixed_cost

    def arguments(self) -> dict[str, Any]:
        return self._files.arguments()

    def file_paths(self) -> list[FileRef]:
        return self._files.refs

    def only_files(self, chosen: slice) -> Node:
        files = self._files.only_files(chosen)
        assert isinstance(files, CountedFiles)
        return files.piece_by_piece()

    def length(self) -> int:
        return self._files.length()

    def with_keys_in_runs(self) -> Node:
        return FileEnds(self, self._files) if len(self.file_paths()) > 1 else self

    def with_pieces_permuted(self, permute: Callable[[Node], Node]) -> Node:
        return self._files.with_pieces_permuted(permute)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        return self._files.read(positions, run)

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        """It needs no state, as the count tells the position among the pieces."""
        cursor.track_nothing()
        firsts = self._files.prepass.result().firsts
        piece = int(firsts.searchsorted(cursor.count, "right")) - 1
        span = InputSpan(piece, given=cursor.count - firsts.item(piece))
        rest = Remainder(piece, spans=(span,))
        return self.inputs[0].stream(run, Cursor(cursor.count, rest.as_state()))
