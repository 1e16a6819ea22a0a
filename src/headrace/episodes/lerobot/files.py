"""The files of a LeRobot dataset: where they are, and how they are opened."""

import contextlib
import itertools
import json
import os
import re
import string
from collections.abc import Iterator
from typing import Any

from headrace.formats.opening import unchanged
from headrace.formats.tables.parquet_files import chunk_reader, parquet_in
from headrace.storage import FileHandle, FileRef, Stamp, advice
from headrace.support.errors import DataError
from headrace.support.extras import require

_NUMBER_FORMAT = re.compile(r"(0?\d{1,2})?d?")


def arrow(module: str = "pyarrow") -> Any:
    require("pyarrow", extra="lerobot", purpose="hr.lerobot")
    return require(module, extra="lerobot", purpose="hr.lerobot")


def check_template(template: object, names: list[str], where: str) -> str:
    """`template`, if `format` can do no more with it than to insert `names`."""
    with contextlib.suppress(ValueError):
        if isinstance(template, str) and all(
            name is None
            or (
                name in names
                and not conversion
                and (not spec or (name != "video_key" and _NUMBER_FORMAT.fullmatch(spec)))
            )
            for _, name, spec, conversion in string.Formatter().parse(template)
        ):
            return template
    raise DataError(
        f"Expected {where} to be a path with fields such as {{{names[0]}:03d}}, but got "
        f"{template!r}. The fields that it may use are {', '.join(names)}."
    )


def inside(root: FileRef, relative: str) -> FileRef:
    """Links are allowed, as the Hugging Face cache consists of them."""
    base = root.path.rstrip("/") + "/" if not root.remote else "/dataset/"
    path = os.path.normpath(os.path.join(base, relative))  # noqa: PTH118
    leaves_url = root.remote and (relative.startswith("/") or ".." in relative.split("/"))
    if "\0" in path or not path.startswith(base) or leaves_url:
        raise DataError(
            f"The dataset names the file {relative!r}, which is outside its folder, {root}. "
            "Move the file inside, and name it relative to that folder."
        )
    return root / path.removeprefix(base)


def numbered(root: FileRef, template: str) -> Iterator[FileRef]:
    """The files of version 3 that exist, in order. It needs no listing, which a server may lack."""
    seen: set[FileRef] = set()  # A template may lack one of the numbers.
    for chunk in itertools.count():
        before = len(seen)
        for number in itertools.count():
            path = inside(root, template.format(chunk_index=chunk, file_index=number))
            if path not in seen and path.find():
                seen.add(path)
                yield path
            elif number:  # LeRobot's converter can skip the first.
                break
        if len(seen) == before:
            return


def read_bytes(path: FileRef) -> bytes:
    with unchanged(path) as stream:
        return stream.readall()


def read_json(path: FileRef) -> dict[str, Any]:
    return _parsed(read_bytes(path), str(path), path)


def read_json_lines(path: FileRef) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record, after words for where it is."""
    for number, line in enumerate(read_bytes(path).splitlines(), 1):
        if line.removeprefix(b"\xef\xbb\xbf").strip():
            where = f"Line {number} of {path}"
            yield where, _parsed(line, where, path)


def _parsed(data: bytes, where: str, path: FileRef) -> dict[str, Any]:
    try:
        value = json.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise DataError(f"{where} is not JSON: {error}. {advice(path, 'JSON')}") from None
    if not isinstance(value, dict):
        raise DataError(f"{where} should be a JSON object, but is {value!r:.60}. Correct it.")
    return value


@contextlib.contextmanager
def parquet_file(path: FileRef, stamp: Stamp | None = None, footer: Any = None) -> Iterator[Any]:
    """Whatever goes wrong while it is open becomes a `DataError`."""
    with unchanged(path, stamp) as stream, parquet_in(stream, path, footer) as parquet:
        yield parquet


def chunk_ranges(footer: Any, size: int, group: int, leaves: list[int]) -> list[tuple[int, int]]:
    """What Arrow's reader asks for. Its accessor for the same aborts the process at some damage."""
    recorder = _ReadRecorder(size)
    reader = chunk_reader(recorder.seekable(), footer)
    for leaf in leaves:
        with contextlib.suppress(arrow().ArrowException, OSError):
            reader.read_row_group(group, [leaf], use_threads=False)
    return recorder.asked


class _ReadRecorder(FileHandle):
    """A file that notes each read, and fails it."""

    def __init__(self, size: int) -> None:
        self.stamp = Stamp(size, 0)
        self.asked: list[tuple[int, int]] = []

    def read(self, offset: int, count: int) -> bytes:
        self.asked.append((offset, offset + count))
        raise OSError
