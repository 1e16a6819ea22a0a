"""The bounds on what a job may have made and not yet given away, and its totals so far.

    earlier segments --> last segment --> the buffer --> taken by the consumer
    earlier_bytes        final_bytes      buffered_bytes

`memory` bounds the last two together. The earlier segments have a small share on top of that.
"""

from headrace.graph.context.run import BLOCK_BYTES
from headrace.protocol.messages import Settings, Taken

# No worker can share a serial segment's cost for each step, so its steps are fewer and larger.
SERIAL_STEP_BYTES = 128_000_000

# These are parts of `memory`: one in so many.
SERIAL_STEP_PART = 16
ALL_STEPS_PART = 8
EARLIER_PART = 8

# The earlier segments' part has room for so many steps of each stream: one ready, and one to come.
STEPS_PER_STREAM = 2

# A `size` up to this is refilled after every block.
SMALL_SIZE = 4096

# A deep buffer is acknowledged once in this part of its blocks, and at least once in so many.
ACKNOWLEDGED_PART = 16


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
        """The finished elements that wait for their turn, and those that open pulls will give."""

        self.earlier_bytes = 0
        """The same for the segments before the last."""

    @property
    def step_bytes(self) -> int:
        """The most that one step of a worker may give."""
        for_reader = max(SERIAL_STEP_BYTES, BLOCK_BYTES * self._most_workers)
        together = min(for_reader, self.memory // (EARLIER_PART * STEPS_PER_STREAM))
        each = min(self._most_step_bytes, self.memory // (ALL_STEPS_PART * self._most_workers))
        return max(1, min(each, together // max(1, self.streams)))

    @property
    def block_bytes(self) -> int:
        return min(BLOCK_BYTES, self.step_bytes)

    @property
    def serial_step_bytes(self) -> int:
        return max(1, min(SERIAL_STEP_BYTES, self.memory // SERIAL_STEP_PART))

    def deliver(self, elements: int, nbytes: int) -> None:
        was = self.delivered
        self.delivered = Taken(
            was.job, was.elements + elements, was.nbytes + nbytes, was.blocks + 1
        )

    @property
    def buffered_blocks(self) -> int:
        return self.delivered.blocks - self.taken.blocks

    @property
    def buffered_bytes(self) -> int:
        return self.delivered.nbytes - self.taken.nbytes

    @property
    def held_bytes(self) -> int:
        """The final elements that are in the buffer, or on their way to it."""
        return self.buffered_bytes + self.final_bytes

    @property
    def wants_acknowledgement(self) -> bool:
        """Whether the consumer must acknowledge the block that was delivered last.

        Each acknowledgement costs it a system call. A nearly empty buffer needs every one to refill
        in time. A deep one can wait, so we ask less often.
        """
        if self.size is not None and self.size <= SMALL_SIZE:
            return True
        every = min(ACKNOWLEDGED_PART, 1 + self.buffered_blocks // ACKNOWLEDGED_PART)
        return self.delivered.blocks % every == 0

    @property
    def earlier_excess(self) -> int:
        """What the earlier segments hold beyond their share. Only that keeps the buffer short."""
        return max(0, self.earlier_bytes - self.memory // EARLIER_PART)

    def free_bytes(self, *, final: bool) -> int:
        return (
            self.memory - self.held_bytes - (self.earlier_excess if final else self.earlier_bytes)
        )
