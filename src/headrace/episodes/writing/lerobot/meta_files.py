"""Writes the `meta` folder, once all segments are packed."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from headrace.data.keys import Array
from headrace.episodes.writing.contents import LEROBOT_COLUMNS, SEAM_COLUMNS
from headrace.episodes.writing.lerobot import packing, statistics
from headrace.episodes.writing.lerobot.pieces import TASK, arrow
from headrace.formats.writing.drafts import DraftFolder, sync

FILE_MEGABYTES = 200

_EPISODES_AT_ONCE = 100

# LeRobot reads the tasks with pandas, and expects their texts to be the index.
_TASKS_AS_PANDAS = {
    "index_columns": [TASK],
    "column_indexes": [],
    "columns": [
        {
            "name": name,
            "field_name": name,
            "pandas_type": kind,
            "numpy_type": dtype,
            "metadata": None,
        }
        for name, kind, dtype in (("task_index", "int64", "int64"), (TASK, "unicode", "object"))
    ],
}


def write_meta(draft: DraftFolder, packer: packing.Packer, own_meta: Any) -> None:
    """`own_meta` is the Arrow schema of the fields that episodes have in their `meta`."""
    notes, folder = draft.journal.notes, draft.out / "meta"
    features = dict(notes["features"])
    for name in (*LEROBOT_COLUMNS, *(SEAM_COLUMNS if notes["has_seams"] else ())):
        dtype = "float32" if name == "timestamp" else "int64"
        features[name] = {"dtype": dtype, "shape": [1], "names": None}
    merged = _write_episodes(draft, features, own_meta)
    stats = {
        name: merged[name].result()
        if name in merged
        else statistics.of_all_rows(_rows(draft, name))
        for name, feature in features.items()
        if feature["dtype"] != "string"
    }
    has_video = any(feature["dtype"] == "video" for feature in features.values())
    info = {
        "codebase_version": "v3.0",
        "robot_type": notes["robot_type"],
        "total_episodes": packer.episodes,
        "total_frames": packer.rows,
        "total_tasks": len(packer.tasks),
        "chunks_size": packing.FILES_PER_CHUNK,
        "data_files_size_in_mb": FILE_MEGABYTES,
        "video_files_size_in_mb": FILE_MEGABYTES,
        "fps": notes["fps"],
        "splits": {"train": f"0:{packer.episodes}"},
        "data_path": packing.DATA_PATH,
        "video_path": packing.VIDEO_PATH if has_video else None,
        "features": features,
    }
    tasks = {"task_index": list(packer.tasks.values()), TASK: list(packer.tasks)}
    table = arrow().table(tasks, metadata={"pandas": json.dumps(_TASKS_AS_PANDAS)})
    arrow("pyarrow.parquet").write_table(table, folder / "tasks.parquet")
    (folder / "stats.json").write_text(json.dumps(stats, indent=4))
    (folder / "info.json").write_text(json.dumps(info, indent=4))
    for name in "tasks.parquet", "stats.json", "info.json":
        sync(folder / name)


def _write_episodes(
    draft: DraftFolder, features: dict[str, Any], own_meta: Any
) -> dict[str, statistics.Merged]:
    """It also merges the statistics of the features that have several axes."""
    pa, schema = arrow(), None
    merged = {name: statistics.Merged() for name in features if features[name]["shape"][1:]}
    for number in range(len(draft.journal.closed)):
        path = packing.path_of(draft, packing.EPISODES_PATH, number)
        episodes, writer = packing.episodes_of(draft, number), None
        try:
            while rows := list(itertools.islice(episodes, _EPISODES_AT_ONCE)):
                for row, (name, total) in itertools.product(rows, merged.items()):
                    total.add(row["stats"][name])
                metas = [row.pop("meta") for row in rows]
                rows = list(map(_with_flat_stats, rows))
                schema = schema or pa.schema([*pa.Table.from_pylist(rows[:1]).schema, *own_meta])
                writer = writer or arrow("pyarrow.parquet").ParquetWriter(path, schema)
                whole = [row | meta for row, meta in zip(rows, metas, strict=True)]
                writer.write_table(pa.Table.from_pylist(whole, schema))
        finally:
            if writer:
                writer.close()
        sync(path)
    return merged


def _with_flat_stats(row: dict[str, Any]) -> dict[str, Any]:
    stats = row.pop("stats")
    return row | {
        f"stats/{name}/{key}": each for name in stats for key, each in stats[name].items()
    }


def _rows(draft: DraftFolder, name: str) -> Iterator[Array]:
    """All values of a number or a vector, a row group at a time."""
    for number in range(len(draft.journal.closed)):
        path = packing.path_of(draft, packing.DATA_PATH, number)
        with arrow("pyarrow.parquet").ParquetFile(path) as file:
            for group in range(file.num_row_groups):
                table = file.read_row_group(group, [name], use_threads=False)
                values = table[name].combine_chunks()
                flat = values.flatten() if values.type.num_fields else values
                yield flat.to_numpy(zero_copy_only=False).reshape(len(values), -1)
