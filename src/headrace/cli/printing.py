"""All that the command prints goes through here, so no name or value can act on the terminal."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.cells import cell_len

from headrace.cli.outcome import Exit
from headrace.support.wording import printable

JSON_VERSION = 1


def print_lines(lines: Iterable[str], *, to_stderr: bool = False) -> None:
    stream = sys.stderr if to_stderr else sys.stdout
    encoding = stream.encoding or "utf-8"
    text = "".join(f"{printable(line)}\n" for line in lines)
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def print_warning(message: Warning | str, *_: object) -> None:
    """In place of `warnings.showwarning`, which would point at a line of the command's own."""
    print_lines([f"headrace: warning: {message}"], to_stderr=True)


def print_json(code: Exit, document: dict[str, Any]) -> None:
    whole = {"version": JSON_VERSION, "exit_code": int(code), **document}
    print_lines(json.dumps(whole, indent=2, allow_nan=False).split("\n"))


def columns(rows: Sequence[Sequence[str]], *, right: Sequence[int] = ()) -> list[str]:
    """The rows, aligned. Columns with nothing in them are left out."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(number: int, cell: str) -> str:
        gap = " " * (widths[number] - cell_len(cell))
        return gap + cell if number in right else cell + gap

    return [
        "  ".join(
            padded(number, cell) for number, cell in enumerate(row) if widths[number]
        ).rstrip()
        for row in cells
    ]
