"""The pre-passes that a loader makes on its workers, and their place in its statistics."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from headrace.graph.node import Node, numbered
from headrace.graph.prepass import PrePass
from headrace.operators.expand import Expand

if TYPE_CHECKING:
    from headrace.scheduler.planning.planner import Assignment


class Pass(NamedTuple):
    owner: Node
    node: Node
    assignments: dict[int, Assignment]


class Passes:
    """Their stages are numbered on from those of the pipeline."""

    def __init__(self, pipeline: Node) -> None:
        self._numbers = itertools.count(pipeline.number + 1)
        self.made: list[Pass] = []

    def needed_by(self, root: Node, *, by_position: bool) -> Iterator[tuple[PrePass[Any], Pass]]:
        """Each in turn, once the caller has completed the one before."""
        while owner := _next_owner(root, by_position):
            if owner.prepass is not None and (node := owner.prepass.node) is not None:
                self.made.append(Pass(owner, numbered(node, self._numbers), {}))
                yield owner.prepass, self.made[-1]


def _next_owner(node: Node, by_position: bool) -> Node | None:
    """A node whose pass must be made before `node` is read, and needs no other first."""
    prepass = node.prepass
    if prepass and (source := prepass.node) and (by_position or not node.sequential):
        return _next_owner(source, False) or node
    if isinstance(node, Expand):
        by_position = node.opens_all
    else:
        by_position = node.indexed and (by_position or not node.sequential)
    return next(filter(None, (_next_owner(each, by_position) for each in node.inputs)), None)
