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
    from headrace.runtime.turns import Turn

T_co = TypeVar("T_co", covariant=True)


class PlacingIterator(LoaderIterator[T_co]):
    """While `reads_ahead()`, each element is only lent, and is taken when the next is asked for."""

    __slots__ = ("_last_receiver", "_lent", "_owed", "_placement", "_reads_ahead", "_started")

    def __init__(
        self,
        loader: Loader[T_co],
        turn: Turn,
        placement: Placement | None,
        reads_ahead: Callable[[], bool] | None,
    ) -> None:
        super().__init__(loader, turn)
        self._last_receiver = turn.receiver
        self._placement = placement
        self._reads_ahead = reads_ahead
        self._lent = False
        self._started: list[Any] = []
        self._owed: list[T_co] = []

    def __next__(self) -> T_co:
        with self._loader._reading:
            receiver = self._receiver()
            if receiver is not self._last_receiver:  # It has gone on after another's turn.
                self._last_receiver = receiver
                self._started.clear()
                if self._lent and self._turn.place is not None:
                    self._refill(receiver)
                else:
                    self._lent = False
            return self._next(receiver)

    def _next(self, receiver: Receiver) -> T_co:
        placement = self._placement
        if self._owed:
            return self._owed.pop()
        if self._lent:
            self._lent = False
            self._take(receiver)
        if not receiver.rows:
            self._started.clear()
            self._refill(receiver)
        element: T_co = receiver.rows[-1]
        if placement is not None:
            started = self._started.pop() if self._started else placement.start(element)
            element = placement.finish(started)
        if self._reads_ahead is not None and self._reads_ahead():
            self._lent = True
            return element
        self._take(receiver)
        if placement is not None and placement.starts_early:
            self._owed.append(element)  # so that a Ctrl-C in the next one's copy does not lose it
            self._start_next(receiver, placement)
            self._owed.clear()
        return element

    def _take(self, receiver: Receiver) -> None:
        if receiver.rows:  # closing the loader empties them
            receiver.rows.pop()
            if not receiver.rows:
                receiver.finish_parcel()

    def _start_next(self, receiver: Receiver, placement: Placement) -> None:
        try:
            if receiver.rows or receiver.refill_if_ready():
                self._started.append(placement.start(receiver.rows[-1]))
        except Exception:
            pass  # It is raised again at the next element's own turn.
