"""`trainer`: the processor time that the trainer's own process spends on a batch that is ready."""

import itertools
import mmap
from collections.abc import Iterable, Iterator
from functools import partial
from statistics import fmean
from time import perf_counter, process_time, sleep

import numpy as np

from benchmarks.harness.checks import require_next
from benchmarks.harness.timing import WARM_UP_SECONDS
from benchmarks.harness.workload import Figures, Target, Workload
from benchmarks.workloads import prefetchers
from benchmarks.workloads.prefetchers import Element, Generate, Prefetcher

LEAVES = 50
LEAF_BYTES = 640_000
STEP_SECONDS = 0.06  # longer than any contender needs to make a batch


def make_batch(index: int) -> Element:
    return {f"leaf{i}": np.full(LEAF_BYTES // 4, index + i, np.float32) for i in range(LEAVES)}


def batches() -> Iterator[Element]:
    return map(make_batch, itertools.count())


def headrace_tensors(generate: Generate) -> Iterable[Element]:
    import headrace as hr

    return hr.generate(generate).prefetch(to="torch")


def torch(generate: Generate, *, strategy: str) -> Iterable[Element]:
    from torch.multiprocessing import set_sharing_strategy

    set_sharing_strategy(strategy)
    return prefetchers.torch(generate, depth=2, tensors=True)


def take_one(ready: Iterator[Element]) -> tuple[float, float]:
    """The seconds, on all threads, to take a batch and later drop it; and to touch its pages."""
    sleep(STEP_SECONDS)
    start = process_time()
    batch = next(ready)
    taken = process_time()
    for leaf in batch.values():
        np.asarray(leaf)[:: mmap.PAGESIZE // 4].tobytes()
    touched = process_time()
    del batch, leaf
    return process_time() - touched + taken - start, touched - taken


def take_for(seconds: float, ready: Iterator[Element]) -> list[tuple[float, float]]:
    start, costs = perf_counter(), []
    while perf_counter() - start < seconds:
        costs.append(take_one(ready))
    return costs


def measure(prefetcher: Prefetcher, _: None, seconds: float) -> Figures:
    ready = iter(prefetcher(batches))
    next(ready)
    warm_up, costs = take_for(WARM_UP_SECONDS, ready), take_for(seconds, ready)
    require_next(ready, make_batch, start=1 + len(warm_up) + len(costs), count=2)
    taking, touching = (1e6 * fmean(each) for each in zip(*costs, strict=True))
    return Figures(taking, {"µs to touch each page": touching})


_TORCHES: dict[str, Prefetcher] = {
    "torch": partial(torch, strategy="file_descriptor"),
    "torch-file-system": partial(torch, strategy="file_system"),
}

TRAINER: Workload[Prefetcher] = Workload(
    name="trainer",
    summary=f"The trainer's processor time to take a ready batch of {LEAVES * LEAF_BYTES / 1e6:g} "
    f"MB in {LEAVES} leaves, and to drop it. It sleeps {STEP_SECONDS * 1000:g} ms between batches.",
    unit="µs a batch",
    contenders={"headrace": prefetchers.headrace, "headrace-tensors": headrace_tensors, **_TORCHES},
    measure=measure,
    targets=[
        Target("headrace", tuple(_TORCHES), must=0.1),
        Target("headrace-tensors", tuple(_TORCHES)),
    ],
    lower_is_better=True,
)
