"""Values that are slow to make, such as scaled frames, which a cache writes after their elements.

An element only reserves room for them, in a *run*. When all elements are written the run's size is
known, so the builder can say how much disk it needs before the long part begins. Threads then make
the values, since decoding and scaling release the GIL, and they are written in order.

Until then the sources of those values stay in memory. Most are small references to files. If they
outgrow `MOST_HELD_BYTES`, the run is written early and another begins.

A value that raises `DataError` is stored as zeros, with its message. Reading it raises that again,
so one damaged frame neither ends a build of hours nor passes for a picture.
"""

from __future__ import annotations

import errno
import itertools
import shutil
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from headrace.cache.disk_file import ALIGNMENT, CacheWriter
from headrace.data.keys import Array
from headrace.support.progress import Progress
from headrace.support.system.machine import machine_cores
from headrace.support.wording import counted, format_bytes, printable

MOST_HELD_BYTES = 256_000_000
MOST_THREADS = 16  # So many keep the one thread that writes busy.


class Made(NamedTuple):
    values: Array
    failures: dict[int, str]
    """The message for each of `values` that could not be made, by its number."""


Jobs = Iterable[Callable[[], Made]]


class Reservation(NamedTuple):
    run: int
    start: int
    """Counted in bytes from the start of the run."""


class Runs(NamedTuple):
    """What a file's summary says of its runs."""

    offsets: list[int]
    failures: dict[int, str]
    """By the offset of the value."""

    @classmethod
    def of_summary(cls, summary: dict[str, Any]) -> Runs:
        return cls(summary.get("runs", []), dict(summary.get("failures", ())))

    def for_summary(self) -> dict[str, Any]:
        found = {"runs": self.offsets, "failures": list(self.failures.items())}
        return found if self.offsets else {}


class RunWriter:
    """`before_first` is called before any value is made."""

    def __init__(self, draft: CacheWriter, before_first: Callable[[], None]) -> None:
        self.written = Runs([], {})
        self._draft = draft
        self._before_first = before_first
        self._waiting: list[Jobs] = []
        self._size = self._held = 0

    def reserve(self, size: int, jobs: Jobs, held_bytes: int) -> Reservation:
        """Room for the `size` bytes that `jobs` will make. Until then they keep `held_bytes`."""
        reservation = Reservation(len(self.written.offsets), self._size)
        self._waiting.append(jobs)
        self._size += size + -size % ALIGNMENT
        self._held += held_bytes
        return reservation

    @property
    def is_full(self) -> bool:
        return self._held > MOST_HELD_BYTES

    def write(self, share: float | None) -> None:
        """Makes what is reserved. `share` of all elements have been seen, if that is known."""
        if not self._waiting:
            return
        if not self.written.offsets:
            self._before_first()
            self._announce(share)
        start, _ = self._draft.append(b"", aligned=True)
        self.written.offsets.append(start)
        with Progress("Scaling frames", self._size) as progress:
            for is_first, made in _in_order(self._waiting):
                offset, size = self._draft.append(
                    made.values.reshape(-1).view(np.uint8), aligned=is_first
                )
                for number, message in made.failures.items():
                    self.written.failures[offset + number * made.values[0].nbytes] = message
                done = offset + size - start
                progress.show(done, f"{format_bytes(done)} of {format_bytes(self._size)}")
        self._waiting, self._size, self._held = [], 0, 0

    def _announce(self, share: float | None) -> None:
        folder = self._draft.path.parent
        free = shutil.disk_usage(folder).free
        amount = format_bytes(self._size / (share or 1))
        amount = amount if share == 1 else f"about {amount}" if share else f"more than {amount}"
        needs = (
            f"The cache in {printable(str(folder))} needs {amount} for its scaled frames, and "
            f"{format_bytes(free)} is free."
        )
        if self._size > free:
            raise OSError(errno.ENOSPC, f"{needs} A smaller size or fewer cameras need less.")
        print(needs, file=sys.stderr)

    def warn_of_failures(self) -> None:
        if failures := self.written.failures:
            warnings.warn(
                f"{counted(len(failures), 'frame')} for the cache {self._draft.path} could not be "
                "decoded. A sample that needs one raises DataError, which skip_errors can drop. "
                f"The first: {next(iter(failures.values()))}",
                stacklevel=2,
            )


def _in_order(reserved: list[Jobs]) -> Iterator[tuple[bool, Made]]:
    """Each result, and whether it is the first of its reservation."""
    jobs = ((not number, job) for each in reserved for number, job in enumerate(each))
    threads = min(machine_cores(), MOST_THREADS)
    pool = ThreadPoolExecutor(threads, "headrace-cache")
    try:
        started = ((is_first, pool.submit(job)) for is_first, job in jobs)
        under_way = deque(itertools.islice(started, 2 * threads))
        while under_way:
            is_first, result = under_way.popleft()
            yield is_first, result.result()
            under_way.extend(itertools.islice(started, 1))
    finally:
        pool.shutdown(cancel_futures=True)
