"""What the integrations need of a `Loader`, which lies above them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Protocol


class Resumable(Protocol):
    @property
    def epoch(self) -> int: ...
    def set_epoch(self, k: int) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...
    def __iter__(self) -> Iterator[Any]: ...
    def __len__(self) -> int: ...


def known_length(loader: Resumable) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None
