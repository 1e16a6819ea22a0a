"""A dataset read in its caller, with no loader: `iter`, `len` and `[]`."""

import logging
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from headrace.api import unfinished
from headrace.graph.access import RandomAccess
from headrace.graph.context.run import Run
from headrace.graph.context.scope import Scope, active_scope, close_iterator, current_scope
from headrace.graph.node import ENDLESS, Node, position_of
from headrace.graph.prepass import has_prepass
from headrace.graph.traits import look_at_sources
from headrace.support.wording import printable


def elements(node: Node) -> Iterator[Any]:
    if node.output.watches:
        look_at_sources(node.output)
    iterator = _elements(node)
    unfinished.iterators.add(iterator)
    return iterator


def _elements(node: Node) -> Generator[Any, None, None]:
    # Inside a stage, a nested loop uses that worker's objects, threads and counts.
    outer = active_scope()
    scope = outer or Scope()
    blocks = scope.entering(node.stream(Run(scope, lends=_only_chooses(node))))
    try:
        for block in blocks:
            yield from block.rows()
    finally:
        close_iterator(blocks)
        if outer is None:
            scope.close()
            if scope.skipped:
                logging.getLogger("headrace").warning("Skipped %d failed elements.", scope.skipped)


def _only_chooses(node: Node) -> bool:
    return node.output.in_memory and not has_prepass(node)


def length(node: Node) -> int:
    count = node.length()
    if count == ENDLESS:
        raise TypeError("This data repeats without end, so it has no len(). End it with take(n).")
    return count


def element_at(node: RandomAccess, index: int) -> Any:
    positions = np.array([position_of(index, node.length())])
    [block] = node.read(positions, Run(current_scope(), lends=_only_chooses(node)))
    return block.rows()[0]


def outline(node: Node) -> str:
    name = printable(node.name)
    if len(node.inputs) == 1:
        return f"{outline(node.inputs[0])} -> {name}"
    return f"{name}({', '.join(map(outline, node.inputs))})" if node.inputs else name
