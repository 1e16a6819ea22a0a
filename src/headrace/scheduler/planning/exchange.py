"""How the stages of a serial segment read the segments before it.

The planner puts an `Exchange` node in place of each such input. When a job starts the segment, it
is `connected` to that job, and its `stream` then blocks until the workers have made the next block.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from headrace.data.blocks import Block, Failure
from headrace.graph.context.run import Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.node import Node
from headrace.graph.round_robin import OpenStream, round_robin
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.logs import StateLog
from headrace.graph.state.records import State, StreamPosition
from headrace.graph.state.remainder import InputSpan, Remainder, first_span
from headrace.protocol.packed_blocks import FATAL, Codec, PackedBlock
from headrace.scheduler.planning.segments import Segment, SegmentKind


class InnerStream(NamedTuple):
    """One of the streams of an interleave."""

    handle: Any
    """By this, its reader asks for its blocks."""

    span: InputSpan
    input_state: State


class SegmentReader(Protocol):
    """The reading end of one pass over a segment. Its reads wait, and give None at the end."""

    codec: Codec

    def next_block(self, handle: Any = None) -> PackedBlock | None: ...
    def next_stream(self) -> InnerStream | None: ...
    def close(self) -> None: ...


OpenReader = Callable[[Segment, int, StreamPosition], SegmentReader]
"""Starts a pass over a segment, at an epoch and a position."""


class Exchange(Node):
    """The output of another segment."""

    open_reader: OpenReader

    def __init__(self, segment: Segment, run_length: int = 1) -> None:
        super().__init__(segment.name)
        self._segment = segment
        self._run_length = run_length

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        segment = self._segment
        with contextlib.closing(self.open_reader(segment, run.epoch, cursor.position)) as reader:
            if segment.kind is SegmentKind.INTERLEAVE and segment.ordered:
                streams, rest = _open_streams(reader, cursor), Remainder.at(cursor.position)
                blocks = round_robin(streams, rest, segment.cycle, self._run_length, run, cursor)
                yield from _within(run.block_bytes, blocks)
            else:
                yield from _blocks(reader, cursor)


def connected(node: Node, open_reader: OpenReader) -> Node:
    """A copy of a serial segment's stages, whose exchanges read through `open_reader`."""
    if not isinstance(node, Exchange):
        return node.with_inputs(*(connected(each, open_reader) for each in node.inputs))
    exchange = copy.copy(node)
    exchange.open_reader = open_reader
    return exchange


def _within(nbytes: int, blocks: Iterator[Block]) -> Iterator[Block]:
    """An interleave's block can hold a block of every stream, which would overfill the buffer."""
    try:
        for block in blocks:
            most = max(1, nbytes * len(block) // (block.nbytes() + 1))
            rest: Block | None = block
            while rest is not None:
                block, rest = rest.split(most)
                yield block
    finally:
        close_iterator(blocks)


def _open_streams(reader: SegmentReader, cursor: Cursor) -> Iterator[OpenStream]:
    while (stream := reader.next_stream()) is not None:
        inner = cursor.upstream(stream.span.given, stream.span.inner)
        blocks = _blocks(reader, inner, stream.handle)
        yield OpenStream(stream.span.start, stream.input_state, blocks, inner)


def _blocks(reader: SegmentReader, cursor: Cursor, handle: Any = None) -> Iterator[Block]:
    """The blocks of the segment as a whole, or of the inner stream with this handle."""
    log = StateLog(cursor.count, cursor.state)
    while (packed := reader.next_block(handle)) is not None:
        block = reader.codec.receive(packed)
        if packed.kind == FATAL and isinstance(block, Failure):
            raise block.error
        if cursor.tracked:
            states = packed.states if handle is None else first_span(packed.states).inner
            log.add(packed.length, states)
            if cursor.tracker is None and states is None:
                cursor.track_nothing()  # This is the usual case, which needs no log.
            else:
                cursor.track(log.states)
        yield block
