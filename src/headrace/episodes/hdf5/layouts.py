"""Finds the episodes of a file, in whichever layout it has."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import numpy as np

from headrace.core.errors import DataError
from headrace.episodes.columns import Array
from headrace.episodes.fields import Names
from headrace.episodes.hdf5.fields import Field, describe
from headrace.episodes.hdf5.files import (
    File,
    datasets_under,
    find,
    is_dataset,
    is_group,
    library,
    names_in,
)

MAX_STEPS = 1_000_000_000

_FLAGS = "terminals", "timeouts"
_FLAGS_PER_READ = 4_000_000
_NAMES_SHOWN = 12

# Other datasets are columns if they have a row for each step, and else belong to `meta`.
_ALWAYS_COLUMNS = {
    *("obs", "next_obs", "observations", "next_observations"),
    *("action", "actions", "rewards", "dones", *_FLAGS),
}
_NEVER_COLUMNS = {"metadata", "compress_len"}


class Table(NamedTuple):
    """A group whose datasets have a row for each step of one or more episodes."""

    file: File
    group: str
    fields: tuple[Field, ...]
    other: tuple[Names, ...]
    """The datasets that are not columns."""

    bounds: Array
    """The first row of each episode, and then the number of rows."""

    name: str | None = None
    """Of its one episode, where the file gives that a name."""

    is_flat: bool = False


def tables_in(file: File, split: str | None, max_steps: int | None) -> list[Table]:
    try:
        with file.opened() as opened:
            root = opened.id
            if any(is_dataset(find(root, name)) for name in _FLAGS):
                _refuse(split, "split", "robomimic")
                return [_flat(file, root, max_steps)]
            _refuse(max_steps, "max_steps", "D4RL")
            if is_dataset(find(root, "action")):
                _refuse(split, "split", "robomimic")
                return [_aloha(file, opened)]
            if not is_group(data := find(root, "data")):
                raise _unknown_layout(names_in(root))
            members = ((name, find(data, name)) for name in _demo_names(root, data, split))
            return [_demo(file, name, group) for name, group in members]
    except _InDemo as error:
        raise file.error(*error.args) from None
    except DataError as error:
        raise file.error(error) from error.__cause__


class _InDemo(DataError):
    """Its arguments are the problem and the name of the demonstration."""


def _refuse(value: object, option: str, layout: str) -> None:
    if value is not None:
        raise DataError(f"`{option}` is for the layout of {layout}, which this is not. Omit it.")


def _unknown_layout(names: list[str]) -> DataError:
    return DataError(
        "Expected a group 'data' (robomimic), a dataset 'action' (ALOHA), or a dataset 'terminals' "
        f"or 'timeouts' (D4RL), but it holds {_listed(names)}. For another layout, read it with "
        "h5py in hr.files(paths).map, and return an hr.Episode."
    )


def _listed(names: list[str]) -> str:
    more = " and more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more or "none"


def _demo_names(root: Any, data: Any, split: str | None) -> list[str]:
    names = names_in(data)
    if split is not None:
        masks = find(root, "mask")
        known = names_in(masks) if is_group(masks) else []
        if split not in known or not is_dataset(mask := find(masks, split)):
            raise DataError(f"There is no split {split!r}. Its group 'mask' has {_listed(known)}.")
        if _rows(mask) > MAX_STEPS // 100:
            raise DataError(f"The split {split!r} claims {_rows(mask):,} episodes. Correct it.")
        listed = np.ravel(library().Dataset(mask)[()]).tolist()
        chosen = [each.decode() if isinstance(each, bytes) else str(each) for each in listed]
        if absent := sorted(set(chosen) - set(names)):
            raise DataError(
                f"The split {split!r} lists {_listed(absent)}, which 'data' lacks. Correct it."
            )
        names = chosen
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))


def _demo(file: File, name: str, group: Any) -> Table:
    try:
        if not is_group(group):
            raise DataError("Expected each member of 'data' to be a group. Move this one out.")
        datasets = list(datasets_under(group))
        by_names = dict(datasets)
        counted = library().Group(group).attrs.get("num_samples")
        if counted is not None:
            length = np.asarray(counted).item() if np.size(counted) == 1 else counted
            if not isinstance(length, int | float) or not 0 <= length <= MAX_STEPS or length % 1:
                raise DataError(
                    f"Expected a num_samples of 0 to {MAX_STEPS:,}, but got {length!r:.40}."
                )
        if ("actions",) in by_names:
            rows = _rows(by_names["actions",])
            if counted is not None and length != rows:
                raise DataError(
                    f"Its num_samples is {length}, but 'actions' has {rows} rows. Correct one."
                )
            length = rows
        elif counted is None:
            raise DataError(
                "Expected a dataset 'actions' or an attribute num_samples to give its length, but "
                f"it holds {_listed(names_in(group))}. Add one of them."
            )
        return _table(file, f"/data/{name}", datasets, int(length))._replace(name=name)
    except DataError as error:
        raise _InDemo(str(error), name) from None


def _aloha(file: File, opened: Any) -> Table:
    datasets = list(datasets_under(opened.id))
    by_names = dict(datasets)
    from_opencv = ("compress_len",) in by_names or bool(np.all(opened.attrs.get("compress", False)))
    return _table(file, "", datasets, _rows(by_names["action",]), from_opencv=from_opencv)


def _flat(file: File, root: Any, max_steps: int | None) -> Table:
    datasets = list(datasets_under(root))
    by_names = dict(datasets)
    flags = {name: by_names[name,] for name in _FLAGS if (name,) in by_names}
    length = _rows(by_names.get(("actions",)) or next(iter(flags.values())))
    table = _table(file, "", datasets, length)
    ends = [end for name, dataset in flags.items() for end in _ends(name, dataset, length)]
    bounds = np.unique(np.concatenate([[0, length], *ends]))
    if max_steps is not None:
        pairs = zip(bounds[:-1].tolist(), bounds[1:].tolist(), strict=True)
        bounds = np.concatenate([*(np.arange(*pair, max_steps) for pair in pairs), [length]])
    return table._replace(bounds=bounds, is_flat=True)


def _ends(name: str, dataset: Any, length: int) -> list[Array]:
    """The row after each that is flagged."""
    if dataset.shape not in ((length,), (length, 1)) or dataset.dtype.kind not in "biuf":
        raise DataError(
            f"Expected {name!r} to have a flag for each of {length} steps, but it is "
            f"{dataset.dtype} of shape {dataset.shape}. Write the file again."
        )
    reader, ends = library().Dataset(dataset, readonly=True), []
    for first in range(0, length, _FLAGS_PER_READ):
        flags = reader[first : first + _FLAGS_PER_READ].ravel()
        rows = np.flatnonzero(flags)
        if len(odd := rows[flags[rows] != 1]):
            raise DataError(
                f"Expected 0 or 1 in {name!r}, but row {first + odd[0]} has {flags[odd[0]]}. "
                "Correct it."
            )
        ends.append(rows + first + 1)
    return ends


def _rows(dataset: Any) -> int:
    return int((dataset.shape or [0])[0])


def _table(
    file: File,
    group: str,
    datasets: list[tuple[Names, Any]],
    length: int,
    *,
    from_opencv: bool = False,
) -> Table:
    if length > MAX_STEPS:
        raise DataError(f"It claims {length:,} steps, but the limit is {MAX_STEPS:,}. Divide it.")
    fields, other = [], []
    for names, dataset in datasets:
        shape = dataset.shape
        fits = bool(shape) and shape[0] == length
        if names[0] in _NEVER_COLUMNS or not (fits or (shape and names[0] in _ALWAYS_COLUMNS)):
            other.append(names)
            continue
        field = describe(names, dataset, from_opencv=from_opencv)
        if not fits:
            problem = f"Expected a row for each of {length} steps, but it has {shape[0]}."
            field = field._replace(problem=problem)
        fields.append(field)
    return Table(file, group, tuple(fields), tuple(other), np.array([0, length]))
