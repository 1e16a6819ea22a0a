"""What a saved state knows of the data in memory that its pipeline reads.

Contents may change between a save and a restore, and folders may move. The same elements in another
order, as `os.listdir` or a set may give them, are another matter: positions would then name other
elements, and the rest of the epoch would repeat some and lose others. So a state has two digests of
each sequence. One ignores the order, and the other does not.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.core import _native, own_state
from headrace.core.bounded_cache import BoundedCache
from headrace.core.digests import digests
from headrace.core.errors import StateError
from headrace.core.file_version import mapped_at
from headrace.core.hints import Unsavable
from headrace.core.keys import Keys
from headrace.core.node import Node
from headrace.operators.sources import Arrays, Items

# Paths count whole, and by their last two parts and their last, in case their folder has moved.
PATH_PARTS = 0, 2, 1
VALUES_OF_A_ROW = 4
GOLDEN_SECTION = 0.618  # Steps of it line up with no axis of a row.
WORTH_REMEMBERING = 10_000

# How far into a dataset object its lists are looked for, as through a `Subset`.
MOST_LEVELS = 3
MOST_PARTS = 100

_known: BoundedCache[list[str]] = BoundedCache(64)


class Sources:
    def __init__(self, pipeline: Node) -> None:
        nodes = list(_sources_of(pipeline))
        self._orders = [(node, pair) for node in nodes for pair in _orders_of(node)]
        self.orders = " ".join(dict.fromkeys(pair for _, pair in self._orders))
        held = (node.elements for node in pipeline.walk() if isinstance(node, Items))
        self._stateful = list(filter(own_state.has_own_state, held))

    def check_orders(self, saved: str) -> None:
        pairs, own = saved.split(), self.orders.split()
        same_elements = {pair.partition(":")[0] for pair in pairs if pair not in own}
        for node, pair in self._orders:
            if pair not in pairs and pair.partition(":")[0] in same_elements:
                raise StateError(
                    f"Expected {node.name} to have its elements in the order that they had when "
                    "this state was saved, but it has the same ones in another. The rest of the "
                    "epoch would repeat some and lose others. Put them in that order before "
                    "load_state_dict; from now on sort them, as in sorted(os.listdir(folder)), "
                    "and shuffle with shuffle(). To start the next epoch instead, call "
                    'set_epoch(state["epoch"] + 1).'
                )

    def own_states(self) -> str:
        """Of the datasets with `[]` that have one. An iterable's is part of its hint."""
        texts = list(map(own_state.saved, self._stateful))
        if unsavable := [text for text in texts if isinstance(text, Unsavable)]:
            raise StateError(str(unsavable[0]))
        return json.dumps(texts) if texts else ""

    def load_own_states(self, saved: str) -> None:
        texts = json.loads(saved or "[]")
        if len(texts) == len(self._stateful):  # or else the datasets have been replaced since
            for dataset, text in zip(self._stateful, texts, strict=True):
                own_state.restore(dataset, text)


def _sources_of(node: Node) -> Iterator[Node]:
    for stage in node.walk():
        if isinstance(stage, Items | Arrays):
            yield stage
        elif not stage.inputs and stage.hidden is not None and stage.hidden.origin is not None:
            yield from _sources_of(stage.hidden.origin)  # A cache keeps the order of its input.


def _orders_of(node: Node) -> list[str]:
    sequences = node.arrays if isinstance(node, Arrays) else _sequences_in(node.elements, 0)  # type: ignore[attr-defined]
    return [pair for sequence in sequences for pair in _order_of(sequence)]


def _sequences_in(value: Any, level: int) -> Iterator[Any]:
    kind = type(value)
    if kind in (list, tuple, np.ndarray):
        yield value
        if level and kind is not np.ndarray and len(value) < MOST_PARTS:  # as a ConcatDataset has
            for part in filter(_is_a_dataset, value):
                yield from _sequences_in(part, level + 1)
    elif level < MOST_LEVELS and _is_a_dataset(value):
        for name, part in list(vars(value).items())[:MOST_PARTS]:
            if not name.startswith("__"):
                yield from _sequences_in(part, level + 1)


def _is_a_dataset(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "__len__") and hasattr(kind, "__getitem__") and bool(kind.__dictoffset__)


def _order_of(sequence: Any) -> list[str]:
    if not isinstance(sequence, np.ndarray):
        if len(sequence) < WORTH_REMEMBERING:
            return _order_of_list(sequence)
        key = id(sequence), _native.identities(sequence), digests([sequence], 0).item()
        return _known.get(key, lambda: _order_of_list(sequence))
    if not sequence.ndim or not sequence.size or mapped_at(sequence):  # A file keeps its order.
        return []
    if sequence.dtype.kind not in "biuf":
        return _order_of_list(_some_values(sequence)[:, 0].tolist())
    rows = np.zeros(len(sequence), np.uint64)
    for column in _some_values(sequence).T:
        rows = _native.mix_each(rows, column.astype(np.float64).view(np.uint64))
    return [_pair(rows)]


def _some_values(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """A few from the inside of each row, since the corners of images are all alike."""
    width = array[0:1].size
    if width <= VALUES_OF_A_ROW:
        return array.reshape(len(array), width)
    chosen = np.arange(1, VALUES_OF_A_ROW + 1) * width * GOLDEN_SECTION % width
    where: Any = slice(None), *np.unravel_index(chosen.astype(np.int64), array.shape[1:])
    return np.asarray(array[where])


def _order_of_list(elements: Any) -> list[str]:
    return list(dict.fromkeys(_pair(digests(elements, parts)) for parts in PATH_PARTS))


def _pair(each: Keys) -> str:
    in_order = _native.mix_each(each, np.arange(len(each), dtype=np.uint64))
    return f"{int(each.sum()) >> 24:x}:{int(in_order.sum()) >> 32:x}"
