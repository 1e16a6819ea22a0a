"""Puts an episode's `meta` together."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from headrace.episodes.arrays.fields import MAX_STEP_BYTES
from headrace.episodes.columns import frozen
from headrace.episodes.fields import Names
from headrace.support.errors import DataError


def groups_down_to(group: str) -> list[str]:
    """The root, and each group on the way to this one. Their attributes count in that order."""
    parts = group.split("/")
    return ["/".join(parts[:count]) for count in range(1, len(parts) + 1)]


def path_of(group: str, names: Names) -> str:
    """The path from the root of a column, or of an entry of `StepTable.other`."""
    return "/".join((group, *names) if names[0] else names)


def meta_of(
    file: object,
    episode: str | int | None,
    attributes: dict[str, Any],
    inner_attributes: dict[str, dict[str, Any]],
    other: Iterable[tuple[Names, Any]],
) -> dict[str, Any]:
    meta: dict[str, Any] = {"file": str(file)}
    meta |= {} if episode is None else {"episode": episode}
    meta |= {"attributes": inner_attributes} if inner_attributes else {}
    meta |= attributes
    for names, value in other:
        if not names[0]:  # a group that is itself called meta needs no level of its own
            names = names[2:] if names[1] == "meta" and names[2:] else names[1:]
        place = meta
        for name in names[:-1]:
            if not isinstance(place.get(name), dict):
                place[name] = {}
            place = place[name]
        place[names[-1]] = value
    return meta


def refuse_if_vast(path: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if (size := math.prod(shape) * dtype.itemsize) > MAX_STEP_BYTES:
        raise DataError(
            f"{path!r} is part of meta, as it has no row for each step, but its {size:,} "
            f"bytes are over the limit of {MAX_STEP_BYTES:,}. Remove it from the file."
        )


def plain(value: Any) -> Any:
    """Text as `str`, numbers as Python's, and arrays read-only."""
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode()
        return bytes(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "SOUT":
        value = np.fromiter(map(plain, value.flat), object, value.size).reshape(value.shape)
    return value.item() if isinstance(value, np.generic) else frozen(value)
