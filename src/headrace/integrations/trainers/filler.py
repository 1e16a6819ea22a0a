"""Which rows of a loader's batches are filler, and how its ranks' rows make up the data's order.

`shard(remainder="pad")` and `batch(mask=...)` add filler, always after an epoch's last real row. A
trainer knows neither, so it would count that in its losses and predictions.
"""

import copy
from collections.abc import MutableMapping
from typing import Any, NamedTuple

from headrace.api import plain
from headrace.api.loading.loader import Loader
from headrace.data import trees
from headrace.graph.interfaces import Sharding
from headrace.graph.node import Node
from headrace.graph.traits import Role
from headrace.support.errors import PipelineError


class RowCounts(NamedTuple):
    """How many rows a batch has, and how many of those are not filler."""

    total: int
    real: int


class Filler:
    def __init__(self, loader: Loader[Any]) -> None:
        chain = [loader._recipe]
        while len(chain[-1].inputs) == 1:
            chain.append(chain[-1].inputs[0])
        self._root = chain[0]
        self._batch = next((n for n in chain if n.traits.role is Role.BATCH), None)
        self._shard = next((n for n in chain if isinstance(n, Sharding) and n.count > 1), None)
        self._mask: str | None = self._batch.arguments().get("mask") if self._batch else None
        self.batch_size = self._batch.demand(1) if self._batch else None
        self.rows_alternate = bool(self._shard and self._batch) and (
            chain.index(self._shard) > chain.index(self._batch)  # type: ignore[arg-type]
        )
        """Whether ranks take rows in turns. Otherwise they take whole batches."""

    def rows_of(self, batch: Any, *, is_last: bool) -> RowCounts:
        total, mask = _length_of(batch), self._mask_of(batch)
        real = total if mask is None else int(mask.sum())
        if is_last and (mask is None or not self.rows_alternate):
            real = self._less_the_shards(real)
        return RowCounts(total, real)

    def _less_the_shards(self, real: int) -> int:
        """The real rows of a last batch, without those that `shard(remainder="pad")` has added."""
        shard = self._shard
        if shard is None or shard.remainder != "pad":
            return real
        if not (self._root.output.has_length and shard.parent.output.has_length):
            raise PipelineError(
                'An evaluation expected to know which rows shard(remainder="pad") has added, but '
                'the stream has no length. Write batch(n, mask="valid") after the shard.'
            )
        rounds, over = divmod(plain.length(shard.parent), shard.count)
        if not 0 < over <= shard.index:
            return real
        if not self.rows_alternate:
            return 0
        # Otherwise the last batch was dropped, or was collated into other rows.
        return real - (real == rounds % (self.batch_size or 1) + 1)

    def _mask_of(self, batch: Any) -> Any:
        if self._mask is None:
            return None
        if isinstance(batch, MutableMapping):
            return batch.get(self._mask)
        is_mask = type(batch) is tuple and "bool" in str(getattr(batch[-1], "dtype", ""))
        return batch[-1] if is_mask and batch[-1].ndim == 1 else None

    def without_mask(self, batch: Any, rows: RowCounts) -> Any:
        """The batch's real rows, or one row if it has none, since every rank must take a step."""
        if self._mask_of(batch) is not None:
            if isinstance(batch, MutableMapping):
                batch = copy.copy(batch)
                del batch[self._mask]
            else:
                batch = batch[:-1]
        if rows.real == rows.total:
            return batch
        leaves, structure = trees.flatten(batch)
        kept = slice(max(1, rows.real))
        return trees.unflatten(
            structure, [leaf[kept] if _length(leaf) == rows.total else leaf for leaf in leaves]
        )

    def real_rows(self, batch: Any) -> Any:
        """A training batch without its mask, and without the rows that the mask marks as filler."""
        return self.without_mask(batch, self.rows_of(batch, is_last=False))

    def examples(self) -> int | None:
        """How many examples all ranks have together, if that is known."""
        first: Node | None = self._shard if self.rows_alternate else self._batch
        is_known = self._root.output.has_length and not self._root.output.endless
        return plain.length(first.inputs[0]) if first and is_known else None


def _length_of(batch: Any) -> int:
    lengths = map(_length, trees.flatten(batch)[0])
    return next((each for each in lengths if each is not None), 1)


def _length(leaf: Any) -> int | None:
    return len(leaf) if isinstance(leaf, list) or getattr(leaf, "ndim", None) else None
