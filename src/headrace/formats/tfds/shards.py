"""A shard and its records. No other module of the reader opens one or knows its framing."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from headrace.core.blocks import Failure
from headrace.core.bounded_cache import BoundedCache
from headrace.core.errors import DataError
from headrace.core.keys import Positions
from headrace.core.run import Run
from headrace.core.scope import Scope
from headrace.formats import _records
from headrace.formats._records import OpenFile
from headrace.formats.examples import Whole
from headrace.formats.local import LocalFile, Stamp
from headrace.formats.records import RecordReader, Stretch, sniff

Table = npt.NDArray[np.uint32]
"""Where a record's values lie. See native/records/locations.h."""

OPEN_FILES = 128
"""For each process. macOS allows 256 in all by default."""

_HEADER_BYTES = 12
_RECORDS_PER_SCAN = 1 << 16  # a scan cannot be interrupted
_SAMPLED_BYTES = 4096

_open_files: BoundedCache[OpenFile] = BoundedCache(OPEN_FILES)


class Shard(NamedTuple):
    """One version of a file. Reading another is an error."""

    path: str
    size: int
    modified_ns: int
    records: int
    """As the metadata has it."""
    label: str
    """How errors name its records, such as "bridge, split 'train', episode"."""
    first: int
    """The number of its first record in the split."""

    def _local(self) -> LocalFile:
        try:
            return LocalFile(self.path, Stamp(self.size, self.modified_ns))
        except OSError as error:
            raise DataError(f"{self.path} cannot be read: {error.strerror}.") from None

    def opened(self) -> OpenFile:
        file = _open_files.find(self)
        if file is None:
            file = OpenFile(self._local().descriptor, self.size, self.modified_ns)
            _open_files.put(self, file)
        return file

    def changed(self) -> DataError:
        with self._local() as file:
            return file.changed()

    def fingerprint(self) -> int:
        """Of both ends, for copies and archives that keep a file's size and time."""
        with self._local() as file:
            last = max(0, self.size - _SAMPLED_BYTES)
            ends = file.read(0, _SAMPLED_BYTES) + file.read(last, _SAMPLED_BYTES)
            file.check_unchanged()
        return _records.crc32c(ends)

    def offsets(self) -> Positions:
        """Of each record, and then of the end. A damaged stretch counts as a record."""
        parts = [np.zeros(1, np.int64)]
        with self._local() as file:
            reader = _records.Reader(file.descriptor, size=self.size)
            while len(bounds := reader.scan(_RECORDS_PER_SCAN)) > 1:
                parts.append(bounds[1:])
            file.check_unchanged()
        return np.concatenate(parts)

    def payload(self, number: int, start: int, stop: int) -> bytes:
        """Of the record between these offsets, with its checksums verified."""
        payload = self.opened().read_payload(start, stop - start)
        if payload is None:
            raise self.fault(number, start, stop) or self.changed()
        return payload

    def fault(self, number: int, start: int, stop: int) -> DataError | None:
        """What is wrong with the framing of a record, if anything is."""
        with self._local() as file, Scope() as scope:
            if compression := sniff(file):
                return DataError(
                    f"{self.path} is compressed with {compression}, which TFDS never does to a "
                    "shard. Decompress it."
                )
            stretch = Stretch(0, file.stamp, start, stop, number, 1, 0)
            block = next(RecordReader("", Whole(raw=True)).stretch(file, stretch, Run(scope)))
        return DataError(str(block.error)) if isinstance(block, Failure) else None


def stat_shard(path: str) -> Stamp | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (Path would treble the time for a thousand shards)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Stamp(status.st_size, status.st_mtime_ns)


class Misfit(DataError):
    """A fault in one field, which whoever knows the record and the step has yet to name."""


class Record:
    """Reads any few of a record's values: from its payload if that is at hand, or else the file."""

    __slots__ = ("_base", "_payload", "number", "offset", "shard", "table")

    def __init__(
        self, shard: Shard, number: int, offset: int, table: Table, payload: bytes | None = None
    ) -> None:
        self.shard = shard
        self.number = number
        self.offset = offset
        self.table = table
        self._payload = payload
        self._base = offset + _HEADER_BYTES if payload is None else 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _record_from, (tuple(self.shard), self.number, self.offset, self.table.tobytes())

    def count(self, key: int) -> int:
        return self.table.item(4 * key + 1)

    def kind(self, key: int) -> int:
        return self.table.item(4 * key)

    def entries(self, keys: int) -> bytes:
        """Equal for two records only if these first keys have the same kinds and counts."""
        return self.table[: 4 * keys].tobytes()

    def numbers(self, key: int, rows: Positions | int, out: npt.NDArray[Any]) -> None:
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


def located(
    shard: Shard, number: int, fault: str, place: str = "", offset: int | None = None
) -> DataError:
    named = offset is None or shard.path in fault
    file = "" if named else f" It is in {shard.path}, record {number} at byte offset {offset}."
    return DataError(f"{shard.label} {shard.first + number}{place}: {fault}{file}")


def _record_from(shard: tuple[Any, ...], number: int, offset: int, table: bytes) -> Record:
    return Record(Shard._make(shard), number, offset, np.frombuffer(table, np.uint32))
