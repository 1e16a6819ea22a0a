"""`tfds`: the records of a prepared dataset."""

from __future__ import annotations

import bisect
import copy
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from headrace.api.dataset import Indexed
from headrace.data.blocks import Block, Rows
from headrace.data.keys import Positions, counted_keys
from headrace.formats.pieces import OneAtATime, permuted_like
from headrace.formats.tfds.directory import INFO, Directory
from headrace.formats.tfds.fields import Features, features_of
from headrace.formats.tfds.index import Indexes, RecordSurvey, ShardIndex
from headrace.formats.tfds.packed import SHARD_TYPES
from headrace.formats.tfds.shards import Misfit, TfdsShard, located
from headrace.formats.tfds.splits import Piece, pieces_of
from headrace.graph.context.run import Run
from headrace.graph.node import Node
from headrace.graph.prepass import NeedsPrePass
from headrace.operators.adjacency import FileEnds
from headrace.operators.calls.calling import call_rows
from headrace.operators.expand import Expand
from headrace.operators.file_sharding import DivisibleByFiles
from headrace.operators.sources import Items
from headrace.storage import (
    CacheFolder,
    FileSpan,
    StorageOptions,
    holding,
    remote_options,
    stamp_all,
)
from headrace.support.errors import DataError
from headrace.support.tags import SOURCE, STAGE, tagged

_REMOTE_READ_BYTES = 32 << 20
_RECORDS_PER_BLOCK = 256


def tfds(
    dir: str | os.PathLike[str],
    split: str = "train",
    *,
    decode: bool = True,
    storage_options: StorageOptions = None,
    local_cache: CacheFolder = None,
    local_cache_size: int | str = "100GB",
) -> Indexed[dict[str, Any]]:
    """A nested dict for each record of a dataset that TensorFlow Datasets prepared, in file order.

    If the dataset has several configurations, it reads the default one that `.config/metadata.json`
    names. For another, pass its folder. A percentage in `split` is rounded to the nearest record.

    Args:
        dir: The folder with `dataset_info.json`, or the dataset's folder above it, of which the
            latest version is read. It may be an fsspec URL.
        split: As in TFDS: `"train"`, `"train[:75%]"`, `"train[10:200]+test"`, `"all"`.
        decode: With False, images, video frames and sound files stay `bytes`.
        storage_options: For fsspec, such as credentials.
        local_cache: A folder in which to keep what is fetched from URLs, for all ranks and runs.
        local_cache_size: The most that it holds. What was used longest ago makes room.

    >>> records = hr.tfds("demo_robot", split="train[:50%]")
    >>> len(records), sorted(records[0])
    (6, ['episode_metadata', 'steps'])
    """
    options = remote_options(storage_options, local_cache, local_cache_size)
    directory = Directory(dir, options)
    return Indexed(Tfds(directory, split, checked_features(directory, decode=decode)))


def checked_features(directory: Directory, *, decode: bool = True) -> Features:
    try:
        return features_of(directory.leaves, decode=bool(decode))
    except Misfit as error:
        raise DataError(f"{directory.folder}: {error} Rename one in features.json.") from None


class SplitNode(DivisibleByFiles, NeedsPrePass, OneAtATime):
    """An element for each record of a split."""

    files_are = "shards"

    def __init__(
        self, name: str, noun: str, directory: Directory, split: str, survey: RecordSurvey | None
    ) -> None:
        super().__init__(name)
        lengths = {key: each.shard_lengths for key, each in directory.splits.items()}
        pieces = pieces_of(split, lengths, directory.name)
        shards = _shards(directory, pieces, noun)
        pieces = [piece for piece in pieces if piece.start < piece.stop]
        numbers = {key: n for n, key in enumerate(dict.fromkeys(piece[:2] for piece in pieces))}
        self._shards = [shards[key] for key in numbers]
        self._firsts = [0, *itertools.accumulate(piece.stop - piece.start for piece in pieces)]
        self._pieces = [(numbers[piece[:2]], piece.start) for piece in pieces]
        self._indexes = Indexes(name, self._shards, survey)
        self.prepass = self._indexes.prepass
        self._split = split
        self._survey = survey

    def file_count(self) -> int:
        return len(self._shards)

    def only_files(self, chosen: slice) -> Self:
        numbers = {old: new for new, old in enumerate(range(len(self._shards))[chosen])}
        kept = [i for i, (which, _) in enumerate(self._pieces) if which in numbers]
        part = copy.copy(self)
        part._shards = self._shards[chosen]
        lengths = (self._firsts[i + 1] - self._firsts[i] for i in kept)
        part._firsts = [0, *itertools.accumulate(lengths)]
        part._pieces = [(numbers[self._pieces[i][0]], self._pieces[i][1]) for i in kept]
        part._indexes = Indexes(self.name, part._shards, self._survey)
        part.prepass = part._indexes.prepass
        return part

    def arguments(self) -> dict[str, Any]:
        return {"split": self._split}

    def length(self) -> int:
        return self._firsts[-1]

    def file_starts(self) -> Positions:
        return np.array(self._firsts[:-1], np.int64)

    def with_keys_in_runs(self) -> Node:
        return FileEnds(self, self)

    def _place(self, position: int) -> tuple[int, int]:
        """The shard's number, and the record's number in it."""
        piece = bisect.bisect_right(self._firsts, position) - 1
        which, start = self._pieces[piece]
        return which, start + position - self._firsts[piece]

    def element_at(self, position: int) -> Any:
        which, number = self._place(position)
        shard = self._shards[which]
        try:
            index = self._indexes.get(which)
        except DataError as error:
            raise located(shard, number, str(error)) from None
        if len(index.offsets) != shard.records + 1:
            raise located(shard, number, _miscounted(shard, index.offsets))
        return self.element(shard, index, number)

    def element(self, shard: TfdsShard, index: ShardIndex, number: int) -> Any:
        raise NotImplementedError


@tagged(
    "formats.tfds.source.Tfds",
    f"{SOURCE} _shards _firsts _pieces _indexes hidden=prepass _split _features _remote",
)
class Tfds(SplitNode):
    def __init__(self, directory: Directory, split: str, features: Features) -> None:
        super().__init__("tfds", "record", directory, split, None)
        self._features = features
        self._remote = directory.folder.remote

    def with_pieces_permuted(self, permute: Callable[[Node], Node]) -> Node:
        shards = Items("shards", list(itertools.pairwise(self._firsts)))
        return _ShardByShard(self, shards, self._read_between).with_pieces_permuted(permute)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        in_spans = self._remote and all(shard.is_framed for shard in self._shards[:1])
        return self._read_remote(positions, run) if in_spans else super().read(positions, run)

    def _read_remote(self, positions: Positions, run: Run) -> Iterator[Block]:
        first, spans, size = 0, [], 0
        for stop, position in enumerate(positions.tolist(), 1):
            if span := self._span(position):
                spans.append(span)
                size += span.stop - span.start
            if size >= _REMOTE_READ_BYTES or stop == len(positions):
                with holding(spans):
                    yield from super().read(positions[first:stop], run)
                first, spans, size = stop, [], 0

    def _span(self, position: int) -> FileSpan | None:
        which, number = self._place(position)
        try:
            bounds = self._indexes.get(which).offsets[number : number + 2].tolist()
        except DataError:  # it is raised again at its place
            return None
        return self._shards[which].span(*bounds) if len(bounds) == 2 else None

    def _read_between(self, bounds: tuple[int, int], run: Run) -> Iterator[Block]:
        position, stop = bounds
        which, number = self._place(position)
        if self._remote and not number:  # an index would cost a pass of its own
            shard = self._shards[which]

            def decode(record: tuple[int, tuple[int, int, bytes]]) -> Any:
                number, (start, _, payload) = record
                features = self._features
                return features.tree.decode(features.record_from(shard, number, start, payload))

            records = enumerate(itertools.islice(shard.sound_records(), stop - position))
            count = 1
            while some := list(itertools.islice(records, count)):
                rows = Rows(some, counted_keys(position, len(some)))
                position += len(some)
                count = min(_RECORDS_PER_BLOCK, 1 + run.block_bytes // (1 + len(some[-1][1][2])))
                yield from call_rows(self.name, decode, rows, run)
        if position < stop:
            yield from self.read(np.arange(position, stop), run)

    def element(self, shard: TfdsShard, index: ShardIndex, number: int) -> Any:
        start, stop = index.offsets.item(number), index.offsets.item(number + 1)
        return self._features.tree.decode(self._features.record(shard, number, start, stop))


@tagged("formats.tfds.source._ShardByShard", f"{STAGE} _open_inner _described")
class _ShardByShard(DivisibleByFiles, Expand):
    files_are = SplitNode.files_are

    def __init__(self, whole: Tfds, shards: Node, read: Callable[..., Iterator[Block]]) -> None:
        super().__init__(whole.name, shards, read)
        self._described = whole.arguments(), whole.size()
        self._whole = whole

    def file_count(self) -> int:
        return self._whole.file_count()

    def only_files(self, chosen: slice) -> Node:
        return permuted_like(self, self._whole.only_files(chosen))

    def arguments(self) -> dict[str, Any]:
        return self._described[0]

    def size(self) -> dict[str, Any]:
        return self._described[1]


def _shards(
    directory: Directory, pieces: list[Piece], noun: str
) -> dict[tuple[str, int], TfdsShard]:
    paths = {(p.split, p.shard): directory.shard_path(p.split, p.shard) for p in pieces}
    stamps = {
        key: stamp for key, stamp in zip(paths, stamp_all([*paths.values()]), strict=True) if stamp
    }
    if missing := [key for key in paths if key not in stamps]:
        split, number = missing[0]
        others = f", and so are {len(missing) - 1:,} more" if missing[1:] else ""
        part = f", or read those before it with split='{split}[:{number}shard]'" if number else ""
        raise DataError(
            f"{directory.name}, split {split!r}: the shard {paths[split, number]} is missing"
            f"{others}. Download the rest of the dataset{part}."
        )
    shards = {}
    for split, number, first, _, _ in pieces:
        key, label = (split, number), f"{directory.name}, split {split!r}, {noun}"
        records = directory.splits[split].shard_lengths[number]
        shard = shards[key] = SHARD_TYPES[directory.format].of(
            paths[key], stamps[key], records, label, first
        )
        if shard.size and not records and len(offsets := shard.offsets()) > 1:
            fault = _miscounted(shard, offsets)  # no read would ever come to it
            raise DataError(f"{directory.name}, split {split!r}: {fault}")
    return shards


def _miscounted(shard: TfdsShard, offsets: Positions) -> str:
    found = len(offsets) - 1
    fault = shard.fault(found - 1, *offsets[-2:].tolist()) if found else None
    return (
        f"{INFO} gives {shard.path} {shard.records:,} records, but it has {found:,}. "
        f"{fault or 'Download both again, as they do not belong together.'}"
    )
