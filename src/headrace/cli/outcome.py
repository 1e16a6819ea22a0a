"""How a command ends."""

import enum
from typing import Any, NamedTuple


class Exit(enum.IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    UNKNOWN_FORMAT = 3
    MISSING_LIBRARY = 4
    STALLS = 5
    INTERRUPTED = 130


class CommandError(Exception):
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
