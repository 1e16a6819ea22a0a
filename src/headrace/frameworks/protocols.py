"""What the integrations need of a `Loader`, which lies above them, and of their libraries."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from headrace.core.errors import PipelineError


class Resumable(Protocol):
    @property
    def epoch(self) -> int: ...
    def _end_iterator(self) -> None: ...
    def set_epoch(self, k: int) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...
    def __iter__(self) -> Iterator[Any]: ...
    def __len__(self) -> int: ...


class OwnLoader:
    """A base of `Loader`, which tells it from the loaders of other libraries."""


def known_length(loader: Resumable) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def unknown_version(package: str, lacking: str, *, extra: str) -> PipelineError:
    version = getattr(sys.modules.get(package), "__version__", "here")
    return PipelineError(
        f"To resume exactly, a Loader expected {package} to have {lacking}, but the version "
        f"{version} has none. Install the one that docs/frameworks.md lists for the extra {extra}."
    )
