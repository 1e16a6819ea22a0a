"""Input pipelines for machine learning: plain Python in, batches ready before they are needed."""

from headrace.core.errors import DataError, HeadraceError, PipelineError, StateError, WorkerDied
from headrace.core.per_worker import per_worker
from headrace.core.shared import Shared
from headrace.dataset import Dataset, Indexed
from headrace.episodes import on_disk as _on_disk  # noqa: F401 (it tells caches of episodes)
from headrace.episodes.episode import Episode
from headrace.episodes.hdf5.source import hdf5_episodes
from headrace.episodes.lerobot.source import lerobot
from headrace.episodes.rlds import rlds
from headrace.episodes.sampling import anchors, steps
from headrace.episodes.statistics import Statistics, statistics
from headrace.episodes.stitching import stitch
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
from headrace.frameworks.hugging_face import TrainerMixin
from headrace.runtime.loader import Loader
from headrace.runtime.trainers import as_tf_dataset
from headrace.sources import arrays, concat, generate, mix, range, source, zip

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
    "zip",
]
