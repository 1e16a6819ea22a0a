"""The peers of the `video` workloads, and the limit. All take samples in a fully random order."""

import itertools
import multiprocessing
import random
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np

from benchmarks.harness.report import usable_cores
from benchmarks.workloads.footage import FPS
from benchmarks.workloads.shared_tensors import shared_pixels
from benchmarks.workloads.video_data import ACTION, BATCH, CAMERAS, OFFSETS, SIZE, Batch, Recording

_ENDLESS = 1_000_000  # samples or batches


def lerobot(recording: Recording, *, floats: bool) -> Iterable[Batch]:
    """The steps that LeRobot 0.6 takes for a sample, with a `Resize` as its image transform.

    It keeps a decoder for each file, and starts a thread for each camera of each sample. Its
    dataset gives floats by default, and its training script asks for uint8. Left out, in its
    favour, are its look-ups in a Hugging Face table and its check of the timestamps.
    """
    import fsspec
    import torch
    from torchcodec.decoders import VideoDecoder

    @cache
    def decoder(camera: str) -> VideoDecoder:
        file = fsspec.open(str(recording.video(camera))).open()
        return VideoDecoder(file, seek_mode="approximate")

    def frames(camera: str, steps: np.ndarray) -> torch.Tensor:
        pixels = torch.stack(list(decoder(camera).get_frames_at(steps.tolist()).data))
        return pixels / 255 if floats else pixels

    class Samples(torch.utils.data.Dataset[Batch]):
        def __getitem__(self, _: int) -> Batch:
            steps, valid = _windows(recording, random.randrange(recording.steps))
            with ThreadPoolExecutor(len(CAMERAS)) as threads:
                decoded = {each: threads.submit(frames, each, steps[each]) for each in CAMERAS}
            values = {camera: _resize(future.result()) for camera, future in decoded.items()}
            return values | {ACTION: recording.actions[steps[ACTION]]}, valid

    return torch.utils.data.DataLoader(
        Samples(),
        BATCH,
        sampler=range(_ENDLESS),
        num_workers=usable_cores(),
        multiprocessing_context="fork",
    )


def torchcodec(recording: Recording) -> Iterable[Batch]:
    """Decoders stay open, with one thread each, and uint8 frames go into shared memory.

    torch's resize, on frames that stay channels-last, is faster than the decoder's own `Resize`.
    """
    import torch
    from torchcodec.decoders import VideoDecoder

    @cache
    def decoder(camera: str) -> VideoDecoder:
        return VideoDecoder(recording.video(camera), seek_mode="exact", num_ffmpeg_threads=1)

    class Batches(torch.utils.data.Dataset[Batch]):
        def __getitem__(self, _: int) -> Batch:
            chosen = random.sample(range(recording.steps), BATCH)
            steps, valid = zip(*(_windows(recording, step) for step in chosen), strict=True)
            values = {ACTION: recording.actions[np.stack([each[ACTION] for each in steps])]}
            for camera in CAMERAS:
                values[camera] = shared_pixels(BATCH, len(OFFSETS[camera]), *SIZE, 3)
                for out, each in zip(values[camera], steps, strict=True):
                    frames = decoder(camera).get_frames_at(each[camera].tolist()).data
                    out.copy_(_resize(frames).permute(0, 2, 3, 1))
            return values, {path: np.stack([each[path] for each in valid]) for path in OFFSETS}

    return torch.utils.data.DataLoader(
        Batches(),
        batch_size=None,
        sampler=range(_ENDLESS),
        collate_fn=tuple,  # The default would make a shared tensor of each small array.
        num_workers=usable_cores(),
        multiprocessing_context="fork",
    )


def seeking_alone(recording: Recording) -> Iterator[None]:
    """The limit: PyAV, in a process a core, seeks and decodes the frames, and converts none."""
    import av

    context = multiprocessing.get_context("fork")
    finished = context.Semaphore(0)

    def work() -> None:
        containers = {camera: av.open(recording.video(camera)) for camera in CAMERAS}
        for container in containers.values():
            container.streams.video[0].codec_context.thread_count = 1
        while True:
            chosen = random.sample(range(recording.steps), BATCH)
            for step, camera in itertools.product(chosen, CAMERAS):
                _decode(containers[camera], *recording.window(step, camera)[0].tolist())
            finished.release()

    for _ in range(usable_cores()):
        context.Process(target=work, daemon=True).start()
    while finished.acquire():
        yield


def _decode(container: Any, first: int, last: int) -> None:
    stream = container.streams.video[0]
    ticks = int(1 / (FPS * stream.time_base))
    container.seek(first * ticks, stream=stream)
    next(frame for frame in container.decode(stream) if frame.pts == last * ticks)


def _windows(recording: Recording, step: int) -> Batch:
    """By path, the steps that a sample takes, and their masks."""
    steps, valid = {}, {}
    for path in OFFSETS:
        steps[path], valid[path] = recording.window(step, path)
    return steps, valid


def _resize(frames: Any) -> Any:
    """What torchvision's `Resize` calls."""
    from torch.nn.functional import interpolate

    return interpolate(frames, SIZE, mode="bilinear", antialias=True)
