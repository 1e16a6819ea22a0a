"""Opens Parquet files, and decodes their row groups within a limit of memory."""

import contextlib
import io
import re
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

from headrace.formats.tables.arrow_values import arrow
from headrace.storage import FileRef, Stamp, advice
from headrace.support.bounded_cache import BoundedCache
from headrace.support.errors import DataError

MAX_GROUP_BYTES = 4 << 30

_FOOTER_BYTES = 16 << 20  # as stored; parsed, they are several times as large
_VALUE_BYTES = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}

_footers: BoundedCache[Any] = BoundedCache(_FOOTER_BYTES, attrgetter("serialized_size"))


@contextlib.contextmanager
def parquet_in(
    stream: io.RawIOBase, ref: FileRef, footer: Any, place: str = "", **options: Any
) -> Iterator[Any]:
    """pyarrow's file over `stream`. Whatever goes wrong while it is open becomes a `DataError`."""
    failures = arrow().ArrowException, OSError, UnicodeDecodeError
    try:
        yield arrow("pyarrow.parquet").ParquetFile(
            stream, metadata=footer, pre_buffer=False, page_checksum_verification=True, **options
        )
    except MemoryError:
        raise
    except failures as error:
        raise DataError(
            f"{ref}{place} cannot be read as Parquet: {str(error).strip().rstrip('.')}. "
            f"{advice(ref, 'Parquet')}"
        ) from error


@contextlib.contextmanager
def _opened(ref: FileRef, stamp: Stamp, place: str = "", **options: Any) -> Iterator[Any]:
    footer = _footers.find((ref, stamp))
    with ref.open(stamp) as file:
        try:
            with parquet_in(file.seekable(), ref, footer, place, **options) as parquet:
                yield parquet, file
        finally:
            file.check_unchanged()


def footer_of(ref: FileRef, stamp: Stamp) -> Any:
    def read() -> Any:
        with _opened(ref, stamp) as (parquet, _):
            return parquet.metadata

    return _footers.get((ref, stamp), read)


def schema_of(ref: FileRef, stamp: Stamp) -> Any:
    footer_of(ref, stamp)
    with _opened(ref, stamp) as (parquet, _):
        return parquet.schema_arrow


def group_bounds(ref: FileRef, stamp: Stamp) -> list[int]:
    """The first row of each row group, and then the number of rows."""
    footer, bounds = footer_of(ref, stamp), [0]
    for number in range(footer.num_row_groups):
        rows = footer.row_group(number).num_rows
        if not 0 <= rows <= 8 * MAX_GROUP_BYTES:
            raise DataError(f"{ref}: row group {number} claims {rows:,} rows. Download it again.")
        bounds.append(bounds[-1] + rows)
    return bounds


def read_group(ref: FileRef, stamp: Stamp, number: int, names: Sequence[str]) -> dict[str, Any]:
    """An Arrow array for each of `names`."""
    footer, wanted = footer_of(ref, stamp), set(names)
    with _opened(ref, stamp, f", row group {number},"):
        paths = (footer.schema.column(i).path for i in range(footer.num_columns))
        leaves = [i for i, path in enumerate(paths) if not wanted.isdisjoint(_prefixes(path))]
        _check_chunks(footer, number, leaves)
        group = footer.row_group(number)
        chunks = list(map(group.column, leaves))
        # A repeated text then stays one object, however long it is and however often it comes.
        repeated = [
            path
            for i, chunk in zip(leaves, chunks, strict=True)
            if chunk.physical_type == "BYTE_ARRAY"
            and chunk.has_dictionary_page
            and (path := footer.schema.column(i).path) in wanted
        ]
    starts = [_start_of(chunk) for chunk in chunks]
    place = f", row group {number} at byte offset {min(starts, default=0)},"
    size = sum(
        max(
            chunk.total_uncompressed_size,
            chunk.num_values * _VALUE_BYTES.get(chunk.physical_type, 8),
        )
        for chunk in chunks
    )
    if size > MAX_GROUP_BYTES:
        raise DataError(
            f"{ref}{place} takes {size:,} bytes once decoded, but the limit is "
            f"{MAX_GROUP_BYTES:,}. Read fewer columns, or write it with smaller row groups."
        )
    with _opened(ref, stamp, place, read_dictionary=repeated) as (parquet, file):
        if chunks:
            stop = max(s + c.total_compressed_size for s, c in zip(starts, chunks, strict=True))
            if 10 * sum(chunk.total_compressed_size for chunk in chunks) > 9 * (stop - min(starts)):
                file.read_ahead(min(starts), stop)
        # Arrow's threads would compete with the workers, and may outlive the interpreter.
        table = parquet.read_row_group(number, names, use_threads=False)
        if table.num_rows != group.num_rows:
            raise OSError(f"expected {group.num_rows:,} rows, but got {table.num_rows:,}")
        for chunk in (chunk for column in table.columns for chunk in column.chunks):
            if arrow().types.is_dictionary(chunk.type):
                _check_codes(chunk)
        return {name: _one_array(table.column(name)) for name in names}


def _check_codes(array: Any) -> None:
    """pyarrow's reader does not, when it keeps the dictionary."""
    least, most = arrow("pyarrow.compute").min_max(array.indices).as_py().values()
    if least is not None and not 0 <= least <= most < len(array.dictionary):
        raise OSError("a value lies outside its column's dictionary")


def _check_chunks(footer: Any, group: int, leaves: list[int]) -> None:
    """pyarrow aborts the process when asked about a damaged or encrypted chunk. Its reader raises
    an exception for the same, and does so before it finds that it has no file to read."""
    pa = arrow()
    reader = chunk_reader(pa.BufferReader(b""), footer)
    for leaf in leaves:
        try:
            reader.read_row_group(group, [leaf], use_threads=False)
        except (OSError, pa.ArrowException) as error:
            if re.search("histogram|size statistics|crypt|only has", str(error), re.IGNORECASE):
                raise


def chunk_reader(file: Any, footer: Any) -> Any:
    """Arrow's low-level reader, which asks `file` for one column chunk at a time."""
    return arrow("pyarrow.parquet").ParquetFile(file, metadata=footer, pre_buffer=False).reader


def _prefixes(path: str) -> Iterator[str]:
    """A column's name may hold dots itself."""
    while path:
        yield path
        path = path.rpartition(".")[0]


def _start_of(chunk: Any) -> int:
    first = chunk.dictionary_page_offset if chunk.has_dictionary_page else None
    return int(min(first or chunk.data_page_offset, chunk.data_page_offset))


def _one_array(column: Any) -> Any:
    if column.num_chunks == 1:
        return column.chunk(0)
    pa = arrow()
    wide = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}  # for over 2 GB
    if pa.types.is_dictionary(column.type) and column.type.value_type in wide:
        return column.cast(pa.dictionary(pa.int32(), wide[column.type.value_type])).combine_chunks()
    return column.cast(wide.get(column.type, column.type)).combine_chunks()
