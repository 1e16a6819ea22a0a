"""A loader as the data of Keras 3's `fit`, `evaluate` and `predict`.

Keras refuses any iterable that it does not know, but takes an instance of its `DataAdapter`. So
once Keras is loaded, a loader passes for one, and hands the adapter's calls to `Adapter`.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

from headrace.frameworks.protocols import Resumable, known_length
from headrace.frameworks.tensorflow import with_dicts

_ADAPTERS = "keras.src.trainers.data_adapters"


def class_for_keras(cls: type) -> type:
    adapter = getattr(sys.modules.get(f"{_ADAPTERS}.data_adapter"), "DataAdapter", None)
    return cls if adapter is None else _both(cls, adapter)


@functools.cache
def _both(cls: type, adapter: type) -> type:
    return type(cls.__name__, (cls, adapter), {"__module__": cls.__module__})


def is_asked_for(name: str) -> bool:
    return not name.startswith("_") and name in vars(Adapter) and _ADAPTERS in sys.modules


class Adapter:
    """Made anew for each call. `memory` lasts, and is the loader's, so that no cycle keeps it."""

    batch_size = has_partial_batch = partial_batch_size = None

    def __init__(
        self, loader: Resumable, memory: dict[str, Any], as_tf_dataset: Callable[..., Any]
    ) -> None:
        self._loader = loader
        self._memory = memory
        self._as_tf_dataset = as_tf_dataset

    @property
    def num_batches(self) -> int | None:
        """Keras asks this whenever it starts over. Within an epoch, that is after it has looked
        at a batch to build the model, and then that batch must come again."""
        given, start = _epoch_iterators_locals(), self._memory.pop("start", None)
        # Another reader's start is left from a `fit` that stopped within an epoch.
        reader = self._memory.get("reader")
        if start is not None and (reader is None or reader() is given.get("self")):
            self._loader.load_state_dict(start)
        for name in ("y", "sample_weight", "class_weight"):
            if given.get(name) is not None:
                raise ValueError(
                    f"Keras got {name}= beside a Loader, and would ignore it. Put it into the "
                    "batches, as (x, y) or (x, y, weights)."
                )
        return known_length(self._loader)

    def on_epoch_begin(self) -> None:
        self._memory.clear()
        reader = _epoch_iterators_locals().get("self")
        if reader is None:
            return
        self._memory["reader"] = weakref.ref(reader)
        if known_length(self._loader) is None:
            reader._num_batches = None  # or it would cut a stream to its first epoch's length

    def on_epoch_end(self) -> None:
        self._memory.clear()

    def get_numpy_iterator(self) -> Any:
        return _utilities().get_numpy_iterator(self._batches())

    def get_native_iterator(self) -> Any:
        return self.get_numpy_iterator()

    def get_jax_iterator(self, super_batch: int | None = None) -> Any:
        batches = _utilities().get_jax_iterator(self._batches())
        if not super_batch:
            return batches
        stack = sys.modules["jax.numpy"].stack
        return _utilities().super_batch_iterator(batches, super_batch, stack_fn=stack)

    def get_torch_dataloader(self) -> Any:
        return _utilities().get_torch_dataloader(self._batches())

    def get_tf_dataset(self) -> Any:
        return self._as_tf_dataset(self._batches, _as_keras_reads_it)

    def _batches(self) -> Iterator[Any]:
        """Keras makes iterators that it never reads, so nothing happens before the first `next`."""
        batches = iter(self._loader)
        start = self._memory["start"] = self._loader.state_dict()
        for first in batches:
            yield first
            del first
            yield from batches
            return
        if start["taken"]:  # a state from an epoch's end, and Keras cannot have an empty epoch
            yield from self._loader


def _as_keras_reads_it(batch: Any) -> Any:
    """What the other backends take, in a form that `tf.data` can hold."""
    batch = with_dicts(batch, lists_too=True)
    while type(batch) is tuple and len(batch) > 1 and batch[-1] is None:
        batch = batch[:-1]
    return batch


def _epoch_iterators_locals() -> Mapping[str, Any]:
    """Keras tells an adapter neither who reads it nor what other data it was given."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and str(frame.f_globals.get("__name__")).startswith("headrace."):
        frame = frame.f_back
    found = frame and frame.f_globals.get("__name__") == "keras.src.trainers.epoch_iterator"
    return frame.f_locals if frame and found else {}


def _utilities() -> Any:
    return sys.modules[f"{_ADAPTERS}.data_adapter_utils"]
