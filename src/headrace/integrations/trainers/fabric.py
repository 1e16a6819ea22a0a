"""Our loaders in Lightning Fabric, which takes only torch's, and saves only the first rank's."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from headrace.api.loading.loader import Loader
from headrace.integrations.trainers import wrapping
from headrace.integrations.trainers.hooks import around

_ALL_RANKS = "states of all ranks"


class _OnDevice(wrapping.LoaderWrapper):
    def __init__(self, loader: Loader[Any], move: Callable[[Any], Any]) -> None:
        super().__init__(loader)
        self._move = move

    def __iter__(self) -> Iterator[Any]:
        return wrapping.to_the_next_epoch(self._loader, map(self._move, self._loader))


class _AllRanks:
    """Stands for a loader in Fabric's checkpoint, and saves the states of all ranks there."""

    def __init__(self, given: Any, rank: int) -> None:
        self._given, self._rank = given, rank
        self._loader = _unwrapped(given)

    def state_dict(self) -> dict[str, Any]:
        return {_ALL_RANKS: wrapping.of_all_ranks(self._loader.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        states = state.get(_ALL_RANKS, [state])
        self._loader.load_state_dict(own := wrapping.of_this_rank(states, self._rank))
        if self._given is not self._loader:  # Fabric announces epochs by its count of passes.
            self._given._num_iter_calls = own["epoch"]


def _unwrapped(value: Any) -> Any:
    return value._dataloader if type(value).__name__ == "_FabricDataLoader" else value


def _with_all_ranks(state: Any, rank: int) -> Any:
    """`state` itself if it has no loader of ours, and else a copy in which those are wrapped."""
    items = state.items() if isinstance(state, dict) else ()
    ours = {key: _AllRanks(each, rank) for key, each in items if wrapping.is_ours(_unwrapped(each))}
    return {**state, **ours} if ours else state


def patch(package: str) -> None:
    fabric = sys.modules[f"{package}.fabric"].Fabric

    @around(fabric, "setup_dataloaders")
    def setup(original: Callable[..., Any], self: Any, *loaders: Any, **options: Any) -> Any:
        if not any(isinstance(each, Loader) for each in loaders):
            return original(self, *loaders, **options)
        move = self.to_device if options.get("move_to_device", True) else lambda batch: batch
        done = [
            _OnDevice(each, move) if isinstance(each, Loader) else original(self, each, **options)
            for each in loaders
        ]
        return done[0] if len(done) == 1 else done

    @around(fabric, "save")
    def save(
        original: Callable[..., Any], self: Any, path: Any, state: Any, *others: Any, **options: Any
    ) -> Any:
        return original(self, path, _with_all_ranks(state, self.global_rank), *others, **options)

    @around(fabric, "load")
    def load(
        original: Callable[..., Any],
        self: Any,
        path: Any,
        state: Any = None,
        *others: Any,
        **options: Any,
    ) -> Any:
        filled = _with_all_ranks(state, self.global_rank)
        rest = original(self, path, filled, *others, **options)
        if filled is not state:  # It puts plain values into the dict that it was given.
            state.update({k: v for k, v in filled.items() if not isinstance(v, _AllRanks)})
        return rest
