"""A user's iterator, read into blocks."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from headrace import _native
from headrace.data import trees
from headrace.data.blocks import Block, Rows
from headrace.data.digests import running_digests
from headrace.data.keys import counted_keys, extend
from headrace.graph.context.run import BLOCK_BYTES, Run
from headrace.graph.context.scope import Scope, close_iterator
from headrace.graph.state import own_state
from headrace.graph.state.cursor import START, Cursor, Log
from headrace.support.errors import Diverged, StateError

REPLAY_STEP_SECONDS = 0.05


class Live:
    """An iterator may block at any call, and must not hold back what it gave before.

    So a stage reads no more at once than the next one needs. A worker can do better when it is the
    reader itself, since its watchdog can `cut` a block while the iterator blocks.
    """

    def __init__(self, iterator: Iterator[Any], outer_key: int | None = None) -> None:
        self.iterator = self._source = iterator
        self._log: Log | None = None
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
        """Goes to the cursor's place, and keeps its states from there on.

        The state is the iterator's own state if it has one, and else a digest of its elements.
        """
        if cursor is START:
            return
        state, stateful = cursor.state, own_state.has_own_state(self.iterator)
        if stateful and isinstance(state, tuple):
            own_state.restore(self.iterator, state[1])
            # In a state of version 1, the count stands alone.
            self.made, state = state[0] if isinstance(state[0], tuple) else (state[0], None)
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
        if cursor.kept and stateful:
            snapshots = self._source = own_state.Snapshots(self.iterator, self.made, inputs)
            if before is not None:
                snapshots.since(before, self._digest)
            cursor.follow(snapshots.states)
        elif cursor.kept:
            log = self._log = Log(self.made, self._digest if self.made else None)
            # The error that ends an inner iterator counts as one more element.
            cursor.follow(lambda counts: log.states(np.minimum(counts, log.last)))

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
        return Rows(items, keys if self._outer_key is None else extend(self._outer_key, keys))


def read_lives(stream: Iterator[Block | Live], run: Run) -> Iterator[Block]:
    """`stream`, with each `Live` in it replaced by its blocks."""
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
