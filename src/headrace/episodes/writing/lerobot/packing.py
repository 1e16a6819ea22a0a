"""Turns a segment into a file of rows, a video for each camera, and a list of episodes."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from headrace.episodes.writing.contents import SEAM_COLUMNS, one_segment
from headrace.episodes.writing.lerobot import statistics
from headrace.episodes.writing.lerobot.pieces import (
    TASK,
    Header,
    pieces_in,
    rate_of,
)
from headrace.episodes.writing.lerobot.plain_columns import PlainColumn, arrow
from headrace.formats.media.video_encoding import Mp4Writer
from headrace.formats.writing.drafts import DraftFolder, sync

FILES_PER_CHUNK = 1000
_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
DATA_PATH, VIDEO_PATH = f"data/{_FILE}.parquet", f"videos/{{video_key}}/{_FILE}.mp4"
EPISODES_PATH = f"meta/episodes/{_FILE}.parquet"

# A shuffled read costs a whole row group, which for an episode of images would be slow.
_GROUP_BYTES = 4_000_000


def place_of(number: int) -> dict[str, int]:
    return dict(zip(("chunk_index", "file_index"), divmod(number, FILES_PER_CHUNK), strict=True))


def path_of(draft: DraftFolder, template: str, number: int, camera: str = "") -> Path:
    path = draft.out / template.format(video_key=camera, **place_of(number))
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _list_path(draft: DraftFolder, number: int) -> Path:
    return draft.path / f"episodes-{number}.jsonl"


def episodes_of(draft: DraftFolder, number: int) -> Iterator[dict[str, Any]]:
    """The rows for meta/episodes of a packed segment, with `stats` and `meta` still nested."""
    with _list_path(draft, number).open() as file:
        yield from map(json.loads, file)


class Packer:
    """It counts episodes, rows and tasks across the segments, which come in order."""

    def __init__(self, draft: DraftFolder) -> None:
        self._draft = draft
        self.episodes = self.rows = 0
        self.tasks: dict[str, int] = {}
        for number in range(len(draft.journal.closed)):
            if not draft.segment(number).exists():  # An earlier run has packed it.
                for row in episodes_of(draft, number):
                    self._count(row["length"], row["tasks"])

    def _count(self, length: int, tasks: list[str]) -> None:
        self.episodes += 1
        self.rows += length
        for task in tasks:
            self.tasks.setdefault(task, len(self.tasks))

    def pack(self, number: int, *, with_seams: bool) -> None:
        draft, segment = self._draft, self._draft.segment(number)
        paths = [path_of(draft, DATA_PATH, number), _list_path(draft, number)]
        with contextlib.ExitStack() as stack:
            listing, rows = stack.enter_context(paths[1].open("w")), None
            videos = {}
            for camera, (header, delay) in _delays(segment).items():
                paths.append(path_of(draft, VIDEO_PATH, number, camera))
                codec = header.features[camera]["info"]["video.codec"]
                writer = Mp4Writer(paths[-1], codec, rate_of(header.fps), delay)
                videos[camera] = stack.enter_context(contextlib.closing(writer))
            for header, columns in pieces_in(segment):
                row, steps = self._steps(header, columns, with_seams=with_seams)
                row |= {f"data/{key}": each for key, each in place_of(number).items()}
                for camera, video in videos.items():
                    place = place_of(number) | _add_clip(video, columns[camera], header)
                    row |= {f"videos/{camera}/{key}": each for key, each in place.items()}
                print(json.dumps(row), file=listing)
                rows = rows or stack.enter_context(_rows_writer(paths[0], steps.schema))
                _write_rows(rows, steps)
        for path in paths:
            sync(path)
        segment.unlink()

    def _steps(
        self, header: Header, columns: dict[str, PlainColumn], *, with_seams: bool
    ) -> tuple[dict[str, Any], Any]:
        """The episode's row in the list, and its steps with their bookkeeping."""
        tasks = [part.decode() for part in columns[TASK].parts]
        frames = np.arange(len(tasks))
        row = {
            "episode_index": self.episodes,
            "tasks": list(dict.fromkeys(tasks)),
            "length": len(tasks),
            "dataset_from_index": self.rows,
            "dataset_to_index": self.rows + len(tasks),
        }
        self._count(len(tasks), list(dict.fromkeys(tasks)))
        added: dict[str, Any] = {
            "timestamp": (frames / float(rate_of(header.fps))).astype(np.float32),
            "frame_index": frames,
            "episode_index": np.full(len(tasks), self.episodes - 1),
            "index": frames + (self.rows - len(tasks)),
            "task_index": np.array([self.tasks[task] for task in tasks]),
        }
        features = self._draft.journal.notes["features"]  # in the order of the first episode
        stored = {name: columns[name].to_arrow() for name in features if name not in header.delays}
        seams = {name: columns[name].to_arrow() for name in SEAM_COLUMNS if with_seams}
        pictures = {name: {"_type": "Image"} for name in stored if _is_image(features[name])}
        about = {"huggingface": json.dumps({"info": {"features": pictures}})}
        stats = header.stats | {name: statistics.of_numbers(each) for name, each in added.items()}
        steps = arrow().table(stored | added | seams, metadata=about)
        return row | {"stats": stats, "meta": header.meta}, steps


def _is_image(feature: dict[str, Any]) -> bool:
    return bool(feature["dtype"] == "image")


def _delays(segment: Path) -> dict[str, tuple[Header, int]]:
    found: dict[str, tuple[Header, int]] = {}
    for header, _ in pieces_in(segment, with_columns=False):
        for camera, delay in header.delays.items():
            found[camera] = header, max(delay, found.get(camera, (header, 0))[1])
    return found


def _add_clip(video: Mp4Writer, column: PlainColumn, header: Header) -> dict[str, Any]:
    start, rate = video.count, rate_of(header.fps)
    video.add(column.packets())
    return {"from_timestamp": float(start / rate), "to_timestamp": float(video.count / rate)}


def _rows_writer(path: Path, schema: Any) -> Any:
    return arrow("pyarrow.parquet").ParquetWriter(path, schema, write_page_checksum=True)


def _write_rows(writer: Any, steps: Any) -> None:
    writer.write_table(steps, row_group_size=max(1, len(steps) * _GROUP_BYTES // steps.nbytes))


def add_seams(path: Path) -> None:
    """For a file that was packed before the first stitched episode came."""
    parquet, redone = arrow("pyarrow.parquet"), path.with_suffix(".redone")
    with parquet.ParquetFile(path) as file, contextlib.ExitStack() as stack:
        if set(SEAM_COLUMNS) <= set(file.schema_arrow.names):
            return
        writer = None
        for steps in map(file.read_row_group, range(file.num_row_groups)):
            seams = one_segment(len(steps))
            seams[SEAM_COLUMNS[1]] = steps["frame_index"].to_numpy()
            for name, values in seams.items():
                steps = steps.append_column(name, [values])
            writer = writer or stack.enter_context(_rows_writer(redone, steps.schema))
            writer.write_table(steps)
    sync(redone)
    redone.replace(path)
