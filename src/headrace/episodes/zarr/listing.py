"""Finds the stores that `paths` name, and the files in each."""

import contextlib
import glob
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from headrace.episodes.arrays.tree import listed
from headrace.episodes.zarr.stores import IN_FOLDER, Store, ZarrFile
from headrace.storage import (
    AnyOptions,
    FileRef,
    Paths,
    Stamp,
    advice,
    locate,
    resolve,
    stamp_all,
)
from headrace.storage.local import LocalRef, is_folder, unreadable
from headrace.storage.network.remote import RemoteRef
from headrace.storage.patterns import as_list
from headrace.support.errors import DataError
from headrace.support.system.file_version import FileVersion
from headrace.support.tags import tagged

GROUP_FILES = ".zgroup", "zarr.json"
"""One of these is at the top of a store, in format 2 or 3."""

_PATTERN = re.compile(r"[*?]|\[.+\]|\{.+\}")
_FOLDERS_SEARCHED = 50


@tagged("episodes.zarr.listing.Location")
class Location(NamedTuple):
    ref: FileRef
    is_folder: bool

    def made_from(self) -> object:
        """A folder's own time does not change when a file deep in it does."""
        if not self.is_folder:
            return self.ref
        files = sorted(_files_in(self.ref).items())
        return [FileVersion(f"{self.ref}/{key}", stamp) for key, stamp in files]

    def list(self) -> tuple[Store, dict[str, ZarrFile]]:
        """The store, and its files by their keys."""
        if not self.is_folder:
            store = Store(self.ref, self.ref.stamp())
            return store, _below_top_folder(_members(self.ref))
        files = _files_in(self.ref)
        if not files.keys() & set(GROUP_FILES):
            raise DataError("Its server does not list all its files. Serve it as a zip instead.")
        places = {key: ZarrFile(0, each.size, *each, IN_FOLDER) for key, each in files.items()}
        return Store(self.ref, None), places


def find_stores(paths: Paths, options: AnyOptions) -> list[Location]:
    patterns = as_list(paths)
    if not patterns:
        raise ValueError("The list of paths is empty. Give a store, or a pattern such as '*.zarr'.")
    return [location for pattern in patterns for location in _matches(pattern, options)]


def is_store(folder: FileRef) -> bool:
    return any((folder / name).find() for name in GROUP_FILES)


def _matches(pattern: object, options: AnyOptions) -> list[Location]:
    ref = locate(pattern, options)
    is_zip = ref.name.endswith(".zip")  # a signed URL is refused for any name below its own
    if (not is_zip and is_store(ref)) if ref.remote else Path(ref.path).is_dir():
        return [_checked_folder(ref)]
    text = os.fsdecode(pattern).rstrip("/")  # type: ignore[arg-type]
    if not _PATTERN.search(ref.path) or Path(ref.path).exists():
        try:
            return [Location(file, False) for file in resolve(text, options)]
        except IsADirectoryError:
            return [_checked_folder(ref)]
    # Patterns match only files, so a folder is found by the file at its top.
    kinds: list[list[Location]] = []
    for name in GROUP_FILES:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            files = resolve(f"{text}/{name}", options)
            kinds.append([_checked_folder(_parent(file)) for file in files])
    if not ref.remote:  # a folder that has lost that file must not be passed over
        for path in filter(os.path.isdir, glob.glob(ref.path)):  # noqa: PTH207
            _checked_folder(LocalRef(path))
    try:
        kinds.append([Location(file, False) for file in resolve(text, options)])
    except (FileNotFoundError, IsADirectoryError):
        if not kinds:
            raise
    if len(kinds) == 1:
        return kinds[0]  # a brace range keeps the order of its numbers
    return sorted({each for kind in kinds for each in kind}, key=lambda each: each.ref.path)


def _parent(ref: FileRef) -> FileRef:
    if isinstance(ref, RemoteRef):
        return RemoteRef(ref.store, ref.key.rstrip("/").rpartition("/")[0])
    return LocalRef(str(Path(ref.path).parent))


def _checked_folder(folder: FileRef) -> Location:
    parent = _parent(folder)
    is_inner = folder.name in ("data", "meta") or (folder / ".zarray").find()
    if is_inner and is_store(parent):
        raise DataError(f"{folder} is only a part of a Zarr store. Give the whole: {parent}.")
    if is_store(folder):
        return Location(folder, True)
    entries = dict(sorted(folder.entries().items()))
    folders = [name for name, kind in entries.items() if kind][:_FOLDERS_SEARCHED]
    inner = [name for name in folders if is_store(folder / name)]
    inner = [name for name in inner if name not in ("data", "meta")]
    inner += [name for name in entries if name.endswith(".zarr.zip")]
    fix = "If it is one, copy it again with its hidden files."
    raise DataError(
        f"{folder} is not a Zarr store of several arrays, as it has no .zgroup or zarr.json. It "
        f"holds {listed(list(entries))}. {f'Did you mean {folder / inner[0]}?' if inner else fix}"
    )


def _files_in(folder: FileRef) -> dict[str, Stamp]:
    if not isinstance(folder, RemoteRef):
        try:
            return dict(_walk(folder.path, ""))
        except OSError as error:
            raise unreadable(LocalRef(error.filename or folder.path), error) from error
    start = folder.store.join(folder.key, "")
    found = folder.store.glob(f"{start}**")
    refs = [RemoteRef(folder.store, key, stamp) for key, stamp in found.items()]
    stamps = zip(found, stamp_all(refs), strict=True)
    return {key.removeprefix(start): stamp for key, stamp in stamps if stamp}


def _walk(folder: str, prefix: str) -> Iterator[tuple[str, Stamp]]:
    with os.scandir(folder) as scan:
        entries = list(scan)
    for entry in entries:
        if not is_folder(entry):
            with contextlib.suppress(FileNotFoundError):  # a broken link is a missing file
                status = entry.stat()
                yield prefix + entry.name, Stamp(status.st_size, status.st_mtime_ns)
        elif not entry.name.startswith("."):
            yield from _walk(entry.path, f"{prefix}{entry.name}/")


def _members(ref: FileRef) -> dict[str, ZarrFile]:
    """Of members with one name the last counts, as Zarr rewrites one by adding it again."""
    try:
        with ref.open() as file, zipfile.ZipFile(file.seekable()) as archive:
            members = sorted(archive.infolist(), key=lambda member: member.header_offset)
            stops = [*(member.header_offset for member in members), archive.start_dir][1:]
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise DataError(
            f"Expected a folder or a zip, but it cannot be read as a zip: {error}. "
            f"{advice(ref, 'ZIP')}"
        ) from error
    places = {}
    for member, stop in zip(members, stops, strict=True):
        if member.is_dir() or member.filename.startswith("__MACOSX/"):
            continue
        method = member.compress_type
        if method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & 1:
            raise DataError(
                f"Its member {member.filename!r} is encrypted, or compressed by another method "
                "than deflate. Unpack the zip, and give the folder."
            )
        place = ZarrFile(member.header_offset, stop, member.compress_size, member.CRC, method)
        places[member.filename.removeprefix("./")] = place
    return places


def _below_top_folder(places: dict[str, ZarrFile]) -> dict[str, ZarrFile]:
    """`zip -r` puts the store's own name before each key, and Zarr's ZipStore does not."""
    marks = (key.rpartition("/") for key in places if key.endswith(GROUP_FILES))
    groups = {folder + slash for folder, slash, name in marks if name in GROUP_FILES}
    tops = sorted(each for each in groups if not each or _folder_above(each) not in groups)
    if not tops:
        raise DataError(
            "Expected a Zarr store of several arrays, but the zip has no .zgroup or zarr.json. It "
            f"holds {listed(list(places))}. If it is one, zip it again with its hidden files."
        )
    if tops == ["data/", "meta/"] or not tops[0]:  # `zip -r a.zip *` leaves out the top's file
        return places
    if len(tops) > 1:
        raise DataError(
            f"Expected one Zarr store in the zip, but it holds {listed(tops)}. Unpack it, and give "
            "the folders that you want."
        )
    return {key.removeprefix(tops[0]): at for key, at in places.items() if key.startswith(tops[0])}


def _folder_above(folder: str) -> str:
    above, slash, _ = folder.rstrip("/").rpartition("/")
    return above + slash
