"""Writes a report or a trace where the user said."""

import os
from pathlib import Path

from headrace.support.arguments import type_name


def save(text: str, path: object, example: str) -> None:
    file = checked_target(path, example)
    file.write_text(text, encoding="utf-8")


def checked_target(path: object, example: str) -> Path:
    """Its folder is made if need be."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f'Expected a path such as "{example}", but got {type_name(path)}.')
    if "://" in os.fspath(path):
        raise ValueError(f'Expected a local path such as "{example}", but got a URL.')
    file = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises for a name such as "~old")
    if file.is_dir():
        raise IsADirectoryError(
            f"Expected the path of a file, but {file} is a folder. Give one such as "
            f"{file / example}."
        )
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise NotADirectoryError(
            f"Expected a path within a folder, but part of {file.parent} is a file. Choose another."
        ) from None
    return file
