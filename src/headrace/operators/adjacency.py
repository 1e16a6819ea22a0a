"""Which elements were neighbours in their source, for `window(contiguous=True)`.

Only keys travel with elements, so the keys have to tell. A stream is *in runs* if its key rises by
one from each element to the one that followed it in its source, and nowhere else. Most sources are
that already, and a stage that drops an element leaves a hole. The rest is rebuilt here: files whose
keys run on across their ends get a `FileEnds`, and stages that hash keys are told to keep runs.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol, Self

import numpy as np

from headrace.data.blocks import Block
from headrace.data.keys import Keys, Positions, extend, source_keys
from headrace.graph.access import Streaming, is_sequential
from headrace.graph.context.run import Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.interfaces import OfOneRank, Sharding, UserSource
from headrace.graph.node import Node
from headrace.graph.prepass import NeedsPrePass, PrePass, origins_of
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.traits import Role, Traits
from headrace.support.errors import PipelineError
from headrace.support.tags import STAGE, tagged

_COUNT_BITS = 40
_COUNT = np.uint64(2**_COUNT_BITS - 1)

# A hash is added to a count. With these bits clear in it, the sum stays within the count's bits.
_HEADROOM = np.uint64(2**_COUNT_BITS - 2**30)


def in_runs(node: Node) -> Node:
    """The same elements, with keys in runs. It raises if their neighbours cannot be known."""
    if node.output.padded:
        raise unknown_neighbours(node, "may give shard's filler", "Shard after window.")
    if (own := node.with_keys_in_runs()) is not None:
        return own
    if isinstance(node, UserSource):
        return node
    if isinstance(node, Sharding):
        if node.count > 1:
            raise unknown_neighbours(node, "deals neighbours to other ranks", "Shard after window.")
        return keeping_keys(node)
    if isinstance(node, OfOneRank):  # It keeps runs, but changes the keys that `FileEnds` needs.
        keyed = in_runs(node.inputs[0])
        return node if keyed is node.inputs[0] else node.with_inputs(keyed)
    if node.traits.role is Role.CACHE:
        return _of_cache(node)
    if node.traits.one_to_one or node.traits.role in (Role.FILTER, Role.SKIP_ERRORS):
        return keeping_keys(node)
    if node.traits.role is Role.SHUFFLE:
        raise unknown_neighbours(node, "puts them in another order", "Shuffle after window.")
    raise unknown_neighbours(node, "does not keep track of that")


def keeping_keys(stage: Node) -> Node:
    """`in_runs` for a stage that passes on its input's keys, in their order."""
    [parent] = stage.inputs
    keyed = in_runs(parent)
    if (same := _over_the_same_keys(stage, parent, keyed)) is not None:
        return same
    if stage.traits.pinned_epoch is not None and parent.output.epoch_dependent:
        raise unknown_neighbours(
            stage, f"pins the draws of {parent.output.epoch_dependent}, which that would change"
        )
    return stage.with_inputs(keyed)


def _over_the_same_keys(stage: Node, parent: Node, keyed: Node) -> Node | None:
    """Files' ends are marked as late as can be, so that the stages before draw what they did."""
    if keyed is parent:
        return stage
    if isinstance(keyed, FileEnds) and keyed.parent is parent:
        return FileEnds(stage, keyed.files)
    return None


def _of_cache(cache: Node) -> Node:
    for origin in origins_of(cache):
        if (same := _over_the_same_keys(cache, origin, in_runs(origin))) is not None:
            return same
    raise unknown_neighbours(
        cache, "does not store where its parts end", "Cache each part, or cache after window."
    )


def unknown_neighbours(node: Node, why: str, fix: str = "") -> PipelineError:
    return PipelineError(
        "window(contiguous=True) has to know which elements were neighbours in their source, but "
        f"{node.name} before it {why}. {fix or 'Put window before that stage.'} Or leave out "
        "contiguous, and give window a key= that changes at each gap."
    )


def in_run(keys: Keys, parts: Keys | int) -> Keys:
    """Keys that differ for each part, and within one part are neighbours where `keys` are."""
    return (extend(parts, keys >> np.uint64(_COUNT_BITS)) & ~_HEADROOM) + (keys & _COUNT)


def split_at_gaps(blocks: Iterator[Block]) -> Iterator[Block | None]:
    """Blocks whose keys are in runs, with None wherever a run ends."""
    expected = None
    for block in blocks:
        keys, start = block.keys, 0
        if expected not in (None, keys.item(0)):
            yield None
        expected = keys.item(-1) + 1
        for stop in (np.flatnonzero(np.diff(keys) != 1) + 1).tolist():
            block = block.opened()
            yield block.select(slice(start, stop))
            yield None
            start = stop
        yield block.select(slice(start, None)) if start else block


class Rekeying(Node):
    """A stage that gives its elements new keys, and can keep them in runs."""

    _in_runs = False

    def _keeping_runs(self, *inputs: Node) -> Self:
        clone = self.with_inputs(*inputs)
        clone._in_runs = True
        return clone

    def _of_part(self, keys: Keys, part: int) -> Keys:
        """For the elements of one of its parts, such as an input."""
        return in_run(keys, part) if self._in_runs else extend(keys, part)

    def _within(self, key: int, counts: Keys) -> Keys:
        """For what the element with this key opens into."""
        return in_run(counts, key) if self._in_runs else extend(key, counts)


class CountedAcross(Protocol):
    """Files whose elements have their positions among them all as keys."""

    prepass: PrePass[Any]

    def file_starts(self) -> Positions:
        """The position of each file's first element, once the pre-pass is made."""


@tagged("operators.adjacency.FileEnds", f"{STAGE} files hidden=prepass")
class FileEnds(NeedsPrePass, Streaming):
    """Ends a run with each file. Its input has the keys that `files` gave."""

    traits = Traits(one_to_one=True, only_chooses=True, keeps_length=True)

    def __init__(self, parent: Node, files: CountedAcross) -> None:
        super().__init__("file_ends", parent)
        self.files = files
        self.prepass = files.prepass

    @property
    def sequential(self) -> bool:
        """Even a stream needs the index of the files."""
        return self.prepass.node is None and is_sequential(self.parent)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        return self._marked(self.files.file_starts(), self.parent.read(positions, run))

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        return self._marked(self.files.file_starts(), self.parent.stream(run, cursor))

    def _marked(self, starts: Positions, blocks: Iterator[Block]) -> Iterator[Block]:
        try:
            for block in blocks:
                positions = block.keys & _COUNT  # shard(by="files") puts its rank in the high bits.
                numbers = starts.searchsorted(positions.view(np.int64), "right")
                yield block.with_keys(in_run(block.keys, source_keys(numbers)))
        finally:
            close_iterator(blocks)
