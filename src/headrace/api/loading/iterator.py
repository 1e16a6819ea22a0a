"""What `iter(loader)` gives."""

from typing import Generic, Self, TypeVar

from headrace.api.loading.driver import Driver
from headrace.api.loading.receiver import Receiver
from headrace.protocol.executor import closed_early

T_co = TypeVar("T_co", covariant=True)


class LoaderIterator(Generic[T_co]):
    """It keeps the driver alive, so `for x in dataset.prefetch()` works and cleans up after.

    Several threads may take from it.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._reading = driver.reading
        self._turn = driver.turns.begin()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        with self._reading:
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
        with self._reading:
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
        return self._turn.receiver or self._driver.give_back(self._turn)

    def _refill(self, receiver: Receiver) -> None:
        if self._driver.is_closed and not (receiver.ended or receiver.error):
            raise closed_early()
        if not receiver.refill():
            raise StopIteration
