"""The feeder thread: turns a splitter, or the blocks of the segment before, into units of work."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from headrace.data.blocks import Block
from headrace.graph.node import Splitter
from headrace.graph.state.columns import Hint, Hints
from headrace.graph.state.cursor import Log
from headrace.graph.state.remainder import Remainder, Span
from headrace.protocol.messages import DATA, FATAL, Parcel, fatal_parcel
from headrace.scheduler.flow.task_sizer import LARGEST_UNIT
from headrace.worker.loop import Interrupted

if TYPE_CHECKING:
    from headrace.scheduler.runners.runner import Feed


class Unit(NamedTuple):
    contents: Any
    length: int
    span: Span = Span(0)
    """Where it lies in the segment's input."""

    hints: Hints = None
    """The input's, for each count from the unit's start to its end."""

    resume: Hint = None
    """The segment's own hint, if some of the unit's output has been given before."""

    outcome: Parcel | None = None
    """An error that ends the input. It keeps its place in the order, and needs no worker."""

    worker: int | None = None
    """The index of the only one that may run it."""


def supply_units(feed: Feed) -> None:
    job = feed.job
    with contextlib.ExitStack() as stack, contextlib.suppress(Interrupted):
        try:
            source: _FromFeed | _FromSplitter
            if feed.segment.upstream is not None:
                upstream = job.open(feed.segment.upstream, feed.epoch, *feed.rest[:2])
                source = _FromFeed(stack.enter_context(upstream), feed.rest)
            elif feed.segment.splitter is not None:
                source = _FromSplitter(copy.deepcopy(feed.segment.splitter), feed.rest)
            for unit, credit in _units(feed, source):
                with job.lock:
                    feed.add(unit, credit)
                    job.schedule()
        except Exception as error:
            feed.add(Unit(None, 1, outcome=fatal_parcel(job.codec, error)), 0)
        with job.lock:
            feed.end_supply()
            job.schedule()


def _units(feed: Feed, source: _FromFeed | _FromSplitter) -> Iterator[tuple[Unit, int]]:
    caution = feed.job.cautions.get((feed.segment.number, None))
    for span in feed.rest.spans:
        count = span.start
        while count < span.end:
            size, credit = feed.wait_for_room()
            size = min(size if caution is None else caution.limit(count, size), span.end - count)
            unit = source.take(count, size)
            if unit is None:
                return
            part = Span(count, count + unit.length, *(span[2:] if count == span.start else ()))
            resume = (count, None, (tuple(part),), None) if part.given else feed.resume
            yield unit._replace(span=part, resume=resume), credit
            count += unit.length


class _FromSplitter:
    def __init__(self, splitter: Splitter, rest: Remainder) -> None:
        self._splitter = splitter
        self._count = rest.count
        splitter.seek(rest.count, rest.hint)

    def take(self, count: int, size: int) -> Unit | None:
        if count > self._count:
            self._splitter.seek(count, None)
        cut = self._splitter.take(size)
        if cut is None:
            return None
        self._count = count + cut.length
        return Unit(cut.unit, cut.length, hints=cut.hint)


class _FromFeed:
    def __init__(self, upstream: Feed, rest: Remainder) -> None:
        self._upstream = upstream
        self._codec = upstream.job.codec
        self._count = rest.count
        self._log = Log(rest.count, rest.hint)
        self._held: Block | None = None

    def take(self, count: int, size: int) -> Unit | None:
        while self._count < count:
            passed = self._next(min(LARGEST_UNIT, count - self._count))
            if passed is None or passed.outcome is not None:
                return passed
            self._codec.receive(passed.contents)
        return self._next(size)

    def _next(self, size: int) -> Unit | None:
        if self._held is None:
            parcel = self._upstream.next_parcel()
            if parcel is None or parcel.kind == FATAL:
                return parcel and Unit(None, 1, outcome=parcel)
            self._log.add(parcel.length, parcel.hints)
            if parcel.kind != DATA:
                return self._unit(parcel._replace(hints=None))
            self._held = self._codec.receive(parcel)
        block, self._held = self._held.split(size)
        return self._unit(self._codec.pack(block, final=False))

    def _unit(self, parcel: Parcel) -> Unit:
        first, self._count = self._count, self._count + parcel.length
        return Unit(parcel, parcel.length, hints=self._log.hints(np.arange(first, self._count + 1)))
