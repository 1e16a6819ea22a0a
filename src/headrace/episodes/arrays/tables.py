"""Sorts the arrays of a group into columns, which have a row for each step, and metadata."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from headrace.data.keys import Array
from headrace.episodes.arrays.fields import ArrayField
from headrace.episodes.arrays.tree import Arrays, ArrayTree, listed, rows_of
from headrace.episodes.fields import Names
from headrace.support.errors import DataError

MAX_STEPS = 1_000_000_000

FLAGS = "terminals", "timeouts"
ACTIONS = "actions", "action", "joint_action"
OBSERVATIONS = "obs", "observations", "observation"

# What these names hold is a column whatever its length, so a wrong one is an error.
_ALWAYS_COLUMNS = {
    *("obs", "next_obs", "observations", "next_observations"),
    *("action", "actions", "rewards", "dones", *FLAGS),
}
_OUTCOMES = "reward", "done", "terminations", "truncations", "terminated", "truncated"
_USUALLY_COLUMNS = {*_ALWAYS_COLUMNS, *ACTIONS, *OBSERVATIONS, *_OUTCOMES, "env_states"}
_NEVER_COLUMNS = {"metadata", "compress_len"}

# With a row too many, nothing tells whether the first or the last is the spare one.
_NEVER_LONGER = _USUALLY_COLUMNS - {*OBSERVATIONS, "env_states"}


class StepTable(NamedTuple):
    """A group whose arrays have a row for each step of one or more episodes."""

    group: str
    fields: tuple[ArrayField, ...]
    other: tuple[Names, ...]
    """The arrays that are not columns. Names that start with "" lead from the root."""

    bounds: Array
    """The first row of each episode, and then the number of rows."""

    name: str | None = None
    """The name of its one episode, if the file gives it one."""

    is_flat: bool = False

    longer: frozenset[Names] = frozenset()
    """The fields with one more row, which holds what was observed after the last action."""


def length_of(arrays: Arrays, *, by_any_name: bool) -> int | None:
    """The number of actions. Where there are none, that of observations."""
    for tops in (*zip(ACTIONS), OBSERVATIONS, *[{names[0] for names in arrays}] * by_any_name):
        rows = [rows_of(each) for names, each in arrays.items() if names[0] in tops and each.shape]
        if rows:
            return Counter(rows).most_common(1)[0][0]
    return None


def longer_arrays(arrays: Arrays, length: int, *, by_any_name: bool) -> frozenset[Names]:
    """The arrays with a row after the last action, if observations are among them."""
    longer = frozenset(
        names
        for names, array in arrays.items()
        if rows_of(array) == length + 1 and names[0] not in _NEVER_LONGER | _NEVER_COLUMNS
    )
    has_observations = any(names[0] in OBSERVATIONS for names in longer)
    return longer if has_observations or by_any_name else frozenset()


def constants(first: Arrays, second: Arrays) -> set[Names]:
    """The arrays of one shape in two episodes of unlike length, which only chance can make fit."""
    return {
        names
        for names in first.keys() & second.keys()
        if first[names].shape == second[names].shape and names[0] not in _USUALLY_COLUMNS
    }


def table_of(
    tree: ArrayTree,
    group: str,
    arrays: Arrays,
    length: int,
    *,
    longer: frozenset[Names] = frozenset(),
    aside: Collection[Names] = (),
    is_strict: bool = False,
    from_opencv: bool = False,
) -> StepTable:
    """`aside` is metadata even if it fits. With `is_strict`, more names have to be columns."""
    if length > MAX_STEPS:
        raise DataError(f"It claims {length:,} steps, but the limit is {MAX_STEPS:,}. Divide it.")
    fields, other = [], []
    required = _USUALLY_COLUMNS if is_strict else _ALWAYS_COLUMNS
    for names, array in arrays.items():
        shape = array.shape
        fits = bool(shape) and shape[0] == length + (names in longer)
        is_column = fits or (shape and names[0] in required)
        if names[0] in _NEVER_COLUMNS or names in aside or not is_column:
            other.append(names)
            continue
        field = tree.describe(names, array, from_opencv=from_opencv)
        if not fits:
            problem = f"Expected a row for each of {length} steps, but it has {shape[0]}."
            field = field._replace(problem=problem)
        fields.append(field)
    kept = longer.difference(aside)
    return StepTable(group, tuple(fields), tuple(other), np.array([0, length]), longer=kept)


def refuse_other_lengths(arrays: Arrays, length: int, source: str, *, by_any_name: bool) -> None:
    """`source` is the array that ends the last episode at `length`."""
    rows = {"/".join(names): rows_of(array) for names, array in arrays.items() if array.shape}
    fitting = [path for path, count in rows.items() if count == length]
    wrong = [
        path
        for path, count in rows.items()
        if count != length
        and (by_any_name or not fitting or path.partition("/")[0] in _USUALLY_COLUMNS)
    ]
    if not rows and length:
        raise DataError(f"{source!r} tells of {length} steps, but no array has any. Copy it again.")
    if wrong:
        others = f", as {listed(fitting[:1])} has" if fitting else ""
        advice = (
            "If a recording was cut off, shorten the arrays to that; or else add the missing end."
            if rows[wrong[0]] > length and not fitting
            else "Write it again, with one row for each step."
        )
        raise DataError(
            f"Expected {length} rows{others}, since {source!r} ends the last episode there, but "
            f"{wrong[0]!r} has {rows[wrong[0]]}. {advice}"
        )
