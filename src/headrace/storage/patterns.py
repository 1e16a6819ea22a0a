"""Turns the `paths` argument of a source into a list of files."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from glob import iglob
from itertools import islice
from pathlib import Path, PurePath
from typing import Any, TypeAlias

from headrace.storage.local import LocalRef, is_folder
from headrace.storage.network.credentials import without_secrets
from headrace.storage.network.hub import HubStore
from headrace.storage.network.remote import RemoteRef
from headrace.storage.network.servers import HttpStore, S3Store
from headrace.storage.network.stores import (
    REQUESTS_AT_ONCE,
    RemoteStore,
    for_each,
    in_background,
)
from headrace.storage.options import AnyOptions, RemoteOptions, checked_options
from headrace.storage.refs import FileRef, Stamp

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]*://")
_FLATTENED_URL = re.compile(r"(s3a?|gs|gcs|az|abfss?|hf|https?):/")
_STORES = {"http": HttpStore, "https": HttpStore, "s3": S3Store, "s3a": S3Store, "hf": HubStore}
_WILDCARD = re.compile(r"[*?]|\[.+\]")
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_NAMES_SHOWN, _MOST_LISTED = 6, 10_000


def is_list(paths: Paths) -> bool:
    return isinstance(paths, Iterable) and not isinstance(paths, str | bytes | os.PathLike)


def as_list(paths: Any) -> list[Any]:
    """A set is sorted, as its own order differs from process to process."""
    if isinstance(paths, set | frozenset):
        return sorted(paths, key=str)
    return list(paths) if is_list(paths) else [paths]


def resolve(paths: Paths, storage_options: AnyOptions = None) -> list[FileRef]:
    """The files that match: each pattern's sorted, the patterns in the order given."""
    patterns = as_list(paths)
    if not patterns:
        raise ValueError(
            "The list of paths is empty. Give at least one file, or a pattern such as 'data/*'."
        )
    texts, options = list(map(_as_text, patterns)), checked_options(storage_options)
    if isinstance(paths, set | frozenset):
        texts.sort()  # once more, now that ~ is expanded
    urls = [text for text in texts if _URL.match(text)]
    remote = dict(zip(urls, _remote_matches(urls, options), strict=True))
    return [ref for text in texts for ref in remote.get(text) or map(LocalRef, _matches(text))]


def locate(place: object, storage_options: AnyOptions = None) -> FileRef:
    """A file or folder that need not exist."""
    text, options = _as_text(place), checked_options(storage_options)
    if not _URL.match(text):
        return LocalRef(str(Path(text).resolve()))
    store = _store_for(text, options)
    return RemoteRef(store, store.root)


def _as_text(pattern: object) -> str:
    if not isinstance(pattern, str | bytes | os.PathLike):
        raise TypeError(
            f"Expected a path, a pattern or a list of them, but got {type(pattern).__name__}."
        )
    text = os.fsdecode(pattern).removeprefix("file://")
    if not text:
        raise ValueError("The path is an empty string. Give a file, or a pattern such as 'data/*'.")
    if isinstance(pattern, PurePath) and _FLATTENED_URL.match(text) and not Path(text).exists():
        raise ValueError(
            f"A Path has turned the // of a {text.partition(':')[0]} URL into /. Give it as a str."
        )
    return os.path.expanduser(text)  # noqa: PTH111 (Path's raises for a name such as "~old")


def _store_for(url: str, options: RemoteOptions) -> RemoteStore:
    protocol = "" if "::" in url else url.partition("://")[0]
    return _STORES.get(protocol, RemoteStore)(url, options.fsspec, cache=options.cache)


def _remote_matches(urls: list[str], options: RemoteOptions) -> list[list[FileRef]]:
    """Names are asked after many at a time, and a vast range ends at its first missing file."""
    found: list[dict[FileRef, None]] = [{} for _ in urls]
    members = ((i, member) for i, url in enumerate(urls) for member in _expand_braces(url))
    stores: dict[str, RemoteStore] = {}
    while some := list(islice(members, 4 * REQUESTS_AT_ONCE)):
        places = [_place_of(member, options, stores) for _, member in some]
        asked = [in_background(_files_at, *place) for place in places]
        try:
            for (i, member), place, answer in zip(some, places, asked, strict=True):
                if not (refs := answer.result()):
                    raise _no_remote_match(urls[i], member, *place)
                found[i].update(dict.fromkeys(refs))
        finally:
            for answer in asked:
                answer.cancel()
    stamp_all([ref for refs in found for ref in refs])
    return [
        list(refs) if _is_numbered(url) and not _has_wildcard(url) else sorted(refs, key=str)
        for url, refs in zip(urls, found, strict=True)
    ]


def stamp_all(refs: Sequence[FileRef]) -> list[Stamp | None]:
    """What `find` gives for each. Servers are asked about many at a time."""
    return for_each(lambda ref: ref.find(), refs)


def _place_of(
    url: str, options: RemoteOptions, stores: dict[str, RemoteStore]
) -> tuple[RemoteStore, str]:
    """The files of one folder share a store, and so its options travel once."""
    folder, _, name = url.rpartition("/")
    if "::" in url or "?" in url or not name or folder.endswith("/"):
        store = _store_for(url, options)
        return store, store.root
    if folder not in stores:
        stores[folder] = _store_for(url, options)
    store = stores[folder]
    return store, f"{store.root.rpartition('/')[0]}/{name}"


def _has_wildcard(url: str) -> bool:
    return "*" in url.partition("?")[0] if url.startswith("http") else bool(_WILDCARD.search(url))


def _is_numbered(pattern: str) -> bool:
    return any(first for first, _, _ in _BRACES.findall(pattern))


def _files_at(store: RemoteStore, key: str) -> list[RemoteRef]:
    if "*" not in key.partition("?")[0] and (stamp := store.stamp(key)):
        return [RemoteRef(store, key, stamp)]
    if not _has_wildcard(key):
        return []
    hidden = "/." in key  # as in a shell, a wildcard passes over names that start with a dot
    return [
        RemoteRef(store, match, stamp)
        for match, stamp in store.glob(key).items()
        if hidden or "/." not in match
    ]


def _no_remote_match(pattern: str, member: str, store: RemoteStore, key: str) -> OSError:
    shown, whole = without_secrets(member), without_secrets(pattern)
    is_web = isinstance(store, HttpStore)
    if not is_web and not _has_wildcard(key) and store.entries(key):
        return IsADirectoryError(
            f"{shown} is a folder. Give a pattern for its files, such as {shown.rstrip('/')}/*."
        )
    which = repr(shown) if member == pattern else f"{shown!r}, which is part of {whole!r}"
    folder = RemoteRef(store, re.split(r"[*?[]", key)[0].rpartition("/")[0])
    names = [] if is_web else [name + "/" * kind for name, kind in folder.entries().items()]
    holds = f" {_holds(folder, names)}" if names else ""
    return FileNotFoundError(f"No file matches {which}.{holds}")


def _matches(pattern: str) -> list[str]:
    root, rest = _split(Path(pattern).absolute())
    found: dict[str, None] = {}
    globbed = False
    for member in _expand_braces(rest):
        folder, name = _split(root / member)
        if _WILDCARD.search(name):
            globbed = True
            names = iglob(name, root_dir=folder, recursive=True)  # noqa: PTH207 (skips dot files)
            paths = [path for name in names if not (path := folder / name).is_dir()]
        else:
            paths = [] if name else [folder]
        if not paths:
            which = repr(pattern) if member == rest else f"{member!r}, which is part of {pattern!r}"
            raise FileNotFoundError(f"No file matches {which}. {_contents(folder)}")
        found.update(dict.fromkeys(map(_checked, paths)))
    return list(found) if _is_numbered(rest) and not globbed else sorted(found)


def _split(path: Path) -> tuple[Path, str]:
    """The part of `path` that exists, and so is taken literally, and the rest."""
    root = path
    while not os.path.lexists(root):
        root = root.parent
    return root, "/".join(path.parts[len(root.parts) :])


def _expand_braces(pattern: str) -> Iterator[str]:
    """Ranges come in rising order, which is not that of their text unless it is padded."""
    braces = _BRACES.search(pattern)
    if not braces:
        yield pattern
        return
    first, last, choices = braces.groups()
    members: Iterable[str]
    if choices is None:
        width = max((len(end) for end in (first, last) if end.startswith("0")), default=0)
        low, high = sorted((int(first), int(last)))
        members = (str(number).zfill(width) for number in range(low, high + 1))
    else:
        members = sorted(choices.split(","))
    for member in members:
        yield from _expand_braces(pattern[: braces.start()] + member + pattern[braces.end() :])


def _checked(path: Path) -> str:
    if path.is_file():
        return str(path)
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a folder. Give a pattern for its files, such as {str(path / '*')!r}. "
            f"{_contents(path)}"
        )
    if not path.exists():
        raise FileNotFoundError(f"{path} is a link to {path.readlink()}, which does not exist.")
    raise ValueError(f"{path} is a pipe, socket or device. Save its data to a file first.")


def _contents(folder: Path) -> str:
    try:
        with os.scandir(folder) as entries:
            names = [entry.name + "/" * is_folder(entry) for entry in islice(entries, _MOST_LISTED)]
    except OSError as error:
        return f"{folder} cannot be listed: {error.strerror}."
    return _holds(folder, names) if names else f"The folder {folder} is empty."


def _holds(folder: object, names: list[str]) -> str:
    more = " and more" if len(names) > _NAMES_SHOWN else ""
    return f"The folder {folder} holds {', '.join(sorted(names)[:_NAMES_SHOWN])}{more}."
