"""A user's iterator, read into blocks."""

from __future__ import annotations

import math
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from headrace.core import trees
from headrace.core.blocks import Block, Rows
from headrace.core.cursor import START, Cursor
from headrace.core.errors import Breakdown, DataError, StateError
from headrace.core.hints import Witness
from headrace.core.keys import counted_keys, extend
from headrace.core.late import _native, np
from headrace.core.run import BLOCK_BYTES, Run
from headrace.core.scope import Scope, close_iterator

REPLAY_STEP_SECONDS = 0.05
WITNESSED_BYTES = 1 << 16
WITNESSED_ITEMS = 64


class Diverged(Breakdown):
    """The generator of stage `args[0]` gave another first element when it was replayed."""


class Live:
    """An iterator may block at any call, and must not hold back what it gave before.

    So a stage reads no more at once than the next one needs. A worker can do better when it is the
    reader itself, since its watchdog can `cut` a block while the iterator blocks.
    """

    def __init__(self, iterator: Iterator[Any], outer_key: int | None = None) -> None:
        self.iterator = self._source = iterator
        self._cursor = START
        self._outer_key = outer_key
        self._items: list[Any] = []
        self._cutting = threading.Lock()
        self.made = 0
        self.ended = False
        self.error: Exception | None = None

    def resume(
        self, cursor: Cursor, stage: str, scope: Scope, inputs: Callable[[], int] = int
    ) -> None:
        """Goes to the cursor's place, and keeps its hints from there on."""
        if cursor is START:
            return
        from headrace.core import own_state

        hint, cursor.hint = cursor.hint, None
        stateful = own_state.has_own_state(self.iterator)
        if stateful and isinstance(hint, tuple):
            own_state.restore(self.iterator, hint[1])
            self.made = hint[0]
        if self.made < cursor.count:
            witness = self._replay(cursor.count, scope)
            if isinstance(hint, Witness) and hint != witness:
                raise Diverged(stage)
            if self.made < cursor.count and self._outer_key is None and self.error is None:
                raise StateError(
                    f"Expected {stage} to give the {cursor.count:,} elements again that were taken "
                    f"before, but it ended after {self.made:,}. Give it the data that it had then."
                )
            cursor.hint = witness
        if cursor.kept and stateful:
            snapshots = self._source = own_state.Snapshots(self.iterator, self.made, inputs)
            cursor.follow(snapshots.hints)
        elif cursor.kept:
            self._cursor = cursor

    def _replay(self, count: int, scope: Scope) -> Witness | None:
        witness = None
        scope.replay.expect(count - self.made)
        while self.made < count and not self.ended:
            pulled, _ = self.pull(count - self.made, BLOCK_BYTES, REPLAY_STEP_SECONDS)
            if pulled and not self.made:
                witness = _witness(self._items[0])
            self._items.clear()
            self.made += pulled
            scope.replay.advance(count - self.made + pulled if self.ended else pulled)
        return witness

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
            if not (self.made or self.ended or self._cursor is START):
                self._cursor.hint = _witness(items[0])
            keys = counted_keys(self.made, len(items))
            self.made += len(items)
        return Rows(items, keys if self._outer_key is None else extend(self._outer_key, keys))


def _witness(element: Any) -> Witness:
    """Goes by plain data alone, since nothing may be asked of a user's own objects."""
    try:
        leaves = trees.flatten(element)[0]
    except DataError:
        leaves = []
    digest = 0
    for leaf in leaves:
        for item in leaf[:WITNESSED_ITEMS] if type(leaf) is list else [leaf]:
            if isinstance(item, np.ndarray | np.generic) and item.dtype.char in "?bBhHiIlLqQefd":
                data = np.asarray(item).flat[: WITNESSED_BYTES // 8].tobytes()
            elif type(item) in (str, bytes):
                data = ascii(item[:WITNESSED_BYTES]).encode()
            elif type(item) in (bool, int, float):
                data = (item.hex() if type(item) is float else hex(item)).encode()
            else:
                continue
            digest = zlib.crc32(data, digest)
    return Witness(digest)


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
