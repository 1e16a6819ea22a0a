"""A user's iterator, read into blocks."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from typing import Any

from headrace.core import _native, trees
from headrace.core.blocks import Block, Rows
from headrace.core.keys import counted_keys, extend
from headrace.core.run import Run
from headrace.core.scope import close_iterator


class Live:
    """An iterator may block at any call, and must not hold back what it gave before.

    So a stage reads no more at once than the next one needs. A worker can do better when it is the
    reader itself, since its watchdog can `cut` a block while the iterator blocks.
    """

    def __init__(self, iterator: Iterator[Any], outer_key: int | None = None) -> None:
        self.iterator = iterator
        self._outer_key = outer_key
        self._items: list[Any] = []
        self._cutting = threading.Lock()
        self.made = 0
        self.ended = False
        self.error: Exception | None = None

    def pull(self, most: int, most_bytes: int, seconds: float = math.inf) -> tuple[int, int]:
        """Reads on, and gives the count and the bytes of what it has read."""
        count, nbytes, self.ended, self.error = _native.pull(
            self.iterator, self._items, most, most_bytes, seconds, trees.copy_other
        )
        return count, nbytes

    def cut(self) -> Block | None:
        """What has been read since the last cut, keyed by position."""
        with self._cutting:
            items = self._items[:]
            if not items:
                return None
            del self._items[: len(items)]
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
