"""The full shuffle."""

from collections.abc import Hashable, Iterator
from typing import Any

from headrace.data.blocks import Block
from headrace.data.keys import Positions, hash_ints
from headrace.graph.access import IndexedStage
from headrace.graph.context.run import Run
from headrace.graph.interfaces import Drawing
from headrace.graph.node import Node, draw_random_numbers
from headrace.graph.traits import Role, Traits
from headrace.support import _native
from headrace.support.arguments import whole_number
from headrace.support.tags import IN_MEMORY, STAGE, tagged

# Tags that keep apart the hashes of stages with one seed.
_PERMUTATION, BUFFER_TAG, SPLIT_TAG = 1, 2, 3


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
