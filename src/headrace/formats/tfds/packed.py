"""Shards whose records are compressed, and so can only be read whole: ArrayRecord and Parquet.

A record has no bytes of its own in such a file. It gets made-up offsets, which follow from its
number, and its values are read from a copy that the process keeps for a while.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import numpy as np

from headrace.data.keys import Positions
from headrace.formats.records.array_record import PIECE_BYTES, ArrayRecordFile
from headrace.formats.tables.parquet_files import group_bounds, read_group, schema_of
from headrace.formats.tfds.shards import HEADER_BYTES, TfdsShard
from headrace.support.bounded_cache import BoundedCache
from headrace.support.errors import DataError
from headrace.support.tags import tagged

KEPT_BYTES = 256 << 20

_KEPT_SHARDS = 4096
_OFFSET_BITS = 32
_RECORDS_AHEAD = 1024
_LOCAL_BYTES_AHEAD = 1 << 18
_ENTRY_BYTES = 1024  # more than an entry takes, so that few small records are kept
_COLUMN = "data"
_WRITER_BATCH = 100

_payloads: BoundedCache[bytes] = BoundedCache(KEPT_BYTES, lambda data: len(data) + _ENTRY_BYTES)
_groups: BoundedCache[Any] = BoundedCache(KEPT_BYTES, attrgetter("nbytes"))
_bounds: BoundedCache[Positions] = BoundedCache(_KEPT_SHARDS)


class PackedShard(TfdsShard):
    __slots__ = ()

    @property
    def is_framed(self) -> bool:
        return False

    def stored_records(self) -> int:
        raise NotImplementedError

    def fetch(self, number: int) -> bytes:
        raise NotImplementedError

    def offsets(self) -> Positions:
        return np.arange(self.stored_records() + 1) << _OFFSET_BITS

    def payload(self, number: int, start: int = 0, stop: int = 0) -> bytes:
        return _payloads.get((self, number), lambda: self.fetch(number))

    def opened(self) -> Callable[[int, int], bytes]:
        return self._read

    def _read(self, offset: int, count: int) -> bytes:
        number, start = divmod(offset - HEADER_BYTES, 1 << _OFFSET_BITS)
        return self.payload(number)[start : start + count]

    def sound_records(self) -> Iterator[tuple[int, int, bytes]]:
        try:
            for number in range(self.records if self.stored_records() == self.records else 0):
                yield number << _OFFSET_BITS, (number + 1) << _OFFSET_BITS, self.payload(number)
        except DataError:  # it is raised again when the record is read by its position
            return

    def fault(self, number: int, start: int, stop: int) -> DataError | None:
        return None


@tagged("formats.tfds.packed.ArrayRecordShard")
class ArrayRecordShard(PackedShard):
    __slots__ = ()

    def stored_records(self) -> int:
        return ArrayRecordFile(self.ref, self.stamp).chunks().firsts.item(-1)

    def fetch(self, number: int) -> bytes:
        """A record that follows the last one brings the next few along."""
        in_order = _payloads.find((self, number - 1)) is not None
        numbers = np.arange(number, min(self.records, number + (_RECORDS_AHEAD if in_order else 1)))
        most_bytes = PIECE_BYTES if self.remote else _LOCAL_BYTES_AHEAD
        found = next(ArrayRecordFile(self.ref, self.stamp).read(numbers, most_bytes))
        if isinstance(found, DataError):
            raise found
        for later, payload in enumerate(found[1:], number + 1):
            _payloads.put((self, later), payload)
        return found[0]


@tagged("formats.tfds.packed.ParquetShard")
class ParquetShard(PackedShard):
    __slots__ = ()

    def _group_bounds(self) -> Positions:
        def read() -> Positions:
            schema = schema_of(self.ref, self.stamp)
            kinds = [str(field.type) for field in schema if field.name == _COLUMN]
            if kinds not in (["binary"], ["large_binary"]):
                raise DataError(
                    f"{self.path}: expected the binary column {_COLUMN!r} that TFDS writes, but "
                    f"got {schema.names!r:.200}. Read such files with hr.parquet."
                )
            return np.array(group_bounds(self.ref, self.stamp))

        return _bounds.get(self, read)

    def stored_records(self) -> int:
        return self._group_bounds().item(-1)

    def fault(self, number: int, start: int, stop: int) -> DataError | None:
        if not _WRITER_BATCH <= self.stored_records() < self.records:
            return None
        return DataError(
            f"TFDS 4.9.10 loses records when it writes over {_WRITER_BATCH} to a Parquet shard. "
            "Prepare the dataset again with file_format='array_record'."
        )

    def fetch(self, number: int) -> bytes:
        bounds = self._group_bounds()
        group = int(bounds.searchsorted(number, "right")) - 1
        column = _groups.get(
            (self, group), lambda: read_group(self.ref, self.stamp, group, [_COLUMN])[_COLUMN]
        )
        payload: bytes | None = column[number - bounds.item(group)].as_py()
        if payload is None:
            raise DataError(f"{self.path}, row {number}: expected an Example, but got a null.")
        return payload


SHARD_TYPES: dict[str, type[TfdsShard]] = {
    "tfrecord": TfdsShard,
    "array_record": ArrayRecordShard,
    "parquet": ParquetShard,
}
"""By their name in TFDS, the quickest to read first."""
