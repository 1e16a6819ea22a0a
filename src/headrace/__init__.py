"""Input pipelines for machine learning: plain Python in, batches ready before they are needed."""

import importlib as _importlib
import typing as _typing

from headrace.core import modules as _modules  # noqa: F401 (It notes when the program started.)
from headrace.core import plugins as _plugins
from headrace.core.errors import DataError, HeadraceError, PipelineError, StateError, WorkerDied
from headrace.integrations import hooks as _hooks
from headrace.operators import disk_cache as _disk_cache

# Names load at first use, since each loader's processes import the package too, and need few.
_LATE = {
    "per_worker": "core.per_worker",
    "Shared": "core.shared",
    "Dataset": "dataset",
    "Indexed": "dataset",
    "Loader": "runtime.loader",
    "as_tf_dataset": "integrations.tensorflow",
    "arrays": "sources",
    "concat": "sources",
    "generate": "sources",
    "mix": "sources",
    "range": "sources",
    "source": "sources",
    "zip": "sources",
    "Episode": "episodes.episode",
    "hdf5_episodes": "episodes.hdf5.source",
    "lerobot": "episodes.lerobot.source",
    "rlds": "episodes.rlds",
    "anchors": "episodes.sampling",
    "steps": "episodes.sampling",
    "Statistics": "episodes.statistics",
    "statistics": "episodes.statistics",
    "stitch": "episodes.stitching",
    "zarr_episodes": "episodes.zarr.source",
    "array_record": "formats.array_record",
    "Feature": "formats.features",
    "files": "formats.files",
    "decode_image": "formats.image_files",
    "csv": "formats.lines.sources",
    "jsonl": "formats.lines.sources",
    "text": "formats.lines.sources",
    "parquet": "formats.parquet",
    "tfds": "formats.tfds.source",
    "tfrecord": "formats.tfrecord",
    "write_tfrecord": "formats.tfrecord_writer",
    "webdataset": "formats.webdataset.source",
    "TrainerMixin": "integrations.transformers",
    "DataLoader": "integrations.pytorch.data_loader",
}
_plugins.modules["targets"] = "headrace.integrations.targets"
_disk_cache.extensions.append("headrace.episodes.on_disk")

if _typing.TYPE_CHECKING:
    from headrace.core.per_worker import per_worker
    from headrace.core.shared import Shared
    from headrace.dataset import Dataset, Indexed
    from headrace.episodes.episode import Episode
    from headrace.episodes.hdf5.source import hdf5_episodes
    from headrace.episodes.lerobot.source import lerobot
    from headrace.episodes.rlds import rlds
    from headrace.episodes.sampling import anchors, steps
    from headrace.episodes.statistics import Statistics, statistics
    from headrace.episodes.stitching import stitch
    from headrace.episodes.zarr.source import zarr_episodes
    from headrace.formats.array_record import array_record
    from headrace.formats.features import Feature
    from headrace.formats.files import files
    from headrace.formats.image_files import decode_image
    from headrace.formats.lines.sources import csv, jsonl, text
    from headrace.formats.parquet import parquet
    from headrace.formats.tfds.source import tfds
    from headrace.formats.tfrecord import tfrecord
    from headrace.formats.tfrecord_writer import write_tfrecord
    from headrace.formats.webdataset.source import webdataset
    from headrace.integrations.pytorch.data_loader import DataLoader as DataLoader
    from headrace.integrations.tensorflow import as_tf_dataset
    from headrace.integrations.transformers import TrainerMixin
    from headrace.runtime.loader import Loader
    from headrace.sources import arrays, concat, generate, mix, range, source, zip

    __version__: str
else:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return _importlib.import_module("importlib.metadata").version("headrace")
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
    "Shared",
    "StateError",
    "Statistics",
    "TrainerMixin",
    "WorkerDied",
    "anchors",
    "array_record",
    "arrays",
    "as_tf_dataset",
    "concat",
    "csv",
    "decode_image",
    "files",
    "generate",
    "hdf5_episodes",
    "jsonl",
    "lerobot",
    "mix",
    "parquet",
    "per_worker",
    "range",
    "rlds",
    "source",
    "statistics",
    "steps",
    "stitch",
    "text",
    "tfds",
    "tfrecord",
    "webdataset",
    "write_tfrecord",
    "zarr_episodes",
    "zip",
]

_hooks.install()
