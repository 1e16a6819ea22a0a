"""How much one segment may have under way, given the job's `size`, `memory` and depth.

Work happens only on credit. Each `Pull` allows a task a number of elements, and is expected to give
about as many bytes as the last one did. A window counts both from the moment that they are allowed
until the segment's reader has got them, and allows more only while every bound has room.

There is one exception. A pull that is `due`, because nothing can go on without it, is always
allowed at least one element. So no bound can stop a pipeline for good, and each is exceeded by at
most the steps that are in flight.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from headrace.protocol.packed_blocks import PackedBlock
from headrace.scheduler.flow.budget import Budget
from headrace.scheduler.flow.depth import Depth
from headrace.scheduler.flow.task_sizer import LARGEST_SPLIT

# So many final elements' worth of input may give nothing, before that counts as a dry spell.
USUAL_GAP = 2


class Credit:
    """What one pull that is not yet answered may still make, and is expected to."""

    __slots__ = ("elements", "nbytes")

    def __init__(self, elements: int, nbytes: int) -> None:
        self.elements = elements
        self.nbytes = nbytes


class Need(NamedTuple):
    """Why a runner asks for credit, and how its segment stands."""

    due: bool
    """Whether nothing can go on without this pull."""

    reader_waits: bool
    min_in_flight: int
    """The blocks that keep all of the segment's workers busy."""

    steps: int
    """Among how many steps the elements that `size` allows should be divided."""

    behind: bool = False
    """Whether it is for a task that the reader has not come to. Those get only half of `memory`,
    so that the one before them has room too."""

    open_ended: bool = False
    """Whether nobody knows how much that task gives. It then gets only half of `size` too."""

    side_by_side: bool = False
    """Whether the reader takes from several tasks in turn, so that none can overtake a late one."""


class CreditWindow:
    """`demand` tells how many of the segment's elements make a number of final ones.

    `on_depth_reached` is called whenever the depth alone has kept credit back.
    """

    def __init__(
        self,
        budget: Budget,
        depth: Depth,
        demand: Callable[[int], int | None],
        on_depth_reached: Callable[[], None],
        *,
        final: bool,
    ) -> None:
        self._budget = budget
        self._depth = depth
        self._demand = demand
        self._on_depth_reached = on_depth_reached
        self._final = final
        self._delivered_before = budget.delivered.elements
        self._committed = 0  # The elements that are made or allowed.
        self._slack = 0
        self._read = self._read_by_then = self._last_delivered = 0
        self._in_flight = 0  # The blocks that are unread or expected.
        self._needed = 0
        """How far an earlier segment has had to go past a late block. It may stay that far ahead,
        or its workers would idle while the reader catches up."""

        self.step_bytes = 0
        """What the latest step gave, which is the guess for the next."""

        self.unread_elements = self.unread_bytes = 0

    def allowance(self, need: Need) -> int:
        """How many elements one more pull may make."""
        budget, room = self._budget, self._room()
        window = None if budget.size is None else self._demand(budget.size)
        if window is None and budget.size is not None:
            window = self._guess(budget.size)
        if not need.due:
            if room <= 0 or not self._has_bytes(need) or not self._has_depth(need):
                return 0
            if need.behind and self.unread_bytes >= budget.memory / 2:
                return 0
            if need.behind and need.open_ended and window and self.unread_elements >= window / 2:
                return 0
        each = LARGEST_SPLIT if window is None else min(LARGEST_SPLIT, window // need.steps)
        return int(max(1, min(room, each)))

    def _room(self) -> float:
        """How many more elements `size` allows."""
        budget = self._budget
        if budget.size is None:
            return math.inf
        most = budget.taken.elements + budget.size
        wanted = self._demand(most - self._delivered_before)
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
        dry = max(0.0, self._read - self._read_by_then - USUAL_GAP * each)
        return math.ceil(final_elements * each + dry)

    def _has_bytes(self, need: Need) -> bool:
        # An earlier segment needs more than its share only to go on past an element that is late.
        overtaking = need.reader_waits and not need.side_by_side
        if self._budget.earlier_excess and not (self._final or overtaking):
            return False
        return self._budget.free_bytes(final=self._final) > 0

    def _has_depth(self, need: Need) -> bool:
        ahead = self._in_flight + (self._budget.buffered_blocks if self._final else 0)
        if ahead < max(need.min_in_flight, self._needed):
            return True
        if not (self._final or need.reader_waits):
            return False
        is_deep = self._final and self._budget.held_bytes >= self._depth.nbytes
        if is_deep or ahead >= self._depth.blocks(need.min_in_flight):
            self._on_depth_reached()
            return False
        self._needed = 0 if self._final else ahead
        return True

    def grant(self, elements: int, least_bytes: int) -> Credit:
        if not self._final and self._room() <= 0:
            self._slack += elements  # A stage downstream needs more than it said.
        nbytes = max(least_bytes, self.step_bytes)
        self._account(elements, nbytes, 1)
        return Credit(elements, nbytes)

    def settle(self, credit: Credit) -> None:
        """The pull has been answered, so what is left of its credit is free again."""
        self._account(-credit.elements, -credit.nbytes, -1)

    def made(self, packed: PackedBlock, credit: Credit | None) -> None:
        elements = packed.elements
        self.unread_elements += elements
        self.unread_bytes += packed.nbytes
        self._account(elements, packed.nbytes, 1)
        if credit is not None:
            elements, nbytes = min(credit.elements, elements), min(credit.nbytes, packed.nbytes)
            credit.elements -= elements
            credit.nbytes -= nbytes
            self._account(-elements, -nbytes, 0)

    def read(self, packed: PackedBlock) -> None:
        self._read += packed.elements
        self.unread_elements -= packed.elements
        self.unread_bytes -= packed.nbytes
        self._account(0, -packed.nbytes, -1)

    def _account(self, elements: int, nbytes: int, blocks: int) -> None:
        self._committed += elements
        self._in_flight += blocks
        if self._final:
            self._budget.final_bytes += nbytes
        else:
            self._budget.earlier_bytes += nbytes
