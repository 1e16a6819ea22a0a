"""`text`, `jsonl` and `csv`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from headrace.api.dataset import Dataset, wrap
from headrace.formats.lines.csv_header import Dialect
from headrace.formats.lines.csv_rows import Csv
from headrace.formats.lines.files import LineFiles
from headrace.formats.lines.grammars import JsonLines, PlainText, json_values
from headrace.formats.lines.json_numbers import fields_of
from headrace.formats.lines.nodes import node_of
from headrace.formats.tables.arrow_values import arrow
from headrace.storage import CacheFolder, Paths, StorageOptions, remote_options, resolve
from headrace.support.arguments import whole_number


def text(
    paths: Paths,
    *,
    encoding: str = "utf-8",
    storage_options: StorageOptions = None,
    local_cache: CacheFolder = None,
    local_cache_size: int | str = "100GB",
) -> Dataset[str]:
    r"""Each line of some text files, blank ones too, without its line end.

    Compressed files are recognised by their content. Unless there is one, the result is an
    `Indexed`: the first use of `len`, `[]`, `shard` or a full `shuffle` then finds where the lines
    lie, which iterating does not need.

    Lines may end in LF, CRLF or CR. In a file whose lines end in LF, a lone CR does not end a line,
    so that parallel corpora stay aligned.

    Args:
        paths: A path, a glob, a brace range, an fsspec URL or a list of them.
        encoding: That of files with no byte-order mark.
        storage_options: For the fsspec file system of URLs.
        local_cache: A folder in which to keep what is fetched from URLs, for all ranks and runs.
        local_cache_size: The most that it holds. What was used longest ago makes room.

    >>> with open("poem.txt", "w") as file:
    ...     print("a mill", "and its race", sep="\n", file=file)
    >>> list(hr.text("poem.txt"))
    ['a mill', 'and its race']
    """
    options = remote_options(storage_options, local_cache, local_cache_size)
    return _dataset(LineFiles(resolve(paths, options), PlainText(), encoding))


def jsonl(
    paths: Paths,
    *,
    floats: Sequence[str] | Literal[False] = (),
    encoding: str = "utf-8",
    storage_options: StorageOptions = None,
    local_cache: CacheFolder = None,
    local_cache_size: int | str = "100GB",
) -> Dataset[Any]:
    """The JSON value of each line that is not blank. Compression and indexing are as in `text`.

    This call reads the first megabyte to choose the type of each field's numbers: float if any is
    written as one, and else int. A later fraction among integers is a `DataError`.

    Args:
        paths: A path, a glob, a brace range, an fsspec URL or a list of them.
        floats: The paths of further fields whose numbers are all floats. With False, every number
            is as `json.loads` gives it.
        encoding: That of files with no byte-order mark.
        storage_options: For the fsspec file system of URLs.
        local_cache: A folder in which to keep what is fetched from URLs, for all ranks and runs.
        local_cache_size: The most that it holds. What was used longest ago makes room.

    >>> with open("chat.jsonl", "w") as file:
    ...     print('{"text": "hello", "score": 0.5}', file=file)
    >>> list(hr.jsonl("chat.jsonl"))
    [{'text': 'hello', 'score': 0.5}]
    """
    if floats is not False and not (
        isinstance(floats, list | tuple) and all(isinstance(path, str) for path in floats)
    ):
        raise TypeError(f"Expected a list of paths or False as floats, but got {floats!r:.200}.")
    grammar = JsonLines(floats is not False and sorted(floats))
    options = remote_options(storage_options, local_cache, local_cache_size)
    files = LineFiles(resolve(paths, options), grammar, encoding)
    if floats is not False:
        records = (value for *_, values in files.sample(json_values) for value in values)
        grammar.fields = fields_of(records, floats)
    return _dataset(files)


def csv(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, Any] | None = None,
    fill: Any = None,
    names: Sequence[str] | None = None,
    skip: int | None = None,
    delimiter: str | None = None,
    quoted: bool = True,
    decimal: str | None = None,
    thousands: str | None = None,
    encoding: str = "utf-8",
    storage_options: StorageOptions = None,
    local_cache: CacheFolder = None,
    local_cache_size: int | str = "100GB",
) -> Dataset[dict[str, Any]]:
    r"""A dict for each row of some CSV or TSV files. Compression and indexing are as in `text`.

    This call reads the first megabyte to choose each column's type: bool, int64, float64 or else
    text, which codes such as `007` are too. A later value that does not fit is a `DataError`.

    Outside text columns, an empty cell, `NA`, `N/A`, `#N/A`, `#NA`, `<NA>`, `null`, `None` and `\N`
    are missing values, in upper or lower case. Without `fill`, they become NaN among floats and
    None otherwise. A column with no name is named by its position, as in `column_1`.

    Args:
        paths: A path, a glob, a brace range, an fsspec URL or a list of them.
        columns: The columns to read, in the order wanted. The default is all.
        types: By column: `"str"`, `"bool"`, `"float32"`, `"float64"` or an integer type.
        fill: What stands for a missing value, so that rows can be batched: a dict by column, or
            one value for all integer and bool columns. A float, such as NaN, makes those float64.
        names: The names of all columns, for files that have no header.
        skip: How many lines come before the header. Once it is given, the header is not doubted.
        delimiter: One character. The default is each file's comma, semicolon, tab or bar.
        quoted: With False, a quote is a character like any other.
        decimal: `"."` or `","`. The default is a point, unless the first rows prove a comma.
        thousands: What separates groups of digits, if anything does: `","`, `"."`, `" "` or `"'"`.
        encoding: That of files with no byte-order mark.
        storage_options: For the fsspec file system of URLs.
        local_cache: A folder in which to keep what is fetched from URLs, for all ranks and runs.
        local_cache_size: The most that it holds. What was used longest ago makes room.

    >>> with open("shops.csv", "w") as file:
    ...     print("town,sales", "Bath,3", "York,5", sep="\n", file=file)
    >>> hr.csv("shops.csv")[1]
    {'town': 'York', 'sales': np.int64(5)}
    """
    arrow()
    if delimiter is not None and (
        not isinstance(delimiter, str)
        or len(delimiter) != 1
        or delimiter in '\0\r\n"'
        or not delimiter.isascii()
    ):
        raise ValueError(f"Expected one ASCII character as the delimiter, but got {delimiter!r}.")
    if (
        decimal not in (None, ".", ",")
        or thousands not in (None, ",", ".", " ", "'")
        or (decimal and decimal == thousands)
    ):
        raise ValueError(
            "Expected '.' or ',' as decimal, and another of those, a space or an apostrophe as "
            f"thousands, but got {decimal!r} and {thousands!r}."
        )
    if names is not None and (
        isinstance(names, str)
        or not names
        or not all(isinstance(name, str) and name for name in names)
        or len(set(names)) < len(names)
    ):
        raise ValueError(f"Expected a list of distinct names, but got {names!r:.200}.")
    skip = None if skip is None else whole_number(skip, "csv's skip", 0)
    grammar = Csv(
        Dialect(delimiter, None if names is None else tuple(names), skip, bool(quoted)), columns
    )
    options = remote_options(storage_options, local_cache, local_cache_size)
    files = LineFiles(resolve(paths, options), grammar, encoding)
    grammar.choose_types(files, types or {}, decimal, thousands or "")
    grammar.choose_fill(fill)
    return _dataset(files)


def _dataset(files: LineFiles) -> Dataset[Any]:
    dataset: Dataset[Any] = wrap(node_of(files))
    return dataset
