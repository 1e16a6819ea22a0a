"""`photos`: random resized crops of JPEG files, with each loader's own decoder and resize."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness.checks import require
from benchmarks.harness.timing import steady_rate
from benchmarks.harness.workload import Target, Workload
from benchmarks.peers import DALI, OPENCV
from benchmarks.workloads.images import keep_freed_memory
from benchmarks.workloads.photo_peers import (
    BATCH,
    SIZE,
    Batch,
    dali,
    tf_data,
    torch_with_opencv,
    torch_with_pillow,
)
from benchmarks.workloads.photographs import generate_photographs


class Contender(NamedTuple):
    batcher: Callable[[list[str]], Iterable[Batch]]
    tolerance: float = 2
    """How many grey levels an image may be from Pillow's, on average."""


_ROUGH = 8  # for those that do not antialias, or that decode with shortcuts


def headrace(paths: list[str]) -> Iterable[Batch]:
    import headrace as hr

    def load(path: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        data = Path(path).read_bytes()
        box, flip = hr.random_box(hr.image_size(data), rng), rng.random() < 0.5
        image = hr.decode_image(data, box=box, size=SIZE)
        return image[:, ::-1] if flip else image, np.array([int(path[-8:-4]), *box, flip])

    return hr.files(paths).shuffle().repeat().random_map(load).batch(BATCH).prefetch()


def require_crops(batch: Batch, paths: list[str], tolerance: float) -> None:
    from PIL import Image

    images = np.asarray(batch[0])
    require(
        (images.dtype, images.shape) == (np.uint8, (BATCH, *SIZE, 3)),
        f"a batch is {images.dtype}{images.shape}",
    )
    if batch[1] is None:
        return
    choices = np.asarray(batch[1])
    require(0 < choices[:, 5].sum() < BATCH, "all images are flipped, or none")
    require(len(np.unique(choices[:, 1:5], axis=0)) > BATCH // 2, "the boxes barely vary")
    for image, choice in zip(images, choices.tolist(), strict=True):
        number, top, left, height, width, flip = choice
        part = Image.open(paths[number]).crop((left, top, left + width, top + height))
        wanted = np.asarray(part.resize(SIZE[::-1], Image.Resampling.BILINEAR), np.int16)
        error = np.abs(image - (wanted[:, ::-1] if flip else wanted)).mean()
        require(error <= tolerance, f"the crop of file {number} is {error:.1f} levels off")


def measure(contender: Contender, paths: list[str], seconds: float) -> float:
    if contender.batcher is not headrace:
        keep_freed_memory()
    batches = iter(contender.batcher(paths))
    # A batch takes tens of milliseconds, and workers give theirs together.
    rate = steady_rate(batches, 2 * seconds).rate * BATCH
    require_crops(next(batches), paths, contender.tolerance)
    return rate


_ALIASED = {
    "tf.data": Contender(partial(tf_data, antialias=False), _ROUGH),
    "torch-opencv": Contender(partial(torch_with_opencv, antialias=False), _ROUGH),
    "dali": Contender(partial(dali, antialias=False)),
}
_ANTIALIASED = {
    "tf.data-antialiased": Contender(partial(tf_data, antialias=True), _ROUGH),
    "torch-opencv-antialiased": Contender(partial(torch_with_opencv, antialias=True)),
    "torch-pillow": Contender(torch_with_pillow),
    "dali-antialiased": Contender(partial(dali, antialias=True)),
}

PHOTOS: Workload[Contender] = Workload(
    name="photos",
    summary=f"JPEG files of about 500 by 375, a random resized crop to {SIZE[0]}, a flip, uint8 "
    f"batches of {BATCH}. Headrace and Pillow antialias, and the others where their names say so. "
    "tf.data and DALI decode only the crop, with the fast DCT. DALI runs on the CPU.",
    unit="images/s",
    prepare=generate_photographs,
    contenders={"headrace": Contender(headrace), **_ALIASED, **_ANTIALIASED},
    needs={
        **dict.fromkeys(["torch-opencv", "torch-opencv-antialiased"], OPENCV),
        **dict.fromkeys(["dali", "dali-antialiased"], DALI),
    },
    measure=measure,
    targets=[
        Target("headrace", (*_ALIASED, *_ANTIALIASED), must=1.3, aim=2.2, charted="resized crops"),
        Target("headrace", (*_ANTIALIASED,), must=2, aim=4, charted="resized crops, antialiased"),
    ],
)
