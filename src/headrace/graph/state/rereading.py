"""For stages that resume by reading some of their input again, and must find it as it was."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from headrace.data.blocks import Block, Failure
from headrace.graph.context.scope import Scope, close_iterator
from headrace.support.errors import DataError, Diverged

_DIGEST_MASK = 2**40 - 1


class FailedBefore(DataError):
    """Stands for the error of an element that failed before a resume, and may work now."""


class Removed(DataError):
    """Stands for an element of an input that has been removed from its mix since."""


def failing_again(
    blocks: Iterator[Block], count: int, failed: Sequence[tuple[int, ...]]
) -> Iterator[Block]:
    """With a failure for each position and key in `failed`, which is in order. `count` elements
    came before `blocks`."""
    ahead = [each for each in reversed(failed) if each[0] >= count]
    return _failing_again(blocks, count, ahead) if ahead else blocks


def _failing_again(
    blocks: Iterator[Block], count: int, ahead: list[tuple[int, ...]]
) -> Iterator[Block]:
    error = FailedBefore("This element failed before the loader resumed.")
    try:
        for block in blocks:
            first, done, count = count, 0, count + len(block)
            while ahead and ahead[-1][0] < count:
                position, key = ahead.pop()
                if (at := position - first) >= done and block.keys[at] == key:
                    if at > done:
                        yield block.select(slice(done, at))
                    yield Failure(error, np.array([key], np.uint64))
                    done = at + 1
            if done < len(block):
                yield block.select(slice(done, None)) if done else block
    finally:
        close_iterator(blocks)


def replaying(blocks: Iterator[Block], count: int, scope: Scope) -> Iterator[Block]:
    """`blocks` less their first `count` elements, which were given before."""
    return _replaying(blocks, count, scope) if count > 0 else blocks


def _replaying(blocks: Iterator[Block], count: int, scope: Scope) -> Iterator[Block]:
    try:
        scope.replay.expect(count)
        for block in blocks:
            scope.replay.advance(min(count, len(block)))
            if len(block) >= count:
                if len(block) > count:
                    yield block.select(slice(count, None))
                del block
                yield from blocks
                return
            count -= len(block)
        scope.replay.advance(count)
    finally:
        close_iterator(blocks)


def digest_of_keys(keys: Iterable[int]) -> int:
    """Of the elements that a stage holds. It is a sum of squares, so it can be kept up to date."""
    return trimmed(sum([key * key for key in keys]))


def trimmed(sum_of_squares: int) -> int:
    return sum_of_squares & _DIGEST_MASK


def check_held(stage: str, saved: int | None, found: int | None) -> None:
    """`saved` is None for a state of version 1."""
    if saved is not None and saved != found:
        raise Diverged(stage)
