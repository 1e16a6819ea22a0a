"""The RLDS directory of `nested`, `windows` and `memory`, what it holds, and how peers read it."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import simplejpeg
from robot_files import JOINTS, make_episode, write_demo

from benchmarks.harness.checks import require

if TYPE_CHECKING:
    import tensorflow as tf

Columns = dict[str, Any]

EPISODES = 100
STEPS = (60, 140)
IMAGE_SIZE = 128
IMAGE, STATE, ACTION = "observation/image", "observation/state", "action"
_EPISODES_PER_SHARD = 25
_DECODER_TOLERANCE = 3  # Decoders round differently; two different frames are over 10 levels apart.


@dataclass(frozen=True)
class Robot:
    directory: Path
    episodes: int

    @property
    def shards(self) -> list[str]:
        return sorted(map(str, self.directory.glob("*.tfrecord-*")))

    def expected_episodes(self) -> Iterator[Columns]:
        """Made again from the seed, not read from the files. Frames are encoded."""
        for number in range(self.episodes):
            yield make_episode(number, steps=STEPS, image_size=IMAGE_SIZE)

    def frames(self) -> list[bytes]:
        return [frame for episode in self.expected_episodes() for frame in episode[IMAGE]]


@contextmanager
def generate_robot(episodes: int = EPISODES) -> Iterator[Robot]:
    with tempfile.TemporaryDirectory(prefix="headrace-robot-") as folder:
        shards = episodes // _EPISODES_PER_SHARD
        directory = write_demo(
            Path(folder), episodes=episodes, steps=STEPS, image_size=IMAGE_SIZE, shards=shards
        )
        yield Robot(directory, episodes)


def require_frame(actual: Any, encoded: bytes, where: str) -> None:
    got, wanted = np.asarray(actual), simplejpeg.decode_jpeg(encoded)
    require((got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"{where} is no whole frame")
    error = np.abs(got.astype(np.int16) - wanted).mean()
    require(error < _DECODER_TOLERANCE, f"{where} is {error:.1f} levels off, on average")


def tf_parse(record: tf.Tensor, paths: tuple[str, ...] | None = None) -> Columns:
    """Some or all of an episode's columns, with the frames still encoded."""
    import tensorflow as tf

    layouts = {
        **dict.fromkeys([IMAGE, "language_instruction"], ((), tf.string)),
        **dict.fromkeys([STATE, ACTION], ((JOINTS,), tf.float32)),
        **dict.fromkeys(["is_first", "is_last", "is_terminal"], ((), tf.int64)),
        "reward": ((), tf.float32),
    }
    features = {
        f"steps/{path}": tf.io.FixedLenSequenceFeature(*layouts[path], allow_missing=True)
        for path in paths or layouts
    }
    return {
        key.removeprefix("steps/"): tf.cast(column, tf.bool) if column.dtype == tf.int64 else column
        for key, column in tf.io.parse_single_example(record, features).items()
    }
