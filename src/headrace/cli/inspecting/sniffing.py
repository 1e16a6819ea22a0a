"""Tells a file's format from its contents."""

import codecs
import contextlib
import csv
import io
import json
import re
import zipfile
from collections import Counter
from typing import NamedTuple

from headrace.cache.disk_file import MAGIC as CACHE
from headrace.episodes.zarr.listing import GROUP_FILES
from headrace.formats import _records
from headrace.formats.lines.scanning import marked_layout
from headrace.formats.records.riegeli import SIGNATURE as RIEGELI
from headrace.formats.webdataset.tar import is_header
from headrace.storage import FileHandle, FileRef, compression_of
from headrace.storage.compression import Inflater
from headrace.storage.signatures import HEAD_BYTES, likely_format
from headrace.support.errors import DataError

_HEAD_BYTES = 1 << 16
_LONGEST_FIRST_LINE = 1 << 24
_LINES_SEEN = 100
_MOST_WORDS_IN_A_NAME = 6
_AGREEING_ROWS = 0.9
_HDF5 = b"\x89HDF\r\n\x1a\n"
_HDF5_OFFSETS = 0, *(512 << shift for shift in range(7))  # a user block may come first
_SIGNATURES = {b"PAR1": "parquet", RIEGELI: "array_record", CACHE: "cache"}
_NAMES = {
    "tfrecord": r"[._]tfrec(ords?)?(-\d+-of-\d+)?(\.gz)?$",
    "array_record": r"\.array_?record(-\d+-of-\d+)?$",
    "parquet": r"\.parquet(-\d+-of-\d+)?$",
    "webdataset": r"\.(tar|tgz|tar\.\w+)$",
    "hdf5_episodes": r"\.(h5|hdf5)$",
    "zarr_episodes": r"\.zarr\.zip$",
}
_TABLE_NAME = re.compile(r"\.[ct]sv(\.\w+)?$", re.IGNORECASE)
_JSONL_NAME = re.compile(r"\.(jsonl|ndjson)(\.\w+)?$", re.IGNORECASE)
_JSON_DOCUMENT = re.compile(r'\{\s*"[^"\n]*"\s*:|\[\s*(\n|\{\s*"|\[)')
_MARKUP = re.compile(r"<(\?xml|!doctype|html)", re.IGNORECASE)


class Sniffed(NamedTuple):
    kind: str | None
    """The name of the function that reads it, "cache", or "unreadable"."""

    compression: str | None = None
    encoding: str | None = None
    """A guess, for text that is not UTF-8 and has no mark to say so."""

    columns: int = 0
    doubt: str = ""
    """Why it has no kind, in words that follow its name."""


def sniff(ref: FileRef) -> Sniffed:
    """If its contents are of no format, it may be a damaged file of the one in its name."""
    sniffed = _of_contents(ref)
    named = (kind for kind, suffix in _NAMES.items() if re.search(suffix, ref.name.lower()))
    return sniffed._replace(kind=sniffed.kind or next(named, None))


def _of_contents(ref: FileRef) -> Sniffed:
    with ref.open() as file:
        head = file.read(0, _HEAD_BYTES)
        if kind := _kind_of_records(head):
            return Sniffed(kind)
        if any(head.startswith(_HDF5, offset) for offset in _HDF5_OFFSETS):
            return Sniffed("hdf5_episodes")
        if head.startswith(b"PK\x03\x04") and _is_zipped_store(file):
            return Sniffed("zarr_episodes")
        for signature, kind in _SIGNATURES.items():
            if head.startswith(signature):
                return Sniffed(kind)
        compression = compression_of(head[:HEAD_BYTES])
        return _of_stream(file, compression)._replace(compression=compression)


def _kind_of_records(head: bytes) -> str | None:
    """These two formats have no signature, but their first header has a checksum."""
    if _records.has_header(head):
        return "tfrecord"
    return "webdataset" if is_header(head[:HEAD_BYTES]) else None


def _is_zipped_store(file: FileHandle) -> bool:
    with contextlib.suppress(zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        names = zipfile.ZipFile(file.seekable()).namelist()
        return any(name.rpartition("/")[2] in GROUP_FILES for name in names)
    return False


def _of_stream(file: FileHandle, compression: str | None) -> Sniffed:
    head = _start(file, compression, _HEAD_BYTES)
    if kind := _kind_of_records(head):
        return Sniffed(kind)
    if not head:
        return Sniffed(None, doubt="is empty")
    if head.lstrip()[:1] in b"{[" and b"\n" not in head.strip():
        head = _start(file, compression, _LONGEST_FIRST_LINE)
    looks = likely_format(head[:HEAD_BYTES]) or ""
    text, encoding = _decoded(head)
    if text is None or "LFS" in looks or _MARKUP.match(text.lstrip()):
        doubt = f"looks like {looks}" if looks else f"starts with the bytes {head[:8].hex(' ')}"
        return Sniffed(None, doubt=doubt + " once decompressed" * bool(compression))
    is_whole = len(head) not in (_HEAD_BYTES, _LONGEST_FIRST_LINE)
    return _of_text(text, file.ref.name, is_whole=is_whole)._replace(encoding=encoding)


def _start(file: FileHandle, compression: str | None, count: int) -> bytes:
    if compression is None:
        return file.read(0, count)
    inflater, head = Inflater(file.read, compression), bytearray()
    while len(head) < count and (more := inflater.read(count - len(head))):
        head += more
    if inflater.fault and not head:
        raise DataError(f"{file.path}: {inflater.fault}. {inflater.fix}.")
    return bytes(head)


def _decoded(head: bytes) -> tuple[str | None, str | None]:
    marked = marked_layout(head, "utf-8")
    for encoding in (None, "cp1252"):
        with contextlib.suppress(UnicodeDecodeError):
            decoder = codecs.getincrementaldecoder(encoding or marked.encoding)()
            text = decoder.decode(head[marked.start :])
            start = text[:_HEAD_BYTES]
            # Almost any bytes decode as cp1252, so it has to be mostly ASCII as well.
            odd = r"[^\t-\r -~]" if encoding else r"[\x01-\x08\x0e-\x1a\x1c-\x1f]"
            if "\0" not in start and 5 * len(re.findall(odd, start)) <= len(start):
                return text, encoding
    return None, None


def _of_text(text: str, name: str, *, is_whole: bool) -> Sniffed:
    """Where the contents fit several formats, as a column of numbers does, the name decides."""
    lines = re.split(r"\r\n?|\n", text)
    lines = [line for line in (lines if is_whole else lines[:-1] or lines) if line.strip()]
    del lines[_LINES_SEEN:]
    parsed = [line for line in lines if _is_json(line)]
    structured = sum(line.lstrip()[0] in "{[" for line in parsed)
    is_jsonl = 2 * structured >= len(lines) > 0 or bool(parsed and _JSONL_NAME.search(name))
    if is_jsonl and not (is_whole and len(lines) == 1 and name.endswith((".json", ".json.gz"))):
        return Sniffed("jsonl")
    if is_jsonl or _JSON_DOCUMENT.match(text.lstrip()):
        return Sniffed(None, doubt="is one JSON document, and not JSON Lines")
    columns = max(_columns("\n".join(lines), delimiter) for delimiter in ",\t;|")
    if columns > 1 or _TABLE_NAME.search(name):
        return Sniffed("csv", columns=max(1, columns))
    return Sniffed("text")


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _columns(text: str, delimiter: str) -> int:
    """How many fields nearly every row has, unless the first reads like a sentence."""
    try:
        rows = list(csv.reader(io.StringIO(text), delimiter=delimiter))
    except csv.Error:
        return 0
    if len(rows) < 2:
        return 0
    [(width, agreeing)] = Counter(map(len, rows)).most_common(1)
    is_prose = delimiter != "\t" and (
        any(len(cell.split()) > _MOST_WORDS_IN_A_NAME for cell in rows[0])
        or "".join(rows[0]).endswith((".", "!"))
    )
    return width if agreeing >= _AGREEING_ROWS * len(rows) and not is_prose else 0
