"""`nested`: a plain loop over RLDS episodes around a loop over their decoded steps."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import simplejpeg

from benchmarks.harness.checks import require, require_equal
from benchmarks.harness.timing import steady_rate
from benchmarks.harness.workload import Target, Workload
from benchmarks.workloads.robot_data import (
    ACTION,
    EPISODES,
    IMAGE,
    IMAGE_SIZE,
    STATE,
    STEPS,
    Columns,
    Robot,
    generate_robot,
    require_frame,
    tf_parse,
)

Step = dict[str, Any]
Reader = Callable[[Robot], Iterable[Iterable[Step]]]
"""Gives the episodes in file order, over and over."""

_CHECKED_EPISODES = 3


def headrace(robot: Robot) -> Iterable[Iterable[Step]]:
    import headrace as hr

    return hr.rlds(robot.directory, split="train").repeat()


def tf_data(robot: Robot) -> Iterable[Iterable[Step]]:
    """A dataset of datasets, as TFDS gives for RLDS."""
    import tensorflow as tf

    def steps(record: tf.Tensor) -> tf.data.Dataset:
        rows = tf.data.Dataset.from_tensor_slices(tf_parse(record))
        return rows.map(lambda row: _decoded(row, tf.io.decode_jpeg))

    # Each inner iterator would optimise its graph and start a tuner anew.
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    episodes = tf.data.TFRecordDataset(robot.shards).map(steps).repeat()
    return (episode.with_options(options) for episode in episodes)


def grain(
    robot: Robot, decode: Callable[[bytes], Any] = simplejpeg.decode_jpeg
) -> Iterable[Iterable[Step]]:
    import grain

    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)

    def steps(columns: Columns) -> Iterable[Step]:
        # A range as the source is a little faster than a list of steps.
        rows = grain.MapDataset.range(len(columns[IMAGE]))
        decoded = rows.map(lambda t: _decoded(_row(columns, t), decode))
        return decoded.to_iter_dataset(options)

    return map(steps, _parsed_episodes(robot))


def grain_with_our_decoder(robot: Robot) -> Iterable[Iterable[Step]]:
    """Tells how much of Headrace's lead is its decoder's."""
    import headrace as hr

    return grain(robot, hr.decode_image)


def _parsed_episodes(robot: Robot) -> Iterator[Columns]:
    """Grain has no parser of `Example`s, so it borrows TensorFlow's."""
    import tensorflow as tf

    return tf.data.TFRecordDataset(robot.shards).map(tf_parse).repeat().as_numpy_iterator()


def _row(columns: Columns, t: int) -> Step:
    return {path: column[t] for path, column in columns.items()}


def _decoded(row: Step, decode: Callable[[Any], Any]) -> Step:
    step = {path: value for path, value in row.items() if path not in (IMAGE, STATE)}
    return step | {"observation": {"image": decode(row[IMAGE]), "state": row[STATE]}}


def decoding_alone(robot: Robot) -> Iterable[Iterable[Step]]:
    """simplejpeg on frames that are already in memory, and nothing else of a step."""
    return itertools.repeat(map(simplejpeg.decode_jpeg, itertools.cycle(robot.frames())))


def require_episodes(episodes: Iterator[Iterable[Step]], robot: Robot) -> None:
    for number, columns in enumerate(
        itertools.islice(robot.expected_episodes(), _CHECKED_EPISODES)
    ):
        steps = list(iter(next(episodes)))
        require(len(steps) == len(columns[IMAGE]), f"episode {number} has {len(steps)} steps")
        for t, step in enumerate(steps):
            where = f"step {t} of episode {number}"
            require_frame(step["observation"]["image"], columns[IMAGE][t], where)
            require_equal(step["observation"]["state"], columns[STATE][t], where)
            for path in (ACTION, "reward", "is_first", "is_last"):
                require_equal(step[path], columns[path][t], f"{where}/{path}")


def measure(reader: Reader, robot: Robot, seconds: float) -> float:
    episodes = iter(reader(robot))
    if reader is not decoding_alone:
        require_episodes(episodes, robot)
    return steady_rate((step for episode in episodes for step in episode), seconds).rate


NESTED: Workload[Reader] = Workload(
    name="nested",
    summary=f"RLDS, {EPISODES} episodes of {STEPS[0]} to {STEPS[1]} steps with a square JPEG of "
    f"{IMAGE_SIZE} pixels: a plain loop over episodes around a loop over steps, decoded. The peers "
    "have a dataset for each episode. decoding is simplejpeg alone, on one core.",
    unit="steps/s",
    prepare=generate_robot,
    contenders={
        "headrace": headrace,
        "tf.data": tf_data,
        "grain": grain,
        "grain+decode_image": grain_with_our_decoder,
        "decoding": decoding_alone,
    },
    measure=measure,
    targets=[
        Target("headrace", ("tf.data", "grain"), must=2.5, charted="episodes, nested loops"),
        Target("headrace", ("grain+decode_image",)),
        Target("headrace", ("decoding",), aim=0.95),
    ],
)
