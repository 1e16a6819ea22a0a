"""The feeder thread: turns a splitter, or the blocks of the segment before, into splits of work."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from headrace.data.blocks import Block
from headrace.graph.access import Splitter
from headrace.graph.state.logs import StateLog
from headrace.graph.state.records import State, States
from headrace.graph.state.remainder import InputSpan, Remainder
from headrace.protocol.messages import DATA, FATAL, PackedBlock, pack_fatal
from headrace.scheduler.flow.task_sizer import LARGEST_SPLIT
from headrace.worker.loop import Interrupted

if TYPE_CHECKING:
    from headrace.scheduler.runners.runner import Feed


class Unit(NamedTuple):
    contents: Any
    length: int
    span: InputSpan = InputSpan(0)
    """Where it lies in the segment's input."""

    states: States = None
    """The input's, for each count from the split's start to its end."""

    resume: State = None
    """The segment's own state, if some of the split's output has been given before."""

    outcome: PackedBlock | None = None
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
            for split, credit in _units(feed, source):
                with job.lock:
                    feed.add(split, credit)
                    job.schedule()
        except Exception as error:
            feed.add(Unit(None, 1, outcome=pack_fatal(job.codec, error)), 0)
        with job.lock:
            feed.end_supply()
            job.schedule()


def _units(feed: Feed, source: _FromFeed | _FromSplitter) -> Iterator[tuple[Unit, int]]:
    bisect_range = feed.job.bisect_ranges.get((feed.segment.number, None))
    for span in feed.rest.spans:
        count = span.start
        while count < span.end:
            size, credit = feed.wait_for_room()
            size = min(
                size if bisect_range is None else bisect_range.limit(count, size), span.end - count
            )
            split = source.take(count, size)
            if split is None:
                return
            part = InputSpan(
                count, count + split.length, *(span[2:] if count == span.start else ())
            )
            resume = (count, None, (tuple(part),), None) if part.given else feed.resume
            yield split._replace(span=part, resume=resume), credit
            count += split.length


class _FromSplitter:
    def __init__(self, splitter: Splitter, rest: Remainder) -> None:
        self._splitter = splitter
        self._count = rest.input_count
        splitter.seek(rest.input_count, rest.input_state)

    def take(self, count: int, size: int) -> Unit | None:
        if count > self._count:
            self._splitter.seek(count, None)
        cut = self._splitter.take(size)
        if cut is None:
            return None
        self._count = count + cut.length
        return Unit(cut.contents, cut.length, states=cut.state)


class _FromFeed:
    def __init__(self, upstream: Feed, rest: Remainder) -> None:
        self._upstream = upstream
        self._codec = upstream.job.codec
        self._count = rest.input_count
        self._log = StateLog(rest.input_count, rest.input_state)
        self._held: Block | None = None

    def take(self, count: int, size: int) -> Unit | None:
        while self._count < count:
            passed = self._next(min(LARGEST_SPLIT, count - self._count))
            if passed is None or passed.outcome is not None:
                return passed
            self._codec.receive(passed.contents)
        return self._next(size)

    def _next(self, size: int) -> Unit | None:
        if self._held is None:
            packed = self._upstream.next_block()
            if packed is None or packed.kind == FATAL:
                return packed and Unit(None, 1, outcome=packed)
            self._log.add(packed.length, packed.states)
            if packed.kind != DATA:
                return self._split(packed._replace(states=None))
            self._held = self._codec.receive(packed)
        block, self._held = self._held.split(size)
        return self._split(self._codec.pack(block, final=False))

    def _split(self, packed: PackedBlock) -> Unit:
        first, self._count = self._count, self._count + packed.length
        return Unit(
            packed, packed.length, states=self._log.states(np.arange(first, self._count + 1))
        )
