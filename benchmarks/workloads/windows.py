"""`windows`: shuffled samples of frames, states and actions from RLDS episodes."""

import itertools
import multiprocessing
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import simplejpeg

from benchmarks.harness.checks import require, require_equal
from benchmarks.harness.report import usable_cores
from benchmarks.harness.timing import steady_rate
from benchmarks.harness.workload import Target, Workload
from benchmarks.workloads.robot_data import (
    ACTION,
    IMAGE,
    IMAGE_SIZE,
    STATE,
    Columns,
    Robot,
    generate_robot,
    require_frame,
    tf_parse,
)

Batch = tuple[Columns, Columns]
"""The values by path, and the masks of those inside their episode."""

Sampler = Callable[[Robot], Iterable[Any]]

OFFSETS = {IMAGE: np.array([-1, 0]), STATE: np.array([-1, 0]), ACTION: np.arange(16)}
BATCH = 64
SHUFFLE_BUFFER = 10_000
_CHECKED_BATCHES = 4


def headrace(robot: Robot) -> Iterable[Batch]:
    import headrace as hr

    samples = hr.steps(hr.rlds(robot.directory, split="train"), OFFSETS)
    return samples.shuffle().repeat().batch(BATCH).prefetch()


def tf_data(robot: Robot) -> Iterable[Batch]:
    import tensorflow as tf

    def gather(record: tf.Tensor) -> Batch:
        columns = tf_parse(record, tuple(OFFSETS))
        length = tf.shape(columns[ACTION])[0]
        values, valid = {}, {}
        for path, offsets in OFFSETS.items():
            wanted = tf.range(length)[:, None] + offsets
            clamped = tf.clip_by_value(wanted, 0, length - 1)
            values[path], valid[path] = tf.gather(columns[path], clamped), clamped == wanted
        return values, valid

    def decode(values: Columns, valid: Columns) -> Batch:
        frames = [tf.io.decode_jpeg(frame, channels=3) for frame in tf.unstack(values[IMAGE])]
        return values | {IMAGE: tf.stack(frames)}, valid

    return (
        tf.data.TFRecordDataset(robot.shards)
        .repeat()
        .map(gather)
        .unbatch()
        .shuffle(SHUFFLE_BUFFER, seed=0)
        .map(decode, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False)
        .batch(BATCH)
        .prefetch(2)
    )


def decoding_alone(robot: Robot) -> Iterator[None]:
    """simplejpeg, in a process a core, on batches of frames from memory into a reused array."""
    context = multiprocessing.get_context("fork")
    frames, finished = robot.frames(), context.Semaphore(0)

    def decode() -> None:
        batch = np.empty((BATCH * len(OFFSETS[IMAGE]), IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
        while True:
            for frame, out in zip(random.choices(frames, k=len(batch)), batch, strict=True):
                simplejpeg.decode_jpeg(frame, buffer=out)
            finished.release()

    for _ in range(usable_cores()):
        context.Process(target=decode, daemon=True).start()
    while finished.acquire():
        yield


def require_samples(batches: Iterator[Batch], robot: Robot) -> None:
    """Finds each sample's place by its actions and states, and checks the rest against it."""
    episodes = list(robot.expected_episodes())
    places = {}
    for number, episode in enumerate(episodes):
        for t, state in enumerate(episode[STATE]):
            chunk = episode[ACTION].take(t + OFFSETS[ACTION], axis=0, mode="clip")
            places[state.tobytes(), chunk.tobytes()] = number, t
    seen = []
    for batch in itertools.islice(batches, _CHECKED_BATCHES):
        values, valid = ({path: np.asarray(part[path]) for path in OFFSETS} for part in batch)
        require(len(values[IMAGE]) == BATCH, f"a batch of {len(values[IMAGE])} samples")
        for i in range(BATCH):
            place = places.get((values[STATE][i, -1].tobytes(), values[ACTION][i].tobytes()))
            require(place is not None, "a sample's state and actions are in no episode")
            seen.append(place)
            episode, where = episodes[place[0]], f"step {place[1]} of episode {place[0]}"
            for path, offsets in OFFSETS.items():
                wanted = place[1] + offsets
                clamped = wanted.clip(0, len(episode[path]) - 1)
                require_equal(valid[path][i], clamped == wanted, f"the mask of {where}/{path}")
                check = require_frame if path == IMAGE else require_equal
                for actual, t in zip(values[path][i], clamped, strict=True):
                    check(actual, episode[path][t], f"{where}/{path}")
    require(len({number for number, _ in seen}) > BATCH // 2, "the samples are barely shuffled")


def measure(sampler: Sampler, robot: Robot, seconds: float) -> float:
    batches = iter(sampler(robot))
    rate = steady_rate(batches, seconds).rate * BATCH
    # Afterwards, or a buffer would fill during the check and flatter the rate.
    if sampler is not decoding_alone:
        require_samples(batches, robot)
    return rate


WINDOWS: Workload[Sampler] = Workload(
    name="windows",
    summary=f"The data of `nested`: shuffled samples of 2 frames, 2 states and 16 actions, batches "
    f"of {BATCH}. tf.data gathers, shuffles in a buffer of {SHUFFLE_BUFFER:,}, then decodes. "
    "decoding is simplejpeg alone, on all cores.",
    unit="samples/s",
    prepare=generate_robot,
    contenders={"headrace": headrace, "tf.data": tf_data, "decoding": decoding_alone},
    measure=measure,
    targets=[
        Target("headrace", ("tf.data",), must=3, charted="episodes, windows"),
        Target("headrace", ("decoding",), aim=0.95),
    ],
)
