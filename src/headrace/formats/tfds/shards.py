"""A shard and its records. No other module of the reader opens one or knows its framing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from headrace.data.blocks import Failure
from headrace.data.keys import Array, Positions
from headrace.formats import _records
from headrace.formats._records import OpenFile
from headrace.formats.records.examples import WholeRecords
from headrace.formats.records.reader import RecordReader, Stretch, checksum, offsets_in, sniff
from headrace.graph.context.run import Run
from headrace.graph.context.scope import Scope
from headrace.storage import FileHandle, FileRef, FileSpan, Stamp
from headrace.storage.local import LocalRef
from headrace.support.bounded_cache import BoundedCache
from headrace.support.errors import DataError
from headrace.support.tags import tagged

Locations = npt.NDArray[np.uint32]
"""Where a record's values lie. See native/records/locations.h."""

OPEN_FILES = 128
"""For each process. macOS allows 256 in all by default."""

HEADER_BYTES = 12
_FRAMING_BYTES = 16
_ENTRY_WORDS = 4  # For each key, a table has its kind, its count, its first piece and their number.
_REMOTE_FILES = 16  # each keeps what it fetched last
_SAMPLED_BYTES = 4096

_open_files: BoundedCache[OpenFile] = BoundedCache(OPEN_FILES)
_remote_files: BoundedCache[FileHandle] = BoundedCache(_REMOTE_FILES)


@tagged("formats.tfds.shards.Shard")
class TfdsShard(NamedTuple):
    """One version of a file. Reading another is an error."""

    path: str
    size: int
    version: int
    records: int
    """As the metadata has it."""
    label: str
    """How errors name its records, such as "bridge, split 'train', episode"."""
    first: int
    """The number of its first record in the split."""
    remote: FileRef | None = None
    """A local shard goes by its path, which is quicker to hash and to pickle."""

    @classmethod
    def of(cls, ref: FileRef, stamp: Stamp, records: int, label: str, first: int) -> TfdsShard:
        return cls(ref.path, *stamp, records, label, first, ref if ref.remote else None)

    @property
    def ref(self) -> FileRef:
        return self.remote or LocalRef(self.path)

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.size, self.version)

    @property
    def is_framed(self) -> bool:
        """Whether offsets are those of the file, as they are in TFRecord. See `packed`."""
        return True

    def span(self, start: int, stop: int) -> FileSpan:
        return FileSpan(self.ref, self.stamp, start, stop)

    def open(self) -> FileHandle:
        try:
            return self.ref.open(self.stamp)
        except OSError as error:
            raise DataError(f"{self.path} cannot be read: {error.strerror}.") from None

    def opened(self) -> OpenFile | Callable[[int, int], bytes]:
        """What native code reads from, kept for the next time."""
        file = _open_files.find(self)
        if file is None:
            if self.remote:
                return _remote_files.get(self, self.open).read
            file = _open_files.put(self, OpenFile(self.open().source, self.size, self.version))
        return file

    def changed(self) -> DataError:
        with self.open() as file:
            return file.changed()

    def fingerprint(self) -> int:
        """A checksum of both ends, since copies and archives can keep a file's size and time."""
        if self.remote and self.version:
            return 0
        with self.open() as file:
            last = max(0, self.size - _SAMPLED_BYTES)
            ends = file.read(0, _SAMPLED_BYTES) + file.read(last, _SAMPLED_BYTES)
            file.check_unchanged()
        return _records.crc32c(ends)

    def offsets(self) -> Positions:
        """The offset of each record, and then the end. A damaged stretch is one record."""
        with self.open() as file:
            return offsets_in(file)

    def sound_records(self) -> Iterator[tuple[int, int, bytes]]:
        """The start, stop and payload of each, in one pass and with no index.

        It ends early at any damage, and before the last record if the count turns out wrong.
        """
        with self.open() as file:
            file.read_ahead()
            start = 0
            for number in range(self.records):
                header = file.read(start, HEADER_BYTES)
                stop = start + int.from_bytes(header[:8], "little") + _FRAMING_BYTES
                if stop > self.size or (stop == self.size) != (number == self.records - 1):
                    return
                if (payload := _payload_of(file.read, start, stop)) is None:
                    return
                file.check_unchanged()
                yield start, stop, payload
                start = stop

    def payload(self, number: int, start: int, stop: int) -> bytes:
        """The payload of the record between these offsets, with its checksums verified."""
        file = self.opened()
        if isinstance(file, OpenFile):
            payload = file.read_payload(start, stop - start)
        else:
            payload = _payload_of(file, start, stop)
        if payload is None:
            raise self.fault(number, start, stop) or self.changed()
        return payload

    def fault(self, number: int, start: int, stop: int) -> DataError | None:
        """What is wrong with the framing of a record, if anything is."""
        with self.open() as file, Scope() as scope:
            if compression := sniff(file):
                return DataError(
                    f"{self.path} is compressed with {compression}, which TFDS never does to a "
                    "shard. Decompress it."
                )
            stretch = Stretch(0, file.stamp, start, stop, number, 1, 0)
            block = next(
                RecordReader("", WholeRecords(raw=True)).stretch(file, stretch, Run(scope))
            )
        return DataError(str(block.error)) if isinstance(block, Failure) else None


def _payload_of(read: Callable[[int, int], bytes], start: int, stop: int) -> bytes | None:
    header, length = read(start, HEADER_BYTES), stop - start - _FRAMING_BYTES
    if not _records.has_header(header) or int.from_bytes(header[:8], "little") != length:
        return None
    if length > _records.MAX_RECORD_BYTES:
        return None
    rest = read(start + HEADER_BYTES, length + 4)
    payload = rest[:length]
    return payload if checksum(payload) == rest[length:] else None


class Misfit(DataError):
    """A fault in one field, which whoever knows the record and the step has yet to name."""


@tagged("formats.tfds.shards.Record")
class TfdsRecord:
    """Reads any few of a record's values: from its payload if that is at hand, or else the file."""

    __slots__ = ("_base", "_payload", "number", "offset", "shard", "table")

    def __init__(
        self,
        shard: TfdsShard,
        number: int,
        offset: int,
        table: Locations,
        payload: bytes | None = None,
    ) -> None:
        self.shard = shard
        self.number = number
        self.offset = offset
        self.table = table
        self._payload = payload
        self._base = offset + HEADER_BYTES if payload is None else 0

    def __reduce__(self) -> tuple[Any, ...]:
        shard = type(self.shard), tuple(self.shard)
        return _record_from, (*shard, self.number, self.offset, self.table.tobytes())

    def count(self, key: int) -> int:
        return self.table.item(_ENTRY_WORDS * key + 1)

    def kind(self, key: int) -> int:
        return self.table.item(_ENTRY_WORDS * key)

    def entries(self, keys: int) -> bytes:
        """Equal for two records only if these first keys have the same kinds and counts."""
        return self.table[: _ENTRY_WORDS * keys].tobytes()

    def span(self, key: int) -> FileSpan:
        """The bytes of the file from the first of a key's values to the last."""
        kind, _, first, pieces = self.table[_ENTRY_WORDS * key : _ENTRY_WORDS * (key + 1)].tolist()
        width = 2 if kind == _records.Kind.BYTES.value else 3
        places = self.table[first : first + width * pieces].astype(np.int64)
        starts, base = places[::width], self.offset + HEADER_BYTES
        stop = int((starts + places[1::width]).max(initial=0))
        return self.shard.span(base + int(starts.min(initial=stop)), base + stop)

    def numbers(self, key: int, rows: Positions | int, out: Array) -> None:
        """Fills `out` with these rows, which are as wide as it takes."""
        source = self._payload or self.shard.opened()
        outcome = _records.read_rows(source, self._base, self.table, key, rows, out)
        if outcome != _records.READ:
            if outcome == _records.CHANGED:
                raise self.shard.changed()
            raise Misfit(f"expected {out.dtype}, but a stored number is outside its range.")

    def strings(self, key: int, indices: Positions | int) -> list[bytes]:
        source = self._payload or self.shard.opened()
        strings = _records.read_strings(source, self._base, self.table, key, indices)
        if strings is None:
            raise self.shard.changed()
        return strings

    def error(self, fault: object, field: str, step: int | None = None) -> DataError:
        place = f"{'' if step is None else f', step {step}'}, field {field!r}"
        return located(self.shard, self.number, f"{fault}", place, self.offset)


def numbers_of_each(records: list[TfdsRecord], key: int, rows: Positions, out: Array) -> None:
    """`TfdsRecord.numbers`, with a row of `rows` and of `out` for each record."""
    # A part keeps its files open, so it must not have more than their cache does.
    step = _REMOTE_FILES if records[0].shard.remote else OPEN_FILES // 2
    for start in range(0, len(records), step):
        part = slice(start, start + step)
        if not _records.read_rows_of_each(_places(records[part]), key, rows[part], out[part]):
            for record, wanted, row in zip(records[part], rows[part], out[part], strict=True):
                record.numbers(key, wanted, row)  # which tells what is wrong


def _places(records: list[TfdsRecord]) -> list[Any]:
    shards = {id(record.shard): record.shard for record in records if not record._payload}
    opened = {number: shard.opened() for number, shard in shards.items()}
    return [(r._payload or opened[id(r.shard)], r._base, r.table) for r in records]


def located(
    shard: TfdsShard, number: int, fault: str, place: str = "", offset: int | None = None
) -> DataError:
    named = offset is None or shard.path in fault
    at = f" at byte offset {offset}" if shard.is_framed else ""
    file = "" if named else f" It is in {shard.path}, record {number}{at}."
    return DataError(f"{shard.label} {shard.first + number}{place}: {fault}{file}")


def _record_from(
    kind: type[TfdsShard], shard: tuple[Any, ...], number: int, offset: int, table: bytes
) -> TfdsRecord:
    return TfdsRecord(kind._make(shard), number, offset, np.frombuffer(table, np.uint32))
