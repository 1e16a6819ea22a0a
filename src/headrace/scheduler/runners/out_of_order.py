"""The states of a feed whose splits may overtake each other: what is left of each of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from headrace.graph.state.columns import row
from headrace.graph.state.records import States
from headrace.graph.state.remainder import ANY_ORDER, InputSpan
from headrace.protocol.messages import PackedBlock

if TYPE_CHECKING:
    from headrace.scheduler.runners.runner import Task


def states_of(packed: PackedBlock, task: Task, unread: Iterable[Task], unsupplied: int) -> States:
    """For a packed block that is about to be read. The task is then left with what follows it."""
    feed = task.feed
    count, state, given, inner = _input_places(packed, task)
    last = packed.length - 1
    task.left = InputSpan(*cast(Any, row((count, task.left.stop, given, inner), last)))
    task.before = row(state, last)
    tasks = [each for each in unread if each.split.outcome is None]
    spans: list[Any] = []
    for span in (
        *((count, task.left.stop, given, inner) if t is task else tuple(t.left) for t in tasks),
        *map(tuple, feed.rest.spans_from(unsupplied)),
    ):
        untouched = type(span[0]) is type(span[2]) is int and not span[2]
        if spans and untouched and spans[-1][1] == span[0]:
            spans[-1] = spans[-1][0], span[1], *spans[-1][2:]
        else:
            spans.append(span)
    before = state if tasks[0] is task else tasks[0].before
    return spans[0][0], before, tuple(spans), None if feed.segment.expands else ANY_ORDER


def _input_places(packed: PackedBlock, task: Task) -> Any:
    """After each element: the input's count and state, and the place within that input."""
    states: Any
    segment, states = task.feed.segment, packed.states
    if segment.expands:
        return states[0], states[1], *states[2][0][2:]
    count = task.left.start + 1 + np.arange(packed.length)
    for _ in range(segment.layers):
        count, states = states
    return count, states, 0, None
