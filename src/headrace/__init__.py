"""Input pipelines for machine learning: plain Python in, batches ready before they are needed."""

import importlib as _importlib
import typing as _typing

from headrace import cache as _disk_cache
from headrace.integrations.trainers import hooks as _hooks
from headrace.support import modules as _modules  # noqa: F401 (It notes when the program started.)
from headrace.support import plugins as _plugins
from headrace.support.errors import DataError, HeadraceError, PipelineError, StateError, WorkerDied

# Names load at first use, since each loader's processes import the package too, and need few.
_LATE = {
    "per_worker": "graph.context.per_worker",
    "Shared": "graph.context.shared",
    "Dataset": "api.dataset",
    "Indexed": "api.dataset",
    "Loader": "api.loading.loader",
    "as_tf_dataset": "integrations.tensorflow",
    "actors": "api.sources",
    "arrays": "api.sources",
    "concat": "api.sources",
    "generate": "api.sources",
    "mix": "api.sources",
    "range": "api.sources",
    "source": "api.sources",
    "zip": "api.sources",
    "Episode": "episodes.episode",
    "hdf5_episodes": "episodes.hdf5.source",
    "lerobot": "episodes.lerobot.source",
    "frames": "episodes.pixels.image_list",
    "Replay": "episodes.replay.replay",
    "rlds": "episodes.rlds",
    "anchors": "episodes.sampling.steps",
    "steps": "episodes.sampling.steps",
    "series": "episodes.series.source",
    "Statistics": "episodes.statistics",
    "statistics": "episodes.summarising",
    "stitch": "episodes.stitching",
    "write_lerobot": "episodes.writing.lerobot.writer",
    "write_rlds": "episodes.writing.rlds.writer",
    "zarr_episodes": "episodes.zarr.source",
    "array_record": "formats.records.array_record",
    "Feature": "formats.records.features",
    "files": "formats.files",
    "decode_image": "formats.media.image_files",
    "image_size": "formats.media.image_files",
    "random_box": "formats.media.scaling.geometry",
    "resize": "formats.media.scaling.resize",
    "csv": "formats.lines.sources",
    "jsonl": "formats.lines.sources",
    "text": "formats.lines.sources",
    "parquet": "formats.tables.parquet",
    "tfds": "formats.tfds.source",
    "tfrecord": "formats.records.tfrecord",
    "write_tfrecord": "formats.records.tfrecord_writer",
    "webdataset": "formats.webdataset.source",
    "TrainerMixin": "integrations.trainers.transformers",
    "DataLoader": "integrations.pytorch.data_loader",
}
_plugins.modules["targets"] = "headrace.integrations.transfers.targets"
_plugins.modules["viewer"] = "headrace.episodes.viewing.showing"
_disk_cache.extensions.append("headrace.episodes.on_disk")

if _typing.TYPE_CHECKING:
    from headrace import ext
    from headrace.api.dataset import Dataset, Indexed
    from headrace.api.loading.loader import Loader
    from headrace.api.sources import actors, arrays, concat, generate, mix, range, source, zip
    from headrace.episodes.episode import Episode
    from headrace.episodes.hdf5.source import hdf5_episodes
    from headrace.episodes.lerobot.source import lerobot
    from headrace.episodes.pixels.image_list import frames
    from headrace.episodes.replay.replay import Replay
    from headrace.episodes.rlds import rlds
    from headrace.episodes.sampling.steps import anchors, steps
    from headrace.episodes.series.source import series
    from headrace.episodes.statistics import Statistics
    from headrace.episodes.stitching import stitch
    from headrace.episodes.summarising import statistics
    from headrace.episodes.writing.lerobot.writer import write_lerobot
    from headrace.episodes.writing.rlds.writer import write_rlds
    from headrace.episodes.zarr.source import zarr_episodes
    from headrace.formats.files import files
    from headrace.formats.lines.sources import csv, jsonl, text
    from headrace.formats.media.image_files import decode_image, image_size
    from headrace.formats.media.scaling.geometry import random_box
    from headrace.formats.media.scaling.resize import resize
    from headrace.formats.records.array_record import array_record
    from headrace.formats.records.features import Feature
    from headrace.formats.records.tfrecord import tfrecord
    from headrace.formats.records.tfrecord_writer import write_tfrecord
    from headrace.formats.tables.parquet import parquet
    from headrace.formats.tfds.source import tfds
    from headrace.formats.webdataset.source import webdataset
    from headrace.graph.context.per_worker import per_worker
    from headrace.graph.context.shared import Shared
    from headrace.integrations.pytorch.data_loader import DataLoader as DataLoader
    from headrace.integrations.tensorflow import as_tf_dataset
    from headrace.integrations.trainers.transformers import TrainerMixin

    __version__: str
else:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return _importlib.import_module("importlib.metadata").version("headrace")
        if name == "ext":
            return _importlib.import_module("headrace.ext")
        if name not in _LATE:
            raise AttributeError(f"module 'headrace' has no attribute {name!r}", name=name)
        module = _importlib.import_module(f"headrace.{_LATE[name]}")
        value = globals()[name] = getattr(module, name)
        return value

    def __dir__() -> list[str]:
        return sorted([*__all__, *(name for name in globals() if name.startswith("__"))])


# DataLoader needs torch. If it were listed, `help` and `import *` would need that too.
__all__ = [
    "DataError",
    "Dataset",
    "Episode",
    "Feature",
    "HeadraceError",
    "Indexed",
    "Loader",
    "PipelineError",
    "Replay",
    "Shared",
    "StateError",
    "Statistics",
    "TrainerMixin",
    "WorkerDied",
    "actors",
    "anchors",
    "array_record",
    "arrays",
    "as_tf_dataset",
    "concat",
    "csv",
    "decode_image",
    "ext",
    "files",
    "frames",
    "generate",
    "hdf5_episodes",
    "image_size",
    "jsonl",
    "lerobot",
    "mix",
    "parquet",
    "per_worker",
    "random_box",
    "range",
    "resize",
    "rlds",
    "series",
    "source",
    "statistics",
    "steps",
    "stitch",
    "text",
    "tfds",
    "tfrecord",
    "webdataset",
    "write_lerobot",
    "write_rlds",
    "write_tfrecord",
    "zarr_episodes",
    "zip",
]

_hooks.install()
