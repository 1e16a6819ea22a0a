"""The consumer's end of one epoch."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from headrace.core.blocks import Block, Failure
from headrace.core.errors import Breakdown, PipelineError
from headrace.core.hints import Hints, Texts, row
from headrace.core.progress import Progress
from headrace.runtime.deadline import Deadline
from headrace.runtime.messages import DATA, Begin, Delivery, Parcel, Stalled, Taken
from headrace.runtime.recovery import Cautions, Deaths, Lost, not_replayable

if TYPE_CHECKING:
    from headrace.runtime.executor import Executor
    from headrace.runtime.history import Consumption
    from headrace.runtime.place import Place


Tick = Callable[[], None]
"""Is called now and then during a wait."""

TICK_SECONDS = 0.1


class _Reading(NamedTuple):
    """One value, so that a signal handler which saves a state never finds it half changed."""

    rows: list[Any]
    """What is left of the current parcel, last first."""

    first: int
    end: int
    hints: Texts
    before: tuple[Texts, int]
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
    ) -> None:
        self._executor = executor
        self._jobs = jobs
        self._consumption = consumption
        self._timeout = timeout
        self.start = start
        self.rows: list[Any] = []
        hints = Texts(start.hint)
        self._reading = _Reading(self.rows, start.taken, start.taken, hints, (hints, 0))
        self._deaths = Deaths()
        self._last_loss: Lost | None = None
        self.ended = False
        self.error: BaseException | None = None
        self._begin({})

    def _begin(self, cautions: Cautions) -> None:
        self._finished = Taken(next(self._jobs), 0, 0, 0)
        self._parcel: Parcel | None = None
        self._early: list[Delivery | Exception] = []
        self._wants_receipt = True
        count, hints, index = self.place()
        self._opening = True
        hint = row(hints.hints, index)
        self._executor.request(Begin(self._finished.job, self.start.epoch, count, hint, cautions))

    def place(self) -> tuple[int, Texts, int]:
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
        self._finished, self._parcel = self.taken(), None
        if self._wants_receipt:
            self._executor.request(self._finished)

    def abandon(self) -> None:
        self._finished, self._parcel = self.taken(), None
        rows = self.rows
        self._read([], 0, None)
        rows.clear()
        self._consumption.end()

    def _read(self, rows: list[Any], length: int, hints: Hints) -> None:
        count, texts, index = self.place()
        self._reading = _Reading(rows, count, count + length, Texts(hints), (texts, index))
        self.rows = rows

    def refill(self) -> bool:
        """Puts the next parcel into `rows`. False at the end of the data."""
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
        rows.reverse()
        self._parcel = parcel
        self._read(rows, parcel.length, parcel.hints)
        self.error = None
        return True

    def refill_if_ready(self) -> bool:
        """`refill`, if that needs no wait. An end, a failure or a loss is kept for its turn."""
        if self.error is None and not (self.ended or self._early):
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
