"""Where the episodes end, in arrays that hold the steps of many one after another."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from headrace.data.keys import Array
from headrace.episodes.arrays.tables import FLAGS, MAX_STEPS
from headrace.episodes.arrays.tree import Arrays, ArrayTree, listed, rows_of
from headrace.support.errors import DataError

_ROWS_PER_READ = 4_000_000
_BYTES_COMPARED = 16_000_000
_STARTS = re.compile(r"(starts?|first)$")
_NUMBERS = re.compile(r"_(index|idx|ids?)$")

# Writers also set these in the course of one episode, as for each step at which its task is solved.
_DOUBTFUL = re.compile(
    r"dones?|terminal|timeout|(termina|trunca)(ted|tions?)|is_(first|last|terminal)"
    r"|(ep|episode|traj|trajectory)_(ends|lengths?|lens?|starts?|index|idx|ids?)"
)


def lists_episodes(name: str) -> bool:
    """Whether an array of this name has an entry for each episode, and not one for each step."""
    return bool(re.search(r"(ends|lengths?|lens?)$", name))


def listed_ends(tree: ArrayTree, name: str) -> Array:
    """The row after each episode, from a list of those rows or of the episodes' lengths."""
    array = tree.array(f"/{name}")
    shape = array.shape or ()
    if not shape or shape[1:] not in ((), (1,)) or shape[0] > MAX_STEPS // 10:
        raise DataError(
            f"Expected {name!r} to have one number for each episode, but it has the shape {shape}. "
            "Write it again."
        )
    values = tree.read(array, 0, shape[0]).ravel()
    if values.dtype.kind not in "iuf":
        raise DataError(f"Expected whole numbers in {name!r}, but got {values.dtype}. Correct it.")
    if len(odd := np.flatnonzero((values != np.floor(values)) | ~(np.abs(values) <= 2.0**53))):
        raise DataError(
            f"Expected whole numbers in {name!r}, but entry {odd[0]} is {values[odd[0]]}. "
            "Correct it."
        )
    ends = values.astype(np.int64) if name.endswith("ends") else values.astype(np.int64).cumsum()
    starts = np.concatenate([[0], ends])[:-1]
    if len(fallen := np.flatnonzero(ends <= starts)):
        number = fallen[0]
        raise DataError(
            f"Expected the ends of episodes to rise, but by {name!r} episode {number} starts at "
            f"row {starts[number]} and ends at {ends[number]}. Correct it: an episode's end is the "
            "number of steps in it and in all before it."
        )
    return ends


def marked_ends(tree: ArrayTree, name: str, length: int) -> Array:
    """The row after each episode, from an array of flags or of episodes' numbers."""
    array, ends = tree.array(f"/{name}"), [np.empty(0, np.int64)]
    is_start = bool(_STARTS.search(name))
    if is_start and 0 < rows_of(array) < length:
        return _within(name, tree.read(array, 0, rows_of(array)).ravel(), length)
    for first, values in _pieces(tree, name, length):
        if _NUMBERS.search(name):
            ends.append(np.flatnonzero(values[1:] != values[:-1]) + first + 1)
            continue
        rows = np.flatnonzero(values)
        if len(odd := rows[values[rows] != 1]):
            raise DataError(
                f"Expected 0 or 1 in {name!r}, but row {first + odd[0]} has {values[odd[0]]}. "
                "Correct it."
            )
        ends.append(rows + first + (not is_start))
    return np.concatenate(ends)


def _within(name: str, starts: Array, length: int) -> Array:
    if starts.dtype.kind not in "iu" or starts.min() < 0 or starts.max() >= length:
        raise DataError(f"Expected rows from 0 to {length - 1} in {name!r}. Correct it.")
    return starts.astype(np.int64)


def _pieces(tree: ArrayTree, name: str, length: int) -> Iterator[tuple[int, Array]]:
    """Each has the first row of the next too, so that a change between them is seen."""
    array = tree.array(f"/{name}")
    dtype = tree.read(array, 0, 0).dtype if array.shape else "one value"
    if array.shape not in ((length,), (length, 1)) or np.dtype(dtype).kind not in "biuf":
        raise DataError(
            f"Expected {name!r} to have a flag for each of {length} steps, but it is "
            f"{dtype} of shape {array.shape}. Write the file again."
        )
    for first in range(0, length, _ROWS_PER_READ):
        yield first, tree.read(array, first, min(length, first + _ROWS_PER_READ + 1)).ravel()


def bounds_from(ends: list[Array], length: int, max_steps: int | None) -> Array:
    """The first row of each episode, and then the number of rows."""
    bounds = np.unique(np.concatenate([[0, length], *ends]))
    if max_steps is None:
        return bounds
    pairs = zip(bounds[:-1].tolist(), bounds[1:].tolist(), strict=True)
    return np.concatenate([*(np.arange(*pair, max_steps) for pair in pairs), [length]])


def refuse_other_ends(
    tree: ArrayTree, arrays: Arrays, bounds: Array, sources: Sequence[str]
) -> None:
    """Raises if another array ends episodes elsewhere than `sources` do, which is at `bounds`."""
    length, telling = int(bounds[-1]), {}
    for name in map("/".join, arrays):
        if name in sources or not _DOUBTFUL.fullmatch(re.split("[./]", name)[-1]):
            continue
        _refuse_side_by_side(tree, name, length)
        try:
            is_list = lists_episodes(name)
            ends = listed_ends(tree, name) if is_list else marked_ends(tree, name, length)
        except DataError:
            continue  # it holds something else
        inner = np.setdiff1d(ends[(ends > 0) & (ends < length)], bounds)
        if not (is_list or _STARTS.search(name) or _NUMBERS.search(name)):
            following = bounds[bounds.searchsorted(inner)]
            stays_set = inner.searchsorted(following) - np.arange(len(inner)) == following - inner
            inner = inner[~stays_set]
        if len(inner) and (not is_list or ends[-1] == length):
            telling[name] = int(inner[0])
    if not telling:
        return
    name, end = next(iter(telling.items()))
    doubt, otherwise = "It may be one episode or several", "for one episode"
    if sources:
        doubt, otherwise = (
            f"It has other ends than those of {listed(list(sources))}",
            "to ignore that",
        )
    raise DataError(
        f"{doubt}: {name!r} ends one after {end} of its {length} steps. Pass "
        f"ends={[*sources, *telling]} to divide it there, or ends={list(sources)} {otherwise}."
    )


def _refuse_side_by_side(tree: ArrayTree, name: str, length: int) -> None:
    array = tree.array(f"/{name}")
    shape: Any = array.shape or ()
    if len(shape) == 2 and shape[0] == length > 1 and shape[1] > 1 and not _STARTS.search(name):
        flags = tree.read(array, 0, min(length, _ROWS_PER_READ // shape[1]))
        if flags.dtype.kind in "biuf" and (flags[:-1] > flags[1:]).any():
            raise DataError(
                f"It seems to hold {shape[1]} environments side by side: {name!r} has the shape "
                f"{shape}, and ends episodes in its middle. Write each environment's steps to a "
                "file of its own, or pass ends=[] to read all as one episode."
            )


def refuse_unmarked_ends(tree: ArrayTree, arrays: Arrays, bounds: Array, flag: str) -> None:
    """With only one `flag` of the two, only the observations can show the other's ends."""
    now, after = arrays.get(("observations",)), arrays.get(("next_observations",))
    if now is None or after is None or now.shape != after.shape or rows_of(now) < 2:
        return
    row_bytes = max(1, tree.read(now, 0, 1).nbytes)
    count = min(rows_of(now), bounds[-1], max(2, _BYTES_COMPARED // row_bytes))
    reached: Any = tree.read(after, 0, count - 1)
    if reached.dtype.kind not in "biuf" or not reached.size:
        return
    same = np.isclose(reached, tree.read(now, 1, count), 1e-3, 1e-5, equal_nan=True)
    jumps = np.setdiff1d(np.flatnonzero(~same.reshape(count - 1, -1).all(1)) + 1, bounds)
    if not 0 < 4 * len(jumps) < count:  # with so many, the two were never meant to agree
        return
    limit = int(jumps[0] - bounds[bounds.searchsorted(jumps[0]) - 1])
    cuts = np.setdiff1d(bounds_from([bounds], bounds[-1], limit), bounds)
    is_limit = np.array_equal(cuts[cuts < count], jumps)
    [other] = set(FLAGS) - {flag}
    raise DataError(
        f"An episode seems to end unmarked: row {jumps[0]} of 'observations' is not row "
        f"{jumps[0] - 1} of 'next_observations', and there is no {other!r}. "
        + (f"Pass max_steps={limit} to end episodes at that length" if is_limit else "Add them")
        + f", or pass ends={flag!r} to go by those flags alone."
    )
