"""The names of an episode's columns, and the values that users give for them."""

import difflib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from headrace.data import trees
from headrace.data.exact_arrays import has_mask
from headrace.data.stacking import collate
from headrace.data.tensors import is_tensor
from headrace.episodes.columns import Column, LazyColumn, frozen, stack_steps
from headrace.episodes.constant import Constant
from headrace.episodes.media import Media
from headrace.support import _native
from headrace.support.arguments import type_name
from headrace.support.errors import DataError
from headrace.support.tags import tagged

Names = tuple[str, ...]
"""The keys that lead to a column in a step. One may contain "/", so they are never split again."""


@tagged("episodes.fields.Schema")
class Schema:
    """The columns' names, in the order of a step's leaves. Episodes of one dataset share one."""

    def __init__(self, names: tuple[Names, ...]) -> None:
        tree: dict[str, Any] = {}
        for keys in names:
            group = tree
            for key in keys[:-1]:
                group = group.setdefault(key, {})
                if not isinstance(group, dict):
                    break
            if not isinstance(group, dict) or keys[-1] in group:
                raise ValueError(
                    f"The path {'/'.join(keys)!r} clashes with another: a path is either one "
                    "column or a group of them. Rename one, or remove it with None."
                )
            group[keys[-1]] = list(keys)
        leaves, self.structure = trees.flatten(tree)
        self.names: tuple[Names, ...] = tuple(map(tuple, leaves))
        self.numbers = {"/".join(keys): number for number, keys in enumerate(self.names)}
        if len(self.numbers) < len(names):
            raise ValueError("Two columns have one path, as keys contain '/'. Rename one.")

    def __reduce__(self) -> tuple[Any, ...]:
        return schema_of, (self.names,)

    def expand(self, paths: str | Iterable[str]) -> list[str]:
        """The columns that `paths` name, each by itself or by a group that it is in."""
        found: list[str] = []
        for path in [paths] if isinstance(paths, str) else paths:
            if not isinstance(path, str):
                raise TypeError(
                    f'Expected a path such as "observation/state", but got {type_name(path)}.'
                )
            if path in self.numbers:
                found.append(path)
            elif group := [known for known in self.numbers if known.startswith(f"{path}/")]:
                found += group
            else:
                raise unknown_path(path, list(self.numbers))
        return list(dict.fromkeys(found))


@functools.lru_cache(maxsize=1024)
def schema_of(names: tuple[Names, ...]) -> Schema:
    return Schema(names)


class UnknownPath(DataError, KeyError):
    __str__ = Exception.__str__  # KeyError would put the message in quotes


def unknown_path(path: str, known: list[str]) -> UnknownPath:
    by_last_key = [each for each in known if each.endswith((f"/{path}", f".{path}"))]
    nearest = by_last_key or difflib.get_close_matches(path, known, 1, 0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UnknownPath(f"There is no {path!r}.{hint} The paths are: {', '.join(known) or 'none'}.")


def named_values(tree: Mapping[Any, Any], prefix: Names = ()) -> Iterator[tuple[Names, Any]]:
    """The leaves of nested dicts. A key is a path, or a tuple of keys to be taken as they are."""
    if len(prefix) > _native.MAX_NESTING:
        raise DataError(f"Expected at most {_native.MAX_NESTING} levels of groups, but got more.")
    for key, value in tree.items():
        if not isinstance(key, str | tuple):
            raise TypeError(f"Expected text as the name of a column, but got {type_name(key)}.")
        names = prefix + (tuple(key.split("/")) if isinstance(key, str) else key)
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = by_column(value)
        if isinstance(value, Mapping):
            yield from named_values(value, names)
        else:
            yield names, value


def by_column(steps: list[Any]) -> dict[Any, Any]:
    """A list of steps as a dict of lists."""
    for t, step in enumerate(steps):
        if not isinstance(step, Mapping) or step.keys() != steps[0].keys():
            got = f"the fields {list(step)}" if isinstance(step, Mapping) else type_name(step)
            raise DataError(
                f"Expected each step to be a dict like the first, but step {t} has {got}."
            )
    return {key: [step[key] for step in steps] for key in steps[0]}


def for_each_step(value: Any, length: int) -> Any:
    """A number or a text as a column of that length. Anything else is left as it is."""
    is_scalar = isinstance(value, int | float | complex | str | bytes | np.generic)
    if not is_scalar and (getattr(value, "ndim", None) != 0 or has_mask(value)):
        return value
    # NumPy's own types for text would strip trailing zeros.
    single = np.asarray(value, object if isinstance(value, str | bytes) else None)
    return Constant(single.astype(object if single.dtype.kind in "UT" else single.dtype), (length,))


def as_column(names: Names, value: Any) -> Column:
    """A writable array is copied, since its owner may well fill it again."""
    if isinstance(value, LazyColumn):
        return value
    if isinstance(value, Media):
        return value._column
    if has_mask(value):
        raise TypeError(
            f"Expected plain arrays in {'/'.join(names)!r}, but got a masked one, whose mask an "
            "Episode would lose. Pass its filled() values, and its mask as another column."
        )
    if isinstance(value, np.ndarray) and value.size and value.strides[:1] == (0,):
        return Constant.of(value)
    if isinstance(value, list | tuple | range) and len(value):
        values: list[Any] = [
            np.asarray(each) if isinstance(each, tuple) or is_tensor(each) else each
            for each in value
        ]
        if (
            all(isinstance(each, np.ndarray) for each in values)
            and len({v.shape for v in values}) > 1
        ):
            return frozen(stack_steps([each.copy() for each in values]))
        array = collate([{"/".join(names): each} for each in values])["/".join(names)]
    else:
        array = np.asarray(value)
        array = array.copy() if array.flags.writeable else array
    if not isinstance(array, np.ndarray) or array.ndim == 0:
        raise TypeError(
            f"Expected a value for each step in {'/'.join(names)!r}, but got {type_name(value)}. "
            "Put what holds for the whole episode in meta, or add it with replace."
        )
    column: Column = frozen(array.astype(object) if array.dtype.kind in "UT" else array)
    return column
