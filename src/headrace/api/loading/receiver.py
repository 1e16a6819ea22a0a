"""The consumer's end of one pass.

    executor --(Delivery)--> Receiver.refill --> rows --> the iterator pops them
             <--(Taken, Stalled)--'

An element counts as taken once it has left `rows`. So the position follows from that list's length,
and is exact at any moment, even for a signal handler that saves a state.

A Ctrl-C may come between any two steps. Wherever that could lose a block, `error` is first set to
`INTERRUPTED`, and cleared once the block is safe. Going on then raises, and never skips data.

After a death it has the executor restart, and begins a new job at its position.
"""

import contextlib
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from headrace.api.loading.deadline import Deadline
from headrace.api.loading.freshness import Freshness
from headrace.api.loading.recovery import Deaths, not_replayable
from headrace.api.loading.rounds import Rounds
from headrace.checkpoint.resume_point import ResumePoint
from headrace.data import trees
from headrace.data.blocks import Block, Failure
from headrace.diagnosis.consumption import Consumption
from headrace.graph.context import skips
from headrace.graph.state.columns import row
from headrace.graph.state.records import States, StreamPosition
from headrace.protocol.executor import INTERRUPTED, TICK_SECONDS, Executor, Tick
from headrace.protocol.losses import BisectRanges, Lost
from headrace.protocol.messages import Begin, Delivery, Resize, Stalled, Taken
from headrace.protocol.packed_blocks import DATA, PackedBlock
from headrace.support.errors import Breakdown
from headrace.support.progress import Progress

# From `recover` up to the line that has called `next`.
CONSUMER_STACK_LEVEL = 6


class _Reading(NamedTuple):
    """One value, so that a signal handler which saves a state never finds it half changed."""

    rows: list[Any]
    """What is left of the current block, last first."""

    first: int
    end: int
    states: States
    before: tuple[States, int]
    """The states of the last element before this block, and its row in them."""


class Receiver:
    """Takes blocks from the buffer, and tells the coordinator of the room that this makes."""

    def __init__(
        self,
        executor: Executor,
        jobs: Iterator[int],
        start: ResumePoint,
        consumption: Consumption,
        timeout: float | None,
        *,
        skipping: Iterable[int] = (),
        freshness: Freshness | None = None,
        keeps_first: bool = False,
        rounds: Rounds | None = None,
    ) -> None:
        """A resume needs the skips of the stages `skipping`. `keeps_first` allows `rewind`."""
        self._skipping = tuple(skipping)
        self._freshness = freshness
        self.rounds = rounds
        self._keeps_first = keeps_first
        self._first: tuple[list[Any], States] | None = None
        self._put_aside: tuple[_Reading, PackedBlock | None] | None = None
        self.skips = list(start.skips)
        self._executor = executor
        self._jobs = jobs
        self._consumption = consumption
        self._timeout = timeout
        self.start = start
        self.rows: list[Any] = []
        states = start.state
        self._reading = _Reading(self.rows, start.taken, start.taken, states, (states, 0))
        self._deaths = Deaths()
        self._last_loss: Lost | None = None
        self.on_restart: Callable[[], None] | None = None
        self.ended = False
        self.error: BaseException | None = None
        if start.is_loaded:
            self._finish_the_pass_before()
        self._begin({}, is_fresh=not (start.is_loaded or start.taken))

    def _finish_the_pass_before(self) -> None:
        if self.start.before is not None and not self.count:
            consumption = Consumption()
            before = self.start.before._replace(is_loaded=False)
            Receiver(self._executor, self._jobs, before, consumption, self._timeout).refill()

    def _begin(self, bisect_ranges: BisectRanges, *, is_fresh: bool = False) -> None:
        self._finished = Taken(next(self._jobs), 0, 0, 0)
        self._packed: PackedBlock | None = None
        self._early: list[Delivery | Exception] = []
        self._wants_acknowledgement = True
        self._opening = True
        here, size = self.here(), self._freshness.size if self._freshness else None
        known = skips.Skips(self._skipping, here.skips)
        begin = Begin(
            self._finished.job, here.epoch, here.taken, here.state, bisect_ranges, known, size
        )
        if self.rounds is not None:
            self.rounds.begin(begin.job, self)
            begin = begin._replace(live_start=0 if is_fresh else int.from_bytes(os.urandom(8)))
        self._executor.request(begin)

    @property
    def job(self) -> int:
        return self._finished.job

    def here(self) -> ResumePoint:
        count, state = self.position()
        return self.start._replace(taken=count, state=state, skips=tuple(set(self.skips)))

    def rewind(self) -> bool:
        """After one element: gives a copy of that again, and then goes on. False if it cannot.

        A generator cannot always be started anew, as its source may have moved on for good.
        """
        if self._first is None or self.error is not None or self.count != self.start.taken + 1:
            return False
        (copies, states), taken = self._first, self.start.taken
        self._put_aside = self._put_aside or (self._reading, self._packed)
        self._packed, self.rows = None, trees.owned(copies)
        self._reading = _Reading(self.rows, taken, taken + 1, states, (self.start.state, 0))
        return True

    @property
    def count(self) -> int:
        """How many elements of the epoch have been taken."""
        reading = self._reading
        return reading.end - len(reading.rows)

    def position(self) -> StreamPosition:
        count, states, index = self._locate()
        return StreamPosition(count, row(states, index))

    def _locate(self) -> tuple[int, States, int]:
        """The count, and the states and the row in them for that count."""
        rows, first, end, states, before = self._reading
        count = end - len(rows)
        return (count, states, count - first - 1) if count > first else (count, *before)

    def taken(self) -> Taken:
        """Since the job began, with the part of the current block that is gone."""
        job, elements, nbytes, blocks = self._finished
        packed, left = self._packed, len(self.rows)
        if packed is None:
            return self._finished
        gone = packed.length - left
        nbytes += packed.nbytes * gone // packed.length
        return Taken(job, elements + gone, nbytes, blocks + (not left))

    def finish_block(self) -> None:
        before, self._finished, self._packed = self._finished, self.taken(), None
        if self._wants_acknowledgement:
            self._executor.request(self._finished)
        if self._freshness and self._freshness.after(self._finished.elements - before.elements):
            self._executor.request(Resize(self._finished.job, self._freshness.size))

    def abandon(self) -> None:
        self._finished, self._packed = self.taken(), None
        self._first = self._put_aside = None
        rows = self.rows
        self._read([], 0, None)
        rows.clear()
        self._consumption.end()
        if self.rounds is not None:
            self.rounds.end()

    def _read(self, rows: list[Any], length: int, states: States) -> None:
        count, before, index = self._locate()
        self._reading = _Reading(rows, count, count + length, states, (before, index))
        self.rows = rows

    def refill(self) -> bool:
        """Puts the next block into `rows`. False at the end of the data."""
        if self._put_aside is not None:
            (self._reading, self._packed), self._put_aside = self._put_aside, None
            self.rows = self._reading.rows
            if self.rows:
                return True
        self._first = None
        packed = self._next_block()
        if packed is None:
            return False
        began = time.monotonic()
        try:
            rows = self._executor.codec.deliver(packed)
        except Exception as error:
            self._fail(error)
            raise
        self._consumption.received(began, packed.length)
        if self._keeps_first and self.count == self.start.taken:
            self._first = trees.owned(rows[:1]), row(packed.states, 0)
        rows.reverse()
        self._packed = packed
        self._read(rows, packed.length, packed.states)
        self.error = None
        if self.rounds is not None:
            self.rounds.received(StreamPosition(self.count + 1, row(packed.states, 0)))
        return True

    @property
    def expects_more(self) -> bool:
        """Whether it has nothing at hand, and more is to come."""
        at_hand = self.rows or self._early or self._first
        return self.error is None and not (self.ended or at_hand)

    def wait_briefly(self) -> None:
        """Until something may have come. It takes nothing, so another thread may be reading."""

        def stop() -> None:
            raise TimeoutError

        with contextlib.suppress(TimeoutError):
            self._executor.wait(stop)

    def refill_if_ready(self) -> bool:
        """`refill`, if that needs no wait. An end, a failure or a loss is kept for its turn."""
        if self.expects_more:
            self.error = INTERRUPTED
            early: Delivery | Exception | None
            try:
                early = self._executor.poll()
            except Exception as error:
                early = error
            self._early = [] if early is None else [early]
            self.error = None
            if isinstance(early, Delivery) and early.job == self._finished.job:
                return early.packed is not None and early.packed.kind == DATA and self.refill()
        return False

    def _take_early(self) -> Delivery:
        early = self._early.pop()
        if isinstance(early, Exception):
            raise early
        return early

    def blocks(self) -> Iterator[Block]:
        while (packed := self._next_block()) is not None:
            self._packed, self.error = packed, None
            self._read([], packed.length, packed.states)
            self.finish_block()
            yield self._executor.codec.receive(packed)

    def _fail(self, error: BaseException) -> BaseException:
        position, epoch = self.count, self.start.epoch
        if epoch >= 0 and error is not INTERRUPTED:
            error.add_note(f"It came in place of element {position} of epoch {epoch}.")
        self.error = error
        self._consumption.end()
        return error

    def _next_block(self) -> PackedBlock | None:
        """Leaves `error` set, for the caller to clear once the block is safe with it."""
        if self.error is not None:
            raise self.error
        while True:
            if self.rounds is not None:
                self.rounds.allow_due()
            try:
                packed = self._await_block()
            except Lost as lost:
                failure: BaseException = lost
            else:
                if packed is None or packed.kind == DATA:
                    return packed
                block = self._executor.codec.receive(packed)
                failure = block.error if isinstance(block, Failure) else INTERRUPTED
            if not isinstance(failure, Lost):
                if isinstance(failure, Breakdown):
                    failure = not_replayable(self._last_loss, *failure.args)
                raise self._fail(failure)
            self.recover(failure, stacklevel=CONSUMER_STACK_LEVEL)

    def recover(self, lost: Lost, stacklevel: int) -> None:
        self.error = INTERRUPTED
        self.abandon()
        latest = self._executor.report(patience=TICK_SECONDS).lost
        self._executor.restart()
        if error := self._deaths.verdict(lost, latest, self.count):
            raise self._fail(error)
        self._finish_the_pass_before()
        self._begin(self._deaths.bisect_ranges)
        self._last_loss, self.error = lost, None
        message = f"{lost}. The loader has started new workers, which redo what was lost."
        warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)
        if self.on_restart is not None:
            self.on_restart()

    def _await_block(self) -> PackedBlock | None:
        if not self.ended:
            self._consumption.begin()
        if self.ended or not (self._opening and self.count):
            return self._receive(None)
        with Progress("Resuming", None) as progress:

            def show() -> None:
                if progress.is_due:
                    done, total = self._executor.report(patience=TICK_SECONDS).replay
                    detail = f"{done:,} of {total:,} elements replayed" if total else "reading"
                    progress.show(done, detail, total or None)

            return self._receive(show if progress.visible else None)

    def _receive(self, tick: Tick | None) -> PackedBlock | None:
        executor, job, since = self._executor, self._finished.job, 0.0
        try:
            while not self.ended:
                # A Ctrl-C outside `wait` may lose a packed block, and going on would hide that.
                self.error = INTERRUPTED
                try:
                    delivery = self._take_early() if self._early else executor.poll()
                except Exception as error:
                    self.error = error
                    raise
                if delivery is None:
                    self.error = None
                    if not since:
                        since = time.monotonic()
                        watch = self.rounds.watch() if self.rounds else None
                        tick = _both(_both(self.time_limit(), watch), tick)
                        executor.request(Stalled(*self._finished))
                    executor.wait(tick)
                elif delivery.job != job:
                    if delivery.packed is not None:
                        executor.codec.receive(delivery.packed)
                elif delivery.packed is None:
                    self.ended, self.error = True, None
                    if self.rounds is not None:
                        self.rounds.end()
                    self._consumption.end()
                else:
                    self._wants_acknowledgement = delivery.wants_acknowledgement
                    self.skips += delivery.skips
                    if self.rounds is not None:
                        self.rounds.note_data()
                    return delivery.packed
            return None
        finally:
            if since:
                self._consumption.waited(since, opening=self._opening)
            self._opening &= self.error is None

    def time_limit(self) -> Tick | None:
        """What raises `TimeoutError` in a wait that begins now."""
        return None if self._timeout is None else Deadline(self._executor, self._timeout).check


def _both(first: Tick | None, second: Tick | None) -> Tick | None:
    if first is None or second is None:
        return first or second

    def tick() -> None:
        first()
        second()

    return tick
