"""The bounds on what a job may have made and not yet given away."""

from __future__ import annotations

import math

from headrace.core.run import BLOCK_BYTES
from headrace.runtime.messages import Settings, Taken
from headrace.runtime.plan import Segment

STEP_BYTES = 32_000_000
SERIAL_STEP_BYTES = 4 * STEP_BYTES

# A `size` up to this is refilled after every parcel.
SMALL_SIZE = 4096

# A buffer that takes next to no memory grows faster, as each try at a depth costs a stall.
SLIGHT_BYTES = 1_000_000
SLIGHT_GROWTH = 8


class Depth:
    """How many parcels a loader with neither `size` nor `memory` keeps ahead. It outlives a job.

    More depth helps only if it was the depth that held the workers back, so it grows after a
    stall only then. It does so in bytes too, as parcels grow many times larger during an epoch.
    """

    def __init__(self, adaptive: bool) -> None:
        self._factor = 1.0 if adaptive else math.inf
        self.nbytes = 0 if adaptive else math.inf
        self._reached_at: int | None = None
        self._slight = True

    def parcels(self, least: int) -> float:
        return least * self._factor

    def reached(self, nbytes: int, earlier_bytes: int) -> None:
        self._reached_at = max(nbytes, self._reached_at or 0)
        self._slight &= nbytes + earlier_bytes < SLIGHT_BYTES

    def after_stall(self) -> None:
        if self._reached_at is not None:
            growth = SLIGHT_GROWTH if self._slight else 2
            self._factor *= growth
            self.nbytes = max(self.nbytes, growth * self._reached_at)
            self._reached_at = None


class Budget:
    def __init__(self, job: int, settings: Settings, most_step_bytes: int) -> None:
        self.size = settings.size
        self.memory = settings.memory
        # All workers' steps together are a small part of `memory`.
        self._step_bytes = min(most_step_bytes, self.memory // (8 * settings.most_workers))
        self.streams = 0
        """How many are being read side by side. Their readers hold a step of each at once."""

        self.delivered = self.taken = Taken(job, 0, 0, 0)
        self.final_bytes = 0
        """Of finished elements that wait for their turn, and of those expected from open pulls."""

        self.earlier_bytes = 0
        """The same for the segments before the last."""

    def step_bytes(self, segment: Segment) -> int:
        if segment.serial is not None:  # no worker can share its cost per step, so it has fewer
            return max(1, min(SERIAL_STEP_BYTES, self.memory // 16))
        together = min(SERIAL_STEP_BYTES, self.memory // 8)
        return max(1, min(self._step_bytes, together // max(1, self.streams)))

    def block_bytes(self, segment: Segment) -> int:
        step_bytes = self.step_bytes(segment)
        return min(BLOCK_BYTES, step_bytes) if segment.serial is None else step_bytes

    def deliver(self, elements: int, nbytes: int) -> None:
        job, *before = self.delivered
        self.delivered = Taken(job, before[0] + elements, before[1] + nbytes, before[2] + 1)

    @property
    def buffered_parcels(self) -> int:
        return self.delivered.parcels - self.taken.parcels

    @property
    def held_bytes(self) -> int:
        """Of final elements, in the buffer or on their way to it."""
        return self.delivered.nbytes - self.taken.nbytes + self.final_bytes

    @property
    def wants_receipt(self) -> bool:
        """A receipt costs the consumer a system call, so a deep buffer may run a little short."""
        if self.size is not None and self.size <= SMALL_SIZE:
            return True
        return self.delivered.parcels % min(16, 1 + self.buffered_parcels // 16) == 0

    @property
    def earlier_are_within_share(self) -> bool:
        return self.earlier_bytes <= self.memory // 8

    def free_bytes(self, *, final: bool) -> int:
        """What earlier segments hold within their share does not keep the buffer from filling."""
        earlier = max(0, self.earlier_bytes - self.memory // 8) if final else self.earlier_bytes
        return self.memory - self.held_bytes - earlier
