"""In a worker: keeps the import of a user's module from emptying the trainer's files.

A line such as `metrics = open("metrics.csv", "w")` has already run once, in the trainer.
"""

import builtins
import contextlib
import io
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any


@contextlib.contextmanager
def prevented() -> Iterator[None]:
    """What this thread would write over a file with contents goes nowhere."""
    importing = {threading.get_ident()}

    def open_(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if "w" in mode and threading.get_ident() in importing and _has_contents(file):
            file = os.devnull
        return before[0](file, mode, *arguments, **options)

    before = builtins.open, io.open
    builtins.open = io.open = open_
    try:
        yield
    finally:
        builtins.open, io.open = before
        importing.clear()  # The module may have kept the function.


def _has_contents(file: Any) -> bool:
    path = None if isinstance(file, int) else Path(os.fsdecode(file))
    return path is not None and path.is_file() and path.stat().st_size > 0
