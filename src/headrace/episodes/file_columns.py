"""What the columns that read from files have in common, whatever the format."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.data.keys import Positions
from headrace.episodes.columns import Array, LazyColumn
from headrace.support.errors import DataError


class FilledColumn(LazyColumn):
    """Its layout has no unknown size, so it needs only `take_into`."""

    __slots__ = ()

    def take(self, steps: Positions) -> Array:
        layout: Any = self.layout
        out = np.empty((len(steps), *layout.shape), layout.dtype)
        self.take_into(steps, out)
        return out


class KeptColumn(LazyColumn):
    """It is small enough to be read whole, and kept in a cache of the process."""

    __slots__ = ()

    def whole(self) -> Array:
        raise NotImplementedError

    def take(self, steps: Positions) -> Array:
        return self.whole()[steps]

    def take_into(self, steps: Positions, out: Array) -> None:
        self.whole().take(steps, 0, out, "clip")  # the default mode would copy twice

    def one(self, step: int) -> Any:
        return self.whole()[step]


def each_step_once(steps: Positions, out: Array) -> Iterator[tuple[int, int]]:
    """The places in `out` that the caller has to fill, with their steps. Repeats are copied."""
    first_places: dict[int, int] = {}
    for place, step in enumerate(steps.tolist()):
        if (first := first_places.setdefault(step, place)) == place:
            yield place, step
        else:
            out[place] = out[first]


def error_in(
    where: object, problem: object, episode: object, field: str | None, step: int | None
) -> DataError:
    parts = ("episode", episode), ("step", step), ("field", field)
    place = "".join(f", {word} {value!r}" for word, value in parts if value is not None)
    return DataError(f"In {where}{place}: {problem}")
