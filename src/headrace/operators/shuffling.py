"""Both shuffles, and `split`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from headrace.core import _native, trees
from headrace.core.arguments import byte_count, whole_number
from headrace.core.blocks import Block, Failure, Rows
from headrace.core.keys import Positions, counted_keys, hash_ints
from headrace.core.node import POSITIONS_PER_READ, Node, Stage
from headrace.core.run import Run

# Tags that keep apart the hashes of stages with one seed.
_PERMUTATION, _BUFFER, _SPLIT = 1, 2, 3

LEAF_BYTES = 128
"""What a buffer counts for each leaf beyond its data. The order depends on it, so it is fixed."""


class Shuffle(Stage):
    """A permutation of positions, computed as needed."""

    def __init__(self, parent: Node, seed: int, *, fixed: bool = False) -> None:
        super().__init__("shuffle", parent)
        if parent.endless:
            raise ValueError(
                "shuffle expected data with an end, but it comes after repeat(). "
                "Write .shuffle().repeat(), which gives each epoch a new order."
            )
        if not parent.indexed:
            raise ValueError(
                f"shuffle needs random access, but {parent.name} gives a stream. Shuffle within a "
                'buffer, as in .shuffle(buffer=10_000) or .shuffle(buffer="1GB"); or shuffle '
                "earlier; or .cache() first."
            )
        self.seed = whole_number(seed, "shuffle's seed")
        self.in_memory = parent.in_memory
        self._fixed = fixed
        self.draws_random_numbers()

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        epoch = 0 if self._fixed else run.epoch
        key = hash_ints(self.seed, epoch, self.random_stages, _PERMUTATION)
        return self.parent.read(_native.permute(positions, self.parent.length(), key), run)


class BufferShuffle(Stage):
    """Each element joins a buffer, and random ones leave while that is full."""

    order_free = True

    def __init__(self, parent: Node, seed: int, buffer: int | str) -> None:
        self._seed = whole_number(seed, "shuffle's seed")
        super().__init__("shuffle", parent.with_pieces_permuted(lambda n: Shuffle(n, seed)))
        self.indexed = False
        self._by_bytes = isinstance(buffer, str)
        what = "shuffle's buffer"
        self._capacity = (
            byte_count(buffer, what) if self._by_bytes else whole_number(buffer, what, 1)
        )
        self.random_stages = parent.random_stages
        self.draws_random_numbers()

    def demand(self, count: int) -> int | None:
        return None if self._by_bytes else count + self._capacity - 1

    def stream(self, run: Run) -> Iterator[Block]:
        draws = _draws(hash_ints(self._seed, run.epoch, self.random_stages, _BUFFER))
        held: list[tuple[Any, int, int]] = []
        weight = 0

        def take() -> tuple[Any, int, int]:
            i = next(draws) % len(held)
            held[i], held[-1] = held[-1], held[i]
            return held.pop()

        for block in self.parent.stream(run.wanting(1)):
            if isinstance(block, Failure):
                yield block
                continue
            block = block.opened()
            rows = block.rows()
            _native.own(rows, _itself)  # a view would keep its whole block in memory
            weights = map(_weight, rows) if self._by_bytes else itertools.repeat(1, len(rows))
            leaving = []
            for entry in zip(rows, block.keys.tolist(), weights, strict=True):
                held.append(entry)
                weight += entry[2]
                while weight >= self._capacity:
                    leaving.append(take())
                    weight -= leaving[-1][2]
            rows.clear()
            if leaving:
                yield _block_of(leaving)
        while held:
            count = run.block_bytes // _native.size_of([held[-1][0]])
            yield _block_of([take() for _ in range(max(1, min(count, len(held))))])


def _block_of(entries: list[tuple[Any, int, int]]) -> Rows:
    block = Rows([entry[0] for entry in entries], np.array([e[1] for e in entries], np.uint64))
    entries.clear()
    return block


def _itself(value: Any) -> Any:
    return value


def _draws(key: int) -> Iterator[int]:
    start, count = 0, 16
    while True:
        yield from _native.mix_each(key, counted_keys(start, count)).tolist()
        start, count = start + count, min(4 * count, POSITIONS_PER_READ)


def _weight(value: Any, objects_left: int = 2) -> int:
    """Bytes by a rule that depends on values alone, so that it is the same in every process."""
    total = 0
    for leaf in trees.flatten(value)[0]:
        total += LEAF_BYTES
        if isinstance(leaf, str | bytes | bytearray):
            total += len(leaf)
        elif isinstance(leaf, list) or (isinstance(leaf, np.ndarray) and leaf.dtype == object):
            items = leaf if isinstance(leaf, list) else leaf.ravel().tolist()
            if items and isinstance(items[0], int | float):
                total += 32 * len(items)
            elif objects_left:
                total += _weight(tuple(items), objects_left - 1)
        elif hasattr(type(leaf), "nbytes"):
            total += int(leaf.nbytes)
        elif objects_left and isinstance(getattr(leaf, "__dict__", None), dict):
            total += _weight(vars(leaf), objects_left - 1)
    return max(total, 1)


class Part(Stage):
    """The elements between two fractions of a permutation that no epoch changes."""

    def __init__(self, parent: Node, start: float, stop: float, seed: int) -> None:
        super().__init__("split", parent)
        self._fractions = start, stop
        self._key = hash_ints(seed, _SPLIT)
        self.in_memory = parent.in_memory

    def _bounds(self) -> tuple[int, ...]:
        length = self.parent.length()
        return tuple(length if part == 1 else round(part * length) for part in self._fractions)

    def length(self) -> int:
        start, stop = self._bounds()
        return stop - start

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        chosen = _native.permute(positions + self._bounds()[0], self.parent.length(), self._key)
        return self.parent.read(chosen, run)


def split(parent: Node, fractions: Sequence[float], seed: int) -> list[Node]:
    if parent.endless:
        raise ValueError("split expected data with an end. Split first, then repeat each part.")
    if not all(part >= 0 for part in fractions) or not math.isclose(
        sum(fractions), 1, abs_tol=1e-6
    ):
        raise ValueError(
            "split expected fractions of 0 or more that sum to 1, such as [0.9, 0.1], but got "
            f"{list(fractions)}."
        )
    seed = whole_number(seed, "split's seed")
    edges = [0.0, *(min(1.0, edge) for edge in itertools.accumulate(fractions[:-1])), 1.0]
    parent = _with_fixed_order(parent)
    return [Part(parent, start, stop, seed) for start, stop in itertools.pairwise(edges)]


def _with_fixed_order(node: Node) -> Node:
    """A shuffle upstream would move elements between the parts from one epoch to the next."""
    if not node.unpinned:
        return node
    node = node.with_inputs(*map(_with_fixed_order, node.inputs))
    return Shuffle(node.parent, node.seed, fixed=True) if isinstance(node, Shuffle) else node
