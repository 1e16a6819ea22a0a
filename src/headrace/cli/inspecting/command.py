"""The command, and the table of formats."""

import argparse
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from headrace.cli.inspecting import showing
from headrace.cli.inspecting.finding import Found, find, some_of
from headrace.cli.inspecting.formats.caches import describe_cache
from headrace.cli.inspecting.formats.episodes import describe_hdf5, describe_lerobot, describe_zarr
from headrace.cli.inspecting.formats.examples import describe_tfrecord
from headrace.cli.inspecting.formats.rows import describe_rows
from headrace.cli.inspecting.formats.tfds import describe_tfds
from headrace.cli.inspecting.sniffing import sniff
from headrace.cli.inspecting.summary import Summary
from headrace.cli.outcome import CommandError, Exit, Outcome, message_of
from headrace.storage.network.credentials import without_secrets
from headrace.support.errors import HeadraceError

_OTHERS_LISTED = 100


class _Format(NamedTuple):
    title: str
    unit: str
    describe: Callable[..., None]
    checks: str


def _describe_unreadable(found: Found, summary: Summary, *, verify: bool) -> None:
    for ref in found.refs:
        with summary.noting_faults():
            sniff(ref)


_OF_RECORDS = "Each record matches its checksums."
_OF_PAGES = "Parquet pages match their checksums, where the writer stored any."
_OF_HDF5 = "Chunks match their checksums, where the writer stored any."
_OF_ZARR = "All chunks decode, and match their checksums where a zip or a codec has any."
_OF_TAR = "Each header matches its checksum. A tar has none for its members' contents."
_OF_CACHE = "All checksums match. In format version 1, the elements have none."
_NONE = "The format has no checksums."

_FORMATS = {
    "tfrecord": _Format("TFRecord", "record", describe_tfrecord, _OF_RECORDS),
    "tfds": _Format("TFDS", "record", describe_tfds, "The shards match all checksums in them."),
    "lerobot": _Format("LeRobot", "episode", describe_lerobot, f"All frames decode. {_OF_PAGES}"),
    "hdf5_episodes": _Format("HDF5 episodes", "episode", describe_hdf5, _OF_HDF5),
    "zarr_episodes": _Format("Zarr episodes", "episode", describe_zarr, _OF_ZARR),
    "parquet": _Format("Parquet", "row", describe_rows, _OF_PAGES),
    "array_record": _Format("ArrayRecord", "record", describe_rows, "Each chunk matches its hash."),
    "webdataset": _Format("WebDataset", "sample", describe_rows, _OF_TAR),
    "jsonl": _Format("JSON Lines", "record", describe_rows, _NONE),
    "csv": _Format("CSV", "row", describe_rows, _NONE),
    "text": _Format("text", "line", describe_rows, _NONE),
    "cache": _Format("Headrace cache", "element", describe_cache, _OF_CACHE),
    "unreadable": _Format("unreadable", "record", _describe_unreadable, ""),
}


def inspect(options: argparse.Namespace) -> Outcome:
    try:
        found, others = find(options.paths)
    except ModuleNotFoundError as error:
        raise CommandError(Exit.MISSING_LIBRARY, str(error)) from None
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError) as error:
        raise CommandError(Exit.USAGE, message_of(error)) from None
    except (HeadraceError, OSError) as error:
        raise CommandError(Exit.FAILED, message_of(error)) from None
    summaries = [_summary(each, verify=options.verify) for each in found]
    code = Exit.FAILED if any(each.faults for each in summaries) else Exit.OK
    if any(each.missing_library for each in summaries):
        code = Exit.MISSING_LIBRARY
    [first, *more] = summaries
    if not more and first.fault_count == 1 and not (first.fields or first.splits):
        raise CommandError(code, first.faults[0])
    lines = showing.in_brief(summaries) if more else showing.in_full(first)
    if others:
        lines += ["", f"Left out {some_of(others)}"]
    document = {
        "datasets": list(map(dataclasses.asdict, summaries)),
        "other_files": others[:_OTHERS_LISTED],
        "other_file_count": len(others),
    }
    return Outcome(code, lines, document)


def _summary(found: Found, *, verify: bool) -> Summary:
    title, unit, describe, checks = _FORMATS[found.sniffed.kind or ""]
    paths, compression = found.paths, found.sniffed.compression
    path = paths if isinstance(paths, str) else f"{paths[0]} and {len(paths) - 1:,} more"
    path = without_secrets(path) if "://" in path else path
    summary = Summary(path, title, len(found.refs), unit=unit, compression=compression)
    with summary.noting_faults():
        summary.bytes = sum(ref.stamp().size for ref in found.refs)
        describe(found, summary, verify=verify)
        if verify and not summary.faults:
            stream = f" The {compression} stream is sound." * bool(compression)
            summary.verified = checks + stream
    return summary
