"""`tar`: WebDataset shards into shuffled batches, with labels decoded and images still encoded."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from image_shards import make_sample, write_shards

from benchmarks.harness.checks import require
from benchmarks.harness.timing import steady_rate
from benchmarks.harness.workload import Target, Workload

Reader = Callable[[str], Iterator[dict[str, Any]]]

SHARDS, SAMPLES, IMAGE_SIZE = 8, 500, 160
BUFFER, BATCH_SIZE, WORKERS = 1000, 128, 2


@contextmanager
def generate_shards() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="headrace-tar-") as folder:
        pattern = write_shards(Path(folder), shards=SHARDS, samples=SAMPLES, size=IMAGE_SIZE)
        yield f"{folder}/{pattern}"


def headrace(shards: str, *, prefetch: bool) -> Iterator[dict[str, Any]]:
    import headrace as hr

    batches = hr.webdataset(shards).shuffle(buffer=BUFFER).repeat().batch(BATCH_SIZE)
    return iter(batches.prefetch() if prefetch else batches)


def webdataset(shards: str, *, workers: int) -> Iterator[dict[str, Any]]:
    """Its lowest layer, with each worker on shards of its own and batches made in the workers."""
    import webdataset as wds

    batches = wds.DataPipeline(
        wds.ResampledShards(shards),
        wds.tarfile_to_samples(),
        wds.shuffle(BUFFER),
        wds.decode(),
        wds.batched(BATCH_SIZE, collation_fn=_by_field),
    )
    return iter(wds.WebLoader(batches, None, num_workers=workers) if workers else batches)


def _by_field(samples: list[dict[str, Any]]) -> dict[str, Any]:
    return {field: [sample[field] for sample in samples] for field in samples[0]}


def measure(reader: Reader, shards: str, seconds: float) -> float:
    batches = reader(shards)
    batch = next(batches)
    require(len(batch["jpg"]) == BATCH_SIZE, f"a batch has {len(batch['jpg'])} images")
    for key, image, label in zip(batch["__key__"], batch["jpg"], batch["cls"], strict=True):
        made = make_sample(int(key), IMAGE_SIZE)
        require((image, label) == (made["jpg"], int(made["cls"])), f"sample {key} differs")
    return steady_rate(batches, seconds).rate * BATCH_SIZE


_PEERS = "webdataset", "webdataset-workers"

TAR: Workload[Reader] = Workload(
    name="tar",
    summary=f"{SHARDS} tar shards of {SAMPLES} samples, each a JPEG of about {IMAGE_SIZE} pixels a "
    f"side, a label and JSON, through a shuffle buffer of {BUFFER} into batches of {BATCH_SIZE}. "
    "The JPEGs stay encoded, as decoding them would measure the image library. headrace-inline and "
    f"webdataset run in the caller, and webdataset-workers on {WORKERS} processes.",
    unit="samples/s",
    prepare=generate_shards,
    contenders={
        "headrace": partial(headrace, prefetch=True),
        "headrace-inline": partial(headrace, prefetch=False),
        "webdataset": partial(webdataset, workers=0),
        "webdataset-workers": partial(webdataset, workers=WORKERS),
    },
    measure=measure,
    targets=[Target("headrace", _PEERS, must=2), Target("headrace-inline", _PEERS[:1], must=2)],
)
