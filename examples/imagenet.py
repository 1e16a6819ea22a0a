"""The usual ImageNet pipelines: random resized crops to train on, and centre crops to evaluate.

python examples/imagenet.py            # on pictures that it makes up
python examples/imagenet.py imagenet   # on train/CLASS/*.JPEG and val/CLASS/*.JPEG in that folder
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import simplejpeg

import headrace as hr

SIZE, BATCH_SIZE = (224, 224), 64


def for_training(example, rng):
    path, label = example
    data = Path(path).read_bytes()
    box = hr.random_box(hr.image_size(data), rng)
    image = hr.decode_image(data, channels=3, box=box, size=SIZE)  # Some files are grey.
    return {"image": image[:, ::-1] if rng.random() < 0.5 else image, "label": label}


def for_evaluation(example):
    """The middle 224 of an image whose shorter side is 256, with one scaling and no waste."""
    path, label = example
    data = Path(path).read_bytes()
    height, width = hr.image_size(data)
    side = round(min(height, width) * 224 / 256)
    box = (height - side) // 2, (width - side) // 2, side, side
    return {"image": hr.decode_image(data, channels=3, box=box, size=SIZE), "label": label}


def examples_in(folder, labels):
    return hr.source([(str(p), labels[p.parent.name]) for p in sorted(folder.glob("*/*.JPEG"))])


def run(root):
    labels = {folder.name: n for n, folder in enumerate(sorted((root / "train").glob("*/")))}
    train = examples_in(root / "train", labels).shuffle().random_map(for_training)
    validation = examples_in(root / "val", labels).map(for_evaluation)
    for name, images in ("train", train), ("val", validation):
        # Batches stay uint8. Convert and normalise them on the accelerator, where it costs nothing.
        with images.skip_errors(100, hr.DataError).batch(BATCH_SIZE).prefetch() as loader:
            start = time.perf_counter()
            count = sum(len(batch["image"]) for batch in loader)
            print(f"{name}: {count} images in {time.perf_counter() - start:.1f} s")


def make_up_pictures(root):
    rng = np.random.default_rng(0)
    for number in range(300):
        path = root / ("train" if number < 250 else "val") / f"n{number % 5}" / f"{number}.JPEG"
        path.parent.mkdir(parents=True, exist_ok=True)
        patches = rng.integers(0, 256, (*rng.integers(15, 26, 2), 3), np.uint8)
        path.write_bytes(simplejpeg.encode_jpeg(patches.repeat(20, 0).repeat(20, 1)))
    return root


if len(sys.argv) > 1:
    run(Path(sys.argv[1]))
else:
    with tempfile.TemporaryDirectory() as temporary:
        run(make_up_pictures(Path(temporary)))
