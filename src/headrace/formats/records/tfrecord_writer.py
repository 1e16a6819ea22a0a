"""`write_tfrecord`, which writes the elements of a dataset to TFRecord shards."""

from __future__ import annotations

import gzip
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from headrace.api.dataset import Dataset
from headrace.formats.records.example_writer import example_of
from headrace.formats.records.shard_writer import ShardWriter, equal_runs, framed, shard_name
from headrace.formats.writing.drafts import DraftFolder, local_path, sync
from headrace.formats.writing.driver import Unwritable, Workers, length_of, write
from headrace.support.arguments import type_name, whole_number
from headrace.support.errors import DataError
from headrace.support.system.machine import usable_cores

_GZIP_LEVEL = 6  # zlib's default, which is much quicker than the 9 of Python's gzip


def write_tfrecord(
    dataset: Iterable[Any],
    path: str | os.PathLike[str],
    *,
    shards: int = 1,
    workers: int | None = 0,
) -> list[str]:
    """Writes each element as a record, and returns the paths of the files.

    A dict becomes an Example: nested keys are joined with `/`, arrays are flattened, integers and
    bools are stored as int64, floats as float32, and text as UTF-8. `bytes` are written as is.

    No file appears or is replaced until all are complete. After a kill, the same call with the same
    `Dataset` goes on where it stopped.

    Args:
        dataset: A finite dataset, or any iterable.
        path: Of a local file. If it ends in `.gz`, the records are compressed with GZIP.
        shards: With more than one, the files are `path-00000-of-0000N` and so on. Each has an equal
            run of the elements, so that `hr.tfrecord(f"{path}-*")` gives them back in order.
        workers: So many processes run a `Dataset` and serialise its elements. None is one for
            each core.

    >>> paths = hr.write_tfrecord(hr.range(10).map(lambda n: {"n": n}), "n.tfrecord", shards=2)
    >>> len(paths), hr.tfrecord(paths)[9]
    (2, {'n': array([9])})
    """
    shards = whole_number(shards, "write_tfrecord's shards", 1)
    if workers is None:
        workers = usable_cores()
    workers = whole_number(workers, "write_tfrecord's workers", 0)
    if isinstance(dataset, str | bytes | os.PathLike | Mapping) or not isinstance(
        dataset, Iterable
    ):
        raise TypeError(
            f"write_tfrecord expected a dataset and then a path, but got {type_name(dataset)} "
            "first. For a dict of arrays, pass hr.arrays(columns)."
        )
    target = local_path(path, "write_tfrecord", "a file")
    if os.fspath(path).endswith(os.sep) or target.is_dir():
        raise _is_a_folder(target)
    total = length_of(dataset, "write_tfrecord")
    writer = _TfRecordWriter(target, shards, total)
    # Threads would gain nothing here, and an iterator may fill the same dict again meanwhile.
    write(dataset, writer, Workers(workers if isinstance(dataset, Dataset) else 0), total)
    return [str(target.with_name(name)) for name in writer.names]


def _is_a_folder(path: Path) -> IsADirectoryError:
    return IsADirectoryError(
        f"{path} is a folder. Give a file's path, such as {path / 'data.tfrecord'}."
    )


class _TfRecordWriter(ShardWriter):
    name, unit = "write_tfrecord", "element"

    def __init__(self, target: Path, shards: int, total: int | None) -> None:
        super().__init__(shards, total)
        self.target, self.options, self.encode = target, (shards,), _record_of
        # With the name itself in it, a pattern such as `*.tfrecord*` could match the draft.
        self.draft_path = target.with_name(f".{zlib.crc32(bytes(target)):08x}.unfinished")
        numbered = [shard_name(target.name, number, shards) for number in range(shards)]
        self.names = numbered if shards > 1 else [target.name]

    def check_target(self) -> None:
        folder, name = self.target.parent, re.escape(self.target.name)
        of_another_count = re.compile(rf"{name}-\d{{5,}}-of-(?!{self.shards:05}$)\d{{5,}}")
        own = set(self.names)
        for other in folder.iterdir() if folder.is_dir() else ():
            if other.name in own and other.is_dir():
                raise _is_a_folder(other)
            if of_another_count.fullmatch(other.name):
                raise FileExistsError(
                    f"{other} is from a write with another number of shards, and a pattern would "
                    "match both sets. Remove those files, or choose another path."
                )

    def finish(self, draft: DraftFolder) -> None:
        lengths = equal_runs(draft.count, len(self.names))
        if not self.target.name.endswith(".gz"):
            self.arrange(draft, [draft.out / name for name in self.names], lengths)
            return
        plain = [draft.path / f"plain-{number}" for number in range(len(self.names))]
        self.arrange(draft, plain, lengths)
        for source, name in zip(plain, self.names, strict=True):
            if source.exists():
                _compress(source, draft.out / name)
                source.unlink()

    def publish(self, draft: DraftFolder) -> None:
        draft.move_to(self.target.parent)


def _record_of(element: object) -> tuple[None, bytes]:
    if not isinstance(element, Mapping | bytes):
        raise Unwritable(
            f"expected a dict or bytes, but got {type_name(element)}. Name its parts, as in "
            'map(lambda x: {"x": x}).'
        )
    try:
        return None, framed(element if isinstance(element, bytes) else example_of(element))
    except DataError as error:
        raise Unwritable(str(error)) from None


def _compress(source: Path, target: Path) -> None:
    with (
        source.open("rb") as plain,
        target.open("wb") as file,
        gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0) as compressed,
    ):
        shutil.copyfileobj(plain, compressed)
    sync(target)
