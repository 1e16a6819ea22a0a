"""A user's iterator, read into blocks.

An iterator may block at any call, even until the consumer has seen what it gave before. So a stage
reads no more of it at once than the next stage needs. A worker can do better when it is the reader
itself: it reads on for a whole step, and its watchdog cuts a block if the iterator blocks.

The state of an iterator is its own `state_dict` if it has one. Otherwise it is a digest of its
elements so far, and a resume replays the iterator and checks that the digest is the same.
"""

import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from headrace.data import trees
from headrace.data.blocks import Block, Rows
from headrace.data.digests import running_digests
from headrace.data.keys import Keys, counted_keys, extend
from headrace.graph.context.run import BLOCK_BYTES, Run
from headrace.graph.context.scope import Scope, close_iterator
from headrace.graph.state import own_state
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.logs import StateLog
from headrace.graph.state.records import as_record
from headrace.support import _native
from headrace.support.errors import Diverged, StateError

REPLAY_STEP_SECONDS = 0.05


class LiveIterator:
    """One thread may `cut` while another is in `pull`."""

    def __init__(
        self,
        iterator: Iterator[Any],
        outer_key: int | None = None,
        within: Callable[[int, Keys], Keys] = extend,
    ) -> None:
        self._within = within
        self.iterator = self._source = iterator
        self._log: StateLog | None = None
        self._digest = 0
        self._outer_key = outer_key
        self._items: list[Any] = []
        self._cutting = threading.Lock()
        self.made = 0
        self.ended = False
        self.error: Exception | None = None

    def resume(
        self, cursor: Cursor, stage: str, scope: Scope, inputs: Callable[[], int] = int
    ) -> None:
        """Goes to the cursor's position, and tracks the states from there on.

        `inputs` tells how many elements the iterator has read, if it is that of a `transform`.
        """
        if cursor is START:
            return
        state, stateful = cursor.state, own_state.has_own_state(self.iterator)
        if stateful and isinstance(state, tuple):
            saved = as_record(own_state.IteratorState, state)
            own_state.restore(self.iterator, saved.own)
            self.made, state = saved.count_and_digest()
            if hasattr(self.iterator, "resumed_after"):  # One with a seed counts its steps.
                self.iterator.resumed_after(self.made)
        before = (
            (self.made, own_state.saved(self.iterator), inputs())
            if stateful and self.made < cursor.count
            else None
        )
        if self.made < cursor.count:
            self._replay(cursor.count, scope)
            if self.made < cursor.count and self._outer_key is None and self.error is None:
                raise StateError(
                    f"Expected {stage} to give the {cursor.count:,} elements again that were taken "
                    f"before, but it ended after {self.made:,}. Give it the data that it had then."
                )
            if type(state) is int and state != self._digest:
                raise Diverged(stage) from self.error
        if cursor.tracked and stateful:
            snapshots = self._source = own_state.Snapshots(self.iterator, self.made, inputs)
            if before is not None:
                snapshots.since(before, self._digest)
            cursor.track(snapshots.states)
        elif cursor.tracked:
            log = self._log = StateLog(self.made, self._digest if self.made else None)
            # The error that ends an inner iterator counts as one more element.
            cursor.track(lambda counts: log.states(np.minimum(counts, log.last)))

    def _replay(self, count: int, scope: Scope) -> None:
        scope.replay.expect(count - self.made)
        while self.made < count and not self.ended:
            pulled, _ = self.pull(count - self.made, BLOCK_BYTES, REPLAY_STEP_SECONDS)
            if pulled:
                self._digest = running_digests(self._items, self._digest).item(-1)
            self._items.clear()
            self.made += pulled
            scope.replay.advance(count - self.made + pulled if self.ended else pulled)

    def pull(self, most: int, most_bytes: int, seconds: float = math.inf) -> tuple[int, int]:
        """Reads on, and gives the count and the bytes of what it has read."""
        if self.ended:
            return 0, 0
        count, nbytes, self.ended, self.error = _native.pull(
            self._source, self._items, most, most_bytes, seconds, trees.copy_other
        )
        return count, nbytes

    def cut(self) -> Block | None:
        """What has been read since the last cut, keyed by position."""
        with self._cutting:
            items = self._items[:]
            if not items:
                return None
            del self._items[: len(items)]
            if self._log is not None:
                digests = running_digests(items, self._digest)
                self._log.add(len(items), digests)
                self._digest = digests.item(-1)
            keys = counted_keys(self.made, len(items))
            self.made += len(items)
        return Rows(items, keys if self._outer_key is None else self._within(self._outer_key, keys))


def read_live(stream: Iterator[Block | LiveIterator], run: Run) -> Iterator[Block]:
    """`stream`, with each `LiveIterator` in it replaced by its blocks."""
    try:
        for part in stream:
            if isinstance(part, Block):
                yield part
                continue
            while not part.ended:
                part.pull(run.want - part.made % run.want, run.block_bytes)
                if (block := part.cut()) is not None:
                    yield block
    finally:
        close_iterator(stream)
