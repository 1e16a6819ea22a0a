"""Input pipelines for machine learning: plain Python in, batches ready before they are needed."""

from headrace.core.errors import DataError, HeadraceError, PipelineError, StateError, WorkerDied
from headrace.core.per_worker import per_worker
from headrace.core.shared import Shared
from headrace.dataset import Dataset, Indexed
from headrace.episodes.episode import Episode
from headrace.episodes.lerobot.source import lerobot
from headrace.episodes.sampling import anchors, steps
from headrace.episodes.statistics import Statistics, statistics
from headrace.episodes.stitching import stitch
from headrace.formats.features import Feature
from headrace.formats.files import files
from headrace.formats.tfrecord import tfrecord
from headrace.runtime.loader import Loader
from headrace.sources import arrays, concat, generate, range, source, zip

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
    "WorkerDied",
    "anchors",
    "arrays",
    "concat",
    "files",
    "generate",
    "lerobot",
    "per_worker",
    "range",
    "source",
    "statistics",
    "steps",
    "stitch",
    "tfrecord",
    "zip",
]
