"""Pipelines that are likely to go wrong when several ranks train in step."""

from headrace.graph.interfaces import Sharding
from headrace.graph.node import Node
from headrace.graph.traits import Role
from headrace.support.system.ranks import in_step

_UNEVEN = Role.FILTER, Role.SKIP_ERRORS, Role.GENERATE


def rank_risk(node: Node) -> str | None:
    if not node.output.sharded:
        rank = in_step()
        if rank is None or rank.ranks == 1:
            return None
        return (
            f"This process is one of {rank.ranks} ranks of {rank.told_by}, but its loader is not "
            "sharded, so all ranks may train on the same data. Add .shard() to the pipeline; or "
            ".shard(0, 1), if this rank should read all of it."
        )
    if stage := _drops_after_shard(node):
        fix = "Shard after that stage"
        if stage.traits.role in (Role.FILTER, Role.SKIP_ERRORS):
            fix = "Filter before shard, with filter(fn, indexed=True) to keep an Indexed"
        return (
            f"{stage.name} comes after shard, so ranks may get unequal numbers of batches, and "
            f"those with more would wait for the others for ever. {fix}; or .repeat() and train "
            "for a number of steps."
        )
    return None


def _drops_after_shard(node: Node) -> Node | None:
    if node.output.endless:
        return None
    is_uneven = node.traits.regroups or node.traits.role in _UNEVEN
    if is_uneven and any(isinstance(each, Sharding) and each.count > 1 for each in node.walk()):
        return node
    return next(filter(None, map(_drops_after_shard, node.inputs)), None)
