"""Keeps a stage that has counted its input, as `steps` has, in step with a list that changes.

Its positions would otherwise name other elements, and new ones would never come.
"""

from collections.abc import Callable, Sequence
from typing import Any

from headrace.graph.interfaces import user_sources
from headrace.graph.node import Node
from headrace.support import _native


class Recount:
    """`forget` has a function for each thing that the stage has worked out from `counted`."""

    def __init__(self, stage: str, counted: Node, forget: Sequence[Callable[[], object]]) -> None:
        self.stage = stage
        held = (node.dataset for node in user_sources(counted) if node.output.indexed)
        self._sources = [dataset for dataset in held if dataset is not None]
        self._forget = forget
        self._versions = self._present_versions()
        self.changes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # Workers are given the result, and never count.

    def _present_versions(self) -> list[int]:
        return [
            _native.identities(each) if type(each) is list else len(each) for each in self._sources
        ]

    def look(self) -> None:
        if (versions := self._present_versions()) != self._versions:
            self._versions, self.changes = versions, self.changes + 1
            for forget in self._forget:
                forget()
