"""`lerobot`: the episodes of a LeRobot dataset."""

from __future__ import annotations

import bisect
import copy
import itertools
import math
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

import numpy as np

from headrace.api.dataset import Indexed
from headrace.episodes.columns import Column
from headrace.episodes.episode import Episode, assembled
from headrace.episodes.fields import schema_of
from headrace.episodes.file_columns import error_in
from headrace.episodes.lerobot import columns, depth, files
from headrace.episodes.lerobot.choosing import chosen, splits_of
from headrace.episodes.lerobot.episode_meta import LeRobotMeta, find_statistics
from headrace.episodes.lerobot.features import LeRobotField, info_of, names_of
from headrace.episodes.lerobot.metadata import Entry, FilePart, Metadata
from headrace.episodes.lerobot.probing import fields_of
from headrace.episodes.lerobot.rows import ParquetRows
from headrace.episodes.lerobot.sharing import sharing_files
from headrace.episodes.lerobot.video import Clip, Matching, Timing, Video
from headrace.formats.pieces import OneAtATime
from headrace.graph.traits import Traits
from headrace.operators.file_sharding import DivisibleByFiles
from headrace.storage import (
    AnyOptions,
    CacheFolder,
    FileRef,
    Stamp,
    StorageOptions,
    locate,
    remote_options,
)
from headrace.support.arguments import seconds, type_name
from headrace.support.errors import DataError
from headrace.support.tags import SOURCE, tagged


def lerobot(
    dir: str | os.PathLike[str],
    *,
    episodes: Iterable[int] | None = None,
    split: str | None = None,
    frames: Matching = "auto",
    tolerance: float | None = None,
    storage_options: StorageOptions = None,
    local_cache: CacheFolder = None,
    local_cache_size: int | str = "100GB",
) -> Indexed[Episode]:
    """The episodes of a LeRobot dataset of version 2.0, 2.1 or 3.0, by `episode_index`.

    `dir` is the folder that holds `meta/info.json`. A column's path is its feature's name, such as
    `"observation.state"`, and `"task"` is each step's instruction. Columns are read, and frames
    decoded, only when they are asked for.

    `episodes` chooses by `episode_index`, and `split` by a name in `meta/info.json`.

    Row `k` has frame `k` where an episode has as many frames as rows. Elsewhere each row has the
    frame within `tolerance` seconds of its timestamp, by default a quarter of a step, and it is an
    error if some row has none. `frames="index"` or `"time"` forces one of the two ways.

    `dir` may be an fsspec URL, with `storage_options` such as credentials. What is fetched is
    kept in the folder `local_cache`, if there is one, up to `local_cache_size`.

    Indexing the result goes by position, which differs from `episode_index` if the numbers have
    gaps. `meta["stats"]` describes the whole dataset as it was stored, so use `hr.statistics` after
    you select or edit episodes.

    A camera may be depth if it has `is_depth_map`, one channel, or "depth" in its name. Its first
    frame then decides. Video of over 8 bits gives float32 distances if the metadata has fields such
    as `video.depth_min`, in its `depth_unit` or else in millimetres. Other such video and 16-bit
    image files give uint16, unscaled, and a float TIFF gives float32. `meta["units"]` has the units
    that are known.

    >>> episodes = hr.lerobot("demo_lerobot")
    >>> [len(episode) for episode in episodes], episodes[0]["observation.state"].shape
    ([9, 7], (9, 3))
    """
    if tolerance is not None:
        tolerance = seconds(tolerance, "lerobot's tolerance")
    if frames not in get_args(Matching):
        raise ValueError(f'Expected "auto", "index" or "time" as frames, but got {frames!r}.')
    files.arrow()
    options = remote_options(storage_options, local_cache, local_cache_size)
    metadata = Metadata(_root(dir, options))
    return Indexed(LeRobot(metadata, chosen(metadata, episodes, split), frames, tolerance))


def _root(given: object, options: AnyOptions) -> FileRef:
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"hr.lerobot expected the path of a folder, but got {type_name(given)}.")
    ref = locate(given, options)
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
    f"{SOURCE} _root _entries _timing _meta _fields _task_table _adds_task _schema _starts _stops "
    "_video_rows _video_stops _template _splits _statistics _is_part",
)
class LeRobot(DivisibleByFiles, OneAtATime):
    traits = Traits(in_memory=True)
    files_are = "runs of episodes with no file in common"

    def __init__(
        self, metadata: Metadata, entries: list[Entry], frames: Matching, tolerance: float | None
    ) -> None:
        super().__init__("lerobot")
        self._root, self._entries = metadata.root, entries
        self._is_part = entries != metadata.entries
        self._template = metadata.data_path if metadata.version == "v3.0" else None
        self._fields = fields_of(metadata)
        self._meta = _shared_meta(metadata, self._fields)
        self._splits, self._statistics = splits_of(metadata), find_statistics(metadata.root)
        names = [field.name for field in self._fields]
        tolerance = 0.25 / metadata.fps if tolerance is None else tolerance
        self._timing = Timing(frames, tolerance, metadata.fps, "timestamp" in names)
        self._task_table: tuple[FileRef, Stamp] | None = None
        if "task" not in names and "task_index" in names:
            self._task_table = metadata.tasks_path, metadata.tasks_path.stamp()
        self._adds_task = "task" not in names and (
            "task_index" in names or all(len(e.tasks) == 1 for e in metadata.entries if e.length)
        )
        self._schema = schema_of(tuple((name,) for name in names + ["task"] * self._adds_task))

        self._starts: dict[FileRef, list[Any]] = {}
        """Where the episodes in each file start, in order."""
        self._stops: dict[FileRef, int] = {}
        self._video_rows: dict[FileRef, int] = {}
        self._video_stops: dict[FileRef, float] = {}
        for entry in metadata.entries:
            for path, _, stop in entry.videos:
                self._video_stops[path] = max(stop, self._video_stops.get(path, stop))
                self._video_rows[path] = self._video_rows.get(path, 0) + entry.length
            for path, start, _ in (entry.data, *entry.videos):
                bisect.insort(self._starts.setdefault(path, []), start)
            path, start, _ = entry.data
            self._stops[path] = max(start + entry.length, self._stops.get(path, 0))

    def length(self) -> int:
        return len(self._entries)

    def file_count(self) -> int:
        return len(sharing_files(self._entries))

    def only_files(self, chosen: slice) -> LeRobot:
        part = copy.copy(self)
        part._entries = [entry for run in sharing_files(self._entries)[chosen] for entry in run]
        part._is_part = True
        return part

    def arguments(self) -> dict[str, Any]:
        numbers = np.array([entry.number for entry in self._entries], "<i8")
        return {"episodes": zlib.crc32(numbers.tobytes())} if self._is_part else {}

    def element_at(self, position: int) -> Episode:
        entry = self._entries[position]
        try:
            rows = self._rows(entry)
        except DataError as error:
            raise error_in(self._root, error, entry.number) from error.__cause__
        videos = iter(entry.videos)
        made: list[Column] = []
        for field in self._fields:
            if field.kind == "video":
                made.append(Video(rows, field, self._clip(next(videos)), self._timing))
            else:
                made.append(columns.stored(rows, field))
        if self._task_table:
            made.append(columns.Tasks(rows, self._task_table))
        elif self._adds_task:
            made.append(np.broadcast_to(np.array(entry.tasks[:1] or "", object), entry.length))
        meta = {"episode_index": entry.number, "tasks": list(entry.tasks), **self._meta}
        if splits := [name for name, numbers in self._splits.items() if entry.number in numbers]:
            meta["splits"] = splits
        lazy_meta = LeRobotMeta(meta | entry.other, self._statistics)
        return assembled(self._schema, made, entry.length, lazy_meta)

    def _clip(self, place: FilePart) -> Clip:
        path, start, stop = place
        starts = self._starts[path]
        following = bisect.bisect_right(starts, max(start, stop - 0.5 / self._timing.fps))
        limit = starts[following] if following < len(starts) else math.inf
        of_the_file = starts[0], self._video_stops[path], self._video_rows[path]
        return Clip(path, start, stop, limit, *of_the_file)

    def _rows(self, entry: Entry) -> ParquetRows:
        path, start, _ = entry.data
        first = self._starts[path][0]  # version 3 counts rows over the dataset, not the file
        span = start - first, entry.length, self._stops[path] - first
        rows = ParquetRows(
            self._root, entry.number, path, Stamp(0, 0), *span, self._template, start
        )
        if not entry.length and (self._template or not path.find()):
            return rows
        try:
            rows = rows._replace(stamp=path.stamp())
        except DataError:
            if (found := rows.counted_off()) is None:
                raise
            return found
        if not entry.length:
            rows.footer()  # no read will ever check that it is indeed empty
        return rows


def _shared_meta(metadata: Metadata, fields: list[LeRobotField]) -> dict[str, Any]:
    features = {field: metadata.features.get(field.name, {}) for field in fields}
    names = {f.name: names_of(each) for f, each in features.items() if f.kind == "numbers"}
    units = {f.name: depth.unit_of(f, info_of(each)) for f, each in features.items()}
    meta = {"fps": metadata.fps, "robot_type": metadata.robot_type}
    for key, values in ("names", names), ("units", units):
        if known := {path: value for path, value in values.items() if value}:
            meta[key] = known
    return meta
