"""The bounds on what a job may have made and not yet given away."""

from __future__ import annotations

from headrace.graph.context.run import BLOCK_BYTES
from headrace.protocol.messages import Settings, Taken
from headrace.scheduler.planning.planner import Segment

STEP_BYTES = 32_000_000
SERIAL_STEP_BYTES = 4 * STEP_BYTES

# A `size` up to this is refilled after every block.
SMALL_SIZE = 4096


class Budget:
    def __init__(self, job: int, settings: Settings, most_step_bytes: int) -> None:
        self.size = settings.size
        self.memory = settings.memory
        """Without a `memory` from the user, it follows the loader's share of the machine."""

        self._most_step_bytes = most_step_bytes
        self._most_workers = settings.most_workers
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
        # All workers' steps together are a small part of `memory`.
        each = min(self._most_step_bytes, self.memory // (8 * self._most_workers))
        return max(1, min(each, together // max(1, self.streams)))

    def block_bytes(self, segment: Segment) -> int:
        step_bytes = self.step_bytes(segment)
        return min(BLOCK_BYTES, step_bytes) if segment.serial is None else step_bytes

    def deliver(self, elements: int, nbytes: int) -> None:
        job, *before = self.delivered
        self.delivered = Taken(job, before[0] + elements, before[1] + nbytes, before[2] + 1)

    @property
    def buffered_blocks(self) -> int:
        return self.delivered.blocks - self.taken.blocks

    @property
    def buffered_bytes(self) -> int:
        return self.delivered.nbytes - self.taken.nbytes

    @property
    def held_bytes(self) -> int:
        """Of final elements, in the buffer or on their way to it."""
        return self.buffered_bytes + self.final_bytes

    @property
    def wants_receipt(self) -> bool:
        """A receipt costs the consumer a system call, so a deep buffer may run a little short."""
        if self.size is not None and self.size <= SMALL_SIZE:
            return True
        return self.delivered.blocks % min(16, 1 + self.buffered_blocks // 16) == 0

    @property
    def earlier_are_within_share(self) -> bool:
        return self.earlier_bytes <= self.memory // 8

    def free_bytes(self, *, final: bool) -> int:
        """What earlier segments hold within their share does not keep the buffer from filling."""
        earlier = max(0, self.earlier_bytes - self.memory // 8) if final else self.earlier_bytes
        return self.memory - self.held_bytes - earlier
