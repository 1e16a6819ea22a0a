"""The consumer's end of one epoch."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from headrace.api.loading.deadline import Deadline
from headrace.data import trees
from headrace.data.blocks import Block, Failure
from headrace.graph.context import skips
from headrace.graph.state.columns import Hints, row
from headrace.protocol.messages import DATA, Begin, Delivery, Parcel, Resize, Stalled, Taken
from headrace.scheduler.recovery import Cautions, Deaths, Lost, not_replayable
from headrace.support.errors import Breakdown, PipelineError
from headrace.support.progress import Progress

if TYPE_CHECKING:
    from headrace.api.loading.freshness import Freshness
    from headrace.checkpoint.start import Place
    from headrace.diagnosis.consumption import Consumption
    from headrace.executors.threads import Executor


Tick = Callable[[], None]
"""Is called now and then during a wait."""

TICK_SECONDS = 0.1


class _Reading(NamedTuple):
    """One value, so that a signal handler which saves a state never finds it half changed."""

    rows: list[Any]
    """What is left of the current parcel, last first."""

    first: int
    end: int
    hints: Hints
    before: tuple[Hints, int]
    """The hints of the last element before this parcel, and its row in them."""


class Receiver:
    """Takes parcels from the buffer, and tells the coordinator of the room that this makes."""

    def __init__(
        self,
        executor: Executor,
        jobs: Iterator[int],
        start: Place,
        consumption: Consumption,
        timeout: float | None,
        *,
        skipping: Iterable[int] = (),
        freshness: Freshness | None = None,
        keeps_first: bool = False,
    ) -> None:
        """A resume needs the skips of the stages `skipping`. `keeps_first` allows `rewind`."""
        self._skipping = tuple(skipping)
        self._freshness = freshness
        self._keeps_first = keeps_first
        self._first: tuple[list[Any], Hints] | None = None
        self._put_aside: tuple[_Reading, Parcel | None] | None = None
        self.skips = list(start.skips)
        self._executor = executor
        self._jobs = jobs
        self._consumption = consumption
        self._timeout = timeout
        self.start = start
        self.rows: list[Any] = []
        hints = start.hint
        self._reading = _Reading(self.rows, start.taken, start.taken, hints, (hints, 0))
        self._deaths = Deaths()
        self._last_loss: Lost | None = None
        self.ended = False
        self.error: BaseException | None = None
        if start.is_loaded:
            self._finish_the_pass_before()
        self._begin({})

    def _finish_the_pass_before(self) -> None:
        if self.start.before is not None and not self.place()[0]:
            consumption = type(self._consumption)()
            before = self.start.before._replace(is_loaded=False)
            Receiver(self._executor, self._jobs, before, consumption, self._timeout).refill()

    def _begin(self, cautions: Cautions) -> None:
        self._finished = Taken(next(self._jobs), 0, 0, 0)
        self._parcel: Parcel | None = None
        self._early: list[Delivery | Exception] = []
        self._wants_receipt = True
        self._opening = True
        here, size = self.here(), self._freshness.size if self._freshness else None
        known = skips.Skips(self._skipping, here.skips)
        begin = Begin(self._finished.job, here.epoch, here.taken, here.hint, cautions, known, size)
        self._executor.request(begin)

    @property
    def job(self) -> int:
        return self._finished.job

    def here(self) -> Place:
        count, hints, index = self.place()
        hint = row(hints, index)
        return self.start._replace(taken=count, hint=hint, skips=tuple(set(self.skips)))

    def rewind(self) -> bool:
        """After one element: gives a copy of that again, and then goes on. False if it cannot.

        A generator cannot always be started anew, as its source may have moved on for good.
        """
        if self._first is None or self.error is not None or self.place()[0] != self.start.taken + 1:
            return False
        (copies, hints), taken, old = self._first, self.start.taken, self.rows
        if self._put_aside is None:
            self._put_aside = self._reading._replace(rows=old[:]), self._parcel
        self._parcel, self.rows = None, trees.owned(copies)
        self._reading = _Reading(self.rows, taken, taken + 1, hints, (self.start.hint, 0))
        old.clear()  # An earlier iterator may still have it.
        return True

    def place(self) -> tuple[int, Hints, int]:
        """How many elements of the epoch have been taken, and where the hint for that is."""
        rows, first, end, hints, before = self._reading
        count = end - len(rows)
        return (count, hints, count - first - 1) if count > first else (count, *before)

    def taken(self) -> Taken:
        """Since the job began, with the part of the current parcel that is gone."""
        job, elements, nbytes, parcels = self._finished
        parcel, left = self._parcel, len(self.rows)
        if parcel is None:
            return self._finished
        gone = parcel.length - left
        nbytes += parcel.nbytes * gone // parcel.length
        return Taken(job, elements + gone, nbytes, parcels + (not left))

    def finish_parcel(self) -> None:
        before, self._finished, self._parcel = self._finished, self.taken(), None
        if self._wants_receipt:
            self._executor.request(self._finished)
        if self._freshness and self._freshness.after(self._finished.elements - before.elements):
            self._executor.request(Resize(self._finished.job, self._freshness.size))

    def abandon(self) -> None:
        self._finished, self._parcel = self.taken(), None
        self._first = self._put_aside = None
        rows = self.rows
        self._read([], 0, None)
        rows.clear()
        self._consumption.end()

    def _read(self, rows: list[Any], length: int, hints: Hints) -> None:
        count, before, index = self.place()
        self._reading = _Reading(rows, count, count + length, hints, (before, index))
        self.rows = rows

    def refill(self) -> bool:
        """Puts the next parcel into `rows`. False at the end of the data."""
        if self._put_aside is not None:
            (self._reading, self._parcel), self._put_aside = self._put_aside, None
            self.rows = self._reading.rows
            if self.rows:
                return True
        self._first = None
        parcel = self._next_parcel()
        if parcel is None:
            return False
        began = time.monotonic()
        try:
            rows = self._executor.codec.deliver(parcel)
        except Exception as error:
            self._fail(error)
            raise
        self._consumption.received(began, parcel.length)
        if self._keeps_first and self.place()[0] == self.start.taken:
            self._first = trees.owned(rows[:1]), row(parcel.hints, 0)
        rows.reverse()
        self._parcel = parcel
        self._read(rows, parcel.length, parcel.hints)
        self.error = None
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
                return early.parcel is not None and early.parcel.kind == DATA and self.refill()
        return False

    def _take_early(self) -> Delivery:
        early = self._early.pop()
        if isinstance(early, Exception):
            raise early
        return early

    def blocks(self) -> Iterator[Block]:
        while (parcel := self._next_parcel()) is not None:
            self._parcel, self.error = parcel, None
            self._read([], parcel.length, parcel.hints)
            self.finish_parcel()
            yield self._executor.codec.receive(parcel)

    def _fail(self, error: BaseException) -> BaseException:
        position, epoch = self.place()[0], self.start.epoch
        if epoch >= 0 and error is not INTERRUPTED:
            error.add_note(f"It came in place of element {position} of epoch {epoch}.")
        self.error = error
        self._consumption.end()
        return error

    def _next_parcel(self) -> Parcel | None:
        """Leaves `error` set, for the caller to clear once the parcel is safe with it."""
        if self.error is not None:
            raise self.error
        while True:
            try:
                parcel = self._await_parcel()
            except Lost as lost:
                failure: BaseException = lost
            else:
                if parcel is None or parcel.kind == DATA:
                    return parcel
                block = self._executor.codec.receive(parcel)
                failure = block.error if isinstance(block, Failure) else INTERRUPTED
            if not isinstance(failure, Lost):
                if isinstance(failure, Breakdown):
                    failure = not_replayable(self._last_loss, *failure.args)
                raise self._fail(failure)
            self.recover(failure, stacklevel=6)

    def recover(self, lost: Lost, stacklevel: int) -> None:
        self.error = INTERRUPTED
        self.abandon()
        latest = self._executor.report(patience=TICK_SECONDS).lost
        self._executor.restart()
        if error := self._deaths.verdict(lost, latest, self.place()[0]):
            raise self._fail(error)
        self._finish_the_pass_before()
        self._begin(self._deaths.cautions)
        self._last_loss, self.error = lost, None
        message = f"{lost}. The loader has started new workers, which redo what was lost."
        warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)

    def _await_parcel(self) -> Parcel | None:
        if not self.ended:
            self._consumption.begin()
        if self.ended or not (self._opening and self.place()[0]):
            return self._receive(None)
        with Progress("Resuming", None) as progress:

            def show() -> None:
                if progress.is_due:
                    done, total = self._executor.report(patience=TICK_SECONDS).replay
                    detail = f"{done:,} of {total:,} elements replayed" if total else "reading"
                    progress.show(done, detail, total or None)

            return self._receive(show if progress.visible else None)

    def _receive(self, tick: Tick | None) -> Parcel | None:
        executor, job, since = self._executor, self._finished.job, 0.0
        try:
            while not self.ended:
                # A Ctrl-C outside `wait` may lose a parcel, and going on would hide that.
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
                        tick = _both(self.time_limit(), tick)
                        executor.request(Stalled(*self._finished))
                    executor.wait(tick)
                elif delivery.job != job:
                    if delivery.parcel is not None:
                        executor.codec.receive(delivery.parcel)
                elif delivery.parcel is None:
                    self.ended, self.error = True, None
                    self._consumption.end()
                else:
                    self._wants_receipt = delivery.wants_receipt
                    self.skips += delivery.skips
                    return delivery.parcel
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


def closed_early() -> PipelineError:
    return PipelineError("This iterator's loader was closed before the data ended.")


INTERRUPTED = PipelineError(
    "This iterator was interrupted while it received elements, and may have lost some. To go on "
    "from here, call loader.load_state_dict(loader.state_dict()) and iterate the loader anew."
)
