"""`big`, `mid` and `small`: what it costs to bring a generator's arrays to the consumer."""

import itertools
import mmap
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial

import numpy as np

from benchmarks.harness.checks import require_next
from benchmarks.harness.timing import steady_rate
from benchmarks.harness.workload import Target, Workload
from benchmarks.workloads import prefetchers
from benchmarks.workloads.prefetchers import Element, Generate, Prefetcher

Shape = tuple[int, ...]

PEERS = ("spdl", "torch", "grain", "tf.data")


def make_element(shape: Shape, index: int) -> Element:
    return {
        "image": np.full(shape, index % 251, np.uint8),
        "index": np.int64(index),
        "action": np.full(4, index, np.float32),
    }


def fresh_elements(shape: Shape) -> Iterator[Element]:
    for index in itertools.count():
        yield make_element(shape, index)


def refilled_elements(shape: Shape) -> Iterator[Element]:
    """The same values in one buffer, which leaves a loader no choice but to copy."""
    image = np.empty(shape, np.uint8)
    for index in itertools.count():
        element = make_element((), index)
        image.fill(element["image"])
        yield element | {"image": image}


def touch_pages(element: Element) -> None:
    np.asarray(element["image"]).ravel()[:: mmap.PAGESIZE].tobytes()


def measure(prefetcher: Prefetcher, shape: Shape, seconds: float) -> float:
    elements = iter(prefetcher(partial(fresh_elements, shape)))
    rate, taken = steady_rate(elements, seconds, touch_pages)
    require_next(elements, partial(make_element, shape), start=taken)
    return rate


def headrace_refilled(shape: Shape, _fresh: Generate) -> Iterable[Element]:
    return prefetchers.headrace(partial(refilled_elements, shape))


def _workload(
    name: str, shape: Shape, others: dict[str, Prefetcher], *targets: Target
) -> Workload[Prefetcher]:
    return Workload(
        name=name,
        summary=f"One generator of dicts: a fresh uint8 array of shape {shape}, a scalar and "
        "4 floats. The consumer touches each page.",
        unit="elements/s",
        prepare=partial(nullcontext, shape),
        contenders={"headrace": prefetchers.headrace, **others},
        measure=measure,
        targets=targets,
    )


_BATCH_SHAPE = (64, 224, 224, 3)

BIG = _workload(
    "big",
    _BATCH_SHAPE,
    {
        "headrace-refilled": partial(headrace_refilled, _BATCH_SHAPE),
        # Shallow queues suit the peers that take fresh pages for each element.
        "spdl": partial(prefetchers.spdl, depth=6, segment_bytes=10_000_000),
        "torch": partial(prefetchers.torch, depth=2, tensors=True),
        "grain": partial(prefetchers.grain, depth=2),
        "tf.data": partial(prefetchers.tf_data, depth=0),
    },
    Target("headrace", PEERS, must=1.7, charted="generator, 9.6 MB"),
    Target("headrace", ("torch",)),
)

MID = _workload(
    "mid",
    (224, 224, 3),
    {
        "spdl": partial(prefetchers.spdl, depth=32, segment_bytes=160_000),
        # At this size a pipe already beats a new segment for each tensor.
        "torch": partial(prefetchers.torch, depth=16, tensors=False),
        "grain": partial(prefetchers.grain, depth=16),
        "tf.data": partial(prefetchers.tf_data, depth=16),
    },
    Target("headrace", PEERS, must=10, charted="generator, 150 KB"),
)

SMALL = _workload(
    "small",
    (32,),
    {
        # Deep queues save wake-ups, and shared memory has nothing to save.
        "spdl": partial(prefetchers.spdl, depth=1024),
        "torch": partial(prefetchers.torch, depth=1024, tensors=False),
        "grain": partial(prefetchers.grain, depth=1024),
        "tf.data": partial(prefetchers.tf_data, depth=0),
    },
    Target("headrace", PEERS, must=10, aim=25, charted="generator, 32 bytes"),
)
