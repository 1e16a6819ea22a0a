"""`Episode`: a table of steps, held by column."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
import numpy.typing as npt

from headrace.data import trees
from headrace.data.keys import Array, Positions
from headrace.episodes import columns as lazy
from headrace.episodes.columns import Column, LazyColumn
from headrace.episodes.deferred import Deferred
from headrace.episodes.fields import (
    Names,
    Schema,
    as_column,
    by_column,
    for_each_step,
    named_values,
    schema_of,
)
from headrace.episodes.media import Media, step_at, steps_at
from headrace.episodes.meta import EditedMeta, Meta, loaded
from headrace.episodes.pixels.scaled import image_paths, method_for, scaled
from headrace.formats.media.scaling.geometry import Fit, Method, checked_scaling
from headrace.support import _native, plugins
from headrace.support.arguments import type_name
from headrace.support.tags import tagged

SEGMENT, SEGMENT_STEP = "segment", "segment_step"

Held = list[Column] | Deferred


@tagged("episodes.episode.Episode")
class Episode:
    """A table of steps that never changes. Its arrays are read-only, and its views copy no data.

    `columns` is a dict, nested or by path, with a value for each step in each entry; or a list of
    steps, each a dict. `meta` holds what is true of the whole episode.

    >>> episode = hr.Episode({"observation": {"x": [0.0, 0.5, 1.0]}, "action": [1, 1, 0]})
    >>> len(episode), episode.paths
    (3, ('observation/x', 'action'))
    >>> episode[1]
    {'observation': {'x': np.float64(0.5)}, 'action': np.int64(1)}
    >>> episode[1:]["action"]
    array([1, 0])
    """

    __slots__ = ("_columns", "_length", "_loaded_meta", "_meta", "_schema")

    def __init__(
        self,
        columns: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        meta: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(columns, list | tuple):
            columns = by_column(list(columns)) if columns else {}
        if not isinstance(columns, Mapping):
            raise TypeError(
                f"Expected a dict of columns or a list of steps, but got {type_name(columns)}."
            )
        given = [(names, as_column(names, value)) for names, value in named_values(columns)]
        self._set(*_arranged(given, None), _own_meta(meta))

    def _set(self, schema: Schema, columns: Held, length: int, meta: Meta) -> None:
        self._schema = schema
        self._columns = columns
        self._length = length
        self._meta = meta
        self._loaded_meta: dict[str, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return assembled, (self._schema, self._columns, self._length, self._latest_meta())

    def _plain_data(self) -> Any:
        """What tells it from other episodes with no read, for `data/digests.py`."""
        held = self._columns if isinstance(self._columns, list | tuple) else ()
        return self._length, [column for column in held if type(column) is np.ndarray]

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<Episode of {self._length} steps: {', '.join(self.paths)}>"

    @property
    def paths(self) -> tuple[str, ...]:
        """The paths of the columns.

        >>> hr.Episode({"observation": {"x": [0.5]}, "action": [1]}).paths
        ('observation/x', 'action')
        """
        return tuple(self._schema.numbers)

    @property
    def meta(self) -> dict[str, Any]:
        """The fields of the episode as a whole.

        >>> hr.Episode({"action": [1, 0]}, {"success": True})[1:].meta
        {'success': True}
        """
        if self._loaded_meta is None:
            self._loaded_meta = loaded(self._meta)
        return self._loaded_meta

    def _latest_meta(self) -> Meta:
        return self._meta if self._loaded_meta is None else dict(self._loaded_meta)

    @property
    def nbytes(self) -> int:
        """About how much memory it holds. Columns that are still in files take next to none.

        >>> hr.Episode({"action": np.zeros((10, 7), np.float32)}).nbytes
        280
        """
        if isinstance(self._columns, Deferred):
            return self._columns.nbytes
        return sum(column.nbytes for column in self._columns)

    def __contains__(self, path: object) -> bool:
        return isinstance(path, str) and any(f"{p}/".startswith(f"{path}/") for p in self.paths)

    @overload
    def __getitem__(self, which: int | np.integer[Any]) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, which: str) -> Any: ...
    @overload
    def __getitem__(self, which: slice | Sequence[int] | Array) -> Episode: ...
    def __getitem__(self, which: Any) -> Any:
        """A step as a nested dict, a column by its path, or an episode of some of the steps."""
        if isinstance(which, int | np.integer):
            step = step_at(which, self._length)
            return trees.unflatten(
                self._schema.structure, [lazy.one(c, step) for c in self._columns]
            )
        if isinstance(which, str):
            return self._column_or_group(which)
        steps = steps_at(which, self._length, may_be_a_mask=True)
        held = self._columns
        if isinstance(held, Deferred):
            held = held.select(steps)
        else:
            held = [lazy.select(column, steps) for column in held]
        meta = self._latest_meta()
        if (stride := _stride_of(steps)) > 1:
            meta = EditedMeta(meta, {}, stride)
        return assembled(self._schema, held, len(steps), meta)

    def _column_or_group(self, path: str) -> Any:
        if path in self._schema.numbers:
            return _exposed(self._columns[self._schema.numbers[path]])
        kept = self.keep(path)
        group = trees.unflatten(kept._schema.structure, list(map(_exposed, kept._columns)))
        walked = ""
        while len(walked) < len(path):
            [(key, group)] = group.items()
            walked += f"{key}/"
        return group

    def __iter__(self) -> Iterator[dict[str, Any]]:
        structure, columns = self._schema.structure, list(map(_for_loop, self._columns))
        return map(partial(_native.assemble_row, structure, columns), range(self._length))

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Several steps, with one read of each column. `hr.source` uses this."""
        steps = np.asarray(steps_at(indices, self._length))
        columns = [lazy.take(column, steps) for column in self._columns]
        return _native.assemble(self._schema.structure, columns, len(steps), False)

    def keep(self, paths: str | Iterable[str]) -> Episode:
        """The episode with only these columns, or groups of them.

        >>> hr.Episode({"a": [1], "b": {"c": [2], "d": [3]}}).keep(["b"]).paths
        ('b/c', 'b/d')
        """
        numbers = [self._schema.numbers[path] for path in self._schema.expand(paths)]
        entries = self._entries()
        kept = [(self._schema.names[number], entries[number]) for number in numbers]
        return self._rearranged(kept, self._latest_meta())

    def _entries(self) -> Sequence[Any]:
        return self._columns.entries if isinstance(self._columns, Deferred) else self._columns

    def _rearranged(self, named: list[tuple[Names, Any]], meta: Meta) -> Episode:
        schema, entries, length = _arranged(named, self._length)
        if isinstance(self._columns, Deferred):
            return assembled(schema, self._columns.with_entries(entries), length, meta)
        return assembled(schema, entries, length, meta)

    def replace(
        self, columns: Mapping[str, Any], *, meta: Mapping[str, Any] | None = None
    ) -> Episode:
        """The episode with these columns added or replaced. None removes a column or a group.

        A number or a text is the value of every step. It takes no memory for each, and nor does an
        array from `np.broadcast_to`. `meta` is merged into the episode's in the same way.

        >>> episode = hr.Episode({"a": [1, 2], "b": [3, 4]})
        >>> list(episode.replace({"a": None, "twice": 2 * episode["b"]}))[0]
        {'b': np.int64(3), 'twice': np.int64(6)}
        """
        result = dict(zip(self._schema.names, self._entries(), strict=True))
        names_by_path = dict(zip(self.paths, self._schema.names, strict=True))
        for names, value in named_values(columns):
            path = "/".join(names)
            if value is not None:
                result[names_by_path.get(path, names)] = as_column(
                    names, for_each_step(value, self._length)
                )
            for removed in self._schema.expand(path) if value is None else ():
                result.pop(names_by_path[removed], None)
        new_meta = self._latest_meta()
        if meta is not None:
            new_meta = EditedMeta(new_meta, _own_meta(meta))
        return self._rearranged(list(result.items()), new_meta)

    def resize(
        self,
        size: Sequence[int],
        *,
        fit: Fit = "stretch",
        paths: str | Iterable[str] | None = None,
        method: Method | None = None,
    ) -> Episode:
        """The episode with its images and video at this (height, width). Nothing is decoded yet.

        `fit` and `method` are as in `hr.resize`. By default it takes the columns that look like
        images, and scales those that look like depth or labels by "nearest", which blends nothing.
        Where a column could be either, it raises.

        >>> episode = hr.Episode({"camera": np.zeros((5, 480, 640, 3), np.uint8)})
        >>> episode.resize((224, 224), fit="pad")["camera"].shape
        (5, 224, 224, 3)
        """
        scaling = checked_scaling(size, fit, "bilinear" if method is None else method)
        held = dict(zip(self.paths, self._columns, strict=True))
        if paths is not None:
            chosen = self._schema.expand(paths)
        elif not (chosen := image_paths(held)) and self._length:
            raise ValueError(
                f"resize expected a column of images, but found none among {', '.join(held)}. Name "
                "small ones in paths=, and make a column of files' bytes with hr.frames."
            )
        columns = dict(zip(self._schema.names, self._entries(), strict=True))
        for path in chosen:
            own = scaling._replace(method=method or method_for(path, held[path]))
            columns[self._schema.names[self._schema.numbers[path]]] = scaled(path, held[path], own)
        return self._rearranged(list(columns.items()), self._latest_meta())

    def at(
        self,
        indices: npt.ArrayLike,
        paths: str | Iterable[str],
        *,
        within: npt.ArrayLike | None = None,
    ) -> tuple[dict[str, Array], Array]:
        """The values at `indices`, of any shape, by path; and the mask of those that were inside.

        Indices are clamped to the episode, so negative ones do not wrap. With `within`, they are
        clamped to the stitched segment that holds that step.

        `within` may be an array that broadcasts against `indices`.

        >>> values, valid = hr.Episode({"a": [10, 20, 30]}).at([-1, 0, 3], ["a"])
        >>> values["a"].tolist(), valid.tolist()
        ([10, 10, 30], [False, True, False])
        """
        wanted = whole_numbers(indices, "the indices of at")
        if wanted.size and not self._length:
            raise IndexError("An episode of 0 steps has none to clamp indices to.")
        first, last = (0, self._length - 1) if within is None else self._segment_around(within)
        steps = np.minimum(np.maximum(wanted, first), last)
        values = {}
        for path in self._schema.expand(paths):
            flat = lazy.take(self._columns[self._schema.numbers[path]], steps.ravel())
            values[path] = flat.reshape(steps.shape + flat.shape[1:])[()]
        return values, steps == wanted

    def show(self, path: str | os.PathLike[str] | None = None) -> Path | None:
        """Writes one page that plays the cameras in step with plots, and returns its path.

        With no path, a notebook displays the page and gets None. Anywhere else the page goes into
        a new temporary folder, and its address is printed.

        The page plays at `meta["fps"]`, or else at 10 steps a second.

        >>> hr.Episode({"action": [0.0, 0.5, 1.0]}, {"fps": 30}).show("episode.html").name
        'episode.html'
        """
        written: Path | None = plugins.load("viewer").show(self, path)
        return written

    def _segment_around(self, within: npt.ArrayLike) -> tuple[Any, Any]:
        """The first and the last step."""
        given = whole_numbers(within, "within")
        steps = np.reshape(steps_at(given.ravel(), self._length), given.shape)
        if SEGMENT not in self._schema.numbers:
            return 0, self._length - 1
        segments = self[SEGMENT]
        seams = np.flatnonzero(segments[1:] != segments[:-1]) + 1
        starts = np.concatenate([[0], seams, [self._length]])
        numbers = seams.searchsorted(steps, "right")
        return starts[numbers], starts[numbers + 1] - 1


def assembled(schema: Schema, columns: Held, length: int, meta: Meta) -> Episode:
    """An episode of `columns`, which are in the order of `schema.names`, with nothing checked."""
    episode = Episode.__new__(Episode)
    held = columns if isinstance(columns, Deferred) else list(map(lazy.frozen, columns))
    episode._set(schema, held, length, meta)
    return episode


def whole_numbers(values: npt.ArrayLike, what: str) -> Positions:
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"Expected whole numbers as {what}, but got {array.dtype}.")
    return array.astype(np.int64, copy=False)


def _arranged(named: list[tuple[Names, Any]], length: int | None) -> tuple[Schema, list[Any], int]:
    """The values are columns, or other entries of a `Deferred`."""
    expected = f"the episode has {length}"
    if length is None:
        length = len(named[0][1]) if named else 0
        expected = f"{'/'.join(named[0][0])!r} has {length}" if named else ""
    for names, column in named:
        if not isinstance(column, int) and len(column) != length:
            raise ValueError(
                f"Expected one value a step in each column, but {'/'.join(names)!r} has "
                f"{len(column)} and {expected}. To change the length, slice the episode first. "
                "To give each step the same array, use np.broadcast_to."
            )
    schema, by_names = schema_of(tuple(names for names, _ in named)), dict(named)
    return schema, [by_names[names] for names in schema.names], length


def _stride_of(steps: range | Positions) -> int:
    """1 unless they are evenly spaced. Any two chosen steps are, so that takes three."""
    if isinstance(steps, range):
        return abs(steps.step)
    gaps = np.diff(steps)
    return abs(int(gaps[0])) if len(gaps) > 1 and (gaps == gaps[0]).all() else 1


def _own_meta(meta: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(meta, Mapping | None):
        raise TypeError(f"Expected a dict as an episode's meta, but got {type_name(meta)}.")
    return trees.owned(dict(meta or {}))


def _exposed(column: Column) -> Array | Media:
    if isinstance(column, LazyColumn) and column.is_media:
        return Media(column)
    return lazy.whole(column)


def _for_loop(column: Column) -> Any:
    quicker = column.in_order() if isinstance(column, LazyColumn) else None
    return _exposed(column) if quicker is None else quicker
