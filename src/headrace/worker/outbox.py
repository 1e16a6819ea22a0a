"""Turns the blocks that a step has made into as few as are worth a message each."""

from collections import deque
from collections.abc import Iterator

from headrace.data.blocks import Block, Columns, Rows, join
from headrace.support._native import LARGE_ARRAY_BYTES

# Joining larger blocks of columns would cost a copy to save a message.
SMALL_BLOCK_BYTES = 700_000


def drain(outbox: deque[Block]) -> Iterator[Block]:
    """Empties the outbox, joining neighbours where that costs less than a message each would."""
    joinable: list[Block] = []
    for _ in range(len(outbox)):
        block = outbox.popleft()
        if isinstance(block, Columns) and block.nbytes() >= LARGE_ARRAY_BYTES * len(block):
            block = _as_rows(block)  # large arrays travel one by one in any case
        if isinstance(block, Rows) or (
            isinstance(block, Columns) and block.nbytes() < SMALL_BLOCK_BYTES
        ):
            joinable.append(block)
            continue
        if joinable:
            yield _joined(joinable)
        yield block
    if joinable:
        yield _joined(joinable)


def _as_rows(block: Columns) -> Rows:
    rows = Rows(block.rows(), block.keys)
    block.columns.clear()
    return rows


def _joined(blocks: list[Block]) -> Block:
    joined = join(blocks)
    blocks.clear()
    return joined
