"""How far ahead a loader with neither `size` nor `memory` works.

The buffer starts just deep enough to keep the workers busy, and deepens only where that helps:

- It grows only if the consumer has stalled after the depth had held workers back.
- Up to a modest size, each such stall doubles it.
- Beyond that, a growth is a trial. It is taken back if the next dry spells are no shorter.
- The part of the buffer that has not been needed for a while is halved.

The scheduler tells it what happens, and asks it for `blocks` and `nbytes`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

# A buffer that takes next to no memory grows faster, as each try at a depth costs a stall.
SLIGHT_BYTES = 1_000_000
SLIGHT_GROWTH = 8

# Up to this size a stall is reason enough to double. Beyond it, growth must prove its worth. More
# workers make more while one of them is late, so they have a part each.
MODEST_BYTES = 96_000_000
MODEST_BYTES_PER_WORKER = 48_000_000
TRIAL_GROWTH = 1.5
SPELLS_PER_TRIAL = 2  # one may be short by chance
LEAST_SAVED_SHARE = 0.005

# The buffer may fill up for a moment within a burst, which is no second proof.
SAME_BURST_SECONDS = 0.25

# A shorter stall may only be the system's pause of a worker.
LATE_SECONDS = 0.2

# The part of the buffer that was not needed for this long is halved.
FIRST_REVIEW_SECONDS = 20.0


@dataclass
class _DrySpell:
    """From the first stall after the buffer was full, until it is full again."""

    began: float
    first_taken: int
    """The bytes that the consumer had taken at the first stall."""

    shortfall: int = 0
    """The bytes that it took from then until the last stall."""

    waited: float = 0.0


@dataclass
class _Trial:
    """A growth that the next dry spells will judge."""

    added_bytes: float
    shortfall_before: int
    spells_left: int = SPELLS_PER_TRIAL


class Depth:
    """The blocks and the bytes that may be ahead. It outlives a job.

    More depth helps only if it was the depth that held the workers back, so it grows only after
    it has been `reached`. It counts bytes too, as blocks grow many times larger during an epoch.
    """

    def __init__(
        self, adaptive: bool, clock: Callable[[], float], workers: Callable[[], int] = int
    ) -> None:
        self._factor = 1.0 if adaptive else math.inf
        self.nbytes: float = 0 if adaptive else math.inf
        self._clock = clock
        self._workers = workers
        self._slight = True
        self._trial: _Trial | None = None
        self._failed_trials = self._spells_to_skip = 0
        self._review_seconds = FIRST_REVIEW_SECONDS
        self._has_shrunk = False
        self.restart()

    def restart(self) -> None:
        """An epoch starts with an empty buffer, so its first stalls tell nothing of the depth."""
        self._reached: tuple[int, int] | None = None  # the final bytes, and the earlier ones
        self._spell: _DrySpell | None = None
        self._stalled_at: float | None = None
        self._grew_in_stall = False
        self._taken = 0
        self._last_spell_ended = self._reviewed_at = self._clock()
        self._lowest: int | None = None  # since the last review, once the buffer has been full

    def blocks(self, least: int) -> float:
        return least * self._factor

    def reached(self, nbytes: int, earlier_bytes: int, ready_bytes: int) -> None:
        """The depth has held workers back, with so many bytes in the last and earlier segments.

        The buffer counts as full once most of the former are ready, and not just asked for.
        """
        self._reached = max((nbytes, earlier_bytes), self._reached or (0, 0))
        self._slight &= nbytes + earlier_bytes < SLIGHT_BYTES
        if self._stalled_at is None and 2 * ready_bytes > nbytes:
            if self._lowest is None:
                self._lowest, self._reviewed_at = nbytes, self._clock()
            if self._spell is not None:
                self._judge(self._spell, nbytes)

    def stalled(self, taken: int) -> None:
        """The consumer has found the buffer empty, after so many bytes of this epoch."""
        now = self._stalled_at = self._clock()
        self._taken, self._lowest = taken, None
        if self._reached is not None:
            if self._has_shrunk:  # too soon, as it turns out
                self._has_shrunk, self._review_seconds = False, 2 * self._review_seconds
            if not self._grow_if_modest(*self._reached) and self._spell is None:
                self._spell = _DrySpell(now, taken)
            self._reached = None
        if self._spell is not None:
            self._spell.shortfall = taken - self._spell.first_taken

    def still_stalled(self) -> None:
        """Workers that idle behind a late element are a sure loss, so the depth grows at once.

        Beyond a modest size it does so once a stall, because the element may never come.
        """
        if self._reached is None or self._stalled_at is None:
            return
        is_late = self._clock() - self._stalled_at >= LATE_SECONDS
        if not self._grow_if_modest(*self._reached) and is_late and not self._grew_in_stall:
            self._grew_in_stall = True
            self._resize(TRIAL_GROWTH, self._reached[0])
        self._reached = None

    def delivered(self) -> None:
        if self._stalled_at is not None:
            if self._spell is not None:
                self._spell.waited += self._clock() - self._stalled_at
            self._stalled_at, self._grew_in_stall = None, False

    def took(self, taken: int, nbytes: int) -> None:
        """The consumer has taken so many bytes of this epoch, and `nbytes` are left."""
        self._taken = taken
        if self._lowest is None:
            return
        self._lowest = min(self._lowest, nbytes)
        if self._clock() - self._reviewed_at >= self._review_seconds:
            wanted = max(self._modest_bytes, self.nbytes - self._lowest / 2)
            if wanted < self.nbytes:
                self._resize(wanted / self.nbytes, self.nbytes)
                self._reached, self._trial, self._has_shrunk = None, None, True
            self._lowest = None

    @property
    def _modest_bytes(self) -> int:
        return max(MODEST_BYTES, MODEST_BYTES_PER_WORKER * self._workers())

    def _grow_if_modest(self, nbytes: int, earlier_bytes: int) -> bool:
        if max(self.nbytes, nbytes + earlier_bytes) >= self._modest_bytes:
            return False
        growth = SLIGHT_GROWTH if self._slight else 2
        self._factor *= growth
        self.nbytes = max(self.nbytes, min(self._modest_bytes, growth * nbytes))
        return True

    def _judge(self, spell: _DrySpell, nbytes: int) -> None:
        """Takes the last growth back if it has not helped, or tries another if that could."""
        now, trial = self._clock(), self._trial
        since, self._last_spell_ended = self._last_spell_ended, now
        self._spell = self._trial = None
        if trial is not None and spell.shortfall > trial.shortfall_before + trial.added_bytes:
            # This consumer takes all that there is and more, so no depth would be enough.
            self._resize(1 / TRIAL_GROWTH, self.nbytes)
            self._failed_trials += 1
            self._spells_to_skip = 2**self._failed_trials
        elif now - since < SAME_BURST_SECONDS:
            self._trial, self._last_spell_ended = trial, since
        elif trial is not None and trial.spells_left > 1:
            trial.spells_left -= 1
            self._trial = trial
        elif self._spells_to_skip:
            self._spells_to_skip -= 1
        else:
            if trial is not None:
                self._failed_trials = 0
            # The added bytes would be made while the workers idle, and save the time that takes.
            added = (TRIAL_GROWTH - 1) * nbytes
            made = self._taken - spell.first_taken + nbytes
            saved = min(spell.waited, (now - spell.began) * added / (made + 1))
            if saved >= LEAST_SAVED_SHARE * (now - since):
                self._trial = _Trial(added, spell.shortfall)
                # Steps in flight overshoot the depth, which must not compound.
                is_at_depth = self._modest_bytes <= self.nbytes < nbytes
                self._resize(TRIAL_GROWTH, self.nbytes if is_at_depth else nbytes)
                self._reached = None

    def _resize(self, growth: float, nbytes: float) -> None:
        self._factor = max(1.0, self._factor * growth)
        self.nbytes = growth * nbytes
