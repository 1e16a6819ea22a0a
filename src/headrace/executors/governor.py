"""Keeps a running loader within its share of the machine."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from headrace.executors.share import Allowance, Share, Usage
from headrace.protocol.messages import Settings
from headrace.scheduler.flow.budget import Budget
from headrace.support.system.watchdog import Watchdog

LOOK_SECONDS = 0.25

# Buffers that fill side by side must hear of each other in time, so a buffer also looks whenever
# it has grown by this part of its bound.
GROWTH_PER_LOOK = 1 / 32


class Governed(Protocol):
    """What the governor needs of a job."""

    budget: Budget

    def usage(self) -> Usage: ...
    def schedule(self) -> None: ...


class Governor:
    """Looks at the machine a few times a second, on a thread of its own.

    `lock` guards the `job`. `on_memory` is told each new bound.
    """

    def __init__(
        self,
        settings: Settings,
        lock: AbstractContextManager[Any],
        job: Callable[[], Governed | None],
        on_memory: Callable[[int], None] | None,
    ) -> None:
        self.memory, self.workers = settings.memory, settings.most_workers
        self._settings = settings
        self._lock = lock
        self._job = job
        self._on_memory = on_memory
        self._share = Share(settings.sharing)
        self._look_at_bytes = 0.0
        self._watchdog = Watchdog(self._look)
        self._look()

    def note_level(self, budget: Budget) -> None:
        if self._settings.sharing.memory and budget.held_bytes > self._look_at_bytes:
            self._look_at_bytes = budget.held_bytes + GROWTH_PER_LOOK * self.memory
            self._watchdog.arm(0)

    def close(self) -> None:
        self._watchdog.stop()
        self._share.close()

    def _look(self) -> None:
        with self._lock:
            job = self._job()
            usage = Usage(0, 0, 0) if job is None else job.usage()
            self._look_at_bytes = usage.nbytes + GROWTH_PER_LOOK * self.memory
        allowance = self._share.update(usage)  # it reads files, which no worker should wait for
        with self._lock:
            self._apply(allowance)
        self._watchdog.arm(LOOK_SECONDS, only_sooner=True)

    def _apply(self, allowance: Allowance) -> None:
        self.workers = allowance.workers or self._settings.most_workers
        memory = min(self._settings.memory, allowance.nbytes or self._settings.memory)
        if memory == self.memory:
            return
        self.memory = memory
        if self._on_memory is not None:
            self._on_memory(memory)
        if (job := self._job()) is not None:
            job.budget.memory = memory
            job.schedule()
