"""How large a segment's splits of work should be, going by those that have finished."""

from __future__ import annotations

from headrace.support.fixed_cost import FixedCost

# Long enough to dwarf the cost of a message, and short enough to keep all workers busy.
TASK_SECONDS = 0.02
LARGEST_SPLIT = 65_536

# Once an epoch has had this much work, a longer wait for its last split no longer shows.
LONG_EPOCH_SECONDS = 1.0
LONG_TASK_SHARE = 0.045
LONGEST_TASK_SECONDS = 0.1

# Where the last epoch tells how much is left, they grow sooner, and shrink towards the end.
_SHARE_OF_REST = 0.5

# Larger splits need fresh pages, which are slow, so they grow with the bytes made so far.
_FRESH_SHARE = 1 / 20

_MEMORY = 0.7
_FAR_SLOWER = 4


class TaskSizer:
    """Sums that fade, so that a large split counts for more than a small one."""

    def __init__(self) -> None:
        self._inputs = self._outputs = self._seconds = self._bytes = 0.0
        self._ceiling = 1
        self._all_bytes = 0
        self._epoch_seconds = self._last_epoch_seconds = 0.0
        self._workers = 1
        self._slow_in_a_row = 0
        self._fixed_cost: FixedCost | None = None

    def restart(self, workers: int, *, has_fixed_cost: bool = False) -> None:
        """An epoch's first elements should not wait for a full split."""
        self._ceiling = max(1, self._ceiling // 8)
        self._epoch_seconds, self._last_epoch_seconds = 0.0, self._epoch_seconds
        self._workers = workers
        if has_fixed_cost:
            self._fixed_cost = self._fixed_cost or FixedCost()

    def record(self, inputs: int, outputs: int, seconds: float, nbytes: int) -> None:
        if self._fixed_cost is not None:
            self._fixed_cost.record(inputs, seconds, nbytes)
        seconds = self._believed(inputs, seconds)
        self._inputs = self._inputs * _MEMORY + inputs
        self._outputs = self._outputs * _MEMORY + outputs
        self._seconds = self._seconds * _MEMORY + seconds
        self._bytes = self._bytes * _MEMORY + nbytes
        self._ceiling = min(LARGEST_SPLIT, max(self._ceiling // 2, 4 * inputs))
        self._epoch_seconds += seconds
        self._all_bytes += nbytes

    def _believed(self, inputs: int, seconds: float) -> float:
        """One pause, as of a throttled container, slows a split in each worker and tells nothing."""
        if not self._inputs:
            return seconds
        usual = max(self.seconds, inputs * self._seconds / self._inputs)
        self._slow_in_a_row = self._slow_in_a_row + 1 if seconds > _FAR_SLOWER * usual else 0
        return usual if 0 < self._slow_in_a_row <= self._workers else seconds

    @property
    def seconds(self) -> float:
        """How long a split should take now."""
        done, rest = self._epoch_seconds, self._last_epoch_seconds - self._epoch_seconds
        seconds = min(done, _SHARE_OF_REST * rest / self._workers)
        if done > LONG_EPOCH_SECONDS:
            seconds = max(seconds, LONG_TASK_SHARE * done)
        return min(LONGEST_TASK_SECONDS, max(TASK_SECONDS, seconds))

    def split_size(self, block_bytes: int, step_bytes: int) -> int:
        """Small elements are joined, and should stay in the cache. Large ones travel as they are.

        Each bound leaves room for a split that turns out larger, which would need a second step.
        """
        nbytes = block_bytes / 2
        if self._bytes > self._outputs * block_bytes / 8:
            nbytes = max(nbytes, min(0.75 * step_bytes, _FRESH_SHARE * self._all_bytes))
        room = min(self.seconds / (self._seconds + 1e-9), nbytes / (self._bytes + 1))
        least = self._fixed_cost.least_rows(nbytes) if self._fixed_cost else 1
        return max(1, min(self._ceiling, max(least, int(self._inputs * room))))

    @property
    def is_known(self) -> bool:
        return self._inputs > 0

    def inputs_in(self, nbytes: int) -> int:
        """How many give about `nbytes`; none until a split has finished."""
        return int(nbytes * self._inputs / (self._bytes + 1))

    def bytes_of(self, inputs: int) -> int:
        return int(inputs * self._bytes / self._inputs) if self._inputs else 0

    def inputs_for(self, outputs: int) -> int:
        return max(1, int(outputs * (self._inputs + 1) / (self._outputs + 1)))
