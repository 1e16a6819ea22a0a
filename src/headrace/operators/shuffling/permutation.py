"""The full shuffle, and `split`."""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from headrace.data.blocks import Block
from headrace.data.keys import Positions, hash_ints
from headrace.graph.access import IndexedStage
from headrace.graph.context.run import Run
from headrace.graph.interfaces import Drawing
from headrace.graph.node import Node, draw_random_numbers, watch
from headrace.graph.traits import Role, Traits
from headrace.operators.checks.same_lengths import SameLengths, SameOrder
from headrace.support import _native
from headrace.support.arguments import whole_number
from headrace.support.errors import PipelineError
from headrace.support.tags import IN_MEMORY, STAGE, tagged

# Tags that keep apart the hashes of stages with one seed.
_PERMUTATION, BUFFER_TAG, _SPLIT = 1, 2, 3


@tagged("operators.shuffling.Shuffle", f"{STAGE} seed {IN_MEMORY} _fixed")
class Shuffle(Drawing, IndexedStage):
    """A permutation of positions, computed as needed."""

    traits = Traits(Role.SHUFFLE, only_chooses=True)

    def __init__(self, parent: Node, seed: int) -> None:
        super().__init__("shuffle", parent)
        if parent.output.endless:
            raise ValueError(
                "shuffle expected data with an end, but it comes after repeat() or a mix. Shuffle "
                "before those, as in .shuffle().repeat(), which gives each epoch a new order."
            )
        if not parent.output.indexed:
            raise ValueError(
                f"shuffle needs random access, but {parent.name} gives a stream. Shuffle within a "
                'buffer, as in .shuffle(buffer=10_000) or .shuffle(buffer="1GB"); or shuffle '
                "earlier; or .cache() first."
            )
        self.seed = whole_number(seed, "shuffle's seed")
        self._fixed = False
        draw_random_numbers(self)

    def arguments(self) -> dict[str, Any]:
        return {"seed": self.seed}

    def draws(self) -> Hashable:
        """Shuffles of unequal lengths come close to each other too."""
        return "permutation", self.seed, self.output.random_stages

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        epoch = 0 if self._fixed else run.epoch
        stage = self.output.random_stages + self.output.rank_salt
        key = hash_ints(self.seed, epoch, stage, _PERMUTATION)
        return self.parent.read(_native.permute(positions, self.parent.length(), key), run)


@tagged("operators.shuffling.Part", f"{STAGE} _fractions _seed _key {IN_MEMORY}")
class Part(IndexedStage):
    """The elements between two fractions of a permutation that no epoch changes."""

    traits = Traits(only_chooses=True)

    def __init__(
        self, parent: Node, start: float, stop: float, seed: int, order: SameOrder
    ) -> None:
        super().__init__("split", parent)
        self._fractions = start, stop
        self._seed = seed
        self._key = hash_ints(seed, _SPLIT)
        self.same_lengths = SameLengths(parent, "split")
        watch(self, order)

    def arguments(self) -> dict[str, Any]:
        return {"part": [float(edge) for edge in self._fractions], "seed": self._seed}

    def _bounds(self) -> tuple[int, ...]:
        length = self.parent.length()
        return tuple(length if part == 1 else round(part * length) for part in self._fractions)

    def length(self) -> int:
        self.same_lengths.check(self.parent)
        start, stop = self._bounds()
        return stop - start

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        chosen = _native.permute(positions + self._bounds()[0], self.parent.length(), self._key)
        return self.parent.read(chosen, run)


def split(parent: Node, fractions: Sequence[float], seed: int) -> list[Node]:
    if parent.output.endless:
        raise ValueError("split expected data with an end. Split first, then repeat each part.")
    if any(node.traits.role is Role.REPEAT for node in _whole(parent)):
        raise PipelineError(
            "split expected each element once, but got data that repeats, so held-out elements "
            "would be trained on. Split first, then repeat each part."
        )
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
    order = SameOrder(parent, "split")
    return [Part(parent, start, stop, seed, order) for start, stop in itertools.pairwise(edges)]


def _whole(node: Node) -> Iterator[Node]:
    """The stages of which it gives every element, with no new draws."""
    yield node
    passes_all = node.traits.gives_all or node.traits.role is Role.CONCAT
    if passes_all or (node.traits.one_to_one and not isinstance(node, Drawing)):
        for each in node.inputs:
            yield from _whole(each)


def _with_fixed_order(node: Node) -> Node:
    """A shuffle upstream would move elements between the parts from one epoch to the next."""
    if not node.output.epoch_dependent:
        return node
    node = node.with_inputs(*map(_with_fixed_order, node.inputs))
    if isinstance(node, Shuffle):
        node._fixed, node.traits = True, node.traits._replace(pinned_epoch=0)
    return node
