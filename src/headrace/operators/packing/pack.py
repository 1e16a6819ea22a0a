"""`pack`: sequences side by side in rows of one length.

A row begins with the oldest waiting sequence, and takes the next ones while they fit. If that
leaves a gap, its last few and those that follow are searched for a choice that closes it. So
sequences stay near their order, few are held, and a row depends on nothing but those still waiting.
To resume, it is enough to know which ones after the oldest have already left.
"""

from __future__ import annotations

import itertools
import numbers
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from headrace.data.blocks import Block, Failure
from headrace.data.keys import FILLER, Positions, hash_ints
from headrace.graph.access import Stateful
from headrace.graph.context.run import Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.interfaces import named_mix
from headrace.graph.node import Node
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.logs import Marks
from headrace.graph.state.records import State, States, StreamPosition, as_record, by_column
from headrace.graph.state.rereading import Removed, check_held, digest_of_keys
from headrace.graph.traits import Traits
from headrace.operators.packing.rows import Piece, packed, pieces_of
from headrace.operators.shuffling.high_water import Tap
from headrace.support.arguments import type_name, whole_number
from headrace.support.tags import STAGE, tagged

# The order of the output depends on these two, so they are fixed.
RECONSIDERED = 6
SEARCHED = 64

LONGEST_ROW = 2**31 - 1
_ITEMS_PER_BLOCK = 2**16  # few enough for the processor's cache

T = TypeVar("T")
_Waits = Generator[None, None, T]
"""Yields whenever it needs more input."""

_Output = list[Piece] | Failure


class PackState(NamedTuple):
    input_count: int = 0
    """The inputs before the oldest sequence that is held."""

    input_state: State = None
    high_water: int = 0
    """The inputs up to the last one that has been used."""

    high_water_state: State = None
    left: str = "0"
    """In hexadecimal, a bit for each input from the oldest on that has already left."""

    cut: int = 0
    """The items that have been cut off the oldest."""

    digest: int | None = None
    """Of the keys that are held. A state of version 1 has none."""


@tagged("operators.packing.Pack", f"{STAGE} _length _split _tells_reach=_notes_high_water _pad")
class Pack(Stateful):
    traits = Traits(reads_again=True, regroups=True)

    _pad: Any = None
    """None stands for the default, 0."""

    def __init__(self, parent: Node, length: int, split: bool, pad: Any = 0) -> None:
        super().__init__("pack", parent)
        self._length = whole_number(length, "pack's length", 1)
        if self._length > LONGEST_ROW:
            raise ValueError(
                f"Expected at most {LONGEST_ROW:,} as pack's length, but got {length}."
            )
        self._split = bool(split)
        for fill in pad.values() if isinstance(pad, Mapping) else [pad]:
            if not isinstance(fill, numbers.Number | np.bool_):
                raise TypeError(
                    "Expected a number as pack's pad, or a dict of them by path, but got "
                    f"{type_name(fill)}."
                )
        if pad != 0:
            self._pad = dict(pad) if isinstance(pad, Mapping) else pad
        self._notes_high_water = named_mix(parent) is not None

    def arguments(self) -> dict[str, Any]:
        pad = {} if self._pad is None else {"pad": self._pad}
        return {"length": self._length, "split": self._split, **pad}

    def furthest_read(self, position: StreamPosition) -> StreamPosition:
        saved = as_record(PackState, position.state)
        return StreamPosition(saved.high_water, saved.high_water_state)

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        tap = Tap(self.parent) if self._notes_high_water and cursor.tracked else None
        stage = self if tap is None else self.with_inputs(tap)
        blocks, source = stage.open_input(run.wanting(1), cursor)
        packer = _Packer(self._length, self._split, cursor, source.count)

        def states(counts: Positions) -> States:
            marks, which = packer.marks.spread(counts)
            *counted, left, digests = zip(*marks, strict=True)
            oldest, high_water, cut = np.array(counted)[:, which]
            return by_column(
                PackState,
                **source.as_input(oldest),
                high_water=high_water,
                high_water_state=tap.ahead.states(high_water) if tap else None,
                left=np.array(left, object)[which],
                cut=cut,
                digest=np.array(digests, object)[which],
            )

        cursor.track(states)
        run.scope.replay.expect(packer.to_reread())
        try:
            for block in blocks:
                run.scope.replay.advance(min(len(block), packer.to_reread()))
                packer.add(block.opened())
                if not packer.to_reread():
                    yield from self._blocks(packer.outputs(), run)
            packer.check()
            packer.ended = True
            yield from self._blocks(packer.outputs(), run)
        finally:
            close_iterator(blocks)

    def _blocks(self, outputs: Iterator[_Output], run: Run) -> Iterator[Block]:
        most = max(1, _ITEMS_PER_BLOCK // self._length)
        for failed, some in itertools.groupby(outputs, lambda each: isinstance(each, Failure)):
            group: Iterator[Any] = some
            if failed:
                yield from group
            while rows := list(itertools.islice(group, most)):
                yield from packed(rows, self._length, self._pad)


class _Packer:
    def __init__(self, length: int, split: bool, cursor: Cursor, read: int) -> None:
        self._length, self._split = length, split
        self.read, self.ended = read, False
        self._waiting: list[Piece] = []
        self._apart: deque[tuple[int, _Output]] = deque()
        """Failures and filler, by count. Each leaves as soon as the search has passed it."""

        saved = as_record(PackState, cursor.state)
        self._oldest, self._high_water = read, saved.high_water
        self._left, self._cut = int(saved.left, 16), saved.cut
        self._saved_digest = saved.digest
        self._given, self._tracked = cursor.count, cursor.tracked
        mark = read, saved.high_water, saved.cut, saved.left, saved.digest
        self.marks = Marks(cursor.count, mark)
        self._seen = 0
        """The last of `_waiting` that the search for this row has looked at."""

        self._plan = self._planned()

    def to_reread(self) -> int:
        return max(0, self._high_water - self.read)

    def add(self, block: Block) -> None:
        apart: list[tuple[int, _Output]] = []
        if isinstance(block, Failure):
            pieces: list[Piece] = []
            if block.kind is not Removed:
                apart.append((self.read, block))
            else:
                self._saved_digest = None  # What a removed input gave is held no more.
                self._cut *= self.read != self._oldest
        else:
            pieces, failures = pieces_of(block, self.read, None if self._split else self._length)
            apart += failures
            if (block.keys == FILLER).any():  # in a row with others, nothing could tell it apart
                apart += [(p[1], [_part(p, 0, self._length)]) for p in pieces if p[2] == FILLER]
                apart.sort(key=lambda each: each[0])
                pieces = [piece for piece in pieces if piece[2] != FILLER]
        if self.to_reread():
            pieces = [piece for piece in pieces if not self._has_left(piece[1])]
            apart = [each for each in apart if not self._has_left(each[0])]
        self._waiting += [piece for piece in pieces if piece[0]]
        self._apart += apart
        self.read += len(block)
        if not self.to_reread():
            self.check()

    def check(self) -> None:
        """Once all has been read again that was held."""
        saved, self._saved_digest = self._saved_digest, None
        if saved is not None:
            check_held("pack", saved, None if self.to_reread() else self._digest())

    def _digest(self) -> int:
        held = itertools.takewhile(lambda piece: piece[1] < self._high_water, self._waiting)
        return digest_of_keys([piece[2] for piece in held])

    def _has_left(self, count: int) -> bool:
        return bool(self._left >> (count - self._oldest) & 1)

    def outputs(self) -> Iterator[_Output]:
        """All that can be made without more input."""
        for output in self._plan:
            if output is None:
                yield from self._apart_before(self.read)
                return
            yield output

    def _planned(self) -> Iterator[_Output | None]:
        waiting = self._waiting
        while (yield from self._has(0)):
            self._seen = 0
            if self._split:
                count, cut = yield from self._cut_row()
                chosen = list(range(count))
            else:
                chosen, cut = (yield from self._whole_row()), 0
            passed = waiting[self._seen][1] if self._seen < len(waiting) else self.read
            yield from self._apart_before(passed)
            row = [waiting[i] for i in chosen]
            for i in reversed(chosen[: len(chosen) - bool(cut)]):
                del waiting[i]
            gone = [piece[1] for piece in row[: len(row) - bool(cut)]]
            last = row[-1][1]
            if cut:
                row[-1] = _part(row[-1], 0, cut)
            if self._cut:
                row[0] = _part(row[0], self._cut, row[0][0])
            self._cut = cut
            self._note(gone, last)
            yield row
        yield from self._apart_before(self.read)

    def _has(self, index: int) -> _Waits[bool]:
        while index >= len(self._waiting) and not self.ended:
            yield None
        return index < len(self._waiting)

    def _in_order(self, start: int, room: int) -> _Waits[tuple[int, int]]:
        """Where the run of sequences from `start` that fit `room` ends, and the room left."""
        waiting, stop = self._waiting, start
        while room and (stop < len(waiting) or (yield from self._has(stop))):
            if waiting[stop][0] > room:
                break
            room -= waiting[stop][0]
            stop += 1
        self._seen = stop if room else stop - 1
        return stop, room

    def _cut_row(self) -> _Waits[tuple[int, int]]:
        """How many sequences the row draws on, and where it cuts the last, if it does."""
        stop, room = yield from self._in_order(0, self._length + self._cut)
        return (stop + 1, room) if room and stop < len(self._waiting) else (stop, 0)

    def _whole_row(self) -> _Waits[list[int]]:
        chosen: list[int] = []
        start, room = 0, self._length
        while True:
            stop, room = yield from self._in_order(start, room)
            if not room or stop == len(self._waiting):
                return [*chosen, *range(start, stop)]
            settled = max(start, 1, stop - RECONSIDERED)
            room += sum([piece[0] for piece in self._waiting[settled:stop]])
            found, room = yield from self._closest(settled, room)
            chosen += [*range(start, settled), *found]
            if not room or 2 * len(found) < SEARCHED:
                return chosen
            start = settled + SEARCHED  # they were too short to tell

    def _closest(self, start: int, room: int) -> _Waits[tuple[list[int], int]]:
        """The earliest choice from `start` on that leaves the least room, and that room.

        Bit n of `rooms[i]` says that some choice among the first i leaves a room of n.
        """
        waiting, rooms = self._waiting, [1 << room]
        for i in range(start, start + SEARCHED):
            if i >= len(waiting) and not (yield from self._has(i)):
                break
            rooms.append(rooms[-1] | rooms[-1] >> waiting[i][0])
            if rooms[-1] & 1:
                break
        self._seen = max(self._seen, i)
        least = wanted = (rooms[-1] & -rooms[-1]).bit_length() - 1
        found = []
        for i in range(len(rooms) - 2, -1, -1):
            if not rooms[i] >> wanted & 1:
                found.append(start + i)
                wanted += waiting[start + i][0]
        return found[::-1], least

    def _apart_before(self, stop: int) -> Iterator[_Output]:
        while self._apart and self._apart[0][0] < stop:
            count, output = self._apart.popleft()
            if isinstance(output, Failure) or output[0][0]:
                self._note([count], count)
                yield output

    def _note(self, gone: list[int], last: int) -> None:
        """Of an output, with which the inputs `gone` have left and `last` was the last used."""
        self._given += 1
        if not self._tracked:
            return
        self._high_water = oldest = max(self._high_water, last + 1)
        if self._waiting:
            oldest = min(oldest, self._waiting[0][1])
        if self._apart:
            oldest = min(oldest, self._apart[0][0])
        for count in gone:
            if count > oldest:
                self._left |= 1 << (count - self._oldest)
        self._left >>= oldest - self._oldest
        self._oldest = oldest
        self.marks.note(
            self._given, (oldest, self._high_water, self._cut, f"{self._left:x}", self._digest())
        )


def _part(piece: Piece, start: int, stop: int) -> Piece:
    """A later part has a key of its own, so that each row of a long sequence draws anew."""
    length, count, key, structure, leaves = piece
    key = hash_ints(key, start) | 2**63 if start else key
    cut = tuple([leaf[start:stop] for leaf in leaves])
    return max(0, min(stop, length) - start), count, key, structure, cut
