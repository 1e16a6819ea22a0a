"""Turns the `paths` argument of a source into a list of files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from glob import iglob
from itertools import islice
from pathlib import Path
from typing import TypeAlias

Paths: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]*://")
_WILDCARD = re.compile(r"[*?]|\[.+\]")
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_NAMES_SHOWN = 6


def resolve(paths: Paths) -> list[str]:
    """Absolute paths of files: each pattern's sorted, the patterns in the order given."""
    is_many = isinstance(paths, Iterable) and not isinstance(paths, str | bytes | os.PathLike)
    patterns: list[object] = list(paths) if is_many else [paths]  # type: ignore[arg-type]
    if not patterns:
        raise ValueError(
            "The list of paths is empty. Give at least one file, or a pattern such as 'data/*'."
        )
    found = [_matches(as_text(pattern)) for pattern in patterns]
    if isinstance(paths, set | frozenset):  # their order differs from process to process
        found.sort()
    return [path for matches in found for path in matches]


def as_text(pattern: object) -> str:
    if not isinstance(pattern, str | bytes | os.PathLike):
        raise TypeError(
            f"Expected a path, a pattern or a list of them, but got {type(pattern).__name__}."
        )
    text = os.fsdecode(pattern)
    if _URL.match(text):
        raise ValueError(
            f"{text!r} is a URL, but only local files are read. "
            "Download or mount the data, and give its path."
        )
    if not text:
        raise ValueError("The path is an empty string. Give a file, or a pattern such as 'data/*'.")
    return os.path.expanduser(text)  # noqa: PTH111 (Path's raises for a name such as "~old")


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
    numbered = not globbed and any(first for first, _, _ in _BRACES.findall(rest))
    return list(found) if numbered else sorted(found)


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
            names = sorted(entry.name + "/" * entry.is_dir() for entry in islice(entries, 10_000))
    except OSError as error:
        return f"{folder} cannot be listed: {error.strerror}."
    if not names:
        return f"The folder {folder} is empty."
    more = " and more" if len(names) > _NAMES_SHOWN else ""
    return f"The folder {folder} holds {', '.join(names[:_NAMES_SHOWN])}{more}."
