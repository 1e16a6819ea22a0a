"""The iterator of a loader with `to=`, which hands each element to a `DeviceTransfer`.

An element counts as taken only once it leaves the receiver's rows. So whatever is done with it
before that, such as starting its copy to a device, shows in no state.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import weakref
from typing import Any, TypeVar

from headrace.api.loading.driver import Driver
from headrace.api.loading.iterator import LoaderIterator
from headrace.api.loading.receiver import Receiver

T_co = TypeVar("T_co", covariant=True)


class DeviceTransfer:
    """`finish(start(element))` is the element on its device. The original is left as it was."""

    starts_early = False
    """Whether to call `start` an element ahead, if that is ready. It must return at once."""

    starts_on_a_thread = False
    """Whether a thread calls `start` an element ahead, as soon as that has come."""

    def prepare_thread(self) -> None:
        """Called on that thread before its first `start`, which is never the first of all."""

    def start(self, element: Any) -> Any:
        raise NotImplementedError

    def finish(self, started: Any) -> Any:
        return started


class TransferringIterator(LoaderIterator[T_co]):
    def __init__(self, driver: Driver, transfer: DeviceTransfer) -> None:
        super().__init__(driver)
        self._last_receiver = self._turn.receiver
        self._transfer = transfer
        self._started: list[Any] = []
        self._owed: list[T_co] = []
        self._wishes: queue.SimpleQueue[bool] | None = None

    def __next__(self) -> T_co:
        with self._reading:
            return self._owed.pop() if self._owed else self._next()

    def _peek(self) -> T_co:
        with self._reading:
            receiver = self._receiver()
            if receiver is not self._last_receiver or not receiver.rows:
                self._last_receiver = receiver  # It may have gone on after another's turn.
                self._started.clear()
            if not self._started:
                self._started.append(self._transfer.start(super()._peek()))
            element: T_co = self._transfer.finish(self._started[0])
            return element

    def _next(self) -> T_co:
        element, transfer, receiver = self._peek(), self._transfer, self._receiver()
        self._started.clear()
        if receiver.rows:  # Closing the loader empties them.
            receiver.rows.pop()
            if not receiver.rows:
                receiver.finish_block()
        if transfer.starts_on_a_thread and not self._driver.options.is_inline:
            self._wake_thread()
        elif transfer.starts_early:
            self._owed.append(element)  # so that a Ctrl-C in the next one's copy does not lose it
            self._start_next(receiver)
            self._owed.clear()
        return element

    def _start_next(self, receiver: Receiver) -> None:
        with contextlib.suppress(Exception):  # It is raised again at the next element's own turn.
            if not self._started and (receiver.rows or receiver.refill_if_ready()):
                self._started.append(self._transfer.start(receiver.rows[-1]))

    def _wake_thread(self) -> None:
        if self._wishes is None:
            self._wishes = queue.SimpleQueue()
            weakref.finalize(self, self._wishes.put, False)
            arguments = weakref.ref(self), self._transfer, self._wishes
            threading.Thread(None, _start_ahead, "headrace-copy", arguments, daemon=True).start()
        if self._wishes.empty():
            self._wishes.put(True)

    def _start_or_await(self) -> Receiver | None:
        """Starts the next element, or else gives the receiver to which that is yet to come."""
        with self._reading:
            receiver = self._turn.receiver
            if receiver is None or receiver is not self._last_receiver or self._driver.is_closed:
                return None
            self._start_next(receiver)
            return receiver if receiver.expects_more else None


def _start_ahead(
    reference: weakref.ref[TransferringIterator[Any]],
    transfer: DeviceTransfer,
    wishes: queue.SimpleQueue[bool],
) -> None:
    """It waits with no hold on the iterator, so that dropping that still ends the workers."""

    def start_or_await() -> Receiver | None:
        iterator = reference()
        return None if iterator is None else iterator._start_or_await()

    transfer.prepare_thread()
    while wishes.get():
        with contextlib.suppress(OSError, ValueError):  # The loader was closed meanwhile.
            while (receiver := start_or_await()) is not None:
                receiver.wait_briefly()


def iterator_for(driver: Driver, transfer: DeviceTransfer | None) -> LoaderIterator[Any]:
    """An iterator over the pass that the driver has begun."""
    return LoaderIterator(driver) if transfer is None else TransferringIterator(driver, transfer)
