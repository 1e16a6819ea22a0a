"""The source of a runner's tasks: a splitter, or the blocks of the segment before.

Cutting a split may read a file, unpack a block or wait for the segment before. So each source has a
thread of its own, which holds no lock meanwhile. It gives one `Supplied` for each `CutSplit`.
"""

import contextlib
import copy
import queue
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from headrace.data.blocks import Block
from headrace.graph.access import Split
from headrace.graph.state.logs import StateLog
from headrace.graph.state.records import StreamPosition
from headrace.protocol.packed_blocks import DATA, FATAL, Codec, PackedBlock, pack_fatal
from headrace.scheduler.events import CutSplit, Event, StartSource, Supplied
from headrace.scheduler.flow.task_sizer import LARGEST_SPLIT
from headrace.scheduler.planning.exchange import OpenReader, SegmentReader
from headrace.worker.loop import Interrupted


class TaskSource:
    def __init__(
        self,
        start: StartSource,
        codec: Codec,
        open_reader: OpenReader,
        handle: Callable[[Event], None],
    ) -> None:
        self.requests: queue.SimpleQueue[CutSplit | None] = queue.SimpleQueue()
        """None stops it."""

        self._start, self._codec = start, codec
        self._open_reader, self._handle = open_reader, handle
        threading.Thread(target=self._serve, name="headrace-source", daemon=True).start()

    def _serve(self) -> None:
        start = self._start
        upstream = start.segment.upstream
        source: _FromSegment | _FromSplitter | None = None
        with contextlib.ExitStack() as stack, contextlib.suppress(Interrupted):
            if upstream is not None:
                reader = self._open_reader(upstream, start.epoch, start.position)
                source = _FromSegment(
                    stack.enter_context(contextlib.closing(reader)), start.position
                )
            for request in iter(self.requests.get, None):
                try:
                    source = source or _FromSplitter(start.segment.splitter, start.position)
                    supplied = Supplied(start.runner, source.take(request.start, request.size))
                except Exception as error:
                    supplied = Supplied(start.runner, pack_fatal(self._codec, error))
                self._handle(supplied)
                del supplied  # An idle source must not keep its block's memory.


class _FromSplitter:
    def __init__(self, splitter: Any, position: StreamPosition) -> None:
        self._splitter = copy.deepcopy(splitter)
        self._splitter.seek(*position)
        self._count = position.count

    def take(self, start: int, size: int) -> Split | None:
        if start > self._count:
            self._splitter.seek(start, None)
        split: Split | None = self._splitter.take(size)
        self._count = start + (split.length if split else 0)
        return split


class _FromSegment:
    def __init__(self, reader: SegmentReader, position: StreamPosition) -> None:
        self._reader, self._codec = reader, reader.codec
        self._count = position.count
        self._log = StateLog(*position)
        self._held: Block | None = None

    def take(self, start: int, size: int) -> Split | PackedBlock | None:
        while self._count < start:
            passed = self._next(min(LARGEST_SPLIT, start - self._count))
            if not isinstance(passed, Split):
                return passed
            self._codec.receive(passed.contents)
        return self._next(size)

    def _next(self, size: int) -> Split | PackedBlock | None:
        if self._held is None:
            packed = self._reader.next_block()
            if packed is None or packed.kind == FATAL:
                return packed
            self._log.add(packed.length, packed.states)
            if packed.kind != DATA:
                return self._split_of(packed._replace(states=None))
            self._held = self._codec.receive(packed)
        block, self._held = self._held.split(size)
        return self._split_of(self._codec.pack(block, final=False))

    def _split_of(self, packed: PackedBlock) -> Split:
        first, self._count = self._count, self._count + packed.length
        return Split(packed, packed.length, self._log.states(np.arange(first, self._count + 1)))
