"""`lerobot`: the episodes of a LeRobot dataset."""

from __future__ import annotations

import bisect
import copy
import itertools
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from headrace.core.arguments import seconds, type_name
from headrace.core.blocks import Block, Rows
from headrace.core.errors import DataError
from headrace.core.keys import Positions, source_keys
from headrace.core.node import Node
from headrace.core.run import Run
from headrace.core.tags import NODE, tagged
from headrace.dataset import Indexed
from headrace.episodes.columns import Column, Layout
from headrace.episodes.episode import Episode, assembled
from headrace.episodes.fields import schema_of
from headrace.episodes.lerobot import columns, files
from headrace.episodes.lerobot.features import Field, undeclared
from headrace.episodes.lerobot.metadata import Entry, Metadata, Place
from headrace.formats.image_headers import image_header
from headrace.formats.storage import FileRef, Stamp, StorageOptions, locate
from headrace.operators.calling import call_rows

# Some writers declare these and store none.
_BOOKKEEPING = "timestamp", "frame_index", "episode_index", "index", "task_index"
_FILES_TRIED = 8


def lerobot(
    dir: str | os.PathLike[str],
    *,
    tolerance: float | None = None,
    storage_options: StorageOptions = None,
) -> Indexed[Episode]:
    """The episodes of a LeRobot dataset of version 2.0, 2.1 or 3.0, by `episode_index`.

    `dir` is the folder that holds `meta/info.json`. A column's path is its feature's name, such as
    `"observation.state"`, and `"task"` is each step's instruction. Columns are read, and frames
    decoded, only when they are asked for.

    A step's video frame is the one nearest its timestamp. If that is more than `tolerance` seconds
    away, by default a quarter of a step, it is an error.

    `dir` may be an fsspec URL, with `storage_options` such as credentials.

    >>> episodes = hr.lerobot("demo_lerobot")
    >>> [len(episode) for episode in episodes], episodes[0]["observation.state"].shape
    ([9, 7], (9, 3))
    """
    if tolerance is not None:
        tolerance = seconds(tolerance, "lerobot's tolerance")
    files.arrow()
    return Indexed(LeRobot(Metadata(_root(dir, storage_options)), tolerance))


def _root(given: object, storage_options: StorageOptions) -> FileRef:
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"hr.lerobot expected the path of a folder, but got {type_name(given)}.")
    ref = locate(given, storage_options)
    if (ref / "meta/info.json").find():
        return ref
    if ref.remote:
        raise FileNotFoundError(
            f"{ref} is not a LeRobot dataset: it has no meta/info.json. Give the folder that "
            "holds meta."
        )
    root = Path(ref.path)
    if not root.exists():
        raise FileNotFoundError(
            f"There is no folder {root}. Download the dataset, and give its folder's path."
        )
    above = (folder / "meta" / "info.json" for folder in root.parents[:2])
    nearby = itertools.chain(above, root.glob("*/meta/info.json"), root.glob("*/*/meta/info.json"))
    found = next(filter(Path.is_file, nearby), None)
    hint = f"Did you mean {found.parent.parent}?" if found else "Give the folder that holds meta."
    raise FileNotFoundError(f"{root} is not a LeRobot dataset: it has no meta/info.json. {hint}")


@tagged(
    "episodes.lerobot.source.LeRobot",
    f"{NODE} _root _entries _tolerance _half_step _meta _fields _fps _task_table "
    "_adds_task _schema _starts _stops",
)
class LeRobot(Node):
    indexed = True
    in_memory = True

    def __init__(self, metadata: Metadata, tolerance: float | None) -> None:
        super().__init__("lerobot")
        self._root, self._entries = metadata.root, metadata.entries
        self._tolerance = 0.25 / metadata.fps if tolerance is None else tolerance
        self._half_step = 0.5 / metadata.fps
        self._meta = {"fps": metadata.fps, "robot_type": metadata.robot_type}
        self._fields = _fields(metadata)
        names = [field.name for field in self._fields]
        self._fps = None if "timestamp" in names else metadata.fps
        self._task_table: tuple[FileRef, Stamp] | None = None
        if "task" not in names and "task_index" in names:
            self._task_table = metadata.tasks_path, metadata.tasks_path.stamp()
        self._adds_task = "task" not in names and (
            "task_index" in names or all(len(e.tasks) == 1 for e in self._entries if e.length)
        )
        self._schema = schema_of(tuple((name,) for name in names + ["task"] * self._adds_task))

        self._starts: dict[FileRef, list[Any]] = {}
        """Of the episodes in each file, in order."""
        self._stops: dict[FileRef, int] = {}
        for entry in self._entries:
            for path, start, _ in (entry.data, *entry.videos):
                bisect.insort(self._starts.setdefault(path, []), start)
            path, start, _ = entry.data
            self._stops[path] = max(start + entry.length, self._stops.get(path, 0))

    def length(self) -> int:
        return len(self._entries)

    def with_pieces_permuted(self, permute: Callable[[Node], Node]) -> Node:
        return permute(self)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        numbers = Rows(positions.tolist(), source_keys(positions))
        return call_rows(self.name, self._episode, numbers, run)

    def _episode(self, position: int) -> Episode:
        entry = self._entries[position]
        try:
            rows = self._rows(entry)
        except DataError as error:
            raise columns.located(self._root, entry.number, error) from error.__cause__
        videos = iter(entry.videos)
        made: list[Column] = []
        for field in self._fields:
            if field.kind == "video":
                made.append(columns.Video(rows, field, self._clip(next(videos))))
            else:
                made.append(columns.stored(rows, field))
        if self._task_table:
            made.append(columns.Tasks(rows, self._task_table))
        elif self._adds_task:
            made.append(np.broadcast_to(np.array(entry.tasks[:1] or "", object), entry.length))
        meta = {"episode_index": entry.number, "tasks": list(entry.tasks), **self._meta}
        return assembled(self._schema, made, entry.length, meta | copy.deepcopy(entry.other))

    def _clip(self, place: Place) -> columns.Clip:
        starts = self._starts[place.path]
        following = bisect.bisect_right(starts, max(place.start, place.stop - self._half_step))
        limit = starts[following] - self._half_step if following < len(starts) else math.inf
        return columns.Clip(place.path, place.start, limit, starts[0], self._tolerance, self._fps)

    def _rows(self, entry: Entry) -> columns.Rows:
        path, start, _ = entry.data
        first = self._starts[path][0]  # version 3 counts rows over the dataset, not the file
        has_file = entry.length or path.find()
        stamp = path.stamp() if has_file else Stamp(0, 0)
        span = start - first, entry.length, self._stops[path] - first
        rows = columns.Rows(self._root, entry.number, path, stamp, *span)
        if has_file and not entry.length:
            rows.footer()  # no read will ever check that it is indeed empty
        return rows


def _fields(metadata: Metadata) -> list[Field]:
    """The declared fields, put right by what the first readable data file stores."""
    paths = dict.fromkeys(entry.data.path for entry in metadata.entries if entry.length)
    for path in itertools.islice((path for path in paths if path.find()), _FILES_TRIED):
        try:
            stamp = path.stamp()
            with files.parquet_file(path, stamp, columns.footer_of(path, stamp).metadata) as file:
                stored = {column.name: column.type for column in file.schema_arrow}
                fields = [
                    _with_depth(field, file) if field.name in stored else field
                    for field in metadata.fields
                    if field.name in stored or field.name not in _BOOKKEEPING
                ]
        except DataError:
            continue  # its episodes raise this when they are read
        known = {field.name for field in fields}
        return fields + [undeclared(*column) for column in stored.items() if column[0] not in known]
    return metadata.fields


def _with_depth(field: Field, file: Any) -> Field:
    """The metadata does not tell a 16-bit depth image from a grey one, but its header does."""
    if field.kind != "image" or field.layout.shape[2] != 1:
        return field
    batch = next(file.iter_batches(1, columns=[field.name], use_threads=False), None)
    value = batch[0][0].as_py() if batch else None
    data = value.get("bytes") if isinstance(value, dict) else value
    header = image_header(data) if isinstance(data, bytes) else None
    return field._replace(layout=Layout(header[0], field.layout.shape)) if header else field
