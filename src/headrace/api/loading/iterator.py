"""What `iter(loader)` gives."""

from __future__ import annotations

from typing import TYPE_CHECKING, Generic, Self, TypeVar

from headrace.api.loading.receiver import Receiver
from headrace.protocol.executor import closed_early

if TYPE_CHECKING:
    from headrace.api.loading.loader import Loader
    from headrace.api.loading.turns import Turn

T_co = TypeVar("T_co", covariant=True)


class LoaderIterator(Generic[T_co]):
    """It keeps its loader alive, so `for x in dataset.prefetch()` works and cleans up after."""

    __slots__ = ("_loader", "_turn")

    def __init__(self, loader: Loader[T_co], turn: Turn) -> None:
        self._loader = loader
        self._turn = turn

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        with self._loader._reading:
            receiver = self._receiver()
            if not receiver.rows:
                self._refill(receiver)
            rows = receiver.rows
            element: T_co = rows.pop()
            if not rows:
                receiver.finish_block()
            return element

    def _peek(self) -> T_co:
        """The next element, which does not count as taken yet."""
        with self._loader._reading:
            receiver = self._receiver()
            if not receiver.rows:
                self._refill(receiver)
            element: T_co = receiver.rows[-1]
            return element

    def _is_at_end(self) -> bool:
        """It waits for the next element. An error comes again at that one's turn."""
        try:
            LoaderIterator._peek(self)
        except Exception as error:
            return isinstance(error, StopIteration)
        return False

    def _receiver(self) -> Receiver:
        return self._turn.receiver or self._loader._give_back(self._turn)

    def _refill(self, receiver: Receiver) -> None:
        if self._loader._closed and not (receiver.ended or receiver.error):
            raise closed_early()
        if not receiver.refill():
            raise StopIteration
