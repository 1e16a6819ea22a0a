"""`write_lerobot`: episodes as a LeRobot dataset of version 3.0."""

from __future__ import annotations

import base64
import functools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from headrace.episodes.episode import Episode
from headrace.episodes.writing.calling import job_of, refuse_none
from headrace.episodes.writing.contents import UNLIKE_COLUMNS, as_rate, refuse_unlike
from headrace.episodes.writing.lerobot import packing
from headrace.episodes.writing.lerobot.clips import check_options
from headrace.episodes.writing.lerobot.meta_files import FILE_MEGABYTES, write_meta
from headrace.episodes.writing.lerobot.pieces import Header, Settings, piece_of
from headrace.episodes.writing.lerobot.plain_columns import arrow
from headrace.formats.writing.drafts import DraftFolder, draft_for, local_path, visible_entries
from headrace.formats.writing.driver import Unwritable, Writer, write
from headrace.support.arguments import type_name

# A Parquet writer holds some memory for each episode until its file is closed.
MOST_EPISODES_PER_FILE = 1000

_FIRST = "episode 0"
_UNLIKE_STORAGE = "Pass video=True to encode all cameras alike, or video=False for image files."
_UNLIKE_LABELS = 'Bring the values into one order or unit, and correct "names" or "units" in meta.'


def write_lerobot(
    episodes: Iterable[Episode],
    dir: str | os.PathLike[str],
    *,
    fps: float | None = None,
    video: Mapping[str, Any] | bool | None = None,
    workers: int | None = None,
) -> Path:
    """Writes episodes as a LeRobot dataset of version 3.0, and returns its folder.

    Numbers are stored exactly. Indices, timestamps, tasks and statistics are made anew. Nothing
    appears until all is written, and after a kill the same call on a dataset goes on where it was.

    Tasks come from a column such as `task` or `language_instruction`, or else from `meta`. Among
    several such columns, one that you replaced is used. A column of yours with a name that LeRobot
    reserves gets a prefix, as in `original_timestamp`. Values of shape `(1,)` are read back as
    scalars.

    `meta` is stored, except for what describes the old dataset: LeRobot's `stats`, `splits`,
    `tasks` and `episode_index`, and the `segments` of a stitched episode. Values other than
    numbers, text and arrays become JSON text.

    Args:
        episodes: A finite dataset, a list, or another iterable of episodes with the same columns.
        dir: A local folder that does not exist yet, or is empty.
        fps: The steps a second, in place of the episodes' `meta["fps"]`. No step is dropped.
        video: By default, video is copied where it can be, and other colour cameras are encoded as
            LeRobot would. A dict, such as `{"codec": "h264", "crf": 20}`, or True encodes them all.
            False stores image files, with no loss.
        workers: How many episodes are encoded at once. The default is one for each core.

    >>> trimmed = hr.lerobot("demo_lerobot").map(lambda episode: episode[2:])
    >>> [len(episode) for episode in hr.lerobot(hr.write_lerobot(trimmed, "trimmed"))]
    [7, 5]
    """
    job = job_of(episodes, workers, "write_lerobot")
    target = local_path(dir, "write_lerobot", "a folder")
    if fps is not None and as_rate(fps) is None:
        raise ValueError(f"Expected a positive number of steps a second as fps, but got {fps!r}.")
    if not isinstance(video, Mapping | bool | None):
        raise TypeError(
            f'Expected a dict of options such as {{"codec": "h264"}}, True or False as video, but '
            f"got {type_name(video)}."
        )
    arrow()
    options = {} if video is True else dict(video) if isinstance(video, Mapping) else video
    if isinstance(options, dict):
        check_options(options)
    writer = _LeRobotWriter(target, Settings(as_rate(fps), options), job.threads)
    write(job.episodes, writer, job.workers, job.total)
    return target


class _LeRobotWriter(Writer):
    name, unit = "write_lerobot", "episode"

    def __init__(self, target: Path, settings: Settings, threads: int) -> None:
        self.target, self.draft_path, self.options = target, draft_for(target), tuple(settings)
        self.encode = functools.partial(piece_of, settings, threads)
        self._packer: packing.Packer | None = None

    def check_target(self) -> None:
        if entries := visible_entries(self.target, self.name):
            raise FileExistsError(
                f"{self.target} already holds {entries[0]!r}, and nothing is overwritten. Choose "
                "a new or empty folder, or delete this one."
            )

    def admit(self, about: Header, draft: DraftFolder) -> None:
        header, notes = about, draft.journal.notes
        if not notes:
            robot = header.meta.get("robot_type")
            notes |= {"fps": header.fps, "features": header.features, "has_seams": False}
            notes["robot_type"] = robot if isinstance(robot, str) else None
        if header.fps != notes["fps"]:
            raise Unwritable(
                f"its fps is {header.fps}, but that of {_FIRST} is {notes['fps']}. Bring them to "
                "one rate, as with episode[::2], or pass fps= to take them all to have that one."
            )
        if header.features != notes["features"]:
            _refuse_other_features(header.features, notes["features"])
        notes["has_seams"] |= header.is_stitched
        notes["meta"] = _as_text(_with_fields_of(header.meta, _schema_in(notes)))

    def is_full(self, draft: DraftFolder) -> bool:
        journal = draft.journal
        is_large = journal.open_bytes >= FILE_MEGABYTES * 1_000_000
        return is_large or journal.open_count >= MOST_EPISODES_PER_FILE

    def pack(self, draft: DraftFolder, number: int) -> None:
        self._packer = self._packer or packing.Packer(draft)
        self._packer.pack(number, with_seams=draft.journal.notes["has_seams"])

    def finish(self, draft: DraftFolder) -> None:
        refuse_none(draft, self.name)
        notes = draft.journal.notes
        for number in range(len(draft.journal.closed)) if notes["has_seams"] else ():
            packing.add_seams(packing.path_of(draft, packing.DATA_PATH, number))
        write_meta(draft, self._packer or packing.Packer(draft), _schema_in(notes))

    def publish(self, draft: DraftFolder) -> None:
        draft.move_to(self.target, last="meta")


def _refuse_other_features(own: dict[str, Any], first: dict[str, Any]) -> None:
    """Names of dimensions and units may be absent from some episodes, but they may not differ."""
    for describe, what, fix in (
        (_values, "column", UNLIKE_COLUMNS),
        (_storage, "camera", _UNLIKE_STORAGE),
        (_labels, "column", _UNLIKE_LABELS),
    ):
        ours, theirs = ({name: describe(each[name]) for name in each} for each in (own, first))
        unstated = {name for each in (ours, theirs) for name in each if not each[name]}
        ours, theirs = (each | dict.fromkeys(unstated, "") for each in (ours, theirs))
        refuse_unlike(ours, theirs, _FIRST, what, fix)


def _values(feature: dict[str, Any]) -> str:
    kind = feature["dtype"]
    if "info" in feature:
        kind = "depth" if feature["info"]["is_depth_map"] else "a camera"
    return f"{kind} of shape {tuple(feature['shape'])}"


def _storage(feature: dict[str, Any]) -> str:
    is_video = feature["dtype"] == "video"
    return f"{feature['info']['video.codec']} video" if is_video else "stored as image files"


def _labels(feature: dict[str, Any]) -> str:
    if "info" in feature:
        return f"in {feature['info']['depth_unit']}" if "depth_unit" in feature["info"] else ""
    return f"named {feature['names']}" if feature["names"] else ""


def _with_fields_of(meta: dict[str, Any], schema: Any) -> Any:
    """A field that only some episodes have is null in the others."""
    pa = arrow()
    try:
        own = pa.Table.from_pylist([meta]).schema
        return pa.unify_schemas([schema, own], promote_options="permissive")
    except (pa.ArrowException, OverflowError) as error:
        raise Unwritable(
            f"its meta does not fit in one table with that of the episodes before ({error}). "
            "Convert that field, or remove it with episode.replace({}, meta={name: None})."
        ) from None


def _as_text(schema: Any) -> str:
    return base64.b64encode(schema.serialize()).decode()


def _schema_in(notes: dict[str, Any]) -> Any:
    pa = arrow()
    if "meta" not in notes:
        return pa.schema([])
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(notes["meta"])))
