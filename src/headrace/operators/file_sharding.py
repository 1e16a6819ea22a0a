"""`shard(by="files")`: each rank reads only its own files.

The pipeline is built again on readers that have only those files, with a `FileShard` straight after
each. So it makes no difference whether the stages between came before the call or come after it.

Every rank counts its elements from zero, so two things keep their draws apart. `FileShard` gives
keys that no other rank has, for what is drawn for each element. The output's `rank_salt` does the
same for what is drawn by position, as in a shuffle.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from headrace.data.blocks import Block
from headrace.data.keys import Positions, first_key_of, hash_ints
from headrace.graph.access import Splitter, Streaming, splitter_of, state_layers_of
from headrace.graph.context.run import Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.interfaces import Mixing, OfOneRank
from headrace.graph.node import Node
from headrace.graph.prepass import NeedsPrePass
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.traits import Role, Traits
from headrace.support.errors import PipelineError
from headrace.support.tags import IN_MEMORY, STAGE, tagged

_CALL = 'shard(by="files")'


class DivisibleByFiles(Node):
    """A reader that can do without some of its files."""

    files_are = "files"
    """What `file_count` counts, for errors."""

    def file_count(self) -> int:
        raise NotImplementedError

    def only_files(self, chosen: slice) -> Node:
        """The same kind of reader over these files alone, which touches no other.

        What it has settled from all of them, such as the types of columns, stays as it is.
        """
        raise NotImplementedError


@tagged("operators.file_sharding.FileShard", f"{STAGE} count index remainder {IN_MEMORY}")
class FileShard(OfOneRank, Streaming):
    """Its input has every `count`-th file of a reader, from `index` on."""

    traits = Traits(one_to_one=True, only_chooses=True, order_free=True, keeps_length=True)

    def __init__(self, parent: Node, index: int, count: int, remainder: str | None) -> None:
        super().__init__("shard", parent)
        self.index = index
        self.count = count
        self.remainder = remainder
        self.output = self.output._replace(sharded=True)

    def arguments(self) -> dict[str, Any]:
        return {"by": "files", "index": self.index, "count": self.count}

    @property
    def state_layers(self) -> int:
        return state_layers_of(self.parent)

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        return self._with_own_keys(self.parent.stream(run, cursor))

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        return self._with_own_keys(self.parent.read(positions, run))

    def splitter(self) -> Splitter | None:
        return splitter_of(self.parent)

    def read_split(self, split: Any, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        return self._with_own_keys(self.parent.read_split(split, run, cursor))

    def _with_own_keys(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """The ranks take turns at the numbers of pieces. Keys that were consecutive stay so."""
        per_piece = first_key_of(1)
        try:
            for block in blocks:
                pieces, within = divmod(block.keys, per_piece)
                yield block.with_keys((pieces * self.count + self.index) * per_piece + within)
        finally:
            close_iterator(blocks)


def by_files(node: Node, index: int, count: int, remainder: str | None) -> Node:
    if remainder not in (None, "keep"):
        raise ValueError(
            f'{_CALL} expected "keep" or nothing as its remainder, but got {remainder!r}, which '
            "needs the lengths of the other ranks' files. For equal numbers of steps, .repeat() "
            'and count them; or shard with by="elements".'
        )
    divided = _divided(node, index, count, remainder)
    return divided if count == 1 else _salted(divided, index, count)


def _divided(node: Node, index: int, count: int, remainder: str | None) -> Node:
    if isinstance(node, DivisibleByFiles):
        if (files := node.file_count()) < count:
            raise ValueError(
                f"{_CALL} expected at least {count:,} {node.files_are}, one for each rank, but "
                f'{node.name} has {files:,}. Shard with by="elements", or write the data as more '
                "files."
            )
        return FileShard(node.only_files(slice(index, None, count)), index, count, remainder)
    _refuse_unless_transparent(node)
    clone = node.with_inputs(*(_divided(each, index, count, remainder) for each in node.inputs))
    clone.output = clone.output._replace(sharded=True, depth=clone.output.depth + 1)
    return clone


def _refuse_unless_transparent(node: Node) -> None:
    """The ranks' outputs make up a stage's whole output only if it treats no elements together."""
    traits, is_endless_mix = node.traits, isinstance(node, Mixing) and node.output.endless
    if traits.samples or (isinstance(node, NeedsPrePass) and (node.inputs or _is_cache(node))):
        why = "is worked out from all of its input"
    elif not node.inputs:
        raise PipelineError(
            f"{_CALL} expected data from a reader of files, such as hr.tfrecord or hr.files, but "
            f'it comes from {node.name}. Shard that with by="elements". In a concat or a mix, each '
            "input can have its own shard."
        )
    elif traits.order_free or traits.role is Role.SHUFFLE or is_endless_mix:
        return
    else:
        why = "depends on where each element stands among those of all files"
    raise PipelineError(
        f"{_CALL} cannot come after {node.name}, which {why}. Put it before {node.name}, for each "
        'rank to do that with its own files; or shard with by="elements".'
    )


def _is_cache(node: Node) -> bool:
    return node.traits.role is Role.CACHE


def _salted(node: Node, index: int, count: int) -> Node:
    clone = node.with_inputs(*(_salted(each, index, count) for each in node.inputs))
    clone.output = clone.output._replace(rank_salt=hash_ints(node.output.rank_salt, index, count))
    return clone
