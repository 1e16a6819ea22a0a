"""Pipelines that are likely to go wrong when several ranks train in step."""

from __future__ import annotations

from headrace.graph.node import Node
from headrace.operators.expand import ExpandByFunction
from headrace.operators.filtering import Filter, IndexedFilter, SkipErrors
from headrace.operators.packing.bucket import Bucket
from headrace.operators.packing.pack import Pack
from headrace.operators.sharding import Shard
from headrace.support.system.ranks import in_step


def rank_risk(node: Node) -> str | None:
    if not node.sharded:
        rank = in_step()
        if rank is None or rank.ranks == 1:
            return None
        return (
            f"This process is one of {rank.ranks} ranks of {rank.told_by}, but its loader is not "
            "sharded, so all ranks may train on the same data. Add .shard() to the pipeline; or "
            ".shard(0, 1), if this rank should read all of it."
        )
    if stage := _drops_after_shard(node):
        fix = "Filter before shard, with filter(fn, indexed=True) to keep an Indexed"
        fix = (
            "Shard after that stage" if isinstance(stage, Pack | Bucket | ExpandByFunction) else fix
        )
        return (
            f"{stage.name} comes after shard, so ranks may get unequal numbers of batches, and "
            f"those with more would wait for the others for ever. {fix}; or .repeat() and train "
            "for a number of steps."
        )
    return None


def _drops_after_shard(node: Node) -> Node | None:
    if node.endless:
        return None
    if isinstance(
        node, Filter | IndexedFilter | SkipErrors | Pack | Bucket | ExpandByFunction
    ) and any(isinstance(stage, Shard) and stage.count > 1 for stage in node.walk()):
        return node
    return next(filter(None, map(_drops_after_shard, node.inputs)), None)
