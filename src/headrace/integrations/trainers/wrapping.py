"""What the trainers' integrations have in common: a loader's wrapper, and states by rank."""

import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from headrace.api.loading.loader import Loader
from headrace.support.errors import PipelineError

_DATA_LOADER = "headrace.integrations.pytorch.data_loader"


class LoaderWrapper:
    """Passes for its loader. A subclass gives a trainer the iterator that it needs."""

    def __init__(self, loader: Loader[Any]) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._loader.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)


def is_data_loader(value: object) -> bool:
    """Whether it is an `hr.DataLoader`, or Accelerate's wrapper of one. This imports no torch."""
    return isinstance(value, getattr(sys.modules.get(_DATA_LOADER), "DataLoader", ()))


def is_ours(value: object) -> bool:
    return isinstance(value, Loader | LoaderWrapper) or is_data_loader(value)


def known_length(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def to_the_next_epoch(loader: Loader[Any], batches: Iterator[Any]) -> Iterator[Any]:
    """Gives `batches`, and moves on, so that a state from after the loop starts the next epoch."""
    epoch = loader.epoch
    yield from batches
    loader.set_epoch(epoch + 1)


def of_all_ranks(own: Any) -> list[Any]:
    """Gathers `own` from each rank, in their order. Every rank must call this."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized()):
        return [own]
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, own)
    return gathered


def of_this_rank(states: list[Any], rank: int) -> Any:
    """A new rank gets the first one's. A loader refuses that where it would not be exact."""
    return states[rank if rank < len(states) else 0]


class StateFiles:
    """A loader's state in a checkpoint's folder, in one file for each rank.

    A `Loader`'s is JSON. Torch saves a `DataLoader`'s, which may hold the user's tensors.
    """

    def __init__(self, loader: Any, name: str, rank: int) -> None:
        self._loader, self._name, self._rank = loader, name, rank
        self._suffix = ".pt" if is_data_loader(loader) else ".json"

    def _path(self, folder: str, rank: int) -> Path:
        return Path(folder, f"headrace_{self._name}_{rank}{self._suffix}")

    def write(self, folder: str) -> None:
        state, path = self._loader.state_dict(), self._path(folder, self._rank)
        if self._suffix == ".pt":
            sys.modules["torch"].save(state, path)
        else:
            path.write_text(json.dumps(state))

    def find(self, folder: str) -> Path:
        """A new rank gets the first one's. A loader refuses that where it would not be exact."""
        own = self._path(folder, self._rank)
        return own if own.exists() else self._path(folder, 0)

    def read(self, path: Path) -> Any:
        if self._suffix == ".pt":
            return sys.modules["torch"].load(path, weights_only=True)
        return json.loads(path.read_bytes())


def unknown_version(package: str, lacking: str, *, extra: str) -> PipelineError:
    version = getattr(sys.modules.get(package), "__version__", "here")
    return PipelineError(
        f"To resume exactly, a Loader expected {package} to have {lacking}, but the version "
        f"{version} has none. Install the one that docs/reference/frameworks.md lists for the "
        f"extra {extra}."
    )
