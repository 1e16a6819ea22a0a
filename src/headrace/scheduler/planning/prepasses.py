"""The pre-passes that a loader makes on its workers, and their place in its statistics."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from headrace.graph.access import is_sequential
from headrace.graph.interfaces import Expanding
from headrace.graph.node import Node, numbered
from headrace.graph.prepass import NeedsPrePass, PrePass

if TYPE_CHECKING:
    from headrace.protocol.executor import Assignment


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
            if (node := owner.prepass.node) is not None:
                self.made.append(Pass(owner, numbered(node, self._numbers), {}))
                yield owner.prepass, self.made[-1]


def _next_owner(node: Node, by_position: bool) -> NeedsPrePass | None:
    """A node whose pass must be made before `node` is read, and needs no other first."""
    by_position = by_position or not is_sequential(node)
    if isinstance(node, NeedsPrePass) and (source := node.prepass.node) and by_position:
        return _next_owner(source, False) or node
    if isinstance(node, Expanding):
        by_position = node.opens_all
    else:
        by_position = node.output.indexed and by_position
    return next(filter(None, (_next_owner(each, by_position) for each in node.inputs)), None)
