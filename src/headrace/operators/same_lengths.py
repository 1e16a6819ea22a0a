"""Notices a source that has grown or shrunk since its elements were divided into parts.

A permutation depends on the length. So if a list grows after `split`, elements change sides.
"""

from __future__ import annotations

from collections.abc import Iterator

from headrace.core.errors import PipelineError
from headrace.core.node import ENDLESS, Node


class SameLengths:
    """It holds only numbers, so it fits any copy of the pipeline that it was made from."""

    def __init__(self, node: Node, call: str) -> None:
        self._call = call
        self._limits = list(_limits(node, ENDLESS))
        self._lengths = [length for _, length in self._measured(node)]

    def check(self, node: Node) -> None:
        for (source, now), then in zip(self._measured(node), self._lengths, strict=True):
            if now != then:
                raise PipelineError(
                    f"{self._call} expected {source.name} to keep the {then:,} elements that it "
                    f"had when it was divided, but it has {now:,}. Elements would change sides, "
                    "and held-out ones would be trained on. Divide a copy, as in "
                    "hr.source(list(items)), and add later elements to one part with hr.concat."
                )

    def _measured(self, node: Node) -> Iterator[tuple[Node, int]]:
        sources = (stage for stage in node.walk() if not stage.inputs)
        for source, limit in zip(sources, self._limits, strict=True):
            if limit:
                yield source, min(limit, source.length())


def _limits(node: Node, count: int) -> Iterator[int]:
    """For each source, how many of its elements decide the first `count` of `node`."""
    if node.hidden is not None:
        count = 0  # it has counted once and for all, or is still to do so
    if not node.inputs:
        yield count
    needed = node.demand(count) if count else 0
    for each in node.inputs:
        yield from _limits(each, ENDLESS if needed is None else needed)
