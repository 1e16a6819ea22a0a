"""The JPEG files of `images`, `photos`, `dropin` and `ray`."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import simplejpeg

FILES = 512


@contextmanager
def generate_photographs() -> Iterator[list[str]]:
    """Patches and grain, of about 500 by 375 pixels, as slow to decode as a photograph."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory(prefix="headrace-images-") as folder:
        paths = [Path(folder, f"{number:04}.jpg") for number in range(FILES)]
        for path in paths:
            patches = rng.integers(0, 224, (27, 27, 3), np.uint8).repeat(15, 0).repeat(20, 1)
            image = patches[: rng.integers(350, 401), : rng.integers(470, 531)]
            image = image + rng.integers(0, 32, (*image.shape[:2], 1), np.uint8)
            path.write_bytes(simplejpeg.encode_jpeg(image, quality=85, colorsubsampling="420"))
        yield list(map(str, paths))


def decode(path: str) -> np.ndarray:
    return simplejpeg.decode_jpeg(Path(path).read_bytes())
