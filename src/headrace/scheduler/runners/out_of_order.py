"""The hints of a feed whose units may overtake each other: what is left of each of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from headrace.graph.reordering import ANY_ORDER
from headrace.graph.state.columns import Hints, row
from headrace.graph.state.remainder import Span, from_input, plain_spans
from headrace.protocol.messages import Parcel

if TYPE_CHECKING:
    from headrace.scheduler.runners.runner import Task


def hints_of(parcel: Parcel, task: Task, unread: Iterable[Task], unsupplied: int) -> Hints:
    """For a parcel that is about to be read. The task is then left with what follows it."""
    feed = task.feed
    count, hint, given, inner = _input_places(parcel, task)
    last = parcel.length - 1
    task.left = Span(row(count, last), task.left.stop, row(given, last), row(inner, last))
    task.before = row(hint, last)
    tasks = [each for each in unread if each.unit.outcome is None]
    spans: list[Hints] = []
    for span in (
        *((count, task.left.stop, given, inner) if t is task else tuple(t.left) for t in tasks),
        *plain_spans(from_input(feed.rest.spans, unsupplied)),
    ):
        untouched = type(span[0]) is type(span[2]) is int and not span[2]
        if spans and untouched and spans[-1][1] == span[0]:
            spans[-1] = spans[-1][0], span[1], *spans[-1][2:]
        else:
            spans.append(span)
    before = hint if tasks[0] is task else tasks[0].before
    return spans[0][0], before, tuple(spans), None if feed.segment.expands else ANY_ORDER


def _input_places(parcel: Parcel, task: Task) -> tuple[Hints, Hints, Hints, Hints]:
    """After each element: the input's count and hint, and the place within that input."""
    segment, hints = task.feed.segment, parcel.hints
    if segment.expands:
        return hints[0], hints[1], *hints[2][0][2:]
    count = task.left.start + 1 + np.arange(parcel.length)
    for _ in range(segment.layers):
        count, hints = hints
    return count, hints, 0, None
