"""Image classification from tar shards: shuffle them encoded, then decode and augment in parallel.

Give a pattern or a URL of shards with `jpg` and `cls` fields, or nothing to use made-up ones.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from image_shards import write_shards

import headrace as hr

SIZE, BATCH_SIZE, EPOCHS = (56, 56), 64, 3


def augment(sample, rng):
    box = hr.random_box(hr.image_size(sample["jpg"]), rng, area=(0.5, 1))
    image = hr.decode_image(sample["jpg"], channels=3, box=box, size=SIZE)
    return {"image": image[:, ::-1] if rng.random() < 0.5 else image, "label": sample["cls"]}


def train_step(weights, batch):
    """Stands in for a network: a softmax over each image's mean colour. Counts the right ones."""
    colours = (batch["image"].mean(axis=(1, 2)) - 128) / 16
    scores = colours @ weights
    errors = np.exp(scores - scores.max(axis=1, keepdims=True))
    errors /= errors.sum(axis=1, keepdims=True)
    errors[np.arange(len(colours)), batch["label"]] -= 1
    weights -= colours.T @ errors / len(colours)
    return int((scores.argmax(axis=1) == batch["label"]).sum())


def train(shards):
    batches = hr.webdataset(shards).shuffle(buffer=500).random_map(augment).batch(BATCH_SIZE)
    weights = np.zeros((3, 1000))
    with batches.prefetch() as loader:
        for epoch in range(EPOCHS):  # each has its own order of shards, and its own crops
            right = seen = 0
            for batch in loader:
                right += train_step(weights, batch)
                seen += len(batch["label"])
            print(f"Epoch {epoch}: {seen} images, {right / seen:.0%} right")


if len(sys.argv) > 1:
    train(sys.argv[1])
else:
    with tempfile.TemporaryDirectory() as folder:
        train(f"{folder}/{write_shards(Path(folder), shards=4, samples=250)}")
