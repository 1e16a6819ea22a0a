"""How a serial segment reads the segments before it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from headrace.data.blocks import Block, Failure
from headrace.executors.hosting import hosting
from headrace.graph.context.run import Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.node import Node
from headrace.graph.round_robin import OpenStream, round_robin
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.logs import StateLog
from headrace.graph.state.remainder import first_span
from headrace.protocol.messages import FATAL

if TYPE_CHECKING:
    from headrace.scheduler.planning.planner import Segment
    from headrace.scheduler.runners.runner import Feed, Task


class Exchange(Node):
    """The output of another segment."""

    def __init__(self, segment: Segment, run_length: int = 1) -> None:
        super().__init__(segment.name)
        self._segment = segment
        self._run_length = run_length

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        segment = self._segment
        with hosting.job.open(segment, run.epoch, cursor.count, cursor.state) as feed:
            if segment.cycle and segment.ordered:
                streams = _open_streams(feed, cursor)
                woven = round_robin(
                    streams, feed.rest, segment.cycle, self._run_length, run, cursor
                )
                yield from _within(run.block_bytes, woven)
            else:
                yield from _blocks(feed, cursor)


def _within(nbytes: int, blocks: Iterator[Block]) -> Iterator[Block]:
    """A woven block can hold a block of every stream, which would overfill the buffer."""
    try:
        for block in blocks:
            most = max(1, nbytes * len(block) // (block.nbytes() + 1))
            rest: Block | None = block
            while rest is not None:
                block, rest = rest.split(most)
                yield block
    finally:
        close_iterator(blocks)


def _open_streams(feed: Feed, cursor: Cursor) -> Iterator[OpenStream]:
    while (task := feed.next_stream()) is not None:
        inner = cursor.upstream(task.split.span.given, task.split.span.inner)
        yield OpenStream(task.split.span.start, task.before, _blocks(feed, inner, task), inner)


def _blocks(feed: Feed, cursor: Cursor, task: Task | None = None) -> Iterator[Block]:
    """Of the feed as a whole, or of the one inner stream that is `task`."""
    log = StateLog(cursor.count, cursor.state)
    while (packed := feed.next_block(task)) is not None:
        block = feed.job.codec.receive(packed)
        if packed.kind == FATAL and isinstance(block, Failure):
            raise block.error
        if cursor.tracked:
            states = packed.states if task is None else first_span(packed.states).inner
            log.add(packed.length, states)
            if cursor.tracker is None and states is None:
                cursor.state = None  # the usual case, which needs no log
            else:
                cursor.track(log.states)
        yield block
