"""Which input each position of a mix takes, and which of its elements, with no walk up to there.

The inputs are the leaves of a Huffman tree. A fork whose lighter side has the share p cuts its
positions into stretches of 1/p, and gives that side one of each, chosen by a hash. A fixed choice
would send all of one input to one rank of a later `shard`.

A fork is thus less than one element off its share, and hands a part of its own error down. Weights
on the way up grow at least as the Fibonacci numbers do, so no input is ever 3.4 elements off.

Saved states rely on this order, so it never changes; tests pin it.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from headrace.data.keys import Positions, hash_ints
from headrace.support import _native
from headrace.support.tags import tagged

_MIX_TAG = 4
_LARGEST_PERIOD = 2**31  # so that a product of two fits 64 bits

LEAST_SHARE = 1e-9


@tagged("operators.mix_order._Fork")
class _Fork(NamedTuple):
    light: _Fork | int
    heavy: _Fork | int
    picks: int
    period: int
    """The light side has `picks` of every `period` positions."""

    key: int

    def split(self, positions: Positions) -> tuple[Positions, np.ndarray]:
        """How many before each position went to the light side, and whether it does."""
        periods, within = np.divmod(positions, self.period)
        stretch = within * self.picks // self.period
        start = -(-stretch * self.period // self.picks)
        stop = -(-(stretch + 1) * self.period // self.picks)
        stretch += periods * self.picks
        draws = (_native.mix_each(self.key, stretch.view(np.uint64)) >> 1).view(np.int64)
        chosen = start + draws % (stop - start)
        return stretch + (chosen < within), chosen == within


@tagged("operators.mix_order.Order")
class Order:
    def __init__(self, weights: Sequence[float], seed: int) -> None:
        self._inputs = len(weights)
        heap: list[tuple[Fraction, int, _Fork | int]] = [
            (Fraction(weight), number, number) for number, weight in enumerate(weights) if weight
        ]
        heapq.heapify(heap)
        for number in range(len(weights), len(weights) + len(heap) - 1):
            (less, _, light), (more, _, heavy) = heapq.heappop(heap), heapq.heappop(heap)
            share = (less / (less + more)).limit_denominator(_LARGEST_PERIOD)
            key = hash_ints(seed, len(heap), _MIX_TAG)
            fork = _Fork(light, heavy, *share.as_integer_ratio(), key)
            heapq.heappush(heap, (less + more, number, fork))
        self._root = heap[0][2]

    def route(self, positions: Positions) -> tuple[Positions, Positions]:
        """The input of each position, and how many elements that input has given before."""
        inputs, before = np.empty((2, len(positions)), np.int64)
        waiting = [(self._root, np.arange(len(positions)), positions)]
        while waiting:
            side, which, own = waiting.pop()
            if isinstance(side, int):
                inputs[which], before[which] = side, own
            elif len(own):
                light, is_light = side.split(own)
                waiting.append((side.light, which[is_light], light[is_light]))
                waiting.append((side.heavy, which[~is_light], (own - light)[~is_light]))
        return inputs, before

    def counts(self, totals: Positions) -> Positions:
        """A row for each input: how many of the first `totals` positions are its."""
        counts = np.zeros((self._inputs, len(totals)), np.int64)
        waiting = [(self._root, totals)]
        while waiting:
            side, own = waiting.pop()
            if isinstance(side, int):
                counts[side] = own
            else:
                light, _ = side.split(own)
                waiting += [(side.light, light), (side.heavy, own - light)]
        return counts
