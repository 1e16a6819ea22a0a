"""One process's handle on a ring, and how the ring reaches other processes."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any, NamedTuple

from headrace.data.digests import running_digests
from headrace.episodes import _replay
from headrace.episodes.replay.columns import RingColumns
from headrace.episodes.replay.restarts import RestartWatch
from headrace.support.errors import PipelineError
from headrace.support.system.machine import available_memory
from headrace.support.system.memory_file import MemoryFile
from headrace.support.wording import format_bytes

LINK_BYTES = 10
"""What each step takes besides its columns. A priority takes as much again."""

_rings: weakref.WeakValueDictionary[bytes, Ring] = weakref.WeakValueDictionary()


class RingOptions(NamedTuple):
    capacity: int
    priority: float | None
    seed: int


class RingFile(MemoryFile):
    """It can go only where its descriptor can. A copy would silently miss all later steps."""

    def __reduce__(self) -> tuple[Any, ...]:
        raise PipelineError(
            "A Replay lives in this machine's shared memory, so it cannot be pickled or copied, "
            'and the workers of mode="ray" cannot reach it. Read replay.steps() with '
            'mode="process", and let those on Ray yield their steps for the trainer to add. To '
            "keep or copy a Replay, use save and Replay.load."
        )


class Ring:
    def __init__(self, options: RingOptions, file: RingFile | None = None) -> None:
        self.options = options
        self.may_be_elsewhere = file is not None
        """Whether another process may have it too."""

        if file is None:
            self._check_room(0)
        self._file = file or RingFile()
        descriptor = self._file.descriptor
        self.native = _replay.Ring(descriptor, options.capacity, options.priority, file is None)
        self._columns: RingColumns | None = None
        self.restarts = RestartWatch()
        self._metas: dict[int, int] = {}
        _rings[self._file.token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        self.may_be_elsewhere = True
        return _attached, (self.options, self._file)

    def made_from(self) -> object:
        """For a cache on disk, which is stale once a step has been added."""
        return self._file.token, self.native.span()

    def __len__(self) -> int:
        oldest, added = self.native.span()
        return added - oldest

    def columns(self) -> RingColumns | None:
        """It is None until some process has added steps."""
        if self._columns is None and (description := self.native.description()):
            columns = RingColumns.parse(description)
            self.native.bind([(path, *layout) for path, layout in columns.layouts.items()])
            self._columns = columns
        return self._columns

    def define(self, columns: RingColumns) -> RingColumns:
        """Gives the ring its columns. The result differs if another process was first."""
        self._check_room(columns.row_bytes)
        self.native.define(columns.description(), columns.row_bytes)
        return self.columns() or columns

    def needs_watching(self) -> bool:
        """Whether an episode can go on over several adds, with nothing to mark a new one."""
        columns = self.columns()
        return columns is None or (
            "is_last" in columns.layouts and "is_first" not in columns.layouts
        )

    def follow_actors(self, stream: int) -> None:
        """For the trainer's adds. It cuts an episode off if its actors may have started again."""
        if self.needs_watching() and self.restarts.is_break(stream) and self.columns():
            self.native.cut_off(stream)

    def follow_meta(self, stream: int, meta: dict[str, Any]) -> None:
        """Episodes that differ in `meta` are not parts of one, though slices may lack the flags."""
        digest = running_digests([meta], 0).item(0)
        if self._metas.setdefault(stream, digest) != digest and self.columns():
            self.native.cut_off(stream)
        self._metas[stream] = digest

    def has_other_users(self) -> bool:
        return self.may_be_elsewhere or threading.active_count() > 1

    def _check_room(self, row_bytes: int) -> None:
        """Pages are taken as the ring fills, so without this a run would be killed hours later."""
        capacity, priority, _ = self.options
        step_bytes = row_bytes + LINK_BYTES * (1 if priority is None else 2)
        if capacity * step_bytes > (room := available_memory()):
            raise MemoryError(
                f"A Replay of {capacity:,} steps needs {format_bytes(capacity * step_bytes)}, at "
                f"{format_bytes(step_bytes)} a step, but {format_bytes(room)} of memory is "
                f"available. Lower the capacity to less than {room // step_bytes:,}. Store each "
                "frame once and as uint8: offsets give stacks and next observations."
            )


def _attached(options: RingOptions, file: MemoryFile) -> Ring:
    ring = _rings.get(file.token)
    return Ring(options, RingFile(os.dup(file.descriptor), file.token)) if ring is None else ring


def _before_fork() -> None:
    for ring in list(_rings.values()):
        ring.may_be_elsewhere = True


os.register_at_fork(before=_before_fork)
