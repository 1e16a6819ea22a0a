"""Writes the `meta` folder, once all segments are packed."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from headrace.data.keys import Array
from headrace.episodes.writing.contents import LEROBOT_COLUMNS, SEAM_COLUMNS
from headrace.episodes.writing.lerobot import packing, statistics
from headrace.episodes.writing.lerobot.pieces import TASK
from headrace.episodes.writing.lerobot.plain_columns import arrow
from headrace.formats.writing.drafts import DraftFolder, sync

FILE_MEGABYTES = 200
LIST_BYTES = 100_000_000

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
    merged = {name: statistics.Merged() for name in features if features[name]["shape"][1:]}
    _write_episodes(draft, merged, own_meta)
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
    draft: DraftFolder, merged: dict[str, statistics.Merged], own_meta: Any
) -> None:
    """In as few files as may be, since LeRobot's merge tool loses track of all but the first."""
    pa, numbers = arrow(), range(len(draft.journal.closed))
    episodes = (row for number in numbers for row in packing.episodes_of(draft, number))
    batches = iter(lambda: list(itertools.islice(episodes, _EPISODES_AT_ONCE)), [])
    for number, first in enumerate(batches):  # The inner loop takes the batches after it.
        path = packing.path_of(draft, packing.EPISODES_PATH, number)
        place = {f"meta/episodes/{key}": each for key, each in packing.place_of(number).items()}
        schema = pa.schema([*pa.Table.from_pylist([_flat(first[0]) | place]).schema, *own_meta])
        with arrow("pyarrow.parquet").ParquetWriter(path, schema) as writer:
            for rows in itertools.chain([first], batches):
                for row, (name, total) in itertools.product(rows, merged.items()):
                    total.add(row["stats"][name])
                whole = [_flat(row) | place | row["meta"] for row in rows]
                writer.write_table(pa.Table.from_pylist(whole, schema))
                if path.stat().st_size >= LIST_BYTES:
                    break
        sync(path)


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    stats = row["stats"]
    flat = {f"stats/{name}/{key}": each for name in stats for key, each in stats[name].items()}
    return {key: each for key, each in row.items() if key not in ("stats", "meta")} | flat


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
