"""The fields that a dataset's episodes have: those declared, put right by what its files store."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator

from headrace.episodes.lerobot import columns, depth, files
from headrace.episodes.lerobot.features import LeRobotField, info_of, undeclared
from headrace.episodes.lerobot.metadata import Metadata
from headrace.episodes.lerobot.rows import footer_of
from headrace.storage import FileRef
from headrace.support.errors import DataError

# Some writers declare these and store none.
_BOOKKEEPING = "timestamp", "frame_index", "episode_index", "index", "task_index"
_FILES_TRIED = 8


def fields_of(metadata: Metadata) -> list[LeRobotField]:
    fields, cameras = [], itertools.count()
    for field in metadata.fields:
        info = info_of(metadata.features[field.name])
        if field.kind == "video":
            camera = next(cameras)
            if depth.may_be_depth(field, info):
                paths = _first_files([e.videos[camera].path for e in metadata.entries if e.length])
                field = depth.of_video(field, info, paths, metadata.where)
        fields.append(field)
    for path in _first_files(entry.data.path for entry in metadata.entries if entry.length):
        with contextlib.suppress(DataError):  # Its episodes raise this when they are read.
            return _as_stored(fields, metadata, path)
    return fields


def _first_files(paths: Iterable[FileRef]) -> Iterator[FileRef]:
    return itertools.islice((path for path in dict.fromkeys(paths) if path.find()), _FILES_TRIED)


def _as_stored(
    declared: list[LeRobotField], metadata: Metadata, path: FileRef
) -> list[LeRobotField]:
    stamp, fields = path.stamp(), []
    with files.parquet_file(path, stamp, footer_of(path, stamp).metadata) as file:
        stored = {column.name: column.type for column in file.schema_arrow}
        for field in declared:
            info = info_of(metadata.features[field.name])
            if field.name in stored and field.kind == "image" and depth.may_be_depth(field, info):
                batch = next(file.iter_batches(1, columns=[field.name], use_threads=False), None)
                with contextlib.suppress(DataError):
                    data = columns.image_file(batch[0][0].as_py() if batch else None, metadata.root)
                    field = depth.of_image(field, data)
            if field.name in stored or field.name not in _BOOKKEEPING:
                fields.append(field)
    known = {field.name for field in fields}
    return fields + [undeclared(*column) for column in stored.items() if column[0] not in known]
