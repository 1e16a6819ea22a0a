"""Notices a source that has changed its length or order since it was divided into parts.

Parts are chosen by position, and a permutation depends on the length. So if a list grows after
`split`, or is shuffled in place, elements change sides.
"""

from collections.abc import Iterator
from typing import Any

from headrace.graph.node import ENDLESS, Node
from headrace.graph.orders import (
    have_moved,
    is_reordered,
    orders_of,
    rows_of,
    sequences_of,
)
from headrace.graph.prepass import NeedsPrePass
from headrace.operators.checks.recounting import Recount
from headrace.support.errors import PipelineError

_CHANGING_SIDES = (
    "Elements would change sides, and held-out ones would be trained on. Divide a copy, as in "
    "hr.source(list(items)), and add later elements to one part with hr.concat."
)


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
                    f"had when it was divided, but it has {now:,}. {_CHANGING_SIDES}"
                )

    def _measured(self, node: Node) -> Iterator[tuple[Node, int]]:
        sources = (stage for stage in node.walk() if not stage.inputs)
        for source, limit in zip(sources, self._limits, strict=True):
            if limit:
                yield source, min(limit, source.length())


class SameOrder:
    """A `SourceWatch` that raises when the order has changed."""

    changes = 0

    def __init__(self, node: Node, call: str) -> None:
        self._call = call
        self._sources = [stage for stage in node.walk() if not stage.inputs]
        self._orders, self._rows = self._present_orders(), self._copy_rows()
        self._counting = [each for each in node.output.watches if isinstance(each, Recount)]
        self._counts = self._count()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def _present_orders(self) -> list[list[str]]:
        return [orders_of(source, whole=True) for source in self._sources]

    def _copy_rows(self) -> list[list[Any]]:
        return [list(map(rows_of, sequences_of(each, whole=True))) for each in self._sources]

    def _count(self) -> list[int]:
        for each in self._counting:
            each.look()
        return [each.changes for each in self._counting]

    def look(self) -> None:
        if self._count() != self._counts:
            raise PipelineError(
                f"{self._call} expected the list that {self._counting[0].stage} reads to stay as "
                f"it was when it was divided, but it has changed. {_CHANGING_SIDES}"
            )
        if (orders := self._present_orders()) == self._orders:
            return
        rows = self._copy_rows()
        for i, source in enumerate(self._sources):
            moved = map(have_moved, self._rows[i], rows[i])
            if is_reordered(self._orders[i], orders[i]) or any(moved):
                raise PipelineError(
                    f"{self._call} expected {source.name} to keep the order that it had when it "
                    "was divided, but it has the same elements in another. Held-out ones would be "
                    "trained on. Leave the source as it is, and shuffle each part with shuffle()."
                )
        self._orders, self._rows = orders, rows


def _limits(node: Node, count: int) -> Iterator[int]:
    """For each source, how many of its elements decide the first `count` of `node`."""
    if isinstance(node, NeedsPrePass):
        count = 0  # Its length takes a pass. `SameOrder` notices if that is made again.
    if not node.inputs:
        yield count
    needed = node.demand(count) if count else 0
    for each in node.inputs:
        yield from _limits(each, ENDLESS if needed is None else needed)
