"""`ray` and `ray-big`: Headrace on Ray beside Ray Data, on one node of two CPUs."""

import contextlib
import itertools
import mmap
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import psutil

from benchmarks.harness.checks import require, require_equal
from benchmarks.harness.ray_cluster import loopback_cluster, unroutable_packets
from benchmarks.harness.timing import steady_rate
from benchmarks.harness.workload import Figures, Target, Workload
from benchmarks.workloads.photographs import decode, generate_photographs

Batch = dict[str, np.ndarray]
Make = Callable[[int], np.ndarray]
Contender = Callable[[Make], Iterator[Batch]]

BATCH = 64
SIDE = 224
CPUS = 2
STORE_BYTES = 2_000_000_000
BATCHES = 8000
WARM_UP_BATCHES = 48

# Ray Data delivers in bursts, which a short window would cut unfairly.
WINDOWS = 4


class Inputs(NamedTuple):
    address: str
    make: Make


def decoded_crop(paths: list[str], index: int) -> np.ndarray:
    image = decode(paths[index % len(paths)])
    top, left = index * 7 % (image.shape[0] - SIDE), index * 13 % (image.shape[1] - SIDE)
    return np.ascontiguousarray(image[top : top + SIDE, left : left + SIDE])


def filled(index: int) -> np.ndarray:
    return np.full((SIDE, SIDE, 3), index % 251, np.uint8)


@contextlib.contextmanager
def prepare(*, decoding: bool) -> Iterator[Inputs]:
    with generate_photographs() as paths, loopback_cluster(CPUS, STORE_BYTES) as cluster:
        yield Inputs(cluster.address, partial(decoded_crop, paths) if decoding else filled)


def headrace(make: Make, mode: Any = "ray") -> Iterator[Batch]:
    import headrace as hr

    images = hr.range(BATCHES * BATCH).map(lambda i: {"id": np.int64(i), "image": make(i)})
    return iter(images.batch(BATCH).prefetch(mode=mode, workers=CPUS))


def _make_batch(make: Make, batch: Batch) -> Batch:
    images = np.empty((len(batch["id"]), SIDE, SIDE, 3), np.uint8)
    for row, index in enumerate(batch["id"].tolist()):
        images[row] = make(index)
    return {"id": batch["id"], "image": images}


def ray_data(make: Make, *, batches_a_block: int, actors: bool) -> Iterator[Batch]:
    """In any order and read-only, which spares it the waits and the copy that Headrace has."""
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    ids = ray.data.range(BATCHES * BATCH, override_num_blocks=BATCHES // batches_a_block)

    class Maker:
        def __call__(self, batch: Batch) -> Batch:
            return _make_batch(make, batch)

    if actors:  # they ask for half a CPU each, or none would be left for the reads
        pool = ray.data.ActorPoolStrategy(size=CPUS)
        images = ids.map_batches(Maker, batch_size=BATCH, compute=pool, num_cpus=0.5)
    else:
        images = ids.map_batches(partial(_make_batch, make), batch_size=BATCH)
    return iter(images.iter_batches(batch_size=BATCH, prefetch_batches=2))


def touch_pages(batch: Batch) -> None:
    batch["image"].ravel()[:: mmap.PAGESIZE].tobytes()


def _cpu_seconds() -> float:
    """Of this trial and of the cluster, which are all the runner's descendants."""
    total = 0.0
    for process in psutil.Process().parent().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def measure(contender: Contender, inputs: Inputs, seconds: float) -> Figures:
    import ray

    ray.init(address=inputs.address, logging_level="error")
    batches = contender(inputs.make)
    for batch in itertools.islice(batches, WARM_UP_BATCHES):
        require(len(set(batch["id"])) == BATCH, "a batch is short, or repeats an image")
        require_equal(batch["image"][-1], inputs.make(int(batch["id"][-1])), "an image")
    before = _cpu_seconds()
    rate, taken = steady_rate(batches, WINDOWS * seconds, touch_pages)
    spent = _cpu_seconds() - before
    require(not unroutable_packets(), "something has tried an address beyond loopback")
    return Figures(rate * BATCH, {"images a CPU second": taken * BATCH / spent})


# Ray Data is fastest with blocks just under its own limit of 128 MiB.
_PEERS: dict[str, Contender] = {
    "ray-data": partial(ray_data, batches_a_block=12, actors=False),
    "ray-data-actors": partial(ray_data, batches_a_block=12, actors=True),
}


def _workload(name: str, work: str, *, decoding: bool) -> Workload[Contender]:
    return Workload(
        name=name,
        summary=f"{work}, in batches of {BATCH}, on a Ray node of {CPUS} CPUs. The consumer "
        "touches each page. Headrace's batches are in order and writable; Ray Data's need not be.",
        unit="images/s",
        contenders={
            "headrace": headrace,
            "headrace-process": partial(headrace, mode="process"),
            **_PEERS,
        },
        measure=measure,
        in_turns=False,
        targets=[Target("headrace", tuple(_PEERS), aim=1)],
        prepare=partial(prepare, decoding=decoding),
    )


RAY = _workload("ray", f"The files of `images`, decoded and cropped to {SIDE}", decoding=True)
RAY_BIG = _workload("ray-big", f"Images of {SIDE}x{SIDE} that cost only a fill", decoding=False)
