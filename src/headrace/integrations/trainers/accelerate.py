"""Our loaders in Accelerate, which has no hook for a loader that is not torch's own.

- `prepare` would build a torch `DataLoader` from the arguments of an `hr.DataLoader`.
- Of a `Loader`, it has to learn where an epoch ends, which rows are filler, and that its length is
  already that of one rank.
- It saves what is registered for checkpointing on the first rank only.

It needs version 1.0. Version 0.25 misses the end of an epoch, and those between are untested.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from headrace.api.loading.freshness import reads_shared
from headrace.api.loading.loader import Loader
from headrace.integrations.trainers import wrapping
from headrace.integrations.trainers.filler import Filler, RowCounts
from headrace.integrations.trainers.hooks import around


class PreparedLoader(wrapping.LoaderWrapper):
    """What `prepare` gives for a `Loader`. While it is read, it is Accelerate's active loader."""

    end_of_dataloader = False
    remainder = -1

    def __init__(self, loader: Loader[Any], accelerator: Any) -> None:
        super().__init__(loader)
        self._gradient_state = accelerator.gradient_state
        self._filler = Filler(loader)
        self._batch: Any = None

    def rows(self) -> RowCounts:
        """The counts of the latest batch."""
        return self._filler.rows_of(self._batch, is_last=self.end_of_dataloader)

    def __iter__(self) -> Iterator[Any]:
        batches = self._as_the_active_one(self._with_ends(iter(self._loader)))
        return wrapping.to_the_next_epoch(self._loader, batches)

    def _with_ends(self, batches: Any) -> Iterator[Any]:
        loader, length = self._loader, wrapping.known_length(self._loader)
        # A stream that waits for the trainer could not give its next batch before this one's step.
        may_look = not (loader._recipe.output.endless or reads_shared(loader._recipe))
        for self._batch in batches:
            if length is not None:
                self.end_of_dataloader = loader._driver.taken_in_epoch >= length
            else:
                self.end_of_dataloader = may_look and batches._is_at_end()
            yield self._batch
        self._batch = None

    def _as_the_active_one(self, batches: Iterator[Any]) -> Iterator[Any]:
        self.end_of_dataloader = False
        self._gradient_state._add_dataloader(self)
        try:
            yield from batches
        finally:
            self._gradient_state._remove_dataloader(self)


class _EachRank:
    """Saves a loader's state in a file of its rank's, through Accelerate's hooks.

    It needs no exchange between the ranks, since some programs save on the first one only.
    """

    def __init__(self, loader: Any, accelerator: Any, name: str) -> None:
        self._loader = loader
        self._files = wrapping.StateFiles(loader, name, accelerator.process_index)
        self._own: Any = None
        accelerator.register_save_state_pre_hook(lambda _, __, to: self._files.write(to))
        accelerator.register_load_state_pre_hook(self._read)

    def _read(self, models: object, folder: str) -> None:
        path = self._files.find(folder)
        self._own = self._files.read(path) if path.exists() else None

    def state_dict(self) -> Any:
        return self._loader.state_dict()

    def load_state_dict(self, first_ranks: Any = None) -> None:
        if (state := self._own or first_ranks) is not None:
            self._loader.load_state_dict(state)
            if hasattr(self._loader, "iteration"):  # from which it announces its next epochs
                self._loader.iteration = self._loader.epoch


def patch(package: str) -> None:
    _keep_our_data_loader(sys.modules["accelerate.data_loader"])
    accelerator = sys.modules["accelerate"].Accelerator

    @around(accelerator, "prepare")
    def prepare(original: Callable[..., Any], self: Any, *objects: Any, **options: Any) -> Any:
        objects = tuple(
            self.prepare_data_loader(o) if isinstance(o, Loader) else o for o in objects
        )
        prepared = original(self, *objects, **options)
        _step_schedulers_once(self)
        return prepared

    @around(accelerator, "prepare_data_loader")
    def prepare_loader(
        original: Callable[..., Any], self: Any, data_loader: Any, *others: Any, **options: Any
    ) -> Any:
        if isinstance(data_loader, Loader | PreparedLoader):
            loader = data_loader if isinstance(data_loader, Loader) else data_loader._loader
            if loader._recipe.output.sharded:
                self._has_a_sharded_loader = True
            return PreparedLoader(loader, self)
        prepared = original(self, data_loader, *others, **options)
        is_new = prepared is not data_loader
        if self.use_stateful_dataloader and is_new and wrapping.is_ours(prepared):
            states = _EachRank(prepared, self, f"dataloader_{len(self._dataloaders)}")
            self.register_load_state_pre_hook(lambda *_: states.load_state_dict())
        return prepared

    @around(accelerator, "register_for_checkpointing")
    def register(original: Callable[..., Any], self: Any, *objects: Any) -> None:
        for each in objects:
            name = f"state_{len(self._custom_objects)}"
            original(self, _EachRank(each, self, name) if wrapping.is_ours(each) else each)

    @around(accelerator, "gather_for_metrics")
    def gather(
        original: Callable[..., Any], self: Any, input_data: Any, use_gather_object: bool = False
    ) -> Any:
        active = self.gradient_state.active_dataloader
        if not isinstance(active, PreparedLoader):
            return original(self, input_data, use_gather_object)
        from headrace.integrations.trainers.gathering import gather

        return gather(self, input_data, active.rows(), active._filler, as_objects=use_gather_object)


def _step_schedulers_once(accelerator: Any) -> None:
    """It would step them once for each rank, as if `len(loader)` counted all ranks' batches."""
    if vars(accelerator).get("_has_a_sharded_loader"):
        for scheduler in accelerator._schedulers:
            scheduler.split_batches = accelerator.split_batches or not accelerator._dataloaders


def _keep_our_data_loader(module: Any) -> None:
    theirs = module.DataLoader

    def build(dataset: Any, **options: Any) -> Any:
        if not _is_from_ours(options):
            return theirs(dataset, **options)
        from headrace.integrations.pytorch.data_loader import DataLoader

        every = options["timeout"].snapshot_every_n_steps
        return DataLoader(dataset, **options, snapshot_every_n_steps=every)

    @around(module.DataLoaderAdapter, "__init__")
    def adapt(original: Callable[..., Any], self: Any, dataset: Any, **options: Any) -> None:
        if _is_from_ours(options):
            options["use_stateful_dataloader"] = False  # which would mean torchdata's
        original(self, dataset, **options)

    @around(module.DataLoaderDispatcher, "_fetch_batches")
    def fetch(original: Callable[..., Any], self: Any, iterator: Any) -> Any:
        """It fetches a batch for each rank ahead, of which its state would count all but one."""
        if not wrapping.is_data_loader(self.base_dataloader):
            return original(self, iterator)
        self._update_state_dict()
        state, fetched = self.dl_state_dict, original(self, iterator)
        self.dl_state_dict = state
        return fetched

    module.DataLoader = _standing_in_for(theirs, build)


def _is_from_ours(options: dict[str, Any]) -> bool:
    return hasattr(options.get("timeout"), "snapshot_every_n_steps")


def _standing_in_for(cls: type, build: Callable[..., Any]) -> type:
    """Other code may import the class from Accelerate's module, and test against it."""

    class StandIn(type):
        def __call__(self, *arguments: Any, **options: Any) -> Any:
            make = build if self is stand_in else super().__call__
            return make(*arguments, **options)

        def __instancecheck__(self, value: Any) -> bool:
            return isinstance(value, cls) if self is stand_in else super().__instancecheck__(value)

    stand_in = StandIn(cls.__name__, (cls,), {})
    return stand_in
