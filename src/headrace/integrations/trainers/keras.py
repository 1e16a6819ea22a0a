"""A loader as the data of Keras 3's `fit`, `evaluate` and `predict`.

Keras refuses any iterable that it does not know, and has no hook for another. But it takes an
instance of its `DataAdapter`, so a loader is put into one on its way to the epoch's iterator.

Each epoch of Keras reads the loader's next epoch. With `steps_per_epoch`, it goes on where the last
one stopped. Before Keras 3.16, the TensorFlow backend counts one step too many at a stream's end.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from headrace.api.loading.loader import Loader
from headrace.integrations.tensorflow import tf_dataset, with_dicts
from headrace.integrations.trainers.filler import Filler
from headrace.integrations.trainers.hooks import around
from headrace.integrations.trainers.wrapping import known_length

_ADAPTERS = "keras.src.trainers.data_adapters"


def patch(package: str) -> None:
    keras = sys.modules["keras"]
    if keras.__version__.startswith("2."):  # It takes `hr.as_tf_dataset` only.
        return
    base = sys.modules[f"{_ADAPTERS}.data_adapter"].DataAdapter
    adapter_class = type("LoaderAdapter", (_KerasAdapter, base), {})
    callback_class = type("FirstEpoch", (_FirstEpoch, keras.callbacks.Callback), {})

    @around(sys.modules["keras.src.trainers.epoch_iterator"].EpochIterator, "__init__")
    def read(original: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        given = inspect.signature(original).bind(*arguments, **options).arguments
        if isinstance(given["x"], Loader):
            _refuse_other_data(given)
            given["x"] = adapter_class(given["x"], given["self"])
        original(**given)

    @around(keras.Model, "fit")
    def fit(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        given = inspect.signature(original).bind(*arguments, **options).arguments
        if not isinstance(given.get("x"), Loader) or given.get("steps_per_epoch"):
            return original(*arguments, **options)
        callback, others = callback_class(given["x"]), given.get("callbacks")
        if isinstance(others, keras.callbacks.CallbackList):
            others.callbacks.append(callback)
        else:
            given["callbacks"] = [*keras.tree.flatten(others or []), callback]
        return original(**given)


def _refuse_other_data(given: dict[str, Any]) -> None:
    for name in ("y", "sample_weight", "class_weight"):
        if given.get(name) is not None:
            raise ValueError(
                f"Keras got {name}= beside a Loader, and would ignore it. Put it into the "
                "batches, as (x, y) or (x, y, weights)."
            )


class _FirstEpoch:
    """Moves the loader on to `initial_epoch`, or to the epoch that a backup has restored."""

    def __init__(self, loader: Loader[Any]) -> None:
        super().__init__()
        self._loaders = [loader]

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        if self._loaders and (loader := self._loaders.pop()).epoch < epoch:
            loader.set_epoch(epoch)


class _KerasAdapter:
    batch_size = has_partial_batch = partial_batch_size = None

    def __init__(self, loader: Loader[Any], reader: Any) -> None:
        self._loader, self._reader = loader, weakref.ref(reader)
        self._filler = Filler(loader)
        self._start: dict[str, Any] | None = None

    @property
    def num_batches(self) -> int | None:
        """Keras asks this whenever it starts over. Within an epoch, that is after it has looked
        at a batch to build the model, and then that batch must come again."""
        if self._start is not None:
            self._loader.load_state_dict(self._start)
            self._start = None
        return known_length(self._loader)

    def on_epoch_begin(self) -> None:
        self._start = None
        if known_length(self._loader) is None and (reader := self._reader()) is not None:
            reader._num_batches = None  # or it would cut a stream to its first epoch's length

    def on_epoch_end(self) -> None:
        self._start = None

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
        def prepare(batch: Any) -> Any:
            return _as_keras_reads_it(self._filler.real_rows(batch))

        return tf_dataset(self._loader, self._whole_batches, prepare)

    def _batches(self) -> Iterator[Any]:
        """As a weight, a mask would leave its filler in the count that a loss is divided by."""
        yield from map(self._filler.real_rows, self._whole_batches())

    def _whole_batches(self) -> Iterator[Any]:
        """Keras makes iterators that it never reads, so nothing happens before the first `next`."""
        batches = iter(self._loader)
        start = self._start = self._loader.state_dict()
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


def _utilities() -> Any:
    return sys.modules[f"{_ADAPTERS}.data_adapter_utils"]
