"""Gives a forked worker an offset of its own in each file that it may read.

Forks share their offsets, so the `seek` of one worker would move the `read` of another. Files that
are written keep the shared offset, by which their writers append to each other.
"""

import contextlib
import fcntl
import gc
import io
import os
import stat
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

MOST_LEVELS = 8
MOST_PARTS = 100
FIRST_OWN_DESCRIPTOR = 3
LONGEST_PATH = 1024


def of_open_files(holders: list[Any]) -> dict[int, int]:
    """By descriptor. A file that is open for writing too counts only if `holders` have it."""
    held, found = set(_descriptors_in(holders)), {}
    for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        with contextlib.suppress(OSError):  # That of the listing itself is closed by now.
            mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            is_read = mode == os.O_RDONLY or (mode == os.O_RDWR and descriptor in held)
            is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
            if is_read and is_file and descriptor >= FIRST_OWN_DESCRIPTOR:
                found[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return found


def _descriptors_in(level: list[Any]) -> Iterator[int]:
    seen: set[int] = set()
    for _ in range(MOST_LEVELS):
        level = [each for each in level if id(each) not in seen and _may_hold_a_file(each)]
        seen.update(map(id, level))
        yield from (each.fileno() for each in level if type(each) is io.FileIO and not each.closed)
        level = gc.get_referents(*level)


def _may_hold_a_file(value: Any) -> bool:
    kind = type(value)
    if kind in (list, tuple, dict, set):
        return len(value) <= MOST_PARTS
    return not issubclass(kind, type | ModuleType | FunctionType)


def make_private(offsets: dict[int, int]) -> None:
    for descriptor, offset in offsets.items():
        with contextlib.suppress(OSError):  # It was closed since, or may not be opened again.
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            own = os.open(_path_of(descriptor), flags)
            os.lseek(own, offset, os.SEEK_SET)
            os.dup2(own, descriptor, os.get_inheritable(descriptor))
            os.close(own)


def _path_of(descriptor: int) -> str | bytes:
    if sys.platform == "darwin":
        return fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(LONGEST_PATH)).rstrip(b"\0")
    return f"/proc/self/fd/{descriptor}"
