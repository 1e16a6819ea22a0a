"""Each library's way to run one generator of dicts ahead of its consumer."""

from collections.abc import Callable, Iterable, Iterator
from mmap import PAGESIZE
from typing import Any

Element = dict[str, Any]
Generate = Callable[[], Iterator[Element]]
Prefetcher = Callable[[Generate], Iterable[Element]]


def headrace(generate: Generate) -> Iterable[Element]:
    import headrace as hr

    return hr.generate(generate).prefetch()


def spdl(generate: Generate, *, depth: int, segment_bytes: int = 0) -> Iterable[Element]:
    """With `segment_bytes`, arrays travel through a reused pool of segments instead of a pipe."""
    from spdl.pipeline import SharedMemorySegmentPool, iterate_in_subprocess

    # Besides those in the queue, one segment is being written and one is being read.
    pool = SharedMemorySegmentPool(segment_bytes, depth + 2) if segment_bytes else None
    return iterate_in_subprocess(generate, buffer_size=depth, arena=pool)


def torch(generate: Generate, *, depth: int, tensors: bool) -> Iterable[Element]:
    """With `tensors`, arrays of over a page travel in shared memory; all else is pickled."""
    from torch import from_numpy
    from torch.utils.data import DataLoader, IterableDataset

    class Elements(IterableDataset[Element]):
        def __iter__(self) -> Iterator[Element]:
            return generate()

    def convert(element: Element) -> Element:
        if not tensors:
            return element
        return {k: from_numpy(v) if v.nbytes > PAGESIZE else v for k, v in element.items()}

    return DataLoader(
        Elements(),
        batch_size=None,
        collate_fn=convert,
        num_workers=1,
        prefetch_factor=depth,
        multiprocessing_context="fork",
    )


def grain(generate: Generate, *, depth: int) -> Iterable[Element]:
    import grain

    class ElementIterator(grain.DatasetIterator[Element]):
        def __init__(self) -> None:
            super().__init__()
            self._elements = generate()

        def __next__(self) -> Element:
            return next(self._elements)

        def get_state(self) -> dict[str, Any]:
            return {}

        def set_state(self, state: dict[str, Any]) -> None:
            pass

    class Elements(grain.IterDataset[Element]):
        def __iter__(self) -> ElementIterator:
            return ElementIterator()

    # By default every array, however small, gets a shared-memory segment of its own.
    options = grain.experimental.DatasetOptions(min_shm_size=PAGESIZE)
    return grain.experimental.WithOptionsIterDataset(Elements(), options).mp_prefetch(
        grain.MultiprocessingOptions(num_workers=1, per_worker_buffer_size=depth)
    )


def tf_data(generate: Generate, *, depth: int) -> Iterable[Element]:
    """The generator runs in the consumer's process, on a thread of its own unless `depth` is 0."""
    import tensorflow as tf

    signature = {
        key: tf.TensorSpec(value.shape, value.dtype) for key, value in next(generate()).items()
    }
    dataset = tf.data.Dataset.from_generator(generate, output_signature=signature)
    return (dataset.prefetch(depth) if depth else dataset).as_numpy_iterator()
