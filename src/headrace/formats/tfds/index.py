"""Where a shard's records lie and, for episodes, where each of their values does.

Working that out takes a pass over the shard, so the result is kept in the user's cache folder.
`index_of` uses the file there if it is sound and matches the shard's size, time and ends, and
otherwise builds the index again. So a lost or damaged file costs only time, and processes that
build at once all succeed. The index of a damaged shard is never kept.

A file holds little-endian numbers: `_HEADER`, the arrays of `ShardIndex` in order, and a CRC-32C of
all that. Its name is a hash of the shard's path and the features, so a changed shard replaces its
old index.
"""

import hashlib
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from headrace.data.blocks import Block, Rows, raising
from headrace.data.keys import Positions, source_keys
from headrace.formats._records import crc32c
from headrace.formats.tfds.fields import Features
from headrace.formats.tfds.shards import Locations, TfdsRecord, TfdsShard
from headrace.graph.access import RandomAccess
from headrace.graph.context.run import Run
from headrace.graph.prepass import PrePass
from headrace.storage import cache_folder
from headrace.support.errors import DataError
from headrace.support.tags import tagged

VERSION = 1
FAULTY = -1
"""The length of an episode that cannot be read."""

_MAGIC = b"HRACEIDX"
# Magic and version; the shard's fingerprint, size and time; the length of each array.
_HEADER = struct.Struct("<8sIIqq4q")
_IDENTITY_BYTES = 32
_DTYPES = "<i8", "<i8", "<i8", "<u4"


class RecordSurvey(Protocol):
    """What to note of each record, besides its place."""

    features: Features

    def length(self, record: TfdsRecord) -> int:
        """Raises `DataError` unless the record fits the features."""


class ShardIndex(NamedTuple):
    offsets: Positions
    """Where each record starts, and then the end. With no survey, the other arrays are empty."""
    lengths: Positions
    bounds: Positions
    """Where each record's table starts in `tables`, and then the end."""
    tables: Locations


def index_of(shard: TfdsShard, survey: RecordSurvey | None) -> ShardIndex:
    name = file_name(shard, survey)
    identity = _MAGIC, VERSION, shard.fingerprint(), shard.size, shard.version
    index = _parsed(cache_folder.recall(name), _HEADER.pack(*identity, 0, 0, 0, 0))
    if index is None:
        index = _built(shard, survey)
        # A damaged shard may be put right by a copy with the same size, time and ends.
        if len(index.offsets) == shard.records + 1 and FAULTY not in index.lengths:
            arrays = [np.asarray(a, dtype) for a, dtype in zip(index, _DTYPES, strict=True)]
            header = _HEADER.pack(*identity, *map(len, arrays))
            contents = b"".join([header, *(array.tobytes() for array in arrays)])
            cache_folder.publish(name, contents + crc32c(contents).to_bytes(4, "little"))
    return index


def file_name(shard: TfdsShard, survey: RecordSurvey | None) -> str:
    described = survey.features.description.encode() if survey else b""
    digest = hashlib.sha256(os.fsencode(shard.path) + b"\0" + described).hexdigest()
    return f"tfds-index-{VERSION}/{digest[:40]}"


def _parsed(contents: bytes | None, header: bytes) -> ShardIndex | None:
    """None unless it is sound, and of the version of the shard that `header` tells."""
    if not contents or len(contents) < _HEADER.size + 4:
        return None
    counts = _HEADER.unpack_from(contents)[-4:]
    sizes = [count * np.dtype(dtype).itemsize for count, dtype in zip(counts, _DTYPES, strict=True)]
    if (
        contents[:_IDENTITY_BYTES] != header[:_IDENTITY_BYTES]
        or crc32c(contents[:-4]) != int.from_bytes(contents[-4:], "little")
        or min(counts) < 0
        or _HEADER.size + sum(sizes) + 4 != len(contents)
    ):
        return None
    starts = np.cumsum([_HEADER.size, *sizes]).tolist()
    return ShardIndex._make(map(np.frombuffer, [contents] * 4, _DTYPES, counts, starts))


def _built(shard: TfdsShard, survey: RecordSurvey | None) -> ShardIndex:
    if shard.remote and survey and (index := _built_in_one_pass(shard, survey)):
        return index
    offsets, nothing = shard.offsets(), np.empty(0, np.int64)
    tables = [np.empty(0, np.uint32)]
    if survey is None or len(offsets) != shard.records + 1:
        return ShardIndex(offsets, nothing, nothing, tables[0])
    lengths = np.full(shard.records, FAULTY)
    for number in range(shard.records):
        try:
            record = survey.features.record(shard, number, *offsets[number : number + 2].tolist())
            lengths[number] = survey.length(record)
            tables.append(record.table)
        except DataError:  # it is raised again, at its place in the order, when the record is read
            tables.append(tables[0])
    return ShardIndex(offsets, lengths, np.cumsum(list(map(len, tables))), np.concatenate(tables))


def _built_in_one_pass(shard: TfdsShard, survey: RecordSurvey) -> ShardIndex | None:
    """None if there is any fault."""
    offsets, lengths, tables = [0], [], [np.empty(0, np.uint32)]
    for number, (start, stop, payload) in enumerate(shard.sound_records()):
        try:
            record = survey.features.record_from(shard, number, start, payload)
            lengths.append(survey.length(record))
        except DataError:
            return None
        offsets.append(stop)
        tables.append(record.table)
    if not lengths or len(lengths) != shard.records:
        return None
    bounds = np.cumsum(list(map(len, tables)))
    return ShardIndex(np.array(offsets), np.array(lengths), bounds, np.concatenate(tables))


@tagged("formats.tfds.index._EachShard")
class _EachShard(RandomAccess):
    """The index of each shard, worked out at first need."""

    def __init__(self, name: str, shards: list[TfdsShard], survey: RecordSurvey | None) -> None:
        super().__init__(name)
        self._shards = shards
        self._survey = survey
        self.known: dict[int, ShardIndex] = {}

    def made_from(self) -> object:
        return self._shards, self._survey

    def length(self) -> int:
        return len(self._shards)

    def get(self, number: int) -> ShardIndex:
        if number not in self.known:
            self.known[number] = index_of(self._shards[number], self._survey)
        return self.known[number]

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        for i, number in enumerate(positions.tolist()):
            index = self.known.get(number) or index_of(self._shards[number], self._survey)
            yield Rows([tuple(index)], source_keys(positions[i : i + 1]))


class _AllShards:
    """Their indexes end to end, since workers share large arrays and copy small ones."""

    def __init__(self, blocks: Iterator[Block]) -> None:
        # Grown in place, as parts that are joined and freed would stay in the heap as holes.
        buffers, sizes = [bytearray() for _ in _DTYPES], [[0] * len(_DTYPES)]
        for row in (row for block in raising(blocks) for row in block.rows()):
            sizes.append(list(map(len, row)))
            for buffer, part, dtype in zip(buffers, row, _DTYPES, strict=True):
                buffer.extend(np.asarray(part, dtype).tobytes())
        self._bounds = list(np.cumsum(sizes, axis=0).T)
        self._arrays = [np.frombuffer(b, dtype) for b, dtype in zip(buffers, _DTYPES, strict=True)]

    def get(self, number: int) -> ShardIndex:
        pairs = zip(self._arrays, self._bounds, strict=True)
        return ShardIndex._make(array[at[number] : at[number + 1]] for array, at in pairs)


@tagged("formats.tfds.index.Indexes", "_each hidden=prepass")
class Indexes:
    """A loader makes them all in a pre-pass. Without one, each is made when it is first needed,
    so that a look at one episode of a terabyte does not wait for the rest."""

    def __init__(self, name: str, shards: list[TfdsShard], survey: RecordSurvey | None) -> None:
        self._each = _EachShard(name, shards, survey)
        self.prepass = PrePass(f"Indexing {len(shards):,} shards", self._each, self._gathered)

    def _gathered(self, blocks: Iterator[Block]) -> _AllShards:
        result = _AllShards(blocks)
        self._each.known = {}
        return result

    def __getstate__(self) -> dict[str, object]:
        if self.prepass.node is None:
            self._each.known = {}  # views, which would be sent as copies
        return vars(self)

    def get(self, number: int) -> ShardIndex:
        index = self._each.known.get(number)
        if index is None and self.prepass.node is None:
            index = self._each.known[number] = self.prepass.result().get(number)
        return index or self._each.get(number)
