"""Turns the scheduler's events and answers into reads that wait, for a thread that needs those."""

import queue
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from headrace.protocol.packed_blocks import Codec, PackedBlock
from headrace.scheduler.events import Answer, Closed, Event, WantsBlock, WantsStream
from headrace.scheduler.planning.exchange import InnerStream
from headrace.worker.loop import Interrupted


class WaitingReader:
    """A `SegmentReader`. It is also the key of its runner, so each `Answer` finds its way here.

    `handle` brings the scheduler an event. `waiting` is entered around each read that must wait.
    """

    def __init__(
        self,
        codec: Codec,
        handle: Callable[[Event], None],
        waiting: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.codec = codec
        self.answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()
        self._handle = handle
        self._waiting = waiting

    def next_block(self, handle: Any = None) -> PackedBlock | None:
        packed: PackedBlock | None = self._ask(WantsBlock(self, handle))
        return packed

    def next_stream(self) -> InnerStream | None:
        stream: InnerStream | None = self._ask(WantsStream(self))
        return stream

    def close(self) -> None:
        self._handle(Closed(self))

    def _ask(self, wish: WantsBlock | WantsStream) -> Any:
        self._handle(wish)
        if self.answers.empty():
            with self._waiting():
                answer = self.answers.get()
        else:
            answer = self.answers.get()
        if answer.is_closed:
            raise Interrupted
        return answer.value
