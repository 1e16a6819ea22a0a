"""Sorts what is at some paths into datasets: folders with metadata, and sets of shards."""

import contextlib
import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from headrace.cli.inspecting.sniffing import Sniffed, sniff
from headrace.cli.outcome import CommandError, Exit
from headrace.episodes.zarr.listing import GROUP_FILES, is_store
from headrace.formats.tfds.directory import FEATURES, INFO
from headrace.formats.tfds.documents import MAX_DOCUMENT_BYTES
from headrace.storage import FileRef, locate, resolve
from headrace.storage.local import LocalRef
from headrace.support.errors import DataError

MOST_FILES = 500_000
MOST_DATASETS = 200
MOST_NAMES_APART = 30
"""More files than this with one suffix in one folder are one dataset, whatever their names."""

_LEROBOT_INFO = "meta/info.json"
_FILES_SNIFFED = 4
_LESS_TELLING = {"text": 1, "unreadable": 2, None: 3}
_ABOUT_THE_DATA = re.compile(r"^(readme|licen[cs]e|notice)|\.(md|rst|py|sh|ya?ml|toml)$")
_NUMBER = re.compile(r"([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}|[0-9]+)")
_FORMATS = (
    "TFRecord, TFDS, RLDS, LeRobot, HDF5 and Zarr episodes, Parquet, ArrayRecord, JSON Lines, CSV, "
    "text, tar shards and its own caches"
)


class Found(NamedTuple):
    paths: str | list[str]
    """As the function that reads it takes them."""

    refs: list[FileRef]
    """Empty for a folder with metadata."""

    sniffed: Sniffed


def find(paths: list[str]) -> tuple[list[Found], list[str]]:
    """The datasets, and the files that belong to none."""
    found: list[Found] = []
    files: list[str] = []
    for path in _distinct(paths):
        if folder := _described_folder(path) or _described_folder(_folder_described_by(path)):
            found.append(folder)
        elif Path(path).is_dir():
            _walk(path, found, files)
        elif Path(path).is_file():
            files.append(path)
        elif _are_of_several_formats(refs := resolve(path)):
            files += [ref.path for ref in refs]
        else:
            found.append(Found(path, refs, _known(path, _sniff_any(refs))))
    named = set(map(_literal, paths))
    groups = [(group, _sniff_any(list(map(_ref, group)))) for group in _limited(_groups(files))]
    if not found and len(groups) == 1 and named.issuperset(files):
        _known(files[0], groups[0][1])
    has_data = bool(found) or any(sniffed.kind not in (None, "text") for _, sniffed in groups)
    others = []
    for group, sniffed in groups:
        is_aside = (has_data and sniffed.kind == "text" and len(group) == 1) or (
            sniffed.kind in ("text", "csv") and _ABOUT_THE_DATA.search(Path(group[0]).name.lower())
        )
        if sniffed.kind is None or (is_aside and group[0] not in named):
            others += group
        else:
            found.append(Found(_pattern(group), list(map(_ref, group)), sniffed))
    if not found:
        held = f"only {some_of(others)}. Headrace reads {_FORMATS}" if others else "no files"
        raise CommandError(
            Exit.UNKNOWN_FORMAT, f"Found no dataset in {', '.join(paths[:3])}: {held}."
        )
    return sorted(found, key=_first_path), others


def _first_path(found: Found) -> str:
    return str(found.refs[0] if found.refs else locate(found.paths))


def _distinct(paths: list[str]) -> list[str]:
    """Each once, however it is spelled."""
    by_place: dict[str | Path, str] = {}
    for path in map(_literal, paths):
        by_place.setdefault(path if "://" in path else Path(path).absolute(), path)
    return list(by_place.values())


def _are_of_several_formats(refs: list[FileRef]) -> bool:
    """Within one suffix, a file of another format is more likely a damaged shard."""
    if any(ref.remote for ref in refs):
        return False
    by_suffix = defaultdict(list)
    for ref in refs:
        by_suffix[_NUMBER.sub("", Path(ref.path).suffix)].append(ref)
    kinds = {_sniff_any(some).kind for some in by_suffix.values()} if len(by_suffix) > 1 else set()
    return len(kinds - {"unreadable"}) > 1


def some_of(files: list[str]) -> str:
    return f"{len(files):,} files, such as {files[0]}" if files[1:] else files[0]


def _literal(path: str) -> str:
    """The sources take a leading ~ for the home folder."""
    if not path:
        raise CommandError(Exit.USAGE, "The path is empty. Give a file, a folder or a pattern.")
    if path.startswith("~"):
        return f"./{path}" if os.path.lexists(path) else os.path.expanduser(path)  # noqa: PTH111
    return path.removeprefix("file://")


def _ref(path: str) -> FileRef:
    return LocalRef(str(Path(path).absolute()))


def _known(path: str, sniffed: Sniffed) -> Sniffed:
    if sniffed.kind is None:
        raise CommandError(
            Exit.UNKNOWN_FORMAT, f"{path} {sniffed.doubt}. Headrace reads {_FORMATS}."
        )
    return sniffed


def _sniff_any(refs: list[FileRef]) -> Sniffed:
    """A shard that is damaged or empty still belongs with the others, and is reported later."""
    tried = refs[: _FILES_SNIFFED - 1] + refs[_FILES_SNIFFED - 1 :][-1:]
    results = []
    for ref in tried:
        try:
            results.append(sniff(ref))
        except (DataError, OSError, ModuleNotFoundError):
            results.append(Sniffed("unreadable"))
    return min(results, key=lambda each: _LESS_TELLING.get(each.kind, 0))


def _folder_described_by(path: str) -> str | None:
    for name in (INFO, FEATURES, _LEROBOT_INFO, *GROUP_FILES):
        if f"/{path}".endswith(f"/{name}"):
            return path.removesuffix(name).rstrip("/") or "."
    return None


def _described_folder(path: str | None) -> Found | None:
    if path is None or not (
        Path(path).is_dir() or ("://" in path and not re.search("[*?{]", path))
    ):
        return None
    folder = locate(path)
    has_suffix = "." in folder.name.strip("0123456789.") and not path.endswith(("/", ".zarr"))
    if folder.remote and has_suffix:
        return None  # a file, by its suffix
    if (folder / _LEROBOT_INFO).find():
        return Found(path, [], Sniffed("lerobot"))
    if (folder / INFO).find() and ((folder / FEATURES).find() or _is_tfds_info(folder / INFO)):
        return Found(path, [], Sniffed("tfds"))
    if is_store(folder):
        return Found(path, [], Sniffed("zarr_episodes"))
    return None


def _is_tfds_info(ref: FileRef) -> bool:
    """Hugging Face has a file of that name too."""
    with ref.open() as file, contextlib.suppress(ValueError, RecursionError):
        info = json.loads(file.read(0, MAX_DOCUMENT_BYTES))
        return isinstance(info, dict) and "name" in info
    return False


def _walk(root: str, found: list[Found], files: list[str]) -> None:
    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for folder, subfolders, names in os.walk(root, onerror=fail, followlinks=True):
        place = Path(folder).resolve()
        described = None if place in seen else _described_folder(folder)
        if described or place in seen:
            found += [described] if described else []
            subfolders.clear()
            continue
        seen.add(place)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        paths = (os.path.join(folder, name) for name in names if name[0] != ".")  # noqa: PTH118
        files += filter(os.path.isfile, paths)
        if len(files) > MOST_FILES:
            raise CommandError(
                Exit.USAGE,
                f"{root} has over {MOST_FILES:,} files. Give a folder or a pattern in it.",
            )


def _groups(files: list[str]) -> list[list[str]]:
    """Shards have names that differ only in their numbers, or are the partitions of one table."""
    shards = defaultdict(list)
    for file in sorted(set(files)):
        shards[_partitioned_table(file) or tuple(_NUMBER.split(file)[::2])].append(file)
    alike = defaultdict(list)
    for group in shards.values():
        alike[Path(group[0]).parent, Path(group[0]).suffix].append(group)
    groups = []
    for some in alike.values():
        is_one = len(some) > MOST_NAMES_APART
        groups += [sorted(file for group in some for file in group)] if is_one else some
    return groups


def _partitioned_table(file: str) -> str | None:
    """The pattern for a table whose Parquet files lie in folders such as `year=2024`."""
    found = re.fullmatch(r"(.*?/)??([^/=]+=[^/]*/)+[^/]+\.parquet", file)
    return found and f"{found[1] or ''}**/*.parquet"


def _limited(groups: list[list[str]]) -> list[list[str]]:
    if len(groups) > MOST_DATASETS:
        raise CommandError(
            Exit.USAGE,
            f"Found {len(groups):,} sets of files, but the limit is {MOST_DATASETS}. Give a folder "
            f"with fewer, such as {Path(groups[-1][0]).parent}, or a pattern in quotes.",
        )
    return groups


def _pattern(files: list[str]) -> str | list[str]:
    """One that matches just these files, or else their list."""
    if len(files) == 1:
        return files[0]
    wanted = {_ref(file).path for file in files}
    for pattern in _patterns(files):
        with contextlib.suppress(OSError, ValueError):
            if {ref.path for ref in resolve(pattern)} == wanted:
                return pattern
    return files


def _patterns(files: list[str]) -> Iterator[str]:
    if table := _partitioned_table(files[0]):
        yield table
    pieces = list(map(_NUMBER.split, files))
    if len({tuple(each[::2]) for each in pieces}) > 1:
        yield str(Path(files[0]).with_name(f"*{Path(files[0]).suffix}"))
        return
    parts = [same[0] if len(set(same)) == 1 else "\0" for same in zip(*pieces, strict=True)]
    text = "".join(parts)
    literal = text.partition("\0")[0].rfind("/") + 1  # a folder that exists is taken literally
    for wildcard in ("*", "[0-9]*"):
        yield text[:literal] + glob.escape(text[literal:]).replace("\0", wildcard)
