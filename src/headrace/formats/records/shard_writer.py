"""Writes records into TFRecord shards. A piece is a framed record, so a segment is a shard."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from headrace.formats import _records
from headrace.formats.records.reader import checksum
from headrace.formats.writing.drafts import DraftFolder, sync
from headrace.formats.writing.driver import Unwritable, Writer

SHARD_BYTES = 256_000_000
"""Where nobody has chosen the number of shards, one ends once it has this size."""

_BUFFER_BYTES = 1 << 20
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4


def framed(payload: bytes) -> bytes:
    if len(payload) > _records.MAX_RECORD_BYTES:
        raise Unwritable(
            f"it has {len(payload):,} bytes, but the limit is {_records.MAX_RECORD_BYTES:,}."
        )
    length = len(payload).to_bytes(_LENGTH_BYTES, "little")
    return b"".join((length, checksum(length), payload, checksum(payload)))


def shard_name(stem: str, number: int, count: int) -> str:
    digits = max(5, len(str(count)))
    return f"{stem}-{number:0{digits}}-of-{count:0{digits}}"


def equal_runs(count: int, shards: int) -> list[int]:
    return [count * (n + 1) // shards - count * n // shards for n in range(shards)]


class ShardWriter(Writer):
    def __init__(self, shards: int | None, total: int | None) -> None:
        self.shards = shards
        runs = equal_runs(total, shards) if shards and total else ()
        self._ends = set(itertools.accumulate(runs))

    def is_full(self, draft: DraftFolder) -> bool:
        if self.shards is None:
            return draft.journal.open_bytes >= SHARD_BYTES
        return draft.count in self._ends

    def arrange(self, draft: DraftFolder, shards: list[Path], lengths: list[int]) -> None:
        """Makes the shards. A stream was counted only at its end, so it is copied."""
        if lengths == draft.journal.closed:
            for number, shard in enumerate(shards):
                if draft.segment(number).exists():
                    draft.segment(number).rename(shard)
            return
        records = _records_in(draft)
        for shard, length in zip(shards, lengths, strict=True):
            with shard.open("wb", _BUFFER_BYTES) as file:
                file.writelines(itertools.islice(records, length))
            sync(shard)


def _records_in(draft: DraftFolder) -> Iterator[bytes]:
    for number in range(len(draft.journal.closed)):
        with draft.segment(number).open("rb", _BUFFER_BYTES) as file:
            while length := file.read(_LENGTH_BYTES):
                yield length + file.read(int.from_bytes(length, "little") + 2 * _CHECKSUM_BYTES)
