"""How a command ends, and how it prints."""

from __future__ import annotations

import enum
import json
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from headrace.core.wording import printable

JSON_VERSION = 1


class Exit(enum.IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    UNKNOWN_FORMAT = 3
    MISSING_LIBRARY = 4
    STALLS = 5
    INTERRUPTED = 130


class Refusal(Exception):
    """Ends the command with one line."""

    def __init__(self, code: Exit, message: str) -> None:
        super().__init__(message)
        self.code = code


class Outcome(NamedTuple):
    code: Exit
    lines: list[str]
    document: dict[str, Any]
    """What `--json` prints in place of the lines."""


def message_of(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error) or type(error).__name__


def print_lines(lines: Iterable[str], *, to_stderr: bool = False) -> None:
    """Nothing else prints, so no name or value can act on the terminal."""
    stream = sys.stderr if to_stderr else sys.stdout
    encoding = stream.encoding or "utf-8"
    text = "".join(f"{printable(line)}\n" for line in lines)
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def print_json(code: Exit, document: dict[str, Any]) -> None:
    whole = {"version": JSON_VERSION, "exit_code": int(code), **document}
    print_lines(json.dumps(whole, indent=2, allow_nan=False).split("\n"))


def columns(rows: Sequence[Sequence[str]], *, right: Sequence[int] = ()) -> list[str]:
    """The rows, aligned. Columns with nothing in them are left out."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def padded(number: int, cell: str) -> str:
        gap = " " * (widths[number] - _width(cell))
        return gap + cell if number in right else cell + gap

    return [
        "  ".join(
            padded(number, cell) for number, cell in enumerate(row) if widths[number]
        ).rstrip()
        for row in cells
    ]


def _width(text: str) -> int:
    return sum(
        0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF")
        for char in text
    )
