"""`images`: JPEG files, cropped and flipped at random, with the same function in every loader."""

import contextlib
import ctypes
import itertools
import multiprocessing
import os
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness.checks import require, require_equal
from benchmarks.harness.timing import steady_rate
from benchmarks.harness.workload import Target, Workload
from benchmarks.workloads.photographs import decode, generate_photographs
from benchmarks.workloads.shared_tensors import shared_pixels

Sample = dict[str, Any]
Batcher = Callable[[list[str]], Iterable[Any]]

SIDE = 224
BATCH = 64
WORKERS = 2
ENDLESS = 200  # times over the files, for the peers that would start their workers again each epoch


def cut(image: np.ndarray, top: int, left: int, flip: int) -> np.ndarray:
    crop = image[top : top + SIDE, left : left + SIDE]
    return crop[:, ::-1] if flip else crop


def load(path: str) -> Sample:
    """The image is a view, which each loader copies once, into its batch."""
    image = decode(path)
    top, left = (random.randint(0, side - SIDE) for side in image.shape[:2])
    flip, number = random.getrandbits(1), int(path[-8:-4])
    return {"image": cut(image, top, left, flip), "choice": np.array([number, top, left, flip])}


def stack(samples: list[Sample]) -> Sample:
    return {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}


def headrace(paths: list[str]) -> Iterable[Sample]:
    import headrace as hr

    return hr.files(paths).shuffle().repeat().map(load).batch(BATCH).prefetch(workers=WORKERS)


def torch(paths: list[str]) -> Iterable[Sample]:
    import torch

    class Images(torch.utils.data.Dataset[Sample]):
        def __len__(self) -> int:
            return ENDLESS * len(paths)

        def __getitem__(self, index: int) -> Sample:
            return load(paths[index % len(paths)])

    def collate(samples: list[Sample]) -> Sample:
        """Straight into shared memory. Its own collate takes no flipped view without a copy."""
        images = shared_pixels(len(samples), SIDE, SIDE, 3)
        np.stack([sample["image"] for sample in samples], out=images.numpy())
        return {"image": images, "choice": np.stack([sample["choice"] for sample in samples])}

    return torch.utils.data.DataLoader(
        Images(),
        batch_size=BATCH,
        shuffle=True,
        collate_fn=collate,
        num_workers=WORKERS,
        multiprocessing_context="fork",
    )


def grain(paths: list[str], *, processes: bool) -> Iterable[Sample]:
    import grain

    batches = grain.MapDataset.source(paths).shuffle(seed=0).repeat().map(load).batch(BATCH)
    if not processes:
        options = grain.ReadOptions(num_threads=WORKERS, prefetch_buffer_size=2 * WORKERS)
        return batches.to_iter_dataset(options)
    inline = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    return inline.mp_prefetch(grain.MultiprocessingOptions(WORKERS, per_worker_buffer_size=2))


def spdl(paths: list[str]) -> Iterable[Sample]:
    from spdl.pipeline import AsyncQueue, PipelineBuilder

    # A task for each batch is faster than one for each image.
    pipeline = (
        PipelineBuilder()
        .add_source(random.sample(paths, BATCH) for _ in itertools.count())
        .pipe(lambda chosen: stack(list(map(load, chosen))), concurrency=2 * WORKERS)
        .add_sink(2)
        .build(num_threads=WORKERS, queue_class=AsyncQueue, task_hook_factory=lambda _: [])
    )
    with pipeline.auto_stop():
        yield from pipeline


def decoding_alone(paths: list[str]) -> Iterator[None]:
    """The limit: two processes read and decode the files, and drop the images."""
    context = multiprocessing.get_context("fork")
    finished = context.Semaphore(0)

    def work() -> None:
        while True:
            for path in random.sample(paths, BATCH):
                decode(path)
            finished.release()

    for _ in range(WORKERS):
        context.Process(target=work, daemon=True).start()
    while finished.acquire():
        yield


def require_crops(batch: Sample, paths: list[str]) -> None:
    images, choices = np.asarray(batch["image"]), np.asarray(batch["choice"])
    require(len(images) == BATCH, f"a batch of {len(images)} images")
    require(0 < choices[:, 3].sum() < BATCH, "all images are flipped, or none")
    for image, (number, *where) in zip(images, choices.tolist(), strict=True):
        require_equal(image, cut(decode(paths[number]), *where), f"the crop of file {number}")


def keep_freed_memory() -> None:
    """Tunes glibc for a peer, and its children, as Headrace does for its own workers."""
    for number, name, size in [(-3, "MMAP", 32 << 20), (-1, "TRIM", 128 << 20)]:
        os.environ[f"MALLOC_{name}_THRESHOLD_"] = str(size)
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).mallopt(number, size)


def measure(batcher: Batcher, paths: list[str], seconds: float) -> float:
    if batcher is not headrace:
        keep_freed_memory()
    batches = iter(batcher(paths))
    # A batch takes tens of milliseconds, and two workers give theirs in pairs.
    rate = steady_rate(batches, 2 * seconds).rate * BATCH
    if batcher is not decoding_alone:
        require_crops(next(batches), paths)
    return rate


_PEERS: dict[str, Batcher] = {
    "torch": torch,
    "grain": partial(grain, processes=True),
    "grain-threads": partial(grain, processes=False),
    "spdl": spdl,
}

IMAGES: Workload[Batcher] = Workload(
    name="images",
    summary=f"JPEG files of about 500 by 375, a random crop to {SIDE}, a flip, batches of {BATCH}, "
    f"{WORKERS} workers. All run one function, which decodes with simplejpeg and gives a view.",
    unit="images/s",
    prepare=generate_photographs,
    contenders={"headrace": headrace, **_PEERS, "decoding": decoding_alone},
    measure=measure,
    targets=[
        Target("headrace", tuple(_PEERS), must=1.1, charted="JPEG crops"),
        Target("headrace", ("decoding",)),
    ],
)
