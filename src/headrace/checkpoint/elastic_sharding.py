"""A restore on another number of ranks, or with another batch size.

It works where `shard` takes an `Indexed`, and only maps and one batch follow. All ranks then take
from one sequence at one pace, so the number of elements that they have taken together says all.
"""

from __future__ import annotations

from typing import NamedTuple

from headrace.checkpoint.resume_point import ResumePoint
from headrace.graph.access import ElementWise
from headrace.graph.interfaces import Sharding
from headrace.graph.node import Node, on_top
from headrace.graph.traits import Role
from headrace.support.errors import StateError


class ElasticShard(NamedTuple):
    shard: Sharding
    after: list[Node]
    """The stages after it, last first."""

    per_step: int
    """How many of the shard's inputs all ranks use up with one element each."""

    @classmethod
    def of(cls, node: Node) -> ElasticShard | None:
        after: list[Node] = []
        while node.output.indexed and (isinstance(node, ElementWise) or _is_batch(node)):
            after.append(node)
            node = node.inputs[0]
        sizes = [stage.demand(1) or 1 for stage in after if _is_batch(stage)]
        if not (isinstance(node, Sharding) and node.output.indexed) or len(sizes) > 1:
            return None
        return cls(node, after, node.count * max(sizes, default=1))

    def from_offset(self, offset: int) -> Node:
        return on_top(self.after, self.shard.after(offset))

    def resume_point(self, epoch: int, dealt: int) -> ResumePoint:
        """Where this rank goes on, after any number of ranks have taken `dealt` elements."""
        taken, offset = divmod(dealt, self.per_step)
        left = self.shard.parent.length() - dealt
        if left <= 0:
            return ResumePoint(epoch, taken + 1)
        try:
            self.from_offset(offset).length()
        except ValueError:
            raise StateError(
                f"The state leaves {left:,} elements of its epoch, which do not divide evenly "
                f'among {self.shard.count} ranks. Give shard a remainder: "drop", "pad" or "keep".'
            ) from None
        return ResumePoint(epoch, taken, None, offset)


def _is_batch(node: Node) -> bool:
    return node.traits.role is Role.BATCH
