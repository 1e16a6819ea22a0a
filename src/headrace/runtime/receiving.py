"""The consumer's end of one job."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from headrace.core.blocks import Block
from headrace.core.errors import PipelineError
from headrace.runtime.messages import Begin, Parcel, Stalled, Taken

if TYPE_CHECKING:
    from headrace.runtime.executor import Executor


class Receiver:
    """Takes parcels from the buffer, and tells the coordinator of the room that this makes."""

    def __init__(self, executor: Executor, job: int, epoch: int) -> None:
        self._executor = executor
        self._epoch = epoch
        self._finished = Taken(job, 0, 0, 0)
        self._parcel: Parcel | None = None
        self._wants_receipt = True
        self.rows: list[Any] = []
        """What is left of the current parcel, last first."""

        self.ended = False
        self.error: BaseException | None = None
        self.wait_seconds = 0.0
        executor.request(Begin(job, epoch))

    def taken(self) -> Taken:
        """With the part of the current parcel that is gone."""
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
        self.rows.clear()

    def refill(self) -> bool:
        """Puts the next parcel into `rows`. False at the end of the data."""
        parcel = self._next_parcel()
        if parcel is None:
            return False
        try:
            rows = self._executor.codec.deliver(parcel)
        except BaseException as error:
            position = self._finished.elements
            error.add_note(f"It came in place of element {position} of epoch {self._epoch}.")
            self.error = error
            raise
        rows.reverse()
        self._parcel, self.rows = parcel, rows
        self.error = None
        return True

    def blocks(self) -> Iterator[Block]:
        while (parcel := self._next_parcel()) is not None:
            self._parcel, self.error = parcel, None
            self.finish_parcel()
            yield self._executor.codec.receive(parcel)

    def _next_parcel(self) -> Parcel | None:
        """Leaves `error` set, for the caller to clear once the parcel is safe with it."""
        if self.error is not None:
            raise self.error
        executor, job, stalled = self._executor, self._finished.job, False
        while not self.ended:
            # A Ctrl-C outside `wait` may lose a parcel, and going on would hide that.
            self.error = _INTERRUPTED
            try:
                delivery = executor.poll()
            except Exception as error:
                self.error = error
                raise
            if delivery is None:
                self.error = None
                started = time.perf_counter()
                if not stalled:
                    stalled = True
                    executor.request(Stalled(*self._finished))
                executor.wait()
                self.wait_seconds += time.perf_counter() - started
            elif delivery.job != job:
                if delivery.parcel is not None:
                    executor.codec.receive(delivery.parcel)
            elif delivery.parcel is None:
                self.ended, self.error = True, None
            else:
                self._wants_receipt = delivery.wants_receipt
                return delivery.parcel
        return None


def closed_early() -> PipelineError:
    return PipelineError("This iterator's loader was closed before the data ended.")


_INTERRUPTED = PipelineError(
    "This iterator was interrupted while it received elements, and may have lost some. "
    "Iterate the loader anew."
)
