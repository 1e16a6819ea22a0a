"""One training loop, run twice: see how long it waits for data without and with `prefetch`."""

import math
import random
import time

import numpy as np

import headrace as hr

BATCHES, BATCH_SIZE, POINTS = 120, 32, 400


def simulate(index):
    """A noisy wave and its frequency, in plain Python, like most code that makes data."""
    rng = random.Random(index)
    frequency = rng.uniform(1, 10)
    wave = [math.sin(frequency * t / 50) + rng.gauss(0, 0.1) for t in range(POINTS)]
    return {"wave": np.array(wave, np.float32), "frequency": frequency}


def train_step(batch):
    time.sleep(0.02)  # Stands in for the time that an accelerator takes.


def train(name, batches):
    waited = 0.0
    start = asked = time.perf_counter()
    for batch in batches:
        waited += time.perf_counter() - asked
        train_step(batch)
        asked = time.perf_counter()
    total = asked - start
    print(f"{name:17} {total:.2f} s in all, {waited:.2f} s waiting for data ({waited / total:.0%})")


dataset = hr.range(BATCHES * BATCH_SIZE).shuffle().map(simulate).batch(BATCH_SIZE)

print(f"Training on {BATCHES} batches of {BATCH_SIZE} waves. The wait includes starting up.")
train("without prefetch:", dataset)

# The same batches in the same order, made in worker processes while the loop trains.
with dataset.prefetch() as loader:
    train("with prefetch:", loader)
