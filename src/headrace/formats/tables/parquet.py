"""Parquet files as a dataset."""

from __future__ import annotations

import copy
import re
import warnings
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

from headrace.api.dataset import Indexed
from headrace.data.blocks import MANY_COLUMNS, Block
from headrace.data.keys import Positions
from headrace.formats.pieces import CountedFiles
from headrace.formats.tables.arrow_nulls import Fill
from headrace.formats.tables.arrow_values import ArrowTable, arrow, chosen_columns
from headrace.formats.tables.parquet_files import footer_of, group_bounds, read_group, schema_of
from headrace.formats.tables.parquet_folders import Partitions, find_files
from headrace.graph.context.run import Run
from headrace.storage import CacheFolder, FileRef, Paths, StorageOptions, remote_options
from headrace.support.bounded_cache import BoundedCache
from headrace.support.errors import DataError
from headrace.support.tags import SOURCE, tagged

LARGE_GROUP_BYTES = 2 << 20
"""A worker's split is about this large at most. Saved states depend on it."""

RECENT_BYTES = 32 << 20
SCATTERED_BYTES = 1 << 30
TYPED_FILES = 32

_BLANK = re.compile(r"(?<!not )\bnull(?=[>,]|$)")


def parquet(
    paths: Paths,
    columns: Sequence[str] | None = None,
    *,
    fill: Any = None,
    storage_options: StorageOptions = None,
    local_cache: CacheFolder = None,
    local_cache_size: int | str = "100GB",
) -> Indexed[dict[str, Any]]:
    """A dict for each row of some Parquet files, in file order.

    Numbers and lists of them come as NumPy values. A null is NaN among floats, NaT among times,
    and None otherwise. A row group is decoded whole, so shuffle large data with `buffer=`.

    In a folder, names that start with `_` or a dot are skipped. Partition folders become columns if
    they lie below the folder that you pass, from the first wildcard of a pattern on, or anywhere in
    the entries of a list. The path of a single file gives none. Such a column is int32 if all its
    values fit and stay distinct, and otherwise text. `__HIVE_DEFAULT_PARTITION__` is a null.

    Args:
        paths: A file, a folder, a glob, a brace range, an fsspec URL or a list of them. Folders
            within, such as `year=2024`, become columns.
        columns: The top-level columns to read, in the order wanted. The default is all.
        fill: What stands for a null, so that rows can be batched: a dict by column, or one value
            for all integer and bool columns. A float, such as NaN, makes those float64.
        storage_options: For the fsspec file system of URLs.
        local_cache: A folder in which to keep what is fetched from URLs, for all ranks and runs.
        local_cache_size: The most that it holds. What was used longest ago makes room.

    >>> import pyarrow as pa, pyarrow.parquet as pq
    >>> pq.write_table(pa.table({"town": ["Bath", "York"], "sales": [3, 5]}), "shops.parquet")
    >>> hr.parquet("shops.parquet", ["sales"])[1]
    {'sales': np.int64(5)}
    """
    arrow()
    options = remote_options(storage_options, local_cache, local_cache_size)
    refs, places = find_files(paths, options)
    files = _ParquetFiles(refs, Partitions(places), columns, fill)
    node = Parquet(files)
    return Indexed(node.piece_by_piece() if files.has_large_groups else node)


@tagged("formats.parquet._Files")
class _ParquetFiles:
    _partitions = Partitions([])
    _in_folders: frozenset[str] = frozenset()
    """The columns that the files themselves lack."""

    def __init__(
        self, refs: list[FileRef], partitions: Partitions, columns: Sequence[str] | None, fill: Any
    ) -> None:
        self.refs = refs
        self.stamps = [ref.stamp() for ref in refs]
        self.all_columns = columns is None
        schema = schema_of(refs[0], self.stamps[0])
        added = {name: kind for name, kind in partitions.types.items() if name not in schema.names}
        self.names = chosen_columns(columns, [*schema.names, *added], str(refs[0]))
        self._types = {field.name: field.type for field in schema}
        if in_folders := frozenset(added.keys() & self.names):  # or caches keep their fingerprint
            self._partitions, self._in_folders = partitions, in_folders
            self._types |= added
        self._origins = dict.fromkeys(self._types, refs[0])
        self._settle_blank_types()
        self.fill = Fill(fill, {name: self._types[name] for name in self.names}, str(refs[0]))
        footer = footer_of(refs[0], self.stamps[0])
        self.has_large_groups = (
            footer.num_row_groups > 0 and footer.row_group(0).total_byte_size >= LARGE_GROUP_BYTES
        )

    def only(self, chosen: slice) -> _ParquetFiles:
        """Some of the files, with the columns and types that were settled from all."""
        part = copy.copy(self)
        part.refs, part.stamps = self.refs[chosen], self.stamps[chosen]
        part._partitions = self._partitions.only(chosen)
        return part

    def _settle_blank_types(self) -> None:
        """A writer that saw only nulls or empty lists in a column could not tell its type."""
        for ref, stamp in zip(self.refs[1:TYPED_FILES], self.stamps[1:], strict=False):
            blank = {name for name in self.names if _BLANK.search(_kind(self._types[name]))}
            if not blank:
                return
            for field in schema_of(ref, stamp):
                if field.name in blank and _fits(_kind(self._types[field.name]), _kind(field.type)):
                    self._types[field.name], self._origins[field.name] = field.type, ref

    def cuts(self, number: int) -> list[int]:
        ref, stamp = self.refs[number], self.stamps[number]
        kinds = {field.name: _kind(field.type) for field in schema_of(ref, stamp)}
        bounds = group_bounds(ref, stamp)
        for name in [*self.names, *(kinds if self.all_columns else ())] if bounds[-1] else ():
            if name in self._in_folders and name not in kinds:
                continue
            here = kinds.get(name, "absent")
            first = _kind(self._types[name]) if name in self._types else "absent"
            if here != first and (first == "absent" or not _fits(here, first)):
                raise DataError(
                    f"Expected files with the same columns, but {name!r} is {first} in "
                    f"{self._origins.get(name, self.refs[0])} and {here} in {ref}. Leave it out "
                    "with columns=[...], or read the files apart, make them alike in a map, and "
                    "join them with hr.concat."
                )
        return bounds

    def table(self, number: int, group: int) -> ArrowTable:
        ref, stamp = self.refs[number], self.stamps[number]
        added = self._in_folders and self._in_folders.difference(schema_of(ref, stamp).names)
        arrays = read_group(ref, stamp, group, [name for name in self.names if name not in added])
        if added:
            length = footer_of(ref, stamp).row_group(group).num_rows
            arrays |= {name: self._partitions.column(name, number, length) for name in added}
            arrays = {name: arrays[name] for name in self.names}
        try:
            for name, array in arrays.items():
                if _BLANK.search(str(array.type)):
                    arrays[name] = array.cast(self._types[name])
            arrays = self.fill.applied(arrays)
        except (ValueError, NotImplementedError) as error:
            raise DataError(f"{self.refs[number]}, row group {group}: {error}") from None
        return ArrowTable(arrays)


def _fits(kind: str, known: str) -> bool:
    return bool(re.fullmatch(".+".join(map(re.escape, _BLANK.split(kind))), known))


def _kind(kind: Any) -> str:
    """The type, less what makes no difference to the values."""
    types = arrow().types
    if types.is_dictionary(kind):
        return _kind(kind.value_type)
    if types.is_list(kind) or types.is_large_list(kind):
        return f"list<{_kind(kind.value_type)}>"
    if types.is_fixed_size_list(kind):
        return f"list<{_kind(kind.value_type)}>[{kind.list_size}]"
    if types.is_struct(kind):
        return f"struct<{', '.join(f'{field.name}: {_kind(field.type)}' for field in kind)}>"
    return str(kind).removeprefix("large_").removesuffix("_view")


@tagged(
    "formats.parquet.Parquet",
    f"{SOURCE} refs hidden=prepass _files _recent _scattered _scattered_sizes",
)
class Parquet(CountedFiles):
    def __init__(self, files: _ParquetFiles) -> None:
        super().__init__("parquet", files.refs, files.cuts)
        self._files = files
        self._recent: BoundedCache[ArrowTable] = BoundedCache(RECENT_BYTES, attrgetter("nbytes"))
        self._scattered: BoundedCache[ArrowTable] = BoundedCache(
            SCATTERED_BYTES, attrgetter("nbytes")
        )
        self._scattered_sizes: dict[int, int] = {}

    def only_files(self, chosen: slice) -> Parquet:
        return Parquet(self._files.only(chosen))

    @property
    def has_fixed_cost(self) -> bool:
        return len(self._files.names) >= MANY_COLUMNS

    def arguments(self) -> dict[str, Any]:
        files = self._files
        return {"columns": None if files.all_columns else files.names, **files.fill.arguments()}

    def read_piece(
        self, piece: int, rows: Positions, run: Run, *, scattered: bool
    ) -> Iterator[Block]:
        keys = self.keys(piece, rows)
        try:
            table = self._table(piece, scattered)
        except DataError as error:
            yield from self.failures(error, keys)
            return
        step = run.whole_wants(run.block_bytes * table.length // (table.nbytes + 1))
        for start in range(0, len(rows), step):
            part = rows[start : start + step]
            first, stop = part.item(0), part.item(-1) + 1
            in_a_row = not scattered and stop - first == len(part)
            try:
                block = table.block(slice(first, stop) if in_a_row else part, keys[start:][:step])
            except (ValueError, OverflowError):
                yield from self._one_by_one(table, piece, part)
            else:
                yield block

    def _one_by_one(self, table: ArrowTable, piece: int, rows: Positions) -> Iterator[Block]:
        """To find the values that Python cannot hold, such as text that is not UTF-8."""
        pieces = self.prepass.result()
        for i, row in enumerate(rows.tolist()):
            keys = self.keys(piece, rows[i : i + 1])
            try:
                block = table.block(slice(row, row + 1), keys)
            except (ValueError, OverflowError) as error:
                place = f"{self.refs[pieces.files[piece]]}, row {pieces.starts[piece] + row}"
                fault = f"{place}: {error}. Write the file again, or leave that column out."
                yield from self.failures(DataError(fault), keys)
            else:
                yield block

    def _table(self, piece: int, scattered: bool) -> ArrowTable:
        table = self._recent.find(piece) or self._scattered.find(piece)
        if table is not None:
            return table
        pieces = self.prepass.result()
        table = self._files.table(pieces.files.item(piece), pieces.numbers.item(piece))
        if not scattered:
            return self._recent.put(piece, table)
        sizes = self._scattered_sizes
        if sizes.setdefault(piece, table.nbytes) and sum(sizes.copy().values()) > SCATTERED_BYTES:
            sizes.clear()
            warnings.warn(
                f"hr.parquet is read in random order, and its row groups exceed the "
                f"{SCATTERED_BYTES:,} bytes that a process keeps, so each is decoded again and "
                'again. Use shuffle(buffer="1GB"), or cache(path) before shuffle().',
                stacklevel=1,
            )
        return self._scattered.put(piece, table)
