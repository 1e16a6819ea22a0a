"""Reads the records of one TFRecord file in order, with a `Failure` in place of each bad one."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from headrace.data.blocks import Block, Failure
from headrace.data.keys import Positions, counted_keys
from headrace.formats import _records
from headrace.formats._records import Decoder, Frame, Reader, Status
from headrace.formats.records.examples import Decoding
from headrace.graph.context.run import Run
from headrace.storage import FileHandle, Stamp, compression_of
from headrace.storage.compression import Inflater
from headrace.storage.signatures import HEAD_BYTES, likely_format
from headrace.support.errors import DataError
from headrace.support.tags import tagged

MAX_INFLATED_RECORD_BYTES = 256 << 20
"""A thousandth of this on disk is enough to claim it, so it is less than in a plain file."""

RECORDS_PER_SCAN = 1 << 16  # a scan cannot be interrupted

_UNBOUNDED = 2**63 - 1
_SKIP = "Restore the file, or add skip_errors(limit) to read past the damage."


class Stretch(NamedTuple):
    """Consecutive records of one plain file. It is also a worker's split."""

    file: int
    stamp: Stamp
    start: int
    stop: int
    number: int
    """The number of the first record within its file."""
    records: int
    key: int
    """The key of the first record."""


def sniff(file: FileHandle) -> str | None:
    """The file's compression. The header goes first, as a length can look like a signature."""
    head = file.head()
    return None if _records.has_header(head) else compression_of(head)


def checksum(data: bytes) -> bytes:
    """As it is stored after a record's length, and after its payload."""
    crc = _records.crc32c(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def offsets_in(file: FileHandle) -> Positions:
    """The offset of each record, and then the file's size. A damaged stretch is one record."""
    parts = [np.zeros(1, np.int64)]
    file.read_ahead()
    reader = Reader(file.source, size=file.stamp.size)
    while len(bounds := reader.scan(RECORDS_PER_SCAN)) > 1:
        parts.append(bounds[1:])
    file.check_unchanged()
    return np.concatenate(parts)


@tagged("formats.records.RecordReader")
class RecordReader:
    """Holds no state of any read, so threads can share it."""

    def __init__(self, stage: str, decoding: Decoding[Any]) -> None:
        self.stage = stage
        self.decoding = decoding

    def plain(
        self, file: FileHandle, key: int, run: Run, number: int = 0, offset: int = 0
    ) -> Iterator[Block]:
        """An uncompressed file, from its record `number` at `offset` to its end."""
        rest = Stretch(0, file.stamp, offset, file.stamp.size, number, _UNBOUNDED, key)
        return self.stretch(file, rest, run)

    def stretch(self, file: FileHandle, stretch: Stretch, run: Run) -> Iterator[Block]:
        file.read_ahead(stretch.start, stretch.stop)
        reader = Reader(file.source, size=file.stamp.size, start=stretch.start)
        decoder = self.decoding.decoder()
        done = 0
        while done < stretch.records:
            frame = reader.read(decoder, stretch.stop, stretch.records - done, run.block_bytes)
            file.check_unchanged()
            if rows := decoder.rows:
                yield self.decoding.take(decoder, counted_keys(stretch.key + done, rows))
                done += rows
            if frame is None:
                continue
            if frame.status is Status.END:
                if stretch.records != _UNBOUNDED:
                    raise file.changed()
                return
            place = f"{file.path}, record {stretch.number + done} at byte offset {frame.offset}"
            fault = self._fault(frame, decoder, file.head(), _records.MAX_RECORD_BYTES)
            yield self._failure(stretch.key + done, place, fault)
            done += 1

    def compressed(self, file: FileHandle, compression: str, key: int, run: Run) -> Iterator[Block]:
        file.read_ahead()
        inflater = Inflater(file.read, compression)
        limit = MAX_INFLATED_RECORD_BYTES
        reader = Reader(lambda _, count: inflater.read(count), size=None, max_length=limit)
        decoder = self.decoding.decoder()
        ending: Inflater | None = None
        done = 0
        while True:
            frame = reader.read(decoder, _UNBOUNDED, _UNBOUNDED, run.block_bytes)
            file.check_unchanged()
            if rows := decoder.rows:
                yield self.decoding.take(decoder, counted_keys(key + done, rows))
                done += rows
            if frame is None:
                continue
            place = f"{file.path}, record {done} at byte offset {frame.offset} once decompressed"
            head = b"" if frame.offset else _inflated_head(file, compression)
            if frame.status in (Status.END, Status.CUT_HEADER, Status.CUT_PAYLOAD):
                if fault := _stream_fault(inflater):
                    yield self._failure(key + done, place, fault)
                    return
                if frame.status is Status.END:
                    return
            elif frame.status not in (Status.GOOD, Status.TOO_LONG) and not likely_format(head):
                # A damaged stream inflates to nonsense long before zlib notices. That is one
                # fault, whereas bad records in a sound stream are one each.
                ending = ending or inflater.at_end()
                if fault := _stream_fault(ending):
                    yield self._failure(key + done, place, fault)
                    return
            yield self._failure(key + done, place, self._fault(frame, decoder, head, limit))
            done += 1

    def _fault(self, frame: Frame, decoder: Decoder, head: bytes, limit: int) -> str:
        match frame.status:
            case Status.GOOD:
                return self.decoding.explain(decoder.refusal)
            case Status.NO_HEADER | Status.CUT_HEADER if frame.offset == 0:
                if name := likely_format(head):
                    return f"this is not a TFRecord file. It looks like {name}."
                return (
                    "this is not a TFRecord file, or its start is damaged or cut. Expected a "
                    f"length and its checksum, GZIP or ZLIB, but got {head[:12].hex(' ')}."
                )
            case Status.NO_HEADER | Status.BAD_HEADER:
                return f"the record's length does not match its checksum. {_SKIP}"
            case Status.BAD_PAYLOAD:
                return f"the record's {frame.length:,} bytes do not match their checksum. {_SKIP}"
            case Status.CUT_HEADER:
                return f"the file is cut short, inside this record's header. {_SKIP}"
            case Status.CUT_PAYLOAD:
                return (
                    f"the file is cut short, inside this record of {frame.length:,} bytes. {_SKIP}"
                )
            case _:
                fits_plain = frame.length <= _records.MAX_RECORD_BYTES
                fix = "Decompress the file to read records of up to 2 GiB." if fits_plain else _SKIP
                return (
                    f"the record claims {frame.length:,} bytes, but the limit is {limit:,}. {fix}"
                )

    def _failure(self, key: int, place: str, fault: str) -> Failure:
        return Failure.at(self.stage, key, DataError(f"{place}: {fault}"))


def _inflated_head(file: FileHandle, compression: str) -> bytes:
    return Inflater(file.read, compression).read(HEAD_BYTES)


def _stream_fault(inflater: Inflater) -> str | None:
    return inflater.fault and (
        f"{inflater.fault}, so no more records are read from it. "
        f"{inflater.fix}, or add skip_errors(limit) to go on with the next."
    )
