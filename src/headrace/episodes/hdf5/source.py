"""`hdf5_episodes`: the episodes of HDF5 files."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from headrace.core.arguments import type_name, whole_number
from headrace.core.blocks import Block, Rows, raising
from headrace.core.keys import Positions, source_keys
from headrace.core.node import Node
from headrace.core.passes import HiddenPass
from headrace.core.run import Run
from headrace.core.tags import NODE, tagged
from headrace.dataset import Indexed
from headrace.episodes.columns import Column
from headrace.episodes.episode import Episode, assembled
from headrace.episodes.fields import schema_of
from headrace.episodes.hdf5 import columns
from headrace.episodes.hdf5.files import File, library
from headrace.episodes.hdf5.layouts import Table, tables_in
from headrace.formats.pieces import EachFile
from headrace.formats.storage import FileRef, Paths, StorageOptions, resolve
from headrace.operators.calling import call_rows

_NAME = "hdf5_episodes"


def hdf5_episodes(
    paths: Paths,
    *,
    split: str | None = None,
    max_steps: int | None = None,
    storage_options: StorageOptions = None,
) -> Indexed[Episode]:
    """The episodes of HDF5 files in the layout of robomimic, ALOHA or D4RL, told by their contents.

    A column's path is its dataset's, such as `"obs/agentview_image"`. Columns are read, and images
    decoded, only when they are asked for.

    Args:
        paths: A path, a glob, a brace range, an fsspec URL or a list of them.
        split: For robomimic, the name of a list of demonstrations under `mask`, such as `"train"`.
        max_steps: For D4RL, also ends an episode at this length, for files without `timeouts`.
        storage_options: For fsspec, such as credentials.

    >>> import h5py
    >>> with h5py.File("lift.hdf5", "w") as file:
    ...     file["data/demo_0/actions"] = np.zeros((20, 7))
    >>> list(hr.hdf5_episodes("lift.hdf5"))
    [<Episode of 20 steps: actions>]
    """
    if not isinstance(split, str | None):
        raise TypeError(
            f'Expected a name such as "train" as the split, but got {type_name(split)}.'
        )
    if max_steps is not None:
        max_steps = whole_number(max_steps, "max_steps", 1)
    library()
    arguments = {"split": split, "max_steps": max_steps}
    return Indexed(Hdf5Episodes(resolve(paths, storage_options), arguments))


def _tables(paths: list[FileRef], arguments: dict[str, Any], number: int) -> list[Table]:
    return tables_in(File(paths[number], paths[number].stamp()), **arguments)


class _Index(NamedTuple):
    tables: list[Table]
    firsts: Positions
    """The position of each table's first episode, and then the number of episodes."""

    @classmethod
    def build(cls, blocks: Iterator[Block]) -> _Index:
        tables = [table for block in raising(blocks) for row in block.rows() for table in row]
        return cls(tables, np.cumsum([0, *(len(table.bounds) - 1 for table in tables)]))


@tagged("episodes.hdf5.source.Hdf5Episodes", f"{NODE} hidden _arguments")
class Hdf5Episodes(Node):
    indexed = True
    in_memory = True
    hidden: HiddenPass[_Index]

    def __init__(self, paths: list[FileRef], arguments: dict[str, Any]) -> None:
        super().__init__(_NAME)
        tables = EachFile(_NAME, len(paths), functools.partial(_tables, paths, arguments))
        self.hidden = HiddenPass("Indexing HDF5 files", tables, _Index.build)
        self._arguments = arguments

    def arguments(self) -> dict[str, Any]:
        return self._arguments

    def with_pieces_permuted(self, permute: Callable[[Node], Node]) -> Node:
        return permute(self)

    def length(self) -> int:
        return int(self.hidden.result().firsts[-1])

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        self.hidden.result()  # its errors are not those of one element
        numbers = Rows(positions.tolist(), source_keys(positions))
        return call_rows(self.name, self._episode, numbers, run)

    def _episode(self, position: int) -> Episode:
        tables, firsts = self.hidden.result()
        which = int(firsts.searchsorted(position, "right")) - 1
        table, number = tables[which], position - firsts.item(which)
        start, stop = table.bounds[number : number + 2].tolist()
        name = number if table.is_flat else table.name
        rows = columns.Rows(table.file, table.group, name, start, stop - start)
        schema = schema_of(tuple(field.names for field in table.fields))
        made: list[Column] = [columns.column(rows, field) for field in table.fields]
        return assembled(schema, made, rows.length, columns.Meta(rows, table.other))
