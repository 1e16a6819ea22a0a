"""Keeps a stage that has counted its input, as `steps` has, in step with a list that changes.

Its positions would otherwise name other elements, and new ones would never come.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from headrace import _native
from headrace.graph.node import Node
from headrace.operators.sources import Items


class Recount:
    """`forget` has a function for each thing that the stage has worked out from `counted`."""

    def __init__(self, counted: Node, forget: Sequence[Callable[[], object]]) -> None:
        self._sources = [node.elements for node in counted.walk() if isinstance(node, Items)]
        self._forget = forget
        self._versions = self._look()
        self.number = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # Workers are given the result, and never count.

    def _look(self) -> list[int]:
        return [
            _native.identities(each) if type(each) is list else len(each) for each in self._sources
        ]

    def if_changed(self) -> None:
        if (versions := self._look()) != self._versions:
            self._versions, self.number = versions, self.number + 1
            for forget in self._forget:
                forget()


def recount(pipeline: Node) -> int:
    """For the start of a pass. Gives a number that rises whenever anything is counted anew."""
    found = [node.recount for node in pipeline.walk() if node.recount] if pipeline.recounts else []
    for each in found:
        each.if_changed()
    return sum(each.number for each in found)
