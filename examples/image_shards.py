"""Writes tar shards of made-up photographs, for image_classification.py and the benchmarks."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import simplejpeg

CLASSES = 4


def make_sample(number: int, size: int) -> dict[str, bytes]:
    """The class decides the tint. Sizes vary, as in the wild."""
    rng = np.random.default_rng(number)
    label = int(rng.integers(CLASSES))
    height, width = size + rng.integers(0, size // 4, 2)
    tint = 128 + 24 * np.cos(2 * np.pi * (label / CLASSES + np.arange(3) / 3))
    pixels = (tint + rng.normal(0, 10, 3) + rng.integers(-30, 30, (height, width, 1))).clip(0, 255)
    return {
        "cls": b"%d" % label,
        "jpg": simplejpeg.encode_jpeg(pixels.astype(np.uint8), colorsubsampling="420"),
        "json": json.dumps({"height": int(height), "width": int(width)}).encode(),
    }


def write_shards(folder: Path, *, shards: int, samples: int, size: int = 64) -> str:
    """Each shard has that many `samples`. Returns the pattern of their names."""
    for shard in range(shards):
        with tarfile.open(folder / f"train-{shard:03}.tar", "w") as archive:
            for number in range(shard * samples, (shard + 1) * samples):
                for field, data in make_sample(number, size).items():
                    member = tarfile.TarInfo(f"{number:07}.{field}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    return f"train-{{000..{shards - 1:03}}}.tar"
