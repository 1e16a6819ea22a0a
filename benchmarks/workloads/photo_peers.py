"""The peers of `photos`, each with the fastest settings that we found."""

import io
import math
import random
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg

from benchmarks.harness.report import usable_cores
from benchmarks.workloads.shared_tensors import shared_pixels

Box = tuple[int, int, int, int]
"""Top, left, height and width."""

Batch = tuple[Any, Any]
"""The images, and for each what was chosen: the file's number, the box, and 1 for a flip."""

Cropper = Callable[[bytes, int, np.ndarray], Box]
"""Writes a random resized crop of a JPEG, flipped or not, into an array, and gives its box."""

SIZE = 224, 224
BATCH = 64
AREA, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
_ENDLESS = 1_000_000  # batches
_PLANNED_CROPS = 16_384


def random_box(height: int, width: int) -> Box:
    """Has the distribution of torchvision's `RandomResizedCrop`."""
    for _ in range(10):
        area = height * width * random.uniform(*AREA)
        ratio = math.exp(random.uniform(*map(math.log, RATIO)))
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if rows <= height and columns <= width:
            break
    else:
        rows, columns = height, width
    return random.randint(0, height - rows), random.randint(0, width - columns), rows, columns


def tf_data(paths: list[str], *, antialias: bool) -> Iterable[Batch]:
    """The boxes are drawn beforehand, because TensorFlow's own have another distribution."""
    import tensorflow as tf

    sizes = [simplejpeg.decode_jpeg_header(Path(path).read_bytes())[:2] for path in paths]
    numbers = random.choices(range(len(paths)), k=_PLANNED_CROPS)
    choices = [(n, *random_box(*sizes[n]), random.getrandbits(1)) for n in numbers]
    names = tf.constant(paths)

    def load(choice: tf.Tensor) -> Batch:
        crop = tf.io.decode_and_crop_jpeg(
            tf.io.read_file(names[choice[0]]),
            choice[1:5],
            channels=3,
            fancy_upscaling=False,
            dct_method="INTEGER_FAST",
        )
        image = tf.cast(tf.image.resize(crop, SIZE, antialias=antialias), tf.uint8)
        return tf.cond(choice[5] > 0, lambda: tf.reverse(image, [1]), lambda: image), choice

    return (
        tf.data.Dataset.from_tensor_slices(np.array(choices, np.int32))
        .repeat()
        .map(load, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False)
        .batch(BATCH, drop_remainder=True)
        .prefetch(2)
    )


def torch_with_opencv(paths: list[str], *, antialias: bool) -> Iterable[Batch]:
    """To antialias, torch's resize is several times as fast as OpenCV's `INTER_AREA`."""
    import cv2
    import torch

    cv2.setNumThreads(0)
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION

    def crop(data: bytes, flip: int, out: np.ndarray) -> Box:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
        top, left, height, width = box = random_box(*image.shape[:2])
        part = image[top : top + height, left : left + width]
        if antialias:
            planes = torch.from_numpy(part.copy()[None]).permute(0, 3, 1, 2)
            planes = torch.nn.functional.interpolate(planes, SIZE, mode="bilinear", antialias=True)
            out[...] = planes[0].permute(1, 2, 0).numpy()
        else:
            cv2.resize(part, SIZE[::-1], out)
        if flip:
            cv2.flip(out, 1, out)
        return box

    return _torch_loader(paths, crop)


def torch_with_pillow(paths: list[str]) -> Iterable[Batch]:
    from PIL import Image

    def crop(data: bytes, flip: int, out: np.ndarray) -> Box:
        image = Image.open(io.BytesIO(data))
        top, left, height, width = box = random_box(image.height, image.width)
        part = image.crop((left, top, left + width, top + height))
        part = part.resize(SIZE[::-1], Image.Resampling.BILINEAR)
        out[...] = part.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else part
        return box

    return _torch_loader(paths, crop)


def _torch_loader(paths: list[str], crop: Cropper) -> Iterable[Batch]:
    import torch

    class Batches(torch.utils.data.Dataset[Batch]):
        def __getitem__(self, _: int) -> Batch:
            images, choices = shared_pixels(BATCH, *SIZE, 3), []
            for out in images.numpy():
                number, flip = random.randrange(len(paths)), random.getrandbits(1)
                choices.append((number, *crop(Path(paths[number]).read_bytes(), flip, out), flip))
            return images, choices

    return torch.utils.data.DataLoader(
        Batches(),
        batch_size=None,
        sampler=range(_ENDLESS),
        num_workers=usable_cores(),
        multiprocessing_context="fork",
    )


def dali(paths: list[str], *, antialias: bool) -> Iterator[Batch]:
    """On the CPU. Its decoder draws the box and does not tell it, so there are no choices."""
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=usable_cores(), device_id=None, seed=0)
    def crops() -> Any:
        data, _ = fn.readers.file(files=paths, random_shuffle=True)
        crop = fn.decoders.image_random_crop(
            data, random_area=AREA, random_aspect_ratio=RATIO, use_fast_idct=True
        )
        flip = fn.random.coin_flip()
        return fn.resize_crop_mirror(crop, size=SIZE, antialias=antialias, mirror=flip)

    pipeline = crops()
    pipeline.build()
    while True:
        yield pipeline.run()[0].as_tensor(), None
