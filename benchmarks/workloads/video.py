"""`video`, `video-pool` and `video-cached`: shuffled samples of a LeRobot dataset's cameras."""

import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.harness.checks import require, require_equal
from benchmarks.harness.timing import pass_rate, steady_rate
from benchmarks.harness.workload import Figures, Target, Workload
from benchmarks.peers import TORCHCODEC
from benchmarks.workloads import video_peers
from benchmarks.workloads.images import keep_freed_memory
from benchmarks.workloads.video_data import (
    BATCH,
    CAMERAS,
    EPISODES,
    OFFSETS,
    SIZE,
    Batch,
    Recording,
    generate_recording,
    require_samples,
    steps_in,
)

Contender = Callable[[Recording, float], float | Figures]

SHUFFLE_BUFFER = 256  # as `stats()` advises
_LONGER = 3  # A batch takes a fifth of a second, and workers give theirs together.
_CHECK_EVERY = 16  # batches of an epoch


def _episodes(recording: Recording) -> Any:
    import headrace as hr

    return hr.lerobot(recording.directory).map(lambda episode: episode.resize(SIZE))


def headrace(recording: Recording, seconds: float) -> float:
    import headrace as hr

    loader = hr.steps(_episodes(recording), OFFSETS).shuffle().repeat().batch(BATCH).prefetch()
    batches = iter(loader)
    rate = steady_rate(batches, _LONGER * seconds).rate * BATCH
    require_samples(next(batches), recording)
    return rate


def headrace_pooled(recording: Recording, seconds: float) -> float:
    import headrace as hr

    samples = hr.steps(_episodes(recording), OFFSETS).shuffle(buffer=SHUFFLE_BUFFER)
    return _epoch_rate(samples.batch(BATCH).prefetch(), recording, seconds)


def headrace_cached(recording: Recording, seconds: float) -> Figures:
    """The cache is built for the first batch, so its time includes the start of the workers."""
    import headrace as hr

    with tempfile.TemporaryDirectory() as folder:
        start = perf_counter()
        samples = hr.steps(_episodes(recording).cache(folder), OFFSETS)
        loader = samples.shuffle().batch(BATCH).prefetch()
        next(iter(loader))
        built, size = perf_counter() - start, _megabytes(Path(folder))
        rate = _epoch_rate(loader, recording, seconds)
        require(_megabytes(Path(folder)) == size, "the cache was not whole at the first batch")
    larger = size / _megabytes(recording.directory)
    return Figures(rate, {"s to build": built, "MB": size, "times the dataset's size": larger})


def _megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def _epoch_rate(loader: Iterable[Batch], recording: Recording, seconds: float) -> float:
    """Times whole epochs after a whole one, because a pool is slow to fill and quick to empty."""
    steps: list[np.ndarray] = []
    kept: list[Batch] = []

    def epoch() -> None:
        steps.clear()
        kept.clear()
        for number, batch in enumerate(loader):
            steps.append(steps_in(batch))
            if number % _CHECK_EVERY == 0:
                kept.append((_first_sample(batch[0]), _first_sample(batch[1])))

    rate = pass_rate(epoch, epoch, seconds) * recording.steps
    require_equal(np.sort(np.concatenate(steps)), np.arange(recording.steps), "an epoch's steps")
    mixed = np.median([len(set(recording.episode_of(each))) for each in steps])
    require(mixed > BATCH / 2, "the samples are barely shuffled")
    for sample in kept:
        require_samples(sample, recording)
    return rate


def _first_sample(part: Any) -> dict[str, np.ndarray]:
    return {path: column[:1].copy() for path, column in part.items()}


def peer(
    sampler: Callable[[Recording], Iterable[Any]], recording: Recording, seconds: float
) -> float:
    keep_freed_memory()
    batches = iter(sampler(recording))
    rate = steady_rate(batches, _LONGER * seconds).rate * BATCH
    if sampler is not video_peers.seeking_alone:
        values, valid = next(batches)
        values |= {camera: _as_pixels(np.asarray(values[camera])) for camera in CAMERAS}
        require_samples((values, valid), recording)
    return rate


def _as_pixels(frames: np.ndarray) -> np.ndarray:
    """LeRobot's frames have their channels first, and may be floats."""
    if frames.shape[-1] != 3:
        frames = np.moveaxis(frames, -3, -1)
    return frames if frames.dtype == np.uint8 else (255 * frames).round().astype(np.uint8)


def measure(contender: Contender, recording: Recording, seconds: float) -> float | Figures:
    return contender(recording, seconds)


def _workload(
    name: str, summary: str, contenders: dict[str, Contender], *targets: Target
) -> Workload[Contender]:
    return Workload(
        name=name,
        summary=summary,
        unit="samples/s",
        prepare=generate_recording,
        contenders=contenders,
        needs=dict.fromkeys(["torchcodec", "lerobot", "lerobot-uint8"], TORCHCODEC),
        measure=measure,
        targets=targets,
        spare_seconds=180,  # A trial may decode all of the video twice.
    )


_TORCHCODEC = partial(peer, video_peers.torchcodec)

VIDEO = _workload(
    "video",
    f"LeRobot v3.0, {EPISODES} episodes, two AV1 cameras of 640 by 480, a key frame every 2. Fully "
    f"shuffled samples of 2 frames a camera at {SIZE[0]} by {SIZE[1]} and 16 actions, batches of "
    f"{BATCH}. lerobot follows the defaults of LeRobot's dataset, which makes floats, and "
    "lerobot-uint8 those of its training script. seeking is PyAV on all cores, with no conversion.",
    {
        "headrace": headrace,
        "lerobot": partial(peer, partial(video_peers.lerobot, floats=True)),
        "lerobot-uint8": partial(peer, partial(video_peers.lerobot, floats=False)),
        "torchcodec": _TORCHCODEC,
        "seeking": partial(peer, video_peers.seeking_alone),
    },
    Target("headrace", ("lerobot",), must=1.5),
    Target("headrace", ("lerobot-uint8",)),
    Target("headrace", ("torchcodec",), must=0.95, charted="video"),
    Target("headrace", ("seeking",), aim=0.95),
)

POOL = _workload(
    "video-pool",
    f"The samples of `video`, for Headrace under `shuffle(buffer={SHUFFLE_BUFFER})` and timed over "
    "whole epochs. torchcodec still shuffles fully.",
    {"headrace": headrace_pooled, "torchcodec": _TORCHCODEC},
    Target("headrace", ("torchcodec",), must=2, aim=3, charted="video, pooled"),
)

CACHED = _workload(
    "video-cached",
    "The samples of `video`, for Headrace after `cache(dir)`. Each trial builds the cache anew "
    "and reads it from the page cache. torchcodec reads the videos.",
    {"headrace": headrace_cached, "torchcodec": _TORCHCODEC},
    Target("headrace", ("torchcodec",), must=20, aim=70, charted="video, cached"),
)
