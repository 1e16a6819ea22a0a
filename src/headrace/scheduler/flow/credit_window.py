"""How much a feed may have under way, given the job's `size`, `memory` and depth."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from headrace.protocol.messages import DATA, PackedBlock
from headrace.scheduler.flow.task_sizer import LARGEST_SPLIT
from headrace.scheduler.planning.planner import Segment

if TYPE_CHECKING:
    from headrace.scheduler.job import Job


class Credit:
    """What one pull that is not yet answered may still make, and is expected to."""

    __slots__ = ("elements", "nbytes")

    def __init__(self, elements: int, nbytes: int) -> None:
        self.elements = elements
        self.nbytes = nbytes


class CreditWindow:
    """One feed's account of what it has made, holds and has allowed."""

    def __init__(self, job: Job, segment: Segment, *, final: bool) -> None:
        self._job = job
        self._budget = job.budget
        self._segment = segment
        self._final = final
        self._delivered_before = job.budget.delivered.elements
        self._committed = 0  # elements made or allowed
        self._slack = 0
        self._read = self._read_by_then = self._last_delivered = 0
        self._load = 0  # blocks unread or expected
        self.step_bytes = 0
        """What the latest step gave, which is the guess for the next."""

        self.unread_elements = self.unread_bytes = 0

    def least_depth(self) -> int:
        """The blocks that keep every worker busy."""
        steps = self._job.steps_per_worker(self._segment)
        makers = len(self._job.pool.workers) if self._segment.serial is None else 1
        return max(steps * makers + 2, 2 * self._segment.cycle)

    def allowance(self, *, due: bool, behind: bool, reader_waits: bool) -> int:
        """How many elements one more pull may make.

        `due`: nothing can go on without it. `behind`: it is for a task of no known end that the
        reader has not come to. Those get half of each bound, so that the one before has room too.
        """
        budget, room = self._budget, self._room()
        window = None if budget.size is None else self._segment.demand(budget.size)
        if window is None and budget.size is not None:
            window = self._guess(budget.size)
        if not due:
            if room <= 0 or not self._has_bytes(reader_waits) or not self._has_depth(reader_waits):
                return 0
            if behind and self.unread_bytes >= budget.memory / 2:
                return 0
            if behind and window and self._segment.expands and self.unread_elements >= window / 2:
                return 0
        return int(max(1, min(room, self._step_elements(window))))

    def _room(self) -> float:
        budget = self._budget
        if budget.size is None:
            return math.inf
        most = budget.taken.elements + budget.size
        wanted = self._segment.demand(most - self._delivered_before)
        if wanted is None:
            return self._guess(most - budget.delivered.elements) + self._read - self._committed
        return wanted + self._slack - self._committed

    def _guess(self, final_elements: int) -> int:
        """How many more elements it takes to make so many, by how many it has taken so far.

        While none come of them, the guess grows with the dry spell, so that workers stay busy.
        """
        delivered = self._budget.delivered.elements - self._delivered_before
        if delivered != self._last_delivered:
            self._last_delivered, self._read_by_then = delivered, self._read
        each = self._read_by_then / delivered if delivered else 1
        dry = max(0.0, self._read - self._read_by_then - 2 * each)
        return math.ceil(final_elements * each + dry)

    def _step_elements(self, window: int | None) -> int:
        """Few enough that each worker gets a part of the `window` that `size` allows."""
        segment = self._segment
        if window is None:
            return LARGEST_SPLIT
        sharers = segment.cycle or (2 if segment.is_one_task else len(self._job.pool.workers))
        return min(LARGEST_SPLIT, window // (self._job.steps_per_worker(segment) * sharers))

    def _has_bytes(self, reader_waits: bool) -> bool:
        # An earlier segment needs more than its share only to go on past an element that is late.
        overtaking = reader_waits and not self._segment.cycle
        if not (self._final or overtaking or self._budget.earlier_are_within_share):
            return False
        return self._budget.free_bytes(final=self._final) > 0

    def _has_depth(self, reader_waits: bool) -> bool:
        load = self._load + (self._budget.buffered_blocks if self._final else 0)
        least = self.least_depth()
        if load < least:
            return True
        if not (self._final or reader_waits):
            return False
        depth, held = self._job.depth, self._budget.held_bytes
        if load >= depth.blocks(least) or (self._final and held >= depth.nbytes):
            self._job.depth_was_reached()
            return False
        return True

    def grant(self, elements: int, least_bytes: int) -> Credit:
        if not self._final and self._room() <= 0:
            self._slack += elements  # a stage downstream needs more than it said
        nbytes = max(least_bytes, self.step_bytes)
        self._account(elements, nbytes, 1)
        return Credit(elements, nbytes)

    def settle(self, credit: Credit) -> None:
        self._account(-credit.elements, -credit.nbytes, -1)

    def made(self, packed: PackedBlock, credit: Credit | None) -> None:
        elements = elements_in(packed)
        self.unread_elements += elements
        self.unread_bytes += packed.nbytes
        self._account(elements, packed.nbytes, 1)
        if credit is not None:
            elements, nbytes = min(credit.elements, elements), min(credit.nbytes, packed.nbytes)
            credit.elements -= elements
            credit.nbytes -= nbytes
            self._account(-elements, -nbytes, 0)

    def read(self, packed: PackedBlock) -> None:
        self._read += elements_in(packed)
        self.unread_elements -= elements_in(packed)
        self.unread_bytes -= packed.nbytes
        self._account(0, -packed.nbytes, -1)

    def _account(self, elements: int, nbytes: int, blocks: int) -> None:
        self._committed += elements
        self._load += blocks
        if self._final:
            self._budget.final_bytes += nbytes
        else:
            self._budget.earlier_bytes += nbytes


def elements_in(packed: PackedBlock) -> int:
    return packed.length if packed.kind == DATA else 0
