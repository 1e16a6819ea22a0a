"""The part of a `Loader` that is there for trainers: Lightning, Keras and TensorFlow."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from headrace.core.arguments import type_name
from headrace.core.node import Node, Recipe
from headrace.frameworks import keras, lightning, tensorflow
from headrace.frameworks.protocols import OwnLoader
from headrace.operators.batching import Batch

if TYPE_CHECKING:
    from headrace.runtime.loader import Loader


class ForTrainers(OwnLoader):
    _node: Node
    _ordered: bool

    batch_sampler = None
    """Lightning expects this of whatever has a `sampler`."""

    @property
    def sampler(self: Any) -> lightning.Sampler:
        """Has `set_epoch`, as a torch `DataLoader`'s sampler does. Lightning calls that."""
        from headrace.runtime.state import Dealing

        node = self._node
        in_step = Dealing.of(node) is not None or (node.indexed and not node.sharded)
        return lightning.Sampler(self, one_state_serves_all_ranks=in_step and self._ordered)

    def __getitems__(self, indices: object) -> NoReturn:
        """Only torch's `DataLoader` calls this, when it was given a loader as its dataset."""
        raise TypeError(
            "A torch DataLoader expected a dataset, but got a Loader, which takes the DataLoader's "
            "place. Iterate the Loader itself. For Hugging Face's Trainer, write: "
            "class Trainer(hr.TrainerMixin, transformers.Trainer)."
        )

    def _keras_attribute(self: Any, name: str) -> Any:
        memory = vars(self).setdefault("_keras_memory", {})
        return getattr(keras.Adapter(self, memory, self._tf_dataset), name)

    def _tf_dataset(
        self: Any,
        one_pass: Callable[[], Iterator[Any]],
        prepare: Callable[[Any], Any],
        signature: Any = None,
    ) -> Any:
        padded = any(map(_pads, self._node.walk()))
        return tensorflow.tf_dataset(self, one_pass, prepare, signature, padded=padded)

    if not TYPE_CHECKING:

        @property
        def __class__(self):
            return keras.class_for_keras(type(self))


def as_tf_dataset(loader: Loader[Any], *, signature: Any = None) -> Any:
    """A `tf.data.Dataset` of the loader's elements. Each pass over it is the loader's next epoch.

    `signature`, a tree of `tf.TensorSpec`, is inferred from the first few elements unless given.

    >>> with hr.arrays(np.ones((5, 3), "float32")).batch(2).prefetch(workers=0) as loader:
    ...     dataset = hr.as_tf_dataset(loader)
    ...     dataset.element_spec.shape.as_list(), [len(batch) for batch in dataset]
    ([None, 3], [2, 2, 1])
    """
    if not isinstance(loader, ForTrainers):
        fix = "Call prefetch() on it first." if isinstance(loader, Recipe) else ""
        raise TypeError(
            f"hr.as_tf_dataset expected a Loader, but got {type_name(loader)}. {fix}".strip()
        )
    return loader._tf_dataset(loader.__iter__, tensorflow.with_dicts, signature)


def _pads(node: Node) -> bool:
    from headrace.operators.bucketing import Bucket

    return isinstance(node, Bucket) or (isinstance(node, Batch) and node._pad is not None)
