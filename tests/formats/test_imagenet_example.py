"""The pixels of examples/imagenet.py, judged by Pillow."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import headrace as hr

EXAMPLE = Path(__file__).parents[2] / "examples/imagenet.py"


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Its functions. It runs as it loads, so it gets an empty folder, and no workers."""
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(tmp_path)])
    prefetch = hr.Dataset.prefetch
    monkeypatch.setattr(hr.Dataset, "prefetch", lambda self: prefetch(self, workers=0))
    return runpy.run_path(str(EXAMPLE))


def assert_close(element, expected):
    assert element["label"] == 7 and element["image"].dtype == np.uint8
    assert np.abs(element["image"] - np.asarray(expected, float)).mean() < 2


@pytest.mark.parametrize(("mode", "size"), [("RGB", (640, 512)), ("L", (512, 640))])
def test_the_crops_are_the_usual_ones(example, mode, size, tmp_path):
    patches = np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8)
    Image.fromarray(patches).resize(size).convert(mode).save(path := tmp_path / "a.JPEG")
    photo = Image.open(path).convert("RGB")

    halved = photo.resize((size[0] // 2, size[1] // 2), Image.BILINEAR)
    left, top = ((side - 224) // 2 for side in halved.size)
    middle = halved.crop((left, top, left + 224, top + 224))
    assert_close(example["for_evaluation"]((path, 7)), middle)

    flips = set()
    for seed in range(8):
        rng = np.random.default_rng(seed)
        top, left, height, width = hr.random_box(size[::-1], rng)
        crop = photo.crop((left, top, left + width, top + height))
        pixels = np.asarray(crop.resize((224, 224), Image.BILINEAR))
        flips.add(is_flipped := rng.random() < 0.5)
        element = example["for_training"]((path, 7), np.random.default_rng(seed))
        assert_close(element, pixels[:, ::-1] if is_flipped else pixels)
    assert flips == {False, True}
