"""Keeps a running loader within its share of the machine.

A few times a second, on a thread of its own, it claims what the loader uses and works out what the
other loaders and programs leave it. It reads files for that, so it holds no lock meanwhile.
"""

from collections.abc import Callable

from headrace.executors.coordination.share import MachineShare
from headrace.protocol.messages import Settings
from headrace.scheduler.events import Allowed
from headrace.scheduler.scheduler import Usage
from headrace.support.system.watchdog import Watchdog

LOOK_SECONDS = 0.25

# Buffers that fill side by side must hear of each other in time, so a buffer also looks whenever
# it has grown by this part of its bound.
GROWTH_PER_LOOK = 1 / 32


class Governor:
    """`allow` is told of each change."""

    def __init__(
        self, settings: Settings, usage: Callable[[], Usage], allow: Callable[[Allowed], None]
    ) -> None:
        self._settings = settings
        self._usage = usage
        self._allow = allow
        self._allowed = Allowed(settings.memory, settings.most_workers)
        self._share = MachineShare(settings.sharing)
        self._look_at_bytes = 0.0
        self._watchdog = Watchdog(self.look)

    def note_level(self, held_bytes: int) -> None:
        if self._settings.sharing.memory and held_bytes > self._look_at_bytes:
            self._look_at_bytes = held_bytes + GROWTH_PER_LOOK * self._allowed.memory
            self._watchdog.arm(0)

    def look(self) -> None:
        """It has the next look made in time."""
        usage, settings = self._usage(), self._settings
        self._look_at_bytes = usage.nbytes + GROWTH_PER_LOOK * self._allowed.memory
        nbytes, workers = self._share.update(usage)
        memory = min(settings.memory, nbytes or settings.memory)
        if (allowed := Allowed(memory, workers or settings.most_workers)) != self._allowed:
            self._allowed = allowed
            self._allow(allowed)
        self._watchdog.arm(LOOK_SECONDS, only_sooner=True)

    def close(self) -> None:
        self._watchdog.stop()
        self._share.close()
