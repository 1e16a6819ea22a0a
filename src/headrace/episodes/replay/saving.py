"""The stored form of a ring: one file in a folder, so that one rename replaces it.

| Part | Holds, in little-endian order |
|---|---|
| start | `MAGIC`, and the format's version as uint32 |
| streams | for each: the length of its unfinished episode and its newest id, as int64 |
| links | for each step, oldest first: the distances back and ahead (`native/replay/ring.h`) |
| numbers | for each step: its stream, as uint16 |
| weights | for each step, if there are priorities: float64 |
| rows | for each step: its columns, side by side |
| summary | JSON with the options, the columns and the counters |
| end | the summary's size as uint64, and the CRC-32 of all that is before it as uint32 |
"""

from __future__ import annotations

import contextlib
import json
import os
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from headrace.episodes.replay.columns import RingColumns
from headrace.episodes.replay.ring import Ring, RingOptions
from headrace.storage.atomic import Draft, remove_abandoned
from headrace.support.errors import DataError

NAME = "replay.bin"
MAGIC, VERSION = b"HRREPLAY", 1

_START, _SIZE, _CHECKSUM = struct.Struct("<8sI"), struct.Struct("<Q"), struct.Struct("<I")
_COUNTERS = "oldest", "added", "draws", "streams", "highest"
_STREAM_BYTES, _LINK_BYTES, _WEIGHT_BYTES = 16, 10, 8
_MOST_COUNT = 2**62
_READ_BYTES = 1 << 20


def save(ring: Ring, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    remove_abandoned(folder.glob(f".{NAME}.*.unfinished"))
    path = folder / f".{NAME}.{os.urandom(8).hex()}.unfinished"
    with contextlib.closing(Draft(folder / NAME, path)) as draft:
        file, counters = draft.file, None
        file.write(_START.pack(MAGIC, VERSION))
        file.flush()
        while counters is None:  # Another process may add the first steps between these two.
            columns = ring.columns()
            counters = ring.native.write(file.fileno())
        summary = ring.options._asdict() | dict(zip(_COUNTERS, counters, strict=True))
        summary["columns"] = columns and json.loads(columns.description())
        text = json.dumps(summary).encode()
        file.seek(0, os.SEEK_END)
        file.write(text + _SIZE.pack(len(text)))
        file.write(_CHECKSUM.pack(_checksum(file, file.tell())))
        draft.sync()
        draft.publish()


def load(folder: Path, checked: Callable[..., RingOptions]) -> Ring:
    """`checked` makes the options of a capacity, a priority and a seed, or raises."""
    path = folder / NAME
    if not path.is_file():
        raise FileNotFoundError(
            f"Replay.load expected a folder that Replay.save has written, but there is no {path}."
        )
    with path.open("rb") as file:
        text, body_bytes = _summary(file, path)
        try:
            summary: dict[str, Any] = json.loads(text)
            options = checked(*(summary[name] for name in RingOptions._fields))
            described = summary["columns"]
            columns = None if described is None else RingColumns.parse(json.dumps(described))
            oldest, added, draws, streams, highest = (summary[name] for name in _COUNTERS)
            counts = oldest, added, draws, streams
            if not all(type(count) is int and 0 <= count < _MOST_COUNT for count in counts):
                raise ValueError("a counter is out of range")
            counters = oldest, added, draws, min(streams, 2**31), float(highest)
        except (ValueError, TypeError, LookupError, ArithmeticError, DataError) as error:
            raise _damaged(path, f"its summary makes no sense ({error})") from None
        step_bytes = _LINK_BYTES + _WEIGHT_BYTES * (options.priority is not None)
        step_bytes += columns.row_bytes if columns else 0
        if body_bytes != streams * _STREAM_BYTES + (added - oldest) * step_bytes:
            raise _damaged(path, f"its size is not that of {added - oldest:,} steps")
        ring = Ring(options)
        if columns is not None:
            ring.define(columns)
        if not ring.native.read(file.fileno(), _START.size, counters):
            raise _damaged(path, "its counters, links or priorities make no sense")
    return ring


def _summary(file: BinaryIO, path: Path) -> tuple[bytes, int]:
    """The summary of a file that is intact, and the size of all between the start and that."""
    size, start = os.fstat(file.fileno()).st_size, file.read(_START.size)
    inner = size - _START.size - _SIZE.size - _CHECKSUM.size
    if not start.startswith(MAGIC) or inner < 0:
        raise _damaged(path, "it does not start as one does")
    if (version := _START.unpack(start)[1]) != VERSION:
        raise DataError(
            f"{path}: expected a Replay of format version {VERSION}, but got version {version}. "
            "Load it with the Headrace that saved it, or a later one."
        )
    checksum = _checksum(file, size - _CHECKSUM.size)
    if file.read() != _CHECKSUM.pack(checksum):
        raise _damaged(path, "its checksum differs, so it is damaged or cut short")
    file.seek(_START.size + inner)
    length = min(inner, _SIZE.unpack(file.read(_SIZE.size))[0])
    file.seek(_START.size + inner - length)
    return file.read(length), inner - length


def _checksum(file: BinaryIO, size: int) -> int:
    """That of the first `size` bytes, after which the file then stands."""
    file.seek(0)
    checksum = 0
    for start in range(0, size, _READ_BYTES):
        checksum = zlib.crc32(file.read(min(_READ_BYTES, size - start)), checksum)
    return checksum


def _damaged(path: Path, fault: str) -> DataError:
    return DataError(f"{path}: expected a saved Replay, but {fault}. Restore it from a copy.")
