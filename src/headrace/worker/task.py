"""One task on its worker: from the `Start` message to packed blocks with their states.

    program --(gather)--> outbox --(pack)--> packed blocks

One thread at a time gathers. Another may pack meanwhile, so that what a task has made gets out even
while the user's code blocks.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from headrace.data.blocks import Block, Columns
from headrace.graph.access import open_task, state_layers_of
from headrace.graph.context.room import Room
from headrace.graph.context.run import Run
from headrace.graph.context.scope import IDLE, Scope, close_iterator
from headrace.graph.context.waits import Waits
from headrace.graph.live import LiveIterator
from headrace.graph.node import Node
from headrace.graph.state.columns import Runs, pick
from headrace.graph.state.cursor import START, Cursor
from headrace.protocol.messages import (
    Pull,
    Start,
)
from headrace.protocol.packed_blocks import CannotTravel, Codec, PackedBlock, is_for_the_consumer
from headrace.support.errors import PipelineError
from headrace.worker.metering import maker_of
from headrace.worker.outbox import drain


class WorkerTask:
    """`programs` gives the nodes of the plan that the task belongs to."""

    def __init__(self, start: Start, programs: Callable[[], list[Node]], scope: Scope) -> None:
        self.start = start
        self._programs = programs
        self._scope, self._meter, scope.epoch = scope, scope.meter, start.epoch
        self._name = "the pipeline"
        self._blocks: Iterator[Block | LiveIterator] | None = None
        self._live: LiveIterator | None = None
        self._leftover: Block | None = None
        self._outbox: deque[Block] = deque()
        self._cutting = threading.RLock()
        self._made = self._sent = 0
        self._stage = IDLE
        self._cursor = START
        self.unsent_bytes = 0
        self.begun = self.over = False
        self.waits = Waits()
        self.stepping = threading.Lock()

    @property
    def is_open(self) -> bool:
        return self._blocks is not None

    @property
    def layers_used(self) -> int:
        return getattr(self._cursor, "inlet", START).layers_used

    def open(self, codec: Codec, before: Callable[[Start], None] | None) -> None:
        start, self.start = self.start, self.start._replace(split=None)
        split = codec.receive(start.split) if isinstance(start.split, PackedBlock) else start.split
        program = self._programs()[start.segment]
        if before is not None:
            before(start)
        self._name, self._stage = program.name, maker_of(program)
        self._cursor = _cursor_for(start, program)
        run = Run(self._scope, start.epoch, 1, start.block_bytes)
        self._blocks = open_task(program, split, run, self._cursor)

    def gather(self, pull: Pull, deadline: float, room: Room) -> bool:
        """Moves one step's elements to the outbox, and says whether they were the last."""
        assert self._blocks is not None
        most, most_bytes = pull.elements, pull.nbytes
        while True:
            if self._live is not None:
                count, nbytes = self._read_live(self._live, most, most_bytes, deadline)
            else:
                self._scope.wanted = most
                block, self._leftover = self._leftover or next(self._blocks, None), None
                if block is None:
                    break
                if isinstance(block, LiveIterator):
                    self._live = block
                    continue
                block, self._leftover = block.split(min(most, _fitting(block, most_bytes)))
                count, nbytes = len(block), block.nbytes()
                self._outbox.append(block)
                del block
            most, most_bytes = most - count, most_bytes - nbytes
            self._made += count
            if self.start.concurrent:  # Its steps run side by side, so they share their room.
                self.unsent_bytes += nbytes
                room.hold(nbytes)
                most_bytes = most_bytes if room.is_left else 0
            if self._made == self.start.length:
                break
            if not most or most_bytes <= 0 or self.over or time.perf_counter() > deadline:
                return False
        close_iterator(self._blocks)
        return True

    def _read_live(
        self, live: LiveIterator, most: int, most_bytes: int, deadline: float
    ) -> tuple[int, int]:
        outer, count = self._meter.enter(self._stage), 0
        try:
            count, nbytes = live.pull(most, most_bytes, deadline - time.perf_counter())
        finally:
            self._meter.leave(outer, count)
        if live.ended:
            with self._cutting:
                self.has_output()
                self._live = None
        return count, nbytes

    def has_output(self) -> bool:
        """It first moves to the outbox what the user's iterator has given so far."""
        with self._cutting:
            if self._live is not None and (block := self._live.cut()) is not None:
                self._outbox.append(block)
        return bool(self._outbox)

    def pack(self, codec: Codec, packed: list[PackedBlock]) -> None:
        """Empties the outbox into `packed`. If it raises, that has all the elements before."""
        outer = self._meter.enter(self._stage)  # Handing on is part of a stage's work.
        try:
            self.has_output()
            for block in drain(self._outbox):
                self._pack(codec, block, packed)
        finally:
            self._meter.enter(outer)

    def _pack(self, codec: Codec, block: Block, packed: list[PackedBlock]) -> None:
        try:
            final = self.start.final and is_for_the_consumer(block, self.start.epoch)
            one = codec.pack(block, final=final)
        except CannotTravel as refusal:
            if refusal.index:
                self._pack(codec, block.select(slice(refusal.index)), packed)
            raise PipelineError(
                f"Stage {self._name} gave an element that cannot be pickled, so it cannot leave "
                f"its process: {refusal.reason}. Give plain data such as arrays, numbers, text and "
                'containers of them, or use prefetch(mode="thread").'
            ) from None
        states = self._cursor.states_after(self._cursor.count + self._sent, one.length)
        self._sent += one.length
        packed.append(PackedBlock(one.length, one.nbytes, one.kind, one.contents, states))

    def close(self, codec: Codec) -> None:
        """Runs the `finally` blocks of its generators, and frees all that it holds."""
        try:
            if isinstance(self.start.split, PackedBlock):
                codec.receive(self.start.split)
            close_iterator(self._blocks)
        finally:
            self._blocks = self._leftover = self._live = None
            self._outbox.clear()


def _fitting(block: Block, room: int) -> int:
    """Views take up memory only once they are packed, so those beyond `room` can wait."""
    if isinstance(block, Columns) and block.borrowed:
        return room * len(block) // block.nbytes() + 1
    return len(block)


def _cursor_for(start: Start, program: Node) -> Cursor:
    """With no stateful stage, a task's states are those of the stream that it was cut from."""
    if start.split is None:
        return Cursor(start.first, start.resume, tracked=True)
    inlet = Cursor(start.first, start.states, tracked=True)
    if isinstance(start.states, tuple | Runs | np.ndarray):
        inlet.track(lambda counts: pick(start.states, counts - start.first))
    if not state_layers_of(program):
        return inlet
    cursor = Cursor(0, start.resume, tracked=True)
    cursor.inlet = inlet
    return cursor
