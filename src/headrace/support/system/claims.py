"""How the loaders of a machine tell each other what they use, whoever has started them.

A claim is a read lock on the system file that states a limit, such as `/proc/meminfo`. The lock
lies at a random offset, and its length is the amount. So all who live under one limit see each
other with no launcher's help, nothing is written, and a claim ends with its process. Read locks
block nobody. Where the system has no such locks, each loader believes that it is alone.
"""

import contextlib
import fcntl
import os
import struct
import sys
from collections.abc import Iterator

# Linux's numbers. A Python that was built against an old C library lacks their names.
_GET_LOCK, _SET_LOCK = 36, 37  # F_OFD_GETLK and F_OFD_SETLK
_READ, _WRITE, _UNLOCK = range(3)
_LOCK = struct.Struct("hhqqi4x")  # the kind, whence, start, length and pid

# An offset has 63 bits. The upper ones choose the claim's slot, and the rest hold its amount.
_AMOUNT_BITS = 32
_SLOT_BITS = 30
_END = 1 << (_SLOT_BITS + _AMOUNT_BITS)


class Claim:
    """One loader's claim on the limit in the file at `path`. It starts at nothing."""

    def __init__(self, path: str) -> None:
        self._start = int.from_bytes(os.urandom(4)) % (1 << _SLOT_BITS) << _AMOUNT_BITS
        self._amount = 0
        self._descriptor: int | None = None
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._descriptor = os.open(path, os.O_RDONLY)

    def set(self, amount: int) -> None:
        """An amount of 0 withdraws the claim."""
        before, self._amount = self._amount, min(amount, (1 << _AMOUNT_BITS) - 1)
        if self._amount > before:
            self._lock(_SET_LOCK, _READ, self._start, self._amount)
        elif self._amount < before:
            self._lock(_SET_LOCK, _UNLOCK, self._start + self._amount, before - self._amount)

    def others(self) -> list[int]:
        """The amounts of all other claims on this limit."""
        return list(self._amounts())

    def close(self) -> None:
        self.set(0)  # a forked child may keep the file open
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _amounts(self) -> Iterator[int]:
        """The system names any one lock in a range, so both sides of it are searched again."""
        ranges = [(0, _END)]
        while ranges:
            start, end = ranges.pop()
            if start < end and (found := self._lock(_GET_LOCK, _WRITE, start, end - start)):
                first, length = found
                yield length
                ranges += [(start, first), (first + length, end)]

    def _lock(self, command: int, kind: int, start: int, length: int) -> tuple[int, int] | None:
        """For `_GET_LOCK`, the start and the length of another's lock in the range."""
        if self._descriptor is None:
            return None
        try:
            request = _LOCK.pack(kind, os.SEEK_SET, start, length, 0)
            kind, _, start, length, _ = _LOCK.unpack(
                fcntl.fcntl(self._descriptor, command, request)
            )
        except OSError:
            return None
        return (start, length) if kind != _UNLOCK and length else None
