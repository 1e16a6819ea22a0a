"""`write_tfrecord`, which writes the elements of a dataset to TFRecord shards."""

from __future__ import annotations

import contextlib
import gzip
import itertools
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from headrace.api.dataset import Dataset
from headrace.formats import _records
from headrace.formats.records.example_writer import example_of
from headrace.formats.records.reader import checksum
from headrace.storage.atomic import writing_together
from headrace.support.arguments import type_name, whole_number
from headrace.support.errors import DataError

_BUFFER_BYTES = 1 << 20
_GZIP_LEVEL = 6  # zlib's default, which is much quicker than the 9 of Python's gzip


def write_tfrecord(
    dataset: Iterable[Any], path: str | os.PathLike[str], *, shards: int = 1
) -> list[str]:
    """Writes each element as a record, and returns the paths of the files.

    A dict becomes an Example: nested keys are joined with `/`, arrays are flattened, integers and
    bools are stored as int64, floats as float32, and text as UTF-8. `bytes` are written as is.

    No file appears or is replaced until all are complete, so after an error nothing has changed.

    Args:
        dataset: A finite dataset, a `Loader`, which does the work in parallel, or any iterable.
        path: Of a local file. If it ends in `.gz`, the records are compressed with GZIP.
        shards: With more than one, the files are `path-00000-of-0000N` and so on. Each has an equal
            run of the elements, so that `hr.tfrecord(f"{path}-*")` gives them back in order.

    >>> paths = hr.write_tfrecord(hr.range(10).map(lambda n: {"n": n}), "n.tfrecord", shards=2)
    >>> len(paths), hr.tfrecord(paths)[9]
    (2, {'n': array([9])})
    """
    shards = whole_number(shards, "write_tfrecord's shards", 1)
    if isinstance(dataset, str | bytes | os.PathLike | Mapping) or not isinstance(
        dataset, Iterable
    ):
        raise TypeError(
            f"write_tfrecord expected a dataset and then a path, but got {type_name(dataset)} "
            "first. For a dict of arrays, pass hr.arrays(columns)."
        )
    if isinstance(dataset, Dataset) and dataset._node.output.endless:
        raise ValueError("write_tfrecord expected data with an end. Add take(n) after repeat().")
    targets = _targets(path, shards)
    with writing_together() as create, contextlib.ExitStack() as stack:
        records, count = _counted(dataset, shards, targets[0].parent, stack)
        for number, target in enumerate(targets, 1):
            share = count * number // shards - count * (number - 1) // shards
            some = records if number == shards else itertools.islice(records, share)
            with create(target) as file:
                _write(file, some, compress=os.fspath(path).endswith(".gz"))
    return list(map(str, targets))


def _targets(path: object, shards: int) -> list[Path]:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"write_tfrecord expected the path of a file, but got {type_name(path)}.")
    if "://" in os.fspath(path):
        raise ValueError("write_tfrecord writes local files. Give a path, then upload the files.")
    base = Path(path).expanduser().absolute()
    names = [f"{base.name}-{number:05}-of-{shards:05}" for number in range(shards)]
    targets = [base.parent / name for name in names] if shards > 1 else [base]
    if os.fspath(path).endswith(os.sep) or any(each.is_dir() for each in (base, *targets)):
        raise IsADirectoryError(
            f"{base} is a folder. Give a file's path, such as {base / 'data.tfrecord'}."
        )
    base.parent.mkdir(parents=True, exist_ok=True)
    of_another_count = re.compile(rf"{re.escape(base.name)}-\d{{5,}}-of-(?!{shards:05}$)\d{{5,}}")
    for other in base.parent.iterdir():
        if of_another_count.fullmatch(other.name):
            raise FileExistsError(
                f"{other} is from a write with another number of shards, and a pattern would "
                "match both sets. Remove those files, or choose another path."
            )
    return targets


def _counted(
    dataset: Any, shards: int, folder: Path, stack: contextlib.ExitStack
) -> tuple[Iterator[bytes], int]:
    """The records, and their number if that is needed. To count a stream, they wait on disk."""
    if shards == 1:
        return _framed(dataset), 0
    with contextlib.suppress(TypeError):
        count = len(dataset)
        return _framed(dataset), count
    spool = stack.enter_context(tempfile.TemporaryFile(buffering=_BUFFER_BYTES, dir=folder))  # noqa: SIM115
    count = sum(1 for _ in map(spool.write, _framed(dataset)))
    spool.seek(0)
    return _read_back(spool), count


def _read_back(spool: IO[bytes]) -> Iterator[bytes]:
    while length := spool.read(8):
        yield length + spool.read(int.from_bytes(length, "little") + 8)


def _framed(dataset: Iterable[Any]) -> Iterator[bytes]:
    for number, element in enumerate(dataset):
        try:
            payload = _payload_of(element)
        except DataError as error:
            raise DataError(f"Element {number} cannot be written: {error}") from None
        length = len(payload).to_bytes(8, "little")
        yield b"".join((length, checksum(length), payload, checksum(payload)))


def _payload_of(element: object) -> bytes:
    if not isinstance(element, Mapping | bytes):
        raise DataError(
            f"expected a dict or bytes, but got {type_name(element)}. Name its parts, as in "
            'map(lambda x: {"x": x}).'
        )
    payload = element if isinstance(element, bytes) else example_of(element)
    if len(payload) > _records.MAX_RECORD_BYTES:
        raise DataError(
            f"it has {len(payload):,} bytes, but the limit is {_records.MAX_RECORD_BYTES:,}."
        )
    return payload


def _write(file: IO[bytes], records: Iterable[bytes], *, compress: bool) -> None:
    if compress:
        with gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0) as compressed:
            compressed.writelines(records)
    else:
        file.writelines(records)
