"""What `iter(DataLoader)` gives: it keeps its workers supplied, and hands their results on.

Only a batch that the caller takes moves the epoch's progress on. After a worker's death, or when
another iterator has taken the workers, all pending requests are sent again from that progress. So
no batch is lost or repeated. A lock lets several threads read from one iterator.
"""

import pickle
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch.utils.data.dataloader import _BaseDataLoaderIter

from headrace.integrations.pytorch import fetching
from headrace.integrations.pytorch.epoch import EpochProgress
from headrace.integrations.pytorch.fetching import BatchRequest, BatchResult, WorkerStart
from headrace.integrations.pytorch.pool import WorkerGroup, window_of
from headrace.protocol.messages import Call
from headrace.support.errors import WorkerDied


class TimedOut(TimeoutError, RuntimeError):
    """It is both the `RuntimeError` that torch raises and the `TimeoutError` of a `Loader`."""


class BatchIterator(_BaseDataLoaderIter):
    """It shares only its type with torch's, by which trainers know what they must not pickle."""

    def __init__(self, loader: Any, epoch: EpochProgress) -> None:
        self._loader, self._lock = loader, threading.RLock()
        self._window = window_of(loader)
        self._begin(epoch)

    def _begin(self, epoch: EpochProgress) -> None:
        self._epoch = epoch
        self._pool: WorkerGroup | None = None
        self._results: Iterator[BatchResult] = iter(())
        self._started: set[int] = set()
        self._failure: BaseException | None = None
        if self._loader.num_workers and not epoch.is_spent:
            self._request_more()

    def __len__(self) -> int:
        return len(self._loader._index_sampler)

    def __next__(self) -> Any:
        with self._lock:
            loader = self._loader
            if loader._loaded_state is not None and self._epoch is loader._latest_epoch:
                self._end()  # A subclass may keep one iterator for all its life.
                self._begin(loader._next_epoch())
            epoch = self._epoch
            while self._failure is None:
                if not (epoch.is_spent or epoch.wanted):
                    self._request_more()
                if epoch.is_spent:
                    self._end()
                    raise StopIteration
                result = self._receive()
                if result.kind == fetching.DIVERGED:
                    self._fail(fetching.error_of(result))
                    break
                epoch.take(result)
                if self._loader.num_workers:
                    self._request_more()
                if result.kind == fetching.BATCH:
                    self._check_length()
                    return result.value
                if result.kind == fetching.ERROR:
                    try:
                        raise fetching.error_of(result)
                    finally:
                        del result  # With the traceback, it would keep the workers in a cycle.
            assert self._failure is not None
            raise self._failure

    def _request_more(self) -> None:
        numbers = self._epoch.more(self._window)
        if self._has_pool():
            self._submit(numbers)
        elif self._epoch.wanted:
            self._take_a_pool()

    def _has_pool(self) -> bool:
        """A newer iterator takes the persistent workers, and this one then goes on with others."""
        return self._pool is not None and self._pool.user() is self

    def _take_a_pool(self) -> None:
        self._pool = pool = self._loader._pool_for(self._epoch)
        pool.user = weakref.ref(self)
        resubmit = weakref.WeakMethod(self._submit_all)
        self._results = pool.calls.begin(self._epoch.number, lambda: resubmit()())  # type: ignore[misc]
        self._submit_all()

    def _submit_all(self) -> None:
        self._started.clear()
        self._submit(sorted(self._epoch.wanted))

    def _submit(self, numbers: list[int]) -> None:
        epoch, calls = self._epoch, []
        for number in numbers:
            worker, indices = epoch.wanted[number]
            start = None
            if worker not in self._started:
                self._started.add(worker)
                start = WorkerStart(
                    worker, epoch.positions[worker], *epoch.seeds, *_rank_and_count()
                )
            request = BatchRequest(number, indices, start)
            # The process in between should not have to import what the indices are made of.
            argument = pickle.dumps(request, 5) if self._loader.num_workers else request
            calls.append(Call(number, worker, argument))
        assert self._pool is not None
        self._pool.calls.submit(calls)

    def _receive(self) -> BatchResult:
        if not self._has_pool():
            self._take_a_pool()
        try:
            return next(self._results)
        except TimeoutError as error:
            stacks = str(error).partition("\n")[2]
            message = f"DataLoader timed out after {self._loader.timeout:g} seconds.\n{stacks}"
            raise TimedOut(message) from None
        except WorkerDied as error:
            advice = str(error).replace("prefetch(workers=0)", "num_workers=0")
            raise self._fail(WorkerDied(advice)) from None

    def _fail(self, error: BaseException) -> BaseException:
        self._failure = error
        if self._pool is not None:
            self._pool.calls.close()
        return error

    def _end(self) -> None:
        self._epoch.has_ended = True
        if self._pool is not None and self._has_pool():
            self._pool.user = lambda: None
            self._pool.release()
        self._pool, self._results = None, iter(())

    def _check_length(self) -> None:
        stated = self._loader._IterableDataset_len_called
        if stated is not None and self._epoch.taken == stated + 1:
            warnings.warn(
                f"The length of the IterableDataset was reported to be {stated}, but it has given "
                "more batches than that. Each worker has a copy of it, which should give only its "
                "own part: see torch.utils.data.get_worker_info.",
                stacklevel=3,
            )

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """At exit, the workers have been ended already, and this module's names may be gone."""
        pool = vars(self).get("_pool")
        if pool is not None and not is_exiting() and pool.user() in (None, self):
            pool.release()


def _rank_and_count() -> tuple[int, int]:
    is_distributed = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if is_distributed else (0, 1)
