"""The iterator of a loader with `to=`, and of one whose consumer reads an element ahead.

An element counts as taken only once it leaves the receiver's rows. So whatever is done with it
before that, such as starting its copy to a device, shows in no state.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from headrace.runtime.iterator import LoaderIterator
from headrace.runtime.receiving import Receiver

if TYPE_CHECKING:
    from headrace.frameworks.placement import Placement
    from headrace.runtime.loader import Loader

T_co = TypeVar("T_co", covariant=True)


class PlacingIterator(LoaderIterator[T_co]):
    """While `reads_ahead()`, each element is only lent, and is taken when the next is asked for."""

    __slots__ = ("_lent", "_owed", "_placement", "_reads_ahead", "_started")

    def __init__(
        self,
        loader: Loader[T_co],
        receiver: Receiver,
        number: int,
        placement: Placement | None,
        reads_ahead: Callable[[], bool] | None,
    ) -> None:
        super().__init__(loader, receiver, number)
        self._placement = placement
        self._reads_ahead = reads_ahead
        self._lent = False
        self._started: list[Any] = []
        self._owed: list[T_co] = []

    def __next__(self) -> T_co:
        receiver, placement = self._receiver, self._placement
        self._stop_if_replaced()
        if self._owed:
            return self._owed.pop()
        if self._lent:
            self._lent = False
            self._take()
        if not receiver.rows:
            self._started.clear()
            self._refill()
        element: T_co = receiver.rows[-1]
        if placement is not None:
            started = self._started.pop() if self._started else placement.start(element)
            element = placement.finish(started)
        if self._reads_ahead is not None and self._reads_ahead():
            self._lent = True
            return element
        self._take()
        if placement is not None and placement.starts_early:
            self._owed.append(element)  # so that a Ctrl-C in the next one's copy does not lose it
            self._start_next(placement)
            self._owed.clear()
        return element

    def _take(self) -> None:
        receiver = self._receiver
        if receiver.rows:  # closing the loader empties them
            receiver.rows.pop()
            if not receiver.rows:
                receiver.finish_parcel()

    def _start_next(self, placement: Placement) -> None:
        receiver = self._receiver
        try:
            if receiver.rows or receiver.refill_if_ready():
                self._started.append(placement.start(receiver.rows[-1]))
        except Exception:
            pass  # It is raised again at the next element's own turn.
