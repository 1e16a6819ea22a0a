"""How often each reader and stage has changed the elements that it gives.

Add one to a number when a release gives other elements for the same files and arguments, as after
a fix to a reader. The caches on disk that were made with it are then rebuilt, and all others stay.
Its fields may change at the same time. A stage goes by the name that it has in errors.
"""

from collections.abc import Iterable

REVISIONS = {
    # Readers.
    "array_record": 1,
    "csv": 2,
    "decode_image": 2,
    "files": 1,
    "hdf5_episodes": 2,
    "index_files": 1,
    "jsonl": 1,
    "lerobot": 2,
    "parquet": 1,
    "resize": 1,
    "rlds": 2,
    "stream_files": 1,
    "text": 1,
    "tfds": 2,
    "tfrecord": 1,
    "webdataset": 2,
    "zarr_episodes": 1,
    # Other sources, and operators.
    "anchors": 1,
    "arrays": 1,
    "batch": 2,
    "bucket": 2,
    "cache": 1,
    "concat": 1,
    "enumerate": 1,
    "epoch": 1,
    "file_ends": 1,
    "filter": 1,
    "flat_map": 1,
    "generate": 1,
    "indices": 1,
    "interleave": 1,
    "map": 1,
    "mix": 1,
    "pack": 1,
    "random_map": 1,
    "range": 1,
    "repeat": 1,
    "sample": 1,
    "scan": 1,
    "series": 1,
    "shard": 1,
    "shuffle": 1,
    "skip": 1,
    "skip_errors": 1,
    "slice": 1,
    "source": 1,
    "split": 1,
    "statistics": 2,
    "steps": 1,
    "take": 1,
    "take_while": 1,
    "transform": 1,
    "unbatch": 1,
    "window": 2,
    "zip": 1,
}


def revised(names: Iterable[str]) -> list[str]:
    """What these names add to a fingerprint. A first revision adds nothing."""
    return [f"{name} {REVISIONS[name]}" for name in names if REVISIONS.get(name, 1) > 1]
