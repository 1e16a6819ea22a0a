"""The `meta` folder of each version, as one description of the dataset."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from headrace.episodes.lerobot import files
from headrace.episodes.lerobot.features import LeRobotField, declared
from headrace.storage import FileRef
from headrace.support.errors import DataError
from headrace.support.tags import tagged

_VERSIONS = "v2.0", "v2.1", "v3.0"
_V2_NAMES = ["episode_chunk", "chunk_index", "episode_index"]
_V3_NAMES = ["chunk_index", "file_index"]
_EPISODE_TABLES = "meta/episodes/chunk-{chunk_index:03}/file-{file_index:03}.parquet"
_PLACES = "data/", "videos/", "meta/", "dataset_from_index", "dataset_to_index"


@tagged("episodes.lerobot.metadata.Place")
class FilePart(NamedTuple):
    """An episode's part of a file that it may share. It counts rows, or for video seconds."""

    path: FileRef
    start: Any
    stop: float = math.inf


@tagged("episodes.lerobot.metadata.Entry")
class Entry(NamedTuple):
    number: int
    length: int
    tasks: tuple[str, ...]
    data: FilePart
    videos: tuple[FilePart, ...]
    """They are in the order of the video fields."""

    other: dict[str, Any]


class Metadata:
    def __init__(self, root: FileRef) -> None:
        self.root = root
        self.where = where = str(root / "meta/info.json")
        info = files.read_json(root / "meta/info.json")
        self.version = info.get("codebase_version")
        if self.version not in _VERSIONS:
            raise DataError(
                f"Expected the codebase_version in {where} to be one of {', '.join(_VERSIONS)}, "
                f"but got {self.version!r}. Convert the dataset with LeRobot's scripts."
            )
        self.fps = _number(info, "fps", where, whole=False, least=1e-9)
        self.robot_type = info.get("robot_type")
        if not isinstance(features := info.get("features"), dict):
            raise DataError(f"Expected an object of features in {where}, but got {features!r:.60}.")
        self.fields: list[LeRobotField] = [
            declared(name, each, where) for name, each in features.items()
        ]
        self.features: dict[str, dict[str, Any]] = features
        self.splits = info["splits"] if isinstance(info.get("splits"), dict) else {}
        self._cameras = [field.name for field in self.fields if field.kind == "video"]
        is_v3 = self.version == "v3.0"
        names = _V3_NAMES if is_v3 else _V2_NAMES
        self.data_path = files.check_template(info.get("data_path"), names, f"data_path in {where}")
        if self._cameras:
            self._video_path = files.check_template(
                info.get("video_path"), [*names, "video_key"], f"video_path in {where}"
            )
        self.tasks_path = files.inside(root, "meta/tasks.parquet" if is_v3 else "meta/tasks.jsonl")
        self._paths: dict[str, FileRef] = {}
        entries = self._v3_entries() if is_v3 else self._v2_entries(info)
        self.entries = sorted(entries, key=lambda entry: entry.number)
        self._check_count(info.get("total_episodes"))

    def _check_count(self, total: object) -> None:
        for first, second in itertools.pairwise(self.entries):
            if first.number == second.number:
                raise DataError(
                    f"The metadata of {self.root} lists episode {first.number} twice. Remove one."
                )
        if total is not None and total != len(self.entries):
            raise DataError(
                f"{self.where} counts {total!r} episodes, but {len(self.entries)} are listed "
                "beside it. Download the meta folder again, or correct total_episodes."
            )

    def _path(self, template: str, **values: object) -> FileRef:
        relative = template.format(**values)
        if relative not in self._paths:
            self._paths[relative] = files.inside(self.root, relative)
        return self._paths[relative]

    def _v2_entries(self, info: dict[str, Any]) -> Iterator[Entry]:
        per_chunk = _number({"chunks_size": 1000} | info, "chunks_size", self.where, least=1)
        for where, record in files.read_json_lines(files.inside(self.root, "meta/episodes.jsonl")):
            number = _number(record, "episode_index", where)
            chunk = number // per_chunk
            values = {"episode_index": number, "episode_chunk": chunk, "chunk_index": chunk}
            videos = [
                FilePart(self._path(self._video_path, video_key=key, **values), 0.0)
                for key in self._cameras
            ]
            yield _entry(record, where, FilePart(self._path(self.data_path, **values), 0), videos)

    def _v3_entries(self) -> Iterator[Entry]:
        for where, record in self._v3_records():
            start = _number(record, "dataset_from_index", where)
            data = FilePart(self._path(self.data_path, **_file(record, "data", where)), start)
            videos = [
                FilePart(
                    self._path(
                        self._video_path, video_key=key, **_file(record, f"videos/{key}", where)
                    ),
                    _number(record, f"videos/{key}/from_timestamp", where, whole=False),
                    _number(record, f"videos/{key}/to_timestamp", where, whole=False),
                )
                for key in self._cameras
            ]
            entry = _entry(record, where, data, videos)
            if (rows := _number(record, "dataset_to_index", where) - start) != entry.length:
                raise DataError(
                    f"{where} gives episode {entry.number} a length of {entry.length}, but {rows} "
                    "rows from dataset_from_index to dataset_to_index. Correct one of them."
                )
            yield entry

    def _v3_records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        folder = self.root / "meta/episodes"
        paths = [
            folder / chunk / name
            for chunk in sorted(folder.entries())
            for name in sorted((folder / chunk).entries())
            if name.endswith(".parquet") and not name.startswith(".")
        ]
        paths = paths or list(files.numbered(self.root, _EPISODE_TABLES))
        if not paths:
            raise DataError(f"{folder} has no chunk-*/file-*.parquet. Download the meta folder.")
        for path in paths:
            with files.parquet_file(path) as file:
                names = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
                records = file.read(names, use_threads=False).to_pylist()
            yield from ((f"Row {row} of {path}", record) for row, record in enumerate(records))


def read_tasks(path: FileRef) -> dict[int, str]:
    if path.name.endswith(".jsonl"):
        records = list(files.read_json_lines(path))
    else:
        with files.parquet_file(path) as file:
            rows = file.read(use_threads=False).to_pylist()
        # The text is a pandas index, which early writers left unnamed.
        records = [
            (f"Row {n} of {path}", {"task_index": n, "task": row.get("__index_level_0__")} | row)
            for n, row in enumerate(rows)
        ]
    tasks: dict[int, str] = {}
    for where, record in records:
        number, task = _number(record, "task_index", where), record.get("task")
        if not isinstance(task, str):
            raise DataError(f"{where} should have text as its task, but has {task!r}. Correct it.")
        if tasks.setdefault(number, task) != task:
            raise DataError(f"{where} gives task_index {number} a second text. Remove one.")
    return tasks


def _entry(record: dict[str, Any], where: str, data: FilePart, videos: list[FilePart]) -> Entry:
    tasks = record.get("tasks") or []
    tasks = [tasks] if isinstance(tasks, str) else tasks
    if not isinstance(tasks, list) or not all(isinstance(task, str) for task in tasks):
        raise DataError(f"{where} should have texts as its tasks, but has {tasks!r}. Correct it.")
    other = {
        key: value
        for key, value in record.items()
        if key not in ("episode_index", "length", "tasks") and not key.startswith(_PLACES)
    }
    number, length = _number(record, "episode_index", where), _number(record, "length", where)
    return Entry(number, length, tuple(tasks), data, tuple(videos), other)


def _file(record: dict[str, Any], prefix: str, where: str) -> dict[str, int]:
    return {name: _number(record, f"{prefix}/{name}", where) for name in _V3_NAMES}


def _number(
    record: dict[str, Any], key: str, where: str, *, whole: bool = True, least: float = 0
) -> Any:
    value: Any = record.get(key)
    if type(value) in (int, float) and least <= value < 2**62:
        if not whole:
            return value
        if value == math.floor(value):  # pandas turns whole numbers into floats at times
            return int(value)
    expected = f"a {'whole ' * whole}number {'above 0' if least else 'of 0 or more'}"
    got = repr(value) if key in record else "none"
    raise DataError(f"{where} should have {expected} as {key}, but has {got}. Correct it.")
