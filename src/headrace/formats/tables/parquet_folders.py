"""Parquet files in folders, as Spark, Hive and pyarrow write them: `table/year=2024/part-0`."""

import copy
import os
import re
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

from headrace.formats.tables.arrow_values import arrow
from headrace.storage import AnyOptions, FileRef, Paths, resolve
from headrace.storage.network.credentials import without_secrets
from headrace.storage.patterns import as_list, is_list
from headrace.support.errors import DataError
from headrace.support.tags import tagged

_NULL = "__HIVE_DEFAULT_PARTITION__"
_FROM_FIRST_WILDCARD = re.compile(r"[^/]*([*?]|\[.+\]|\{.+\}).*")

_MARKER = re.compile(
    r"(^|/)(_temporary/.*|_SUCCESS|_(common_)?metadata|_(started|committed)_\w+|\.[^/]*\.crc"
    r"|\._[^/]*|[^/]*_\$folder\$)$"
)
"""What Spark, Databricks, EMR and macOS leave beside the data."""

_HIDDEN = re.compile(r"(^|/)[_.][^/=]*(/|$)")
"""What pyarrow passes over in a folder. A pattern may well mean such a name."""


def find_files(paths: Paths, options: AnyOptions) -> tuple[list[FileRef], list[str]]:
    """The files of data, and of each the part of its path in which folders may name columns.

    As in pyarrow, that is what lies below a folder, and all that a list spells out. Of a pattern,
    it is what lies below the folder in which the matching begins.
    """
    places = as_list(paths)
    folders: set[str] = set()
    try:
        refs = resolve(places, options)
    except IsADirectoryError:
        expanded = [_as_pattern(place, options) for place in places]
        folders = {_base_of(new) for new, old in zip(expanded, places, strict=True) if new != old}
        refs, places = resolve(expanded, options), expanded
    patterns = list(map(os.fsdecode, places))
    bases = set(map(_base_of, patterns))
    refs = [ref for ref in refs if _is_data(ref, bases, folders)] or refs
    if not is_list(paths):
        return refs, [_below(ref.path, bases) for ref in refs]
    here = set() if all(map(_is_absolute, patterns)) else {f"{Path.cwd()}/"}
    return refs, [_below(ref.path, here) or ref.path for ref in refs]


def _is_data(ref: FileRef, bases: set[str], folders: set[str]) -> bool:
    below = _below(ref.path, bases) or ref.name
    if "_delta_log" in below.split("/"):
        raise DataError(
            f"{ref} is part of a Delta Lake table's log. Such a folder also holds files whose rows "
            "were deleted or replaced. Pass the list of its current files, as from "
            "DeltaTable(path).file_uris(), or export it as plain Parquet."
        )
    return not (_MARKER.search(below) or _HIDDEN.search(_below(ref.path, folders)))


def _as_pattern(place: Any, options: AnyOptions) -> Any:
    try:
        resolve(place, options)
    except IsADirectoryError:
        return f"{os.fsdecode(place).rstrip('/')}/**/*"
    return place


def _is_absolute(pattern: str) -> bool:
    return pattern.startswith(("/", "~")) or "://" in pattern


def _base_of(pattern: str) -> str:
    """The folder in which its matching begins; or for the path of one file, that path."""
    pattern = pattern.removeprefix("file://")
    if "://" in pattern:
        return _FROM_FIRST_WILDCARD.sub("", without_secrets(pattern))
    path = Path(os.path.expanduser(pattern)).absolute()  # noqa: PTH111 (as `resolve` does)
    literal = next(each for each in (path, *path.parents) if os.path.lexists(each))
    return str(path) if literal == path else f"{str(literal).rstrip('/')}/"


def _below(path: str, bases: set[str]) -> str:
    """The rest of `path` after the innermost of these folders. Empty if it is in none."""
    end = 0 if path in bases else len(path)
    while (end := path.rfind("/", 0, end)) >= 0:
        if path[: end + 1] in bases:
            return path[end + 1 :]
    return ""


@tagged("formats.parquet_folders.Partitions")
class Partitions:
    """The columns that folders such as `year=2024` stand for, with pyarrow's types."""

    def __init__(self, paths: list[str]) -> None:
        named = list(map(_values_in, paths))
        names = dict.fromkeys(name for values in named for name in values)
        self._texts = {name: [values.get(name) for values in named] for name in names}
        self._are_integers = {name: _are_integers(texts) for name, texts in self._texts.items()}

    def only(self, chosen: slice) -> Self:
        """For some of the files, with the types of all."""
        part = copy.copy(self)
        part._texts = {name: texts[chosen] for name, texts in self._texts.items()}
        return part

    @property
    def types(self) -> dict[str, Any]:
        return {name: self._type(name) for name in self._texts}

    def _type(self, name: str) -> Any:
        return arrow().int32() if self._are_integers[name] else arrow().string()

    def column(self, name: str, file: int, length: int) -> Any:
        value = arrow().scalar(self._texts[name][file], "string").cast(self._type(name))
        return arrow().repeat(value, length)


def _values_in(path: str) -> dict[str, str | None]:
    pairs = (folder.partition("=") for folder in path.split("/")[:-1])
    return {
        unquote(name): None if value == _NULL else unquote(value)
        for name, equals, value in pairs
        if name and equals
    }


def _are_integers(texts: list[str | None]) -> bool:
    """Not where `id=01` and `id=1` would become one."""
    distinct = arrow().array(set(texts), "string")
    try:
        return any(texts) and len(distinct.cast("int32").unique()) == len(distinct)
    except arrow().ArrowInvalid:
        return False
