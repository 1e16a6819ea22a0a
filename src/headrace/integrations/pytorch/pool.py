"""The workers of a `DataLoader`: a `CallLoader` that runs a `Fetcher`."""

import dataclasses
import math
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from headrace.api.loading.calls import CallLoader
from headrace.api.loading.device_transfer import DeviceTransfer
from headrace.diagnosis.stats import Stats
from headrace.integrations.pytorch import transport
from headrace.integrations.pytorch.fetching import (
    BATCH,
    ERROR,
    BatchResult,
    Fetcher,
    WorkerPosition,
)
from headrace.integrations.transfers.torch_tensors import Pinning
from headrace.support.system import machine


def window_of(loader: Any) -> int:
    """How many batches are asked for ahead of the caller."""
    return int(loader.num_workers * (loader.prefetch_factor or 0)) or 1


class WorkerGroup:
    """Unless the group `lasts`, its workers end with their iterator. Its statistics remain."""

    def __init__(self, loader: Any, *, lasts: bool) -> None:
        fetcher = Fetcher(loader)
        self.lasts = lasts
        self.user: Callable[[], object] = lambda: None
        """A weak reference to the iterator that reads from these workers now."""

        self.digest: int | None = None
        self._owner = os.getpid()
        self._workers, self._factor = loader.num_workers, loader.prefetch_factor
        self.calls = CallLoader(
            {"dataset": fetcher.read, "collate_fn": fetcher.collate},
            workers=loader.num_workers,
            window=window_of(loader),
            ordered=getattr(loader, "in_order", True),
            timeout=float(loader.timeout) or None,
            transfer=_transfer(loader, fetcher.at_hand),
            context=loader.multiprocessing_context or multiprocessing.get_context(),
            holders=[loader.dataset, loader.collate_fn],
        )

    @property
    def is_usable(self) -> bool:
        return self._owner == os.getpid() and not self.calls._driver.is_closed

    def release(self) -> None:
        if self.is_usable:
            self.calls.end()
            if not self.lasts:
                self.calls.close()

    def end(self) -> None:
        """Ends the workers now, or with their iterator if one still reads from them."""
        self.lasts = False
        if self.user() is None:
            self.release()

    def stats(self) -> Stats:
        stats = self.calls.stats()
        state = "This epoch is over."
        if self.is_usable and self.user() is not None:
            ahead = self._workers * (self._factor or 0)
            state = f"It makes up to {ahead} batches ahead: num_workers times prefetch_factor."
        return dataclasses.replace(stats, advice=tuple(self._advice(stats)), buffer_state=state)

    def _advice(self, stats: Stats) -> Iterator[str]:
        """The verdict's advice, in the terms of a `DataLoader`'s arguments."""
        cores = machine.usable_cores()
        if not self._workers:
            if stats.advice:
                yield "Set num_workers, so that batches are made ahead."
        elif stats.slow_side == "epochs":
            if not self.lasts:
                yield "Set persistent_workers=True, so that workers need not start in each epoch."
            yield "Call iter(loader) before other work, such as validation, and loop over it after."
        elif stats.slow_side == "bursts":
            yield f"Raise prefetch_factor from {self._factor}, so that the buffer covers the gaps."
        elif stats.slow_side == "producer":
            wanted = math.ceil(self._workers / max(0.1, 1 - stats.wait_share))
            if self._workers < cores:
                yield f"More workers would help: num_workers={min(cores, wanted + 1)}."
            else:
                yield f"All {cores} cores are in use. More workers help only if they wait on I/O."


class _Unpacking(DeviceTransfer):
    """Turns what a worker has sent into a result. With no workers, the result is `at_hand`."""

    def __init__(self, at_hand: list[BatchResult], pin: Callable[[Any], Any] | None = None) -> None:
        self._at_hand, self._pin = at_hand, pin

    def start(self, element: Any) -> BatchResult:
        try:
            result: BatchResult
            result = self._at_hand.pop() if element is None else transport.unpack(*element[1:])
            number = result.number
            if self._pin is not None and result.kind == BATCH:
                result = result._replace(value=self._pin(result.value))
        except Exception as error:
            return BatchResult(element[0] if element else number, ERROR, error, WorkerPosition())
        return result


class _UnpackingOnAThread(Pinning):
    def __init__(self, unpacking: _Unpacking) -> None:
        super().__init__()
        self._unpacking = unpacking

    def start(self, element: Any) -> BatchResult:
        self._choose_device()
        return self._unpacking.start(element)


def _transfer(loader: Any, at_hand: list[BatchResult]) -> DeviceTransfer:
    if not loader.pin_memory:
        return _Unpacking(at_hand)
    if torch.cuda.is_available():
        return _UnpackingOnAThread(_Unpacking(at_hand, pin_memory))
    if torch.xpu.is_available():
        return _Unpacking(at_hand, pin_memory)
    warnings.warn("pin_memory is set, but there is no device to pin memory for.", stacklevel=6)
    return _Unpacking(at_hand)
