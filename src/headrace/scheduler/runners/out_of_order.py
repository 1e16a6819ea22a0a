"""The states of a segment whose tasks may overtake each other.

Each is a `Remainder`: a span for what the reader has not got of each task, and then the spans that
have no task yet. Neighbouring spans that nobody has touched are joined, so it stays short.
"""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from headrace.graph.state.columns import row
from headrace.graph.state.records import State, States, as_record, input_of
from headrace.graph.state.remainder import ANY_ORDER, InputSpan, Remainder, first_span, remainders
from headrace.protocol.packed_blocks import PackedBlock
from headrace.scheduler.planning.segments import Segment
from headrace.scheduler.tasks import Task


class OutOfOrder:
    def __init__(self, segment: Segment, rest: Remainder) -> None:
        self._segment = segment
        self._rest = rest
        self._without_task = rest.input_count
        self._left: WeakKeyDictionary[Task, tuple[InputSpan, State]] = WeakKeyDictionary()
        """What the reader has not got of each task, and the input's state where that starts."""

    def add(self, task: Task) -> None:
        self._left[task] = task.span, row(task.input_states, 0)
        self._without_task = task.span.end

    def states_of(self, packed: PackedBlock, task: Task, unread: Iterable[Task]) -> States:
        """For a block that is about to be read. The task is then left with what follows it."""
        own, input_states = self._left_after_each(packed, self._left[task][0])
        last = packed.length - 1
        self._left[task] = as_record(InputSpan, row(own, last)), row(input_states, last)
        # A task that holds the input's error has no span.
        others = ((each, self._left.get(each)) for each in unread)
        left = [(own, input_states) if each is task else rest for each, rest in others if rest]
        spans = _joined([*(span for span, _ in left), *self._rest.spans_from(self._without_task)])
        cycle = None if self._segment.may_block else ANY_ORDER
        return remainders(spans[0].start, left[0][1], spans, cycle)

    def _left_after_each(self, packed: PackedBlock, before: InputSpan) -> tuple[InputSpan, States]:
        """The task's span and the input's state after each of the block's elements, by column."""
        if self._segment.may_block:
            span = first_span(packed.states)._replace(stop=before.stop)
            return span, input_of(packed.states).state
        counts: Any = before.start + 1 + np.arange(packed.length)
        states = packed.states
        for _ in range(self._segment.layers):
            counts, states = input_of(states)
        return InputSpan(counts, before.stop), states


def _joined(spans: list[InputSpan]) -> list[InputSpan]:
    joined: list[InputSpan] = []
    for span in spans:
        untouched = type(span.start) is type(span.given) is int and not span.given
        if joined and untouched and joined[-1].stop == span.start:
            joined[-1] = joined[-1]._replace(stop=span.stop)
        else:
            joined.append(span)
    return joined
