"""Sources over what is already in Python: sequences, arrays, ranges and generators."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from headrace.data import trees
from headrace.data.blocks import Block, Column, Columns, Rows, select_column
from headrace.data.exact_arrays import exact_array, has_mask
from headrace.data.keys import Positions, source_keys
from headrace.data.results import detach, detached_object
from headrace.graph.access import Generating, RandomAccess
from headrace.graph.context.run import Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.interfaces import ReadsFiles, UserSource
from headrace.graph.live import LiveIterator
from headrace.graph.orders import sequences_in
from headrace.graph.state.cursor import Cursor
from headrace.graph.traits import Role, Traits
from headrace.operators.calls.calling import ReadSizer, call_rows
from headrace.operators.calls.iterating import generated
from headrace.support import _native
from headrace.support.arguments import type_name
from headrace.support.errors import DataError, PipelineError
from headrace.support.fixed_cost import FixedCost
from headrace.support.system.file_version import FileVersion
from headrace.support.tags import SOURCE, tagged

# A batch that has a block to itself needs no second copy, which from this size on is worth a block.
BATCH_ALONE_BYTES = 500_000

# Few enough that the objects which the next stages make of them stay in the processor's cache.
ROWS_PER_BLOCK = 256

_IN_MEMORY = Traits(in_memory=True)


@tagged("operators.sources.Items")
class Items(UserSource, ReadsFiles, RandomAccess):
    """Anything with `len` and `[]`."""

    _held_length: int | None = None
    _as_tuple = False

    def __init__(self, name: str, items: Any) -> None:
        if type(items) in (list, tuple, range):
            self.traits = _IN_MEMORY
        super().__init__(name)
        self._items = items
        self._fixed_cost = FixedCost()

    @property
    def dataset(self) -> Any:
        return self._items

    def sequences(self) -> list[Any]:
        return list(sequences_in(self._items))

    def file_paths(self) -> Sequence[object]:
        items: Any = self._items if type(self._items) in (list, tuple) else ()
        is_path = items and isinstance(items[0], str | os.PathLike)
        return items if is_path and FileVersion.of(items[0]).version else ()

    def hashed_as_a_tuple(self) -> Self:
        """For the fingerprint of a cache, in which it makes no difference what the user passed."""
        self._as_tuple = True
        return self

    def arguments(self) -> dict[str, Any]:
        items = self._items
        return {"start": items.start, "step": items.step} if type(items) is range else {}

    def made_from(self) -> object:
        """A list that starts with the path of a file is taken for a list of input files."""
        items = tuple(self._items) if self._as_tuple else self._items
        paths = items if type(items) in (list, tuple) else ()
        if paths and isinstance(paths[0], str | os.PathLike) and FileVersion.of(paths[0]).version:
            return items, [FileVersion.of(p) for p in paths if isinstance(p, str | os.PathLike)]
        return items

    def length(self) -> int:
        return len(self._items) if self._held_length is None else self._held_length

    def hold_length(self) -> int:
        self._held_length = len(self._items)
        return self._held_length

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        items = self._items
        if self.output.in_memory:
            step = run.whole_wants(ROWS_PER_BLOCK)
            parts = (positions[start : start + step] for start in range(0, len(positions), step))
            return (block for part in parts for block in self._copies(part, run))
        if getattr(type(items), "__getitems__", None) is not None:
            return self._read_many(positions, run)
        return self._read_each(positions, run)

    def _copies(self, positions: Positions, run: Run) -> Iterator[Block]:
        """A function may edit its element, which must leave the list as it is."""
        items, keys = self._items, source_keys(positions)
        if type(items) not in (list, tuple, range):
            yield from call_rows(self.name, items.copy_of, Rows(positions.tolist(), keys), run)
            return
        try:
            rows = _native.pick(items, positions)
        except IndexError:  # The list has shrunk within the epoch.
            yield from self._read_each(positions, run)
            return
        if run.lends or type(items) is range:
            yield Rows(rows, keys)
            return
        while rows:
            copies = _native.take_detached(rows, run.block_bytes, detached_object)
            own, keys = keys[: len(copies)], keys[len(copies) :]
            yield Rows(copies, own)

    def _read_each(self, positions: Positions, run: Run) -> Iterator[Block]:
        indices = Rows(positions.tolist(), source_keys(positions))
        return call_rows(self.name, self._items.__getitem__, indices, run)

    @property
    def has_fixed_cost(self) -> bool:
        return getattr(type(self._items), "__getitems__", None) is not None

    def _read_many(self, positions: Positions, run: Run) -> Iterator[Block]:
        sizer = ReadSizer(run, self._fixed_cost)
        for part in sizer.parts(positions):
            try:
                rows = detach(list(self._items.__getitems__(part.tolist())))
            except Exception:
                yield from self._read_each(part, run)  # to find the elements that fail
                continue
            if len(rows) != len(part):
                raise DataError(
                    f"Expected {len(part)} elements from __getitems__ of {self.name}, one for "
                    f"each index, but got {len(rows)}."
                )
            yield sizer.measured(Rows(rows, source_keys(part)))


@tagged("operators.sources.Arrays", f"{SOURCE} _structure _arrays")
class Arrays(UserSource, RandomAccess):
    """The first axis of a tree of arrays."""

    traits = _IN_MEMORY

    def __init__(self, tree: Any) -> None:
        super().__init__("arrays")
        leaves, self._structure = trees.flatten(tree)
        paths = list(trees.paths(self._structure))
        self._arrays = [_array_at(path, leaf) for path, leaf in zip(paths, leaves, strict=True)]
        if not leaves:
            raise ValueError("hr.arrays expected at least one array, but got an empty container.")
        for path, array in zip(paths, self._arrays, strict=True):
            if len(array) != len(self._arrays[0]):
                raise ValueError(
                    f"hr.arrays expected one length along the first axis, but got "
                    f"{len(self._arrays[0])} in {paths[0]!r} and {len(array)} in {path!r}."
                )

    def sequences(self) -> list[np.ndarray[Any, Any]]:
        return self._arrays

    def length(self) -> int:
        return len(self._arrays[0])

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        columns = [read_only(array) for array in self._arrays]
        for part, selected in read_columns(columns, positions, run):
            yield Columns(self._structure, selected, source_keys(part))


def read_only(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def read_columns(
    columns: list[np.ndarray[Any, Any]], positions: Positions, run: Run
) -> Iterator[tuple[Positions, list[Column]]]:
    """The rows at `positions`, a block's worth at a time; as views where they are consecutive."""
    row_bytes = sum(column[:1].nbytes for column in columns)
    alone = run.want * row_bytes >= BATCH_ALONE_BYTES
    step = run.want if alone else run.whole_wants(run.block_bytes // max(1, row_bytes))
    for start in range(0, len(positions), step):
        part = positions[start : start + step]
        which = slice(part[0], part[-1] + 1) if is_consecutive(part) else part
        yield part, [select_column(column, which) for column in columns]


def is_consecutive(positions: Positions) -> bool:
    span = int(positions[-1] - positions[0]) + 1
    return span == len(positions) and bool((positions[1:] > positions[:-1]).all())


def _array_at(path: str, leaf: Any) -> np.ndarray[Any, Any]:
    where = f" at {path!r}" if path else ""
    if has_mask(leaf):
        raise TypeError(
            f"hr.arrays would lose the mask of the masked array{where}. "
            "Pass its .filled() and its .mask as two arrays."
        )
    if isinstance(leaf, list) and leaf and isinstance(leaf[0], str | bytes):
        return np.fromiter(leaf, object, len(leaf))  # NumPy's own strings lose trailing zeros
    try:
        array = leaf if isinstance(leaf, np.memmap) else exact_array(leaf)
    except ValueError:
        raise ValueError(
            f"hr.arrays expected rows of one shape{where}, but they differ. "
            "hr.source takes a list of any elements."
        ) from None
    if array.ndim == 0:
        raise TypeError(
            f"hr.arrays expected an array with a first axis{where}, but got {type_name(leaf)}. "
            "Add constant fields in a map."
        )
    return array


@tagged("operators.sources.Generate", f"{SOURCE} _make")
class Generate(UserSource, Generating):
    """What `make()` gives, which is called once a pass."""

    traits = Traits(Role.GENERATE)
    _iterable: Any = None

    def __init__(self, name: str, make: Callable[[], Any]) -> None:
        super().__init__(name)
        self._make = make

    def of(self, iterable: Any) -> Self:
        """For a `make` that returns this very object, whose length can then be asked."""
        self._iterable = iterable
        self.output = self.output._replace(has_length=hasattr(type(iterable), "__len__"))
        self._passes_with_data = [0]  # in a list, which copies of this stage share
        return self

    @property
    def dataset(self) -> Any:
        return self._iterable

    def length(self) -> int:
        return len(self._iterable)

    def iterate(self, split: None, run: Run, cursor: Cursor) -> Iterator[LiveIterator]:
        lives = generated(
            self.name, self._make, run, lambda live: live.resume(cursor, self.name, run.scope)
        )
        return self._unless_spent(lives) if isinstance(self._iterable, Iterator) else lives

    def _unless_spent(self, lives: Iterator[LiveIterator]) -> Iterator[LiveIterator]:
        """A dataset that is its own iterator has to start over by itself."""
        try:
            for live in lives:
                yield live
                if self._passes_with_data[0] and not (live.made or live.error):
                    raise PipelineError(
                        f"Expected {self.name} to give elements in this pass too, but it is its "
                        "own iterator, and is spent. Start it over in its __iter__, or pass its "
                        "class to hr.generate."
                    )
                self._passes_with_data[0] += bool(live.made)
        finally:
            close_iterator(lives)
