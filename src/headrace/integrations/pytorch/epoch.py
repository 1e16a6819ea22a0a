"""How far one pass of a `DataLoader` has got, and which worker is asked for what next.

It holds no process, so the loader can keep it for `state_dict` after its iterator has been dropped.
Requests go to the workers in turn, as in torch, so that each has the batches that it would there.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, IterDataPipe

from headrace.integrations.pytorch.fetching import END, BatchResult, WorkerPosition
from headrace.integrations.pytorch.sampling import SamplerPass


class PendingBatch(NamedTuple):
    worker: int
    indices: Any


class EpochSeeds(NamedTuple):
    base: int
    passes: int
    """How many epochs persistent workers have had since `base` was drawn."""

    pipe: int | None = None


class EpochProgress:
    def __init__(self, loader: Any, number: int) -> None:
        self.number = number
        self.sampling = SamplerPass(loader)
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.positions = [WorkerPosition()] * max(1, loader.num_workers)
        self.seeds = EpochSeeds(0, 0)
        self.taken = self._taken_before = 0
        self.is_spent = self.has_ended = False
        """Whether nothing is left, and whether the caller has been told so."""

        self.wanted: dict[int, PendingBatch] = {}
        """The requests that workers have, by number."""

        self._to_redo: dict[int, Any] = {}
        self._in_order = getattr(loader, "in_order", True)
        self._turn = self._requests = 0
        self._last: tuple[int, PendingBatch, WorkerPosition] | None = None

    def begin(self, loader: Any, persistent: EpochSeeds | None) -> None:
        """Draws the epoch's seeds in torch's order, which starts some samplers twice."""
        pipe = _pipe_seed(loader) if isinstance(loader.dataset, IterDataPipe) else None
        if persistent is None:
            self.sampling.start()
            self.seeds = EpochSeeds(_draw(loader), 0, pipe)
        else:
            self.seeds = EpochSeeds(persistent.base, persistent.passes + 1, pipe)
        if loader.num_workers:
            self.sampling.start()
            if pipe is not None and persistent is None:
                _draw(loader)  # a second seed for the pipe, which torch's new workers never get

    @property
    def was_a_look(self) -> bool:
        """Whether exactly one batch was taken and more are left, as after `next(iter(loader))`."""
        is_over = self.is_spent or self.has_ended or (self.sampling.is_over and not self.wanted)
        return self.taken == self._taken_before + 1 and not is_over

    def last_snapshots(self) -> list[Any]:
        """Each worker's snapshot, if it is current. An older one would repeat draws."""
        return [
            snapshot if snapshot and (has_ended or snapshot["batches"] == batches) else None
            for batches, _, has_ended, snapshot in self.positions
        ]

    def go_on_from(self, snapshots: list[Any]) -> None:
        """Gives workers what others had at the end of an epoch, in case they have to be new."""
        if len(snapshots) == len(self.positions):
            at_start = {"batches": 0, "digest": 0, "is_spent": False}
            self.positions = [
                WorkerPosition(snapshot=each and each | at_start) for each in snapshots
            ]

    def more(self, window: int) -> list[int]:
        """Adds requests until `window` of them are wanted, and gives their numbers."""
        added = []
        while len(self.wanted) < window and (worker := self._next_worker(window)) is not None:
            if self.is_stream:
                number, indices = self._requests, None
            elif self._to_redo:
                indices = self._to_redo.pop(number := min(self._to_redo))
            elif found := self.sampling.draw():
                number, indices = self.sampling.drawn - 1, found[0]
            else:
                break
            if self._in_order and not self.is_stream:
                worker = number % len(self.positions)
            self.wanted[number] = PendingBatch(worker, indices)
            self._turn, self._requests = worker + 1, self._requests + 1
            added.append(number)
        self.is_spent = not self.wanted
        return added

    def _next_worker(self, window: int) -> int | None:
        count = len(self.positions)
        in_turn = (each % count for each in range(self._turn, self._turn + count))
        able = [worker for worker in in_turn if not self.positions[worker].has_ended]
        if not self._in_order:
            busy = [each.worker for each in self.wanted.values()]
            able = [worker for worker in able if busy.count(worker) < window // len(able)]
        return able[0] if able else None

    def take(self, result: BatchResult) -> None:
        """Notes that the caller has got `result`, and where its worker is after it."""
        wanted = self.wanted.pop(result.number)
        before = self.positions[wanted.worker]
        if not before.has_ended:
            snapshot = result.position.snapshot or before.snapshot
            self.positions[wanted.worker] = result.position._replace(snapshot=snapshot)
        if result.kind != END:
            self.taken += 1
            self._last = result.number, wanted, before

    def save(self, *, without_the_last: bool) -> dict[str, Any]:
        """`without_the_last` is for a caller that holds a batch which it has not used."""
        wanted, positions, taken = dict(self.wanted), list(self.positions), self.taken
        if without_the_last and self._last is not None:
            number, wanted[number], positions[self._last[1].worker] = self._last
            taken -= 1
        pending = self._to_redo | {number: each.indices for number, each in wanted.items()}
        return {
            "taken": taken,
            "turn": wanted[min(wanted)].worker if wanted else self._turn,
            "places": list(map(list, positions)),
            "sampler": None if self.is_stream else self.sampling.save(pending),
        }

    def resume(self, saved: dict[str, Any]) -> None:
        self.taken = self._taken_before = saved["taken"]
        self._turn = saved["turn"]
        if len(saved["places"]) == len(self.positions):
            self.positions = [WorkerPosition(*each) for each in saved["places"]]
        if not self.is_stream:
            self._to_redo = self.sampling.resume(saved["sampler"])


def _draw(loader: Any) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator).item())


def _pipe_seed(loader: Any) -> int:
    """A data pipe is shuffled alike on all ranks, and then sharded."""
    seeds = [_draw(loader)]
    if dist.is_available() and dist.is_initialized():
        dist.broadcast_object_list(seeds)
    return seeds[0]
