"""The shuffle of a stream: each element joins a buffer, and random ones leave while that is full.

A draw depends on the count of elements given, and on nothing in the buffer. So to resume, it is
enough to go back to when the oldest held element came, and to fill the slots of that time with
blanks: they have all left again by the count to resume at.

A bound in bytes is kept by changing the number of slots, in steps that are large enough to be rare.
The changes since the oldest element came are part of the state, as blanks have no size.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from headrace.data.blocks import Block, Failure, Rows
from headrace.data.keys import Positions, counted_keys, hash_ints
from headrace.graph.access import POSITIONS_PER_READ, Stateful
from headrace.graph.context.run import Run
from headrace.graph.interfaces import Drawing
from headrace.graph.node import ENDLESS, Node, draw_random_numbers
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.logs import Marks, StateLog
from headrace.graph.state.records import (
    UNKNOWN,
    State,
    States,
    StreamPosition,
    as_record,
    by_column,
)
from headrace.graph.state.rereading import check_held, failing_again, replaying, trimmed
from headrace.graph.traits import Role, Traits
from headrace.operators.shuffling.compacting import compacted
from headrace.operators.shuffling.permutation import BUFFER_TAG, Shuffle
from headrace.operators.shuffling.weighing import weight
from headrace.support import _native
from headrace.support.arguments import byte_count, whole_number
from headrace.support.errors import Diverged
from headrace.support.tags import STAGE, tagged

# A bound in bytes gives up one slot in so many when it is full, and takes more slots again once it
# is less than so many eighths full. The order depends on both, so they are fixed.
_SHRINK_BY_ONE_IN = 16
_GROW_BELOW_EIGHTHS = 7

# An element, its key, its weight, the count of inputs before it, and how many were held then.
_Entry = tuple[Any, int, int, int, int]
_BLANK: _Entry = None, 0, 0, ENDLESS, 0

# When the slots changed, as the count of elements that had come and gone, and their new number.
_Changes = tuple[tuple[int, int], ...]

# The position in the input, and the key, of each element that failed and so was passed on at once.
_Failed = tuple[tuple[int, int], ...]


class ShuffleState(NamedTuple):
    input_count: int
    """The inputs before the oldest element that is held."""

    input_state: State
    blanks: int
    """How many elements were held when that one came."""

    changes: _Changes
    failed: _Failed = ()
    digest: int | None = None
    """Of the keys that are held now. A state of version 1 has neither this nor `failed`."""


def _permuted_on_rank(seed: int, salt: int, pieces: Node) -> Node:
    """The pieces lie before the `shard`, so they do not carry its salt."""
    shuffle = Shuffle(pieces, seed)
    shuffle.output = shuffle.output._replace(rank_salt=salt)
    return shuffle


@tagged("operators.buffer_shuffle.BufferShuffle", f"_seed {STAGE} _by_bytes _capacity")
class BufferShuffle(Drawing, Stateful):
    traits = Traits(Role.SHUFFLE, order_free=True, keeps_length=True, reads_again=True)

    def __init__(self, parent: Node, seed: int, buffer: int | str) -> None:
        self._seed = whole_number(seed, "shuffle's seed")
        permute = tagged("BufferShuffle.__init__.<locals>.<lambda>")(lambda n: Shuffle(n, seed))
        salt = parent.output.rank_salt
        on_rank = partial(_permuted_on_rank, seed, salt)
        super().__init__("shuffle", parent.with_pieces_permuted(on_rank if salt else permute))
        self._by_bytes = isinstance(buffer, str)
        what = "shuffle's buffer"
        self._capacity = (
            byte_count(buffer, what) if self._by_bytes else whole_number(buffer, what, 1)
        )
        # The permutation of the pieces is part of this stage, and does not count as another.
        self.output = self.output._replace(random_stages=parent.output.random_stages)
        draw_random_numbers(self)

    def arguments(self) -> dict[str, Any]:
        return {"seed": self._seed, "bytes" if self._by_bytes else "buffer": self._capacity}

    def demand(self, count: int) -> int | None:
        return None if self._by_bytes else count + self._capacity - 1

    def draws(self) -> Hashable:
        return "buffer", self._seed, self.output.random_stages

    def furthest_read(self, position: StreamPosition) -> StreamPosition:
        if position.state is None and not position.count:
            return position
        needed = self.demand(position.count)
        if needed is None:
            _, slots = as_record(ShuffleState, position.state).changes[-1]
            # Right after the slots were cut, it holds more than there are.
            needed = position.count + slots + slots // (_SHRINK_BY_ONE_IN - 1) + 1
        return StreamPosition(needed, UNKNOWN)

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        blocks, source = self.open_input(run.wanting(1), cursor)
        slots = ENDLESS if self._by_bytes else self._capacity
        saved = as_record(ShuffleState, cursor.state or (0, None, 0, ((0, slots),), (), 0))
        stage = self.output.random_stages + self.output.rank_salt
        key = hash_ints(self._seed, run.epoch, stage, BUFFER_TAG)
        buffer = _Buffer(key, self._capacity if self._by_bytes else None, saved, cursor)

        def states(mark: tuple[int, int, _Changes, _Failed], counts: Positions) -> States:
            inputs, blanks, changes, failed = mark
            return by_column(
                ShuffleState,
                input_count=inputs,
                input_state=source.state_at(inputs),
                blanks=blanks,
                changes=changes,
                failed=failed,
                digest=buffer.digests.states(counts),
            )

        cursor.track(lambda counts: buffer.marks.states(counts, states))
        replayed = cursor.count - (source.count - saved.blanks)
        blocks = failing_again(blocks, source.count, saved.failed)
        return replaying(buffer.shuffled(blocks, run), replayed, run.scope)


class _Buffer:
    def __init__(
        self, key: int, most_bytes: int | None, saved: ShuffleState, cursor: Cursor
    ) -> None:
        inputs, _, blanks, changes, failed, digest = saved
        self._most_bytes = most_bytes
        self._held = [_BLANK] * blanks
        self._weight = 0
        self._inputs, self._given = inputs, inputs - blanks
        self._draws = _draws(key, self._given)
        self._oldest = inputs, blanks
        self._changes = changes
        self._slots = changes[0][1]
        self._to_replay = list(changes[:0:-1])
        self._resumed_at, self._tracked = cursor.count, cursor.tracked
        self._failed, self._saved_digest = failed, digest
        self.marks = Marks(cursor.count, (inputs, blanks, changes, failed))
        self.digests = StateLog(cursor.count, digest)
        self._squares = 0
        """The sum of the squares of the keys that are held."""

        self._squares_after: list[int] = []
        """Its values after the latest outputs."""

    def shuffled(self, blocks: Iterator[Block], run: Run) -> Iterator[Block]:
        held = self._held
        for block in blocks:
            if isinstance(block, Failure):
                if self._given >= self._resumed_at:
                    self._failed += ((self._inputs, int(block.keys[0])),)
                self._inputs, self._given = self._inputs + 1, self._given + 1
                next(self._draws)
                if not held:
                    self._find_oldest()
                self._note(self._given)
                self._squares_after.append(self._squares)
                self._log_digests()
                yield block
                continue
            block = block.opened()
            rows = block.rows()
            weights = list(map(weight, rows)) if self._most_bytes else itertools.repeat(0)
            _native.own(rows, compacted)  # a view would keep all that it is a view of in memory
            leaving = self._exchange(rows, block.keys.tolist(), weights)
            rows.clear()
            if leaving:
                self._log_digests()
                yield _block_of(leaving)
        while held:
            count = run.block_bytes // _native.size_of([held[-1][0]])
            leaving = [self._take() for _ in range(max(1, min(count, len(held))))]
            self._log_digests()
            yield _block_of(leaving)
        if self._given < self._resumed_at:
            raise Diverged("shuffle")

    def _log_digests(self) -> None:
        """Checks the one that the state has, once a replay has got there."""
        sums, self._squares_after = self._squares_after, []
        replayed = self._resumed_at - (self._given - len(sums))
        if 0 < replayed <= len(sums):
            check_held("shuffle", self._saved_digest, trimmed(sums[replayed - 1]))
        if self._tracked and (new := sums[max(0, replayed) :]):
            self.digests.add(len(new), np.array(list(map(trimmed, new))))

    def _exchange(self, rows: list[Any], keys: list[int], weights: Iterable[int]) -> list[_Entry]:
        held, leaving, take = self._held, [], self._take
        for row, key, nbytes in zip(rows, keys, weights, strict=False):
            held.append((row, key, nbytes, self._inputs, len(held)))
            self._inputs += 1
            self._squares += key * key
            if self._most_bytes:
                self._weight += nbytes
                while len(held) >= self._slots or self._resize(self._most_bytes):
                    leaving.append(take())
            elif len(held) >= self._slots:
                leaving.append(take())
        return leaving

    def _take(self) -> _Entry:
        held = self._held
        i = next(self._draws) % len(held)
        entry, held[i] = held[i], held[-1]
        held.pop()
        self._given += 1
        self._weight -= entry[2]
        self._squares -= entry[1] * entry[1]
        self._squares_after.append(self._squares)
        if entry[3] == self._oldest[0]:
            self._find_oldest()
        return entry

    def _resize(self, most_bytes: int) -> bool:
        """Whether the buffer is full with the slots that it has now."""
        now, count = self._inputs + self._given, len(self._held)
        if self._given < self._resumed_at:
            if self._to_replay and self._to_replay[-1][0] == now:
                self._slots = self._to_replay.pop()[1]
            return count >= self._slots
        if self._weight >= most_bytes:
            self._slots = count if self._slots == ENDLESS else count - count // _SHRINK_BY_ONE_IN
        elif self._slots != ENDLESS and 8 * self._weight < _GROW_BELOW_EIGHTHS * most_bytes:
            self._slots = ENDLESS
        else:
            return False
        self._changes += ((now, self._slots),)
        self._note(self._given + 1)
        return count >= self._slots

    def _find_oldest(self) -> None:
        """It takes a look at every slot, and is needed once in as many elements."""
        nothing = None, 0, 0, self._inputs, 0
        *_, inputs, held = min(self._held, key=operator.itemgetter(3), default=nothing)
        self._oldest = inputs, held
        while len(self._changes) > 1 and self._changes[1][0] <= 2 * inputs - held:
            self._changes = self._changes[1:]
        self._failed = tuple([each for each in self._failed if each[0] >= inputs])
        self._note(self._given)

    def _note(self, count: int) -> None:
        if self._tracked and count > self._resumed_at:
            self.marks.note(count, (*self._oldest, self._changes, self._failed))


def _block_of(entries: list[_Entry]) -> Rows:
    block = Rows([entry[0] for entry in entries], np.array([e[1] for e in entries], np.uint64))
    entries.clear()
    return block


def _draws(key: int, start: int) -> Iterator[int]:
    count = 16
    while True:
        yield from _native.mix_each(key, counted_keys(start, count)).tolist()
        start, count = start + count, min(4 * count, POSITIONS_PER_READ)
