"""What runs in a worker of a `DataLoader`, or in the caller if it has none.

A worker's first request of an epoch says where it starts. Each result says where the worker is
after it, so the trainer can always bring a new worker to where the last batch was taken.
An error is a result like any other, since the caller may catch it and go on.
"""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, IterDataPipe, MapDataPipe, graph_settings
from torch.utils.data._utils import worker as torch_worker

from headrace.data.digests import running_digests
from headrace.data.keys import hash_ints
from headrace.executors.packing import exceptions
from headrace.graph.state.own_state import has_own_state
from headrace.integrations.pytorch import draws, own_states, transport
from headrace.integrations.pytorch.sampling import up_to
from headrace.support.errors import PipelineError, StateError
from headrace.worker.loop import Interrupted

BATCH, ERROR, END, DIVERGED = range(4)
"""The kinds of result. `DIVERGED` means that a stream gave other batches when it was replayed."""

NOT_REPLAYABLE = (
    "The DataLoader cannot go on from its place: its IterableDataset gave other batches when the "
    "epoch so far was run again, so some examples would be repeated and others lost. Give the "
    "dataset or its iterator state_dict and load_state_dict, or make it give the same each time. "
    "With no workers, it must not draw from a global generator that the loop draws from too. "
    "To start the epoch over, load no state."
)


class WorkerPosition(NamedTuple):
    """How far one worker has got in an epoch. A saved state has these fields, in this order."""

    batches: int = 0
    digest: int = 0
    has_ended: bool = False
    snapshot: dict[str, Any] | None = None
    """Its generators, and its dataset's own state, after the number of batches that it names."""


class WorkerStart(NamedTuple):
    worker: int
    position: WorkerPosition
    base_seed: int
    passes: int
    """How many epochs persistent workers have had since that seed was drawn."""

    pipe_seed: int | None
    rank: int
    ranks: int


class BatchRequest(NamedTuple):
    number: int
    indices: Any
    start: WorkerStart | None


class BatchResult(NamedTuple):
    number: int
    kind: int
    value: Any
    position: WorkerPosition
    """Where the worker is after this batch. It has a snapshot only if that is new."""


class Fetcher:
    """`read` and `collate` are the two stages that each request goes through."""

    def __init__(self, loader: Any) -> None:
        self._dataset, self._collate = loader.dataset, loader.collate_fn
        self._initialise = loader.worker_init_fn
        self._workers = int(loader.num_workers)
        self._is_batched = loader._auto_collation
        self._batch_size, self._drop_last = loader.batch_size, loader.drop_last
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._snapshot_every = loader.snapshot_every_n_steps
        self._start: WorkerStart | None = None
        self._failure: BaseException | None = None
        self._position = WorkerPosition()
        self._iterator: Iterator[Any] | None = None
        self._is_spent = False
        self.at_hand: list[BatchResult] = []
        """With no workers, results stay here, so that nothing copies them."""

    def read(self, argument: Any) -> BatchResult:
        request: BatchRequest = pickle.loads(argument) if self._workers else argument
        try:
            if request.start is not None and not self._open(request.start):
                return BatchResult(request.number, DIVERGED, None, self._position)
            if self._start is None:  # It stands in for a dead worker, and will not be heard.
                raise PipelineError("A worker got a request before its start.")
            if not self._is_stream and self._workers:
                seeds = self._start.base_seed, self._start.passes, self._start.rank
                draws.seed_globals(hash_ints(*seeds, request.number))
            found = self._rows(request.indices)
        except Interrupted:
            raise
        except BaseException as error:
            return self._failed(request.number, error)
        return BatchResult(request.number, BATCH if found else END, found, self._position)

    def collate(self, read: BatchResult) -> Any:
        result = read
        try:
            if read.kind == BATCH:
                result = read._replace(value=self._collate(read.value.pop()))
            result = result._replace(position=self._advance(result))
            return self._sent(result)
        except Interrupted:
            raise
        except BaseException as error:
            position = (
                self._advance(read._replace(kind=ERROR)) if result is read else result.position
            )
            return self._sent(self._failed(read.number, error)._replace(position=position))

    def _failed(self, number: int, error: BaseException) -> BatchResult:
        if self._workers:
            if not isinstance(error, Exception):  # as from sys.exit
                cause, error = error, RuntimeError(f"A DataLoader worker got {error!r}.")
                error.__cause__ = cause
            worker = self._start.worker if self._start else "that stands in"
            error.add_note(f"Raised in DataLoader worker process {worker}, for batch {number}.")
        value = exceptions.pack(error, type(error)) if self._workers else error
        return BatchResult(number, ERROR, value, self._position)

    def _sent(self, result: BatchResult) -> Any:
        if not self._workers:
            return self.at_hand.append(result)
        data, arrays = transport.pack(result)
        return result.number, data, *arrays

    def _open(self, start: WorkerStart) -> bool:
        """Goes to the start's position, and returns false if a replay has given other batches."""
        is_new, self._start = self._start is None, start
        self._position, self._iterator, self._is_spent = WorkerPosition(), None, False
        if start.pipe_seed is not None:
            generator = torch.Generator().manual_seed(start.pipe_seed)
            graph_settings.apply_random_seed(self._dataset, generator)
        self._held = draws.OrderState(None)  # in case the next line raises
        if is_new:
            self._become_worker(start)
        position, snapshot = start.position, start.position.snapshot
        self._held = draws.OrderState(self._dataset)
        if not (position.batches or (is_new and self._workers)):
            snapshot = None
        with contextlib.nullcontext() if self._workers or not snapshot else draws.globals_kept():
            if snapshot is not None:
                self._restore(snapshot, is_within=bool(position.batches))
            else:
                # A dataset may have no state before its `__iter__`, where torchdata never asks.
                own = position.snapshot["own"] if position.snapshot else {}
                self._position = WorkerPosition(snapshot=self._snapshot(0, 0, own))
            self._is_spent |= position.has_ended
            if self._is_stream and position.batches and not position.has_ended:
                self._replay(position.batches)
                return self._position.digest == position.digest
        self._position = self._position._replace(batches=position.batches)
        return True

    def _become_worker(self, start: WorkerStart) -> None:
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            shards = start.ranks * max(1, self._workers)
            own = start.worker * start.ranks + start.rank
            graph_settings.apply_sharding(self._dataset, shards, own)
        if not self._workers:
            return
        torch.set_num_threads(1)
        transport.stack_in_our_memory()
        # As torch seeds them. Workers that replace persistent ones must not draw the same again.
        base_seed = start.base_seed + start.passes * self._workers
        seed = base_seed + start.worker
        random.seed(seed)
        torch.manual_seed(seed)
        np.random.seed(torch_worker._generate_state(base_seed, start.worker))  # type: ignore[no-untyped-call]
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=start.worker, num_workers=self._workers, seed=seed, dataset=self._dataset
        )
        try:
            if self._initialise is not None:
                self._initialise(start.worker)
        except Exception as error:
            self._failure = error

    def _rows(self, indices: Any) -> list[Any]:
        """A list with the argument of the next `collate_fn` call, or an empty one at the end."""
        if self._is_spent:
            return []
        if self._failure is not None:
            self._is_spent = self._is_stream
            raise self._failure
        dataset = self._dataset
        if self._is_stream:
            return self._next_rows()
        if not self._is_batched:
            return [dataset[indices]]
        if getattr(dataset, "__getitems__", None):
            return [dataset.__getitems__(indices)]
        return [[dataset[index] for index in indices]]

    def _next_rows(self) -> list[Any]:
        if self._iterator is None:
            self._is_spent = True  # if this raises
            self._iterator, self._is_spent = iter(self._dataset), False
        size = self._batch_size if self._is_batched else 1
        rows = up_to(size, self._iterator)
        self._is_spent = len(rows) < size
        if not self._is_batched or not rows:
            return rows
        return [] if self._is_spent and self._drop_last else [rows]

    def _advance(self, result: BatchResult) -> WorkerPosition:
        """Moves the worker's position past `result`, and takes a snapshot if one is due."""
        batches, digest, _, snapshot = self._position
        if result.kind == END:  # A persistent worker starts its next epoch from here.
            self._iterator, self._is_spent = None, False
            own = own_states.save(self._dataset) if self._failure is None else {}
            snapshot, self._is_spent = self._snapshot(0, 0, own), True
        elif result.kind != DIVERGED:
            batches += 1
            if self._is_stream and result.kind == BATCH:
                digest = int(running_digests([result.value], digest)[0])
            if self._changes() and not (batches - 1) % self._snapshot_every:
                snapshot = self._snapshot(
                    batches, digest, own_states.save(self._dataset, self._iterator)
                )
        self._position = WorkerPosition(batches, digest)
        return WorkerPosition(batches, digest, result.kind == END, snapshot)

    def _changes(self) -> bool:
        """Whether a snapshot after a batch tells more than the one at the start."""
        has_own = has_own_state(self._dataset) or has_own_state(self._iterator)
        return self._failure is None and (
            has_own or (not self._is_stream and bool(self._held.generators))
        )

    def _snapshot(self, batches: int, digest: int, own: dict[str, Any]) -> dict[str, Any]:
        return {
            "batches": batches,
            "digest": digest,
            "is_spent": self._is_spent,
            "own": own,
            "held": self._held.save(),
            "globals": draws.save_globals() if self._is_stream else {},
        }

    def _restore(self, snapshot: dict[str, Any], *, is_within: bool) -> None:
        """At an epoch's start, the dataset has the trainer's `set_epoch`, which must stand."""
        self._position = WorkerPosition(snapshot["batches"], snapshot["digest"])
        self._is_spent = snapshot["is_spent"]
        if self._is_stream and snapshot["batches"]:
            self._iterator = own_states.resumed(self._dataset, snapshot["own"])
        else:
            own_states.load(self._dataset, snapshot["own"])
        self._held.restore(snapshot["held"], with_epochs=is_within)
        draws.restore_globals(snapshot["globals"])

    def _replay(self, batches: int) -> None:
        while self._position.batches < batches:
            digest = self._position.digest
            with contextlib.suppress(Exception):  # The caller has gone on after this error before.
                if not (found := self._rows(None)):
                    return
                digest = int(running_digests([self._collate(found[0])], digest)[0])
            self._position = WorkerPosition(self._position.batches + 1, digest)


def error_of(result: BatchResult) -> BaseException:
    if result.kind == DIVERGED:
        return StateError(NOT_REPLAYABLE)
    if isinstance(result.value, BaseException):
        return result.value
    return exceptions.unpack(result.value)[0]
