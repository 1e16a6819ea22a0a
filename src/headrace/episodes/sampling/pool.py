"""The order of steps under `shuffle(buffer=...)`: drawn in turn from a pool of open episodes.

Episodes enter the pool in a random order, and each gives its steps in a random order. It stays with
one worker, which fetches what its samples need in large pieces and holds that encoded. So remote
data is read once an epoch, and a sample is decoded only when its turn is near. Frames of video that
are decoded on the way are kept for their own samples (see `held`).
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import numpy as np

from headrace.data.blocks import Block, Rows
from headrace.data.keys import Positions, hash_ints, source_keys
from headrace.episodes.columns import Column, spans_of
from headrace.graph.access import IndexedStage, RandomAccess
from headrace.graph.context.run import Run
from headrace.graph.node import Node
from headrace.graph.prepass import NeedsPrePass
from headrace.graph.state.cursor import Cursor
from headrace.operators.expand import Expand, Parts
from headrace.operators.sources import Items
from headrace.storage import FileSpan, holding
from headrace.support.tags import STAGE, tagged

POOLED_EPISODES = 32
"""The order depends on it, so it is fixed."""

HELD_BYTES = 128 << 20
"""For each episode. The columns that do not fit are read as samples need them."""


class StepSource(NeedsPrePass, IndexedStage):
    """Gives the steps of its input's episodes. Its pre-pass has their positions, as `firsts`."""

    def columns_read(self, number: int, run: Run) -> Iterable[Column]:
        """The columns of an episode that its samples are made from."""
        return ()

    def read_pooled(self, number: int, positions: Positions, run: Run) -> Iterator[Block]:
        """As `read`, for all the samples that are still to come of one episode."""
        return self.read(positions, run)

    def with_pieces_permuted(self, permute: Callable[[Node], Node]) -> Node:
        return EpisodePool(self, permute)


@tagged("episodes.pool.Pool", f"{STAGE} _open_inner _anchors _permute")
class EpisodePool(Expand):
    traits = Expand.traits._replace(samples="pooled")
    _cycle = POOLED_EPISODES

    def __init__(self, anchors: StepSource, permute: Callable[[Node], Node]) -> None:
        super().__init__(anchors.name, permute(_EpisodeNumbers(anchors)), permute)
        self._anchors = anchors
        self._permute = permute

    def arguments(self) -> dict[str, Any]:
        return self._anchors.arguments()

    def inner(self, element: int, key: int, run: Run, cursor: Cursor) -> Parts:
        anchors = self._anchors
        first, stop = anchors.prepass.result().firsts[element : element + 2].tolist()
        if cursor.count >= stop - first:
            return
        shuffled = cast(RandomAccess, self._permute(Items("steps", range(first, stop))))
        blocks = shuffled.read(
            np.arange(cursor.count, stop - first), run.at_epoch(hash_ints(run.epoch, key))
        )
        positions = np.concatenate([block.rows() for block in blocks])
        with holding(_within_limit(anchors.columns_read(element, run))):
            yield from anchors.read_pooled(element, positions, run)


@tagged("episodes.pool._Numbers", f"{STAGE} hidden=prepass")
class _EpisodeNumbers(NeedsPrePass, IndexedStage):
    """The number of each episode."""

    def __init__(self, anchors: StepSource) -> None:
        super().__init__("episodes", anchors.inputs[0])
        self.prepass = anchors.prepass

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        if len(positions):
            yield Rows(positions.tolist(), source_keys(positions))


def _within_limit(columns: Iterable[Column]) -> Iterator[FileSpan]:
    room = HELD_BYTES
    for spans in sorted(map(spans_of, columns), key=_size):
        room -= _size(spans)
        if room >= 0:
            yield from spans


def _size(spans: list[FileSpan]) -> int:
    return sum(span.stop - span.start for span in spans)
