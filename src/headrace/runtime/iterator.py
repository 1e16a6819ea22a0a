"""What `iter(loader)` gives."""

from __future__ import annotations

from typing import TYPE_CHECKING, Generic, TypeVar

from headrace.core._native import Taker
from headrace.runtime.receiving import Receiver, closed_early

if TYPE_CHECKING:
    from headrace.runtime.loader import Loader

T_co = TypeVar("T_co", covariant=True)


class LoaderIterator(Taker, Generic[T_co]):
    """It keeps its loader alive, so `for x in dataset.prefetch()` works and cleans up after."""

    __slots__ = ("_loader", "_number", "_receiver")

    def __init__(self, loader: Loader[T_co], receiver: Receiver, number: int) -> None:
        self._loader = loader
        self._receiver = receiver
        self._number = number
        self._rows: list[T_co] = []

    def _next_at_an_edge(self) -> T_co:
        receiver = self._receiver
        self._stop_if_replaced()
        if not receiver.rows:
            self._refill()
        self._rows = receiver.rows
        element = self._rows.pop()
        if not receiver.rows:
            receiver.finish_parcel()
        return element

    def _stop_if_replaced(self) -> None:
        if self._number != self._loader._iterator and self._receiver.error is None:
            raise StopIteration

    def _refill(self) -> None:
        receiver = self._receiver
        if self._loader._closed and not (receiver.ended or receiver.error):
            raise closed_early()
        if not receiver.refill():
            raise StopIteration
