"""`bucket`: padded batches of elements of like length.

A resume reads the input again from the oldest element that was held. It drops those that had left
already, which it knows by the first element of each bucket, and then checks a digest of the rest.
"""

import itertools
import operator
from bisect import bisect_right
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from headrace.data.blocks import Block, Failure, Rows
from headrace.data.keys import FILLER
from headrace.data.stacking import collate
from headrace.graph.access import Stateful
from headrace.graph.context.run import Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.interfaces import named_mix
from headrace.graph.node import Node
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.logs import Marks
from headrace.graph.state.records import State, StreamPosition, as_record
from headrace.graph.state.rereading import Removed, check_held, trimmed
from headrace.graph.traits import Role, Traits
from headrace.operators.batching import check_mask, with_mask
from headrace.operators.calls.calling import call_rows
from headrace.operators.calls.seeding import Seeded
from headrace.operators.packing.bucket_sizes import batch_sizes, checked_boundaries
from headrace.operators.packing.padding import widened
from headrace.operators.shuffling.high_water import without_labels
from headrace.support import _native
from headrace.support.arguments import stage_name, type_name, whole_number
from headrace.support.errors import DataError
from headrace.support.tags import STAGE, tagged

# The count of inputs before an element, its key, and the element.
_Entry = tuple[int, int, Any]

# A bucket's number, and the entries that leave it together.
_Batch = tuple[int, list[_Entry]]


class BucketState(NamedTuple):
    input_count: int = 0
    """The inputs before the oldest element that is held."""

    input_state: State = None
    high_water: int = 0
    """The inputs that have been read."""

    high_water_state: State = None
    firsts: tuple[int, ...] = ()
    """For each bucket, the inputs before its first element."""

    digest: int | None = None
    """Of the keys that are held. A state of version 1 has none."""


@tagged(
    "operators.bucketing.Bucket",
    f"{STAGE} _length _boundaries _sizes _pad _tells_reach=_notes_high_water "
    "_seed _upstream_stages _to_boundary _tokens _drop_remainder _mask",
)
class Bucket(Seeded, Stateful):
    traits = Traits(Role.BATCH, reads_again=True, regroups=True)

    _to_boundary = False
    _tokens: int | None = None
    _drop_remainder = False
    _mask: str | None = None

    def __init__(
        self,
        parent: Node,
        length: Callable[[Any], Any],
        boundaries: Any,
        sizes: Any,
        pad: Any,
        seed: int | None = None,
        *,
        tokens: int | None = None,
        pad_to: str = "longest",
        drop_remainder: bool = False,
        mask: str | None = None,
    ) -> None:
        super().__init__(stage_name("bucket", length), parent)
        self._length = length
        if pad_to not in ("longest", "boundary"):
            raise ValueError(
                f'Expected "longest" or "boundary" as bucket\'s pad_to, but got {pad_to!r}.'
            )
        check_mask(mask, parent, "bucket")
        # An option is set only where it is used, so that other pipelines keep their caches.
        if pad_to == "boundary":
            self._to_boundary = True
        if tokens is not None:
            self._tokens = whole_number(tokens, "bucket's tokens", 1)
        if drop_remainder:
            self._drop_remainder = True
        if mask is not None:
            self._mask = mask
        self._boundaries = checked_boundaries(boundaries, self._closed_by)
        self._sizes = batch_sizes(self._boundaries, sizes, self._tokens, self._closed_by)
        self._pad = pad
        self._notes_high_water = named_mix(parent) is not None
        self._take_seed(seed, "bucket")

    @property
    def _closed_by(self) -> str | None:
        """The option that needs a longest length for each bucket, and so rules out the open one."""
        if self._to_boundary:
            return 'pad_to="boundary"'
        return None if self._tokens is None else "tokens="

    def arguments(self) -> dict[str, Any]:
        own = {"boundaries": self._boundaries, "batch_sizes": self._sizes, "pad": self._pad}
        options = {
            "pad_to": self._to_boundary and "boundary",
            "tokens": self._tokens,
            "drop_remainder": self._drop_remainder,
            "mask": self._mask,
        }
        return own | {name: each for name, each in options.items() if each} | super().arguments()

    def furthest_read(self, position: StreamPosition) -> StreamPosition:
        saved = as_record(BucketState, position.state)
        return StreamPosition(saved.high_water, saved.high_water_state)

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        blocks, source = self.open_input(run.wanting(1), cursor)
        buckets = _Buckets(self, self._keyed(self._length, run), cursor, source)
        run.scope.replay.expect(buckets.to_reread())
        try:
            for block in blocks:
                run.scope.replay.advance(min(len(block), buckets.to_reread()))
                yield from self._batches(buckets.add(block.opened()), run)
            yield from self._batches(buckets.finish(), run)
        finally:
            close_iterator(blocks)

    def _batches(self, made: list[_Batch | Failure], run: Run) -> Iterator[Block]:
        for failed, some in itertools.groupby(made, lambda each: isinstance(each, Failure)):
            groups: list[Any] = list(some)
            if failed:
                yield from groups
            else:
                keys = np.array([entries[0][1] for _, entries in groups], np.uint64)
                yield from call_rows(self.name, self._stacked, Rows(groups, keys), run)

    def _stacked(self, group: _Batch) -> Any:
        number, entries = group
        rows = [entry[2] for entry in entries]
        if self._mask is not None:  # Copies of a real element are safe in any model.
            rows += rows[-1:] * (self._sizes[number] - len(rows))
        batch = collate(rows, self._pad, optional=True)
        if self._to_boundary:
            batch = widened(batch, self._boundaries[number] - 1, self._pad)
        if self._mask is None:
            return batch
        real = 0 if entries[0][1] == FILLER else len(entries)
        return with_mask(batch, self._mask, np.arange(len(rows)) < real, "bucket")

    def _number_of(self, length: Any) -> int:
        try:
            number = bisect_right(self._boundaries, operator.index(length))
        except TypeError:
            raise TypeError(
                f"{self.name} expected its function to return a whole number, the element's "
                f"length, but got {type_name(length)}."
            ) from None
        if number == len(self._sizes):
            raise DataError(
                f"{self.name} has {self._closed_by}, so it expected a length below its last "
                f"boundary, {self._boundaries[-1]:,}, but got {length:,}. Add a boundary above the "
                "longest element, or shorten or filter out such elements first."
            )
        return number


class _Buckets:
    """The input's state is taken as a bucket gets its first element. So the input's log stays
    short, however long a rare bucket waits."""

    def __init__(
        self, stage: Bucket, length_of: Callable[[Any, int], Any], cursor: Cursor, source: Cursor
    ) -> None:
        self._length_of = length_of
        self._stage, self._source, self._tracked = stage, source, cursor.tracked
        self._held: list[list[_Entry]] = [[] for _ in stage._sizes]
        self._oldest: dict[int, tuple[int, State]] = {}
        self._read, self._given = source.count, cursor.count
        saved = as_record(BucketState, cursor.state)
        self._resumed_at, self._firsts = saved.high_water, saved.firsts
        self._saved_digest = saved.digest
        self._squares = 0
        """The sum of the squares of the keys that are held."""

        self._marks = Marks(cursor.count, cursor.state)
        cursor.track(self._marks.as_states)

    def to_reread(self) -> int:
        return max(0, self._resumed_at - self._read)

    def add(self, block: Block) -> list[_Batch | Failure]:
        made: list[_Batch | Failure] = []
        if isinstance(block, Failure):
            self._check_once_caught_up()
            self._read += 1
            if block.kind is Removed:
                self._saved_digest = None  # What a removed input gave is held no more.
            else:
                self._give(block, made)
            return made
        stage, rows = self._stage, block.rows()
        _native.own(rows, lambda other: other)  # a view would keep its whole block in memory
        for key, row in zip(block.keys.tolist(), rows, strict=True):
            self._check_once_caught_up()
            count = self._read
            self._read += 1
            try:
                number = stage._number_of(self._length_of(row, key))
            except Exception as error:
                self._give(Failure.at(stage.name, key, error), made)
                continue
            if key == FILLER:  # among real elements, nothing could tell it from them
                self._give((number, [(count, key, row)]), made)
            elif count >= self._resumed_at or count >= self._firsts[number]:
                held = self._held[number]
                if not held and self._tracked:
                    self._oldest[number] = count, self._source.state_at(count)
                held.append((count, key, row))
                self._squares += key * key
                if len(held) >= stage._sizes[number] and count >= self._resumed_at:
                    self._give(self._take(number), made)
        return made

    def _check_once_caught_up(self, *, has_ended: bool = False) -> None:
        if self._saved_digest is not None and (has_ended or not self.to_reread()):
            saved, self._saved_digest = self._saved_digest, None
            check_held(self._stage.name, saved, trimmed(self._squares))

    def finish(self) -> list[_Batch | Failure]:
        made: list[_Batch | Failure] = []
        self._check_once_caught_up(has_ended=True)
        self._resumed_at = 0
        for number, held in enumerate(self._held):
            while held:
                self._give(self._take(number), made)
        return made

    def _take(self, number: int) -> _Batch:
        """There is more than a batch only if `length` has changed since the state was saved."""
        held = self._held[number]
        batch = held[: self._stage._sizes[number]]
        del held[: len(batch)]
        self._squares -= sum([entry[1] * entry[1] for entry in batch])
        if not held:
            self._oldest.pop(number, None)
        return number, batch

    def _give(self, output: _Batch | Failure, made: list[_Batch | Failure]) -> None:
        read = self._read
        if read <= self._resumed_at:
            return
        if self._stage._drop_remainder and self._is_short(output):
            return
        made.append(output)
        self._given += 1
        if self._tracked:
            state = self._source.state_at(read)
            oldest = min(self._oldest.values(), key=operator.itemgetter(0), default=(read, state))
            firsts = tuple([held[0][0] if held else read for held in self._held])
            ahead = without_labels(state) if self._stage._notes_high_water else None
            digest = trimmed(self._squares)
            self._marks.note(self._given, BucketState(*oldest, read, ahead, firsts, digest))

    def _is_short(self, output: _Batch | Failure) -> bool:
        return isinstance(output, tuple) and len(output[1]) < self._stage._sizes[output[0]]
