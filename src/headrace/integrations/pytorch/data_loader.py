"""`hr.DataLoader`: torch's interface on Headrace's engine."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from headrace.support.arguments import whole_number
from headrace.support.errors import PipelineError
from headrace.support.extras import require

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", extra="torch", purpose="hr.DataLoader")

from headrace.api.dataset import Dataset
from headrace.diagnosis.stats import Stats
from headrace.integrations.pytorch import changes, draws, own_states, states
from headrace.integrations.pytorch.epoch import EpochProgress, EpochSeeds
from headrace.integrations.pytorch.fetching import WorkerPosition
from headrace.integrations.pytorch.iterator import BatchIterator
from headrace.integrations.pytorch.pool import WorkerGroup

T_co = TypeVar("T_co", covariant=True)


class OurTimeout(float):
    """A loader's `timeout`, by which a copy of its arguments can be told to come from ours.

    Accelerate builds a new loader of torch's class from them, and passes on nothing else.
    """

    snapshot_every_n_steps = 1


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """Torch's `DataLoader`, with the same arguments and batches, on Headrace's engine.

    It adds `state_dict` and `load_state_dict`, which resume within an epoch, and `stats`. If a
    worker dies, its work is redone. A dataset's own state is saved every `snapshot_every_n_steps`
    batches of a worker, and those since are made again at a resume.

    With workers and a map-style dataset, the global generators are seeded for each batch, from
    torch's base seed and the rank. So random augmentations differ from torch's, and
    `torch.manual_seed` or `generator` controls them. For the same draws in each validation, seed
    its `generator` again first.

    >>> loader = hr.DataLoader(range(5), batch_size=2, num_workers=1)
    >>> list(loader)
    [tensor([0, 1]), tensor([2, 3]), tensor([4])]
    """

    # Lightning sets this to None to end the persistent workers of any DataLoader.
    _iterator: WorkerGroup | None  # type: ignore[assignment]

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        snapshot_every_n_steps: int | None = 1,
    ) -> None:
        if isinstance(dataset, Dataset) and (stage := dataset._node.output.epoch_dependent):
            raise PipelineError(
                f"A DataLoader reads its dataset by index, so {stage} would draw the same numbers "
                'in every epoch. Use dataset.batch(n).prefetch(to="torch") in its place, or pass '
                "dataset.epoch(0) if one draw is what you want."
            )
        self.snapshot_every_n_steps = whole_number(
            snapshot_every_n_steps or 1, "snapshot_every_n_steps", 1
        )
        super().__init__(
            *(dataset, batch_size, shuffle, sampler, batch_sampler, num_workers, collate_fn),
            *(pin_memory, drop_last, timeout, worker_init_fn, multiprocessing_context, generator),
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        self.num_workers = whole_number(num_workers, "num_workers", 0)
        self.in_order = in_order  # which older versions of torch do not take
        self._latest_epoch: EpochProgress | None = None
        self._loaded_state: dict[str, Any] | None = None
        """The state from which the next iterator will go on."""

        self._used_state: dict[str, Any] | None = None
        """The state from which the latest one went on. It is loaded again if that was a look."""

        self._digest_at_load: int | None = None
        self._latest_pool: WorkerGroup | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_iterator" and vars(self).get(name) not in (None, value):
            vars(self)[name].end()
        if name == "timeout":
            value = OurTimeout(value)
            value.snapshot_every_n_steps = self.snapshot_every_n_steps
        super().__setattr__(name, value)

    def __iter__(self) -> BatchIterator:
        return self._get_iterator()

    def _get_iterator(self) -> BatchIterator:
        """Subclasses of torch's loader call this, and must not get torch's iterator from it."""
        if self.num_workers and not (self.prefetch_factor or 0) > 0:
            raise ValueError(
                f"Expected a prefetch_factor of 1 or more for {self.num_workers} workers, but got "
                f"{self.prefetch_factor}."
            )
        return BatchIterator(self, self._next_epoch())

    def _next_epoch(self) -> EpochProgress:
        """Begins a pass. After a look, as by `next(iter(loader))`, it is the same epoch again."""
        before, used, self._used_state = self._latest_epoch, self._used_state, None
        was_a_look = before is not None and before.was_a_look
        if self._loaded_state is not None:
            self._used_state = self._loaded_state
        elif was_a_look and used is not None:
            self.load_state_dict(used)
        if self._loaded_state is not None:
            epoch = self._resumed(self._loaded_state)
        else:
            epoch = EpochProgress(self, 0 if before is None else before.number + (not was_a_look))
            is_kept = self.persistent_workers and before is not None
            epoch.begin(self, before.seeds if before and is_kept else None)
            if before is not None and (is_kept or not self.num_workers):
                epoch.go_on_from(before.last_snapshots())
        self._latest_epoch, self._loaded_state = epoch, None
        return epoch

    @property
    def epoch(self) -> int:
        """How many passes have come before the one that is under way, or else before the next.

        >>> loader = hr.DataLoader(range(2))
        >>> [loader.epoch for _ in range(2) for batch in loader]
        [0, 0, 1, 1]
        """
        if "epoch" in vars(self):
            return vars(self)["epoch"]  # type: ignore[no-any-return]
        if self._loaded_state is not None:
            return int(self._loaded_state["epoch"])
        latest = self._latest_epoch
        return 0 if latest is None else latest.number + latest.has_ended

    @epoch.setter
    def epoch(self, value: int) -> None:
        """Subclasses of torch's loader often keep a count of their own under this name."""
        vars(self)["epoch"] = value

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator is, with the global generators as they are now.

        >>> loader = hr.DataLoader(range(5), batch_size=2)
        >>> first = next(iter(loader))
        >>> other = hr.DataLoader(range(5), batch_size=2)
        >>> other.load_state_dict(loader.state_dict())
        >>> list(other)
        [tensor([2, 3]), tensor([4])]
        """
        return self._current_state()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next `iter` go on from a `state_dict()`, and sets the global generators.

        A state that does not fit raises `StateError`, and changes nothing.

        >>> loader = hr.DataLoader(range(5), batch_size=2)
        >>> state = loader.state_dict()
        >>> batches = list(loader)
        >>> loader.load_state_dict(state)
        >>> len(list(loader))
        3
        """
        if state_dict == {}:  # as in torchdata
            return
        blank = EpochProgress(self, 0)
        state = states.checked(self, state_dict, blank)
        is_own_rank = states.is_of_this_rank(state)
        if state["phase"] != states.WITHIN:
            blank.sampling.restore_between_epochs(state["sampler"], is_own_rank=is_own_rank)
        self._restore_the_dataset(state)
        # Accelerate takes a state before the step that it is for, and restores these by itself.
        if is_own_rank and states.ACCELERATES_MARK not in state:
            draws.restore_globals(state["globals"])
        self._loaded_state, self._iterator = state, None
        if self.persistent_workers:
            self._digest_at_load = changes.digest_of(self.dataset, self.collate_fn)

    def stats(self) -> Stats:
        """The time in the dataset and in `collate_fn`, your wait, and a verdict on them.

        >>> loader = hr.DataLoader(range(6), batch_size=2, num_workers=1)
        >>> batches = list(loader)
        >>> [(stage.name, stage.elements_out) for stage in loader.stats().stages]
        [('dataset', 3), ('collate_fn', 3)]
        """
        return (self._latest_pool or WorkerGroup(self, lasts=False)).stats()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no workers, and is at the start."""
        return vars(self) | dict.fromkeys(["_iterator", "_latest_pool", "_latest_epoch"])

    def __getitems__(self, indices: object) -> NoReturn:
        """Only another `DataLoader` calls this, when it was given this one as its dataset."""
        raise TypeError(
            "A DataLoader expected a dataset, but got an hr.DataLoader. For Hugging Face's Trainer "
            "to take it, write: class Trainer(hr.TrainerMixin, transformers.Trainer)."
        )

    def _confirm_resume(self) -> None:
        """Uses up the state that the latest iterator went on from, even if it gives one batch."""
        self._used_state = None

    def _current_state(self, **options: bool) -> dict[str, Any]:
        if self._loaded_state is not None:
            return dict(self._loaded_state)
        if (epoch := self._latest_epoch) is None:
            epoch = EpochProgress(self, -1)
            epoch.has_ended = True
        return states.write(self, epoch, **options)

    def _resumed(self, state: dict[str, Any]) -> EpochProgress:
        epoch = EpochProgress(self, state["epoch"])
        epoch.seeds = EpochSeeds(*state["seeds"])
        if state["phase"] == states.SPENT or state["progress"].get("taken"):
            self._restore_the_dataset(state)  # again, since `set_epoch` may have reseeded it
        if state["phase"] == states.WITHIN:
            epoch.resume(state["progress"])
            return epoch
        if state["phase"] == states.SPENT:
            epoch.is_spent = True
        else:
            is_kept = self.persistent_workers and state["epoch"] and states.is_of_this_rank(state)
            epoch.begin(self, epoch.seeds if is_kept else None)
        epoch.go_on_from(state["snapshots"] if states.is_of_this_rank(state) else [])
        return epoch

    def _restore_the_dataset(self, state: dict[str, Any]) -> None:
        """With no workers, it is the caller's own dataset that has to be restored."""
        if self.num_workers or state["setup"]["num_workers"] or not states.is_of_this_rank(state):
            return
        for snapshot in filter(None, state["snapshots"]):
            if state["phase"] != states.WITHIN or not snapshot["batches"]:
                own_states.load(self.dataset, snapshot["own"])
            draws.OrderState(self.dataset).restore(snapshot["held"])

    def _pool_for(self, epoch: EpochProgress) -> WorkerGroup:
        """The persistent workers if they may serve `epoch` with their dataset, or new ones."""
        lasts = self.persistent_workers and epoch is self._latest_epoch
        digest = changes.digest_of(self.dataset, self.collate_fn) if lasts else None
        kept, at_load = self._iterator if lasts else None, self._digest_at_load
        if lasts and not epoch.taken:
            self._digest_at_load = None
            if at_load not in (None, digest):  # An unbroken run has replaced its workers here.
                epoch.positions = [WorkerPosition()] * len(epoch.positions)
        if kept is not None and kept.is_usable:
            if digest is not None and digest == kept.digest:
                return kept
            self._iterator = None
            epoch.positions = [WorkerPosition()] * len(epoch.positions)
        pool = WorkerGroup(self, lasts=lasts)
        pool.digest = digest
        if self._latest_pool is not None:
            pool.calls.go_on_from(self._latest_pool.calls)
        self._latest_pool = pool
        if lasts:
            self._iterator = pool
        return pool
