"""Pipelines that are likely to go wrong when several ranks train in step."""

from headrace.graph.interfaces import OfOneRank, Sharding
from headrace.graph.node import Node
from headrace.graph.prepass import origins_of
from headrace.graph.traits import Role
from headrace.support.system.ranks import in_step

_UNEVEN = Role.FILTER, Role.SKIP_ERRORS, Role.TAKE_WHILE, Role.GENERATE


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
    if _ends_with_its_files(node):
        return (
            'shard(by="files") gives ranks unequal numbers of elements unless their files hold '
            "equally many, and ranks with more batches would wait for the others for ever. Use "
            ".repeat() and train for a number of steps. If the ranks are equal, or do not wait for "
            'each other, say so with remainder="keep".'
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


def _ends_with_its_files(node: Node) -> bool:
    if node.output.endless:
        return False
    is_by_elements = isinstance(node, Sharding)
    if isinstance(node, OfOneRank) and node.count > 1 and not (is_by_elements or node.remainder):
        return True
    return any(map(_ends_with_its_files, origins_of(node)))


def _drops_after_shard(node: Node) -> Node | None:
    if node.output.endless:
        return None
    is_uneven = node.traits.regroups or node.traits.role in _UNEVEN
    if is_uneven and any(isinstance(each, Sharding) and each.count > 1 for each in node.walk()):
        return node
    return next(filter(None, map(_drops_after_shard, node.inputs)), None)
