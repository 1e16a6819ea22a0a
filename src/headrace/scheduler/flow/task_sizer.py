"""How large a segment's tasks should be, going by those that have finished.

A task should take long enough to dwarf the cost of its messages, and be short enough that all
workers finish an epoch together. So tasks start with one input, and grow until they take as long
as the `Tuning` asks. In the middle of a long epoch they grow further. Where bytes are the limit,
they stay small enough for the processor's cache, or for one step.
"""

from collections.abc import Callable

from headrace.scheduler.flow.tuning import Tuning
from headrace.support.fixed_cost import FixedCost

LARGEST_SPLIT = 65_536

# The later segments pay for each task of an earlier one too, and a serial one cannot share that.
EARLIER_COST_FACTOR = 2

# However many workers there are, a task aims at no more than this.
MOST_TASK_SECONDS = 2.0

# Once each worker has had this much work in an epoch, a longer wait for its last task no longer
# shows. A task may then take this share of that work, up to so many times its usual seconds.
LONG_EPOCH_SECONDS = 0.5
LONG_TASK_SHARE = 0.09
LONG_TASK_FACTOR = 5

# Where the last epoch tells how much is left, tasks grow sooner, and shrink towards the end.
SHARE_OF_REST = 0.5

# A step has time for a task that turns out slower than was thought.
LEAST_STEP_FACTOR = 3
STEP_SLACK = 1.4

# A stream's step takes this long while the buffer is empty.
STREAM_STEP_SECONDS = 0.01

# A task may have so many times the inputs of the last. A new epoch starts at a part of that.
GROWTH = 4
RESTART_PART = 8

# An element is large if a block holds fewer than this many. Its task may fill this much of a step.
FEW_ELEMENTS = 8
STEP_FILL = 0.75

# Larger tasks need fresh pages, which are slow, so they grow with the bytes made so far.
FRESH_SHARE = 1 / 20

# Each task that finishes leaves this much weight to those before it.
FADE = 0.7

FAR_SLOWER = 4


class TaskSizer:
    """It keeps sums that fade, so that a large task counts for more than a small one.

    `workers` tells how many there are now.
    """

    def __init__(self, tuning: Tuning, workers: Callable[[], int]) -> None:
        self._tuning = tuning
        self._workers = workers
        self._inputs = self._outputs = self._seconds = self._bytes = 0.0
        self._ceiling = self._dearness = 1
        self._all_bytes = 0
        self._epoch_seconds = self._last_epoch_seconds = 0.0
        self._slow_in_a_row = 0
        self._fixed_cost: FixedCost | None = None

    def restart(self, *, final: bool, has_fixed_cost: bool) -> None:
        """An epoch's first elements should not wait for a full task."""
        self._ceiling = max(1, self._ceiling // RESTART_PART)
        self._epoch_seconds, self._last_epoch_seconds = 0.0, self._epoch_seconds
        self._dearness = 1 if final else EARLIER_COST_FACTOR
        if has_fixed_cost:
            self._fixed_cost = self._fixed_cost or FixedCost()

    def record(self, inputs: int, outputs: int, seconds: float, nbytes: int) -> None:
        if self._fixed_cost is not None:
            self._fixed_cost.record(inputs, seconds, nbytes)
        seconds = self._believed(inputs, seconds)
        self._inputs = self._inputs * FADE + inputs
        self._outputs = self._outputs * FADE + outputs
        self._seconds = self._seconds * FADE + seconds
        self._bytes = self._bytes * FADE + nbytes
        self._ceiling = min(LARGEST_SPLIT, max(self._ceiling // 2, GROWTH * inputs))
        self._epoch_seconds += seconds
        self._all_bytes += nbytes

    def _believed(self, inputs: int, seconds: float) -> float:
        """One pause, as of a throttled container, slows a task in each worker and tells nothing."""
        if not self._inputs:
            return seconds
        usual = max(self._task_seconds, inputs * self._seconds / self._inputs)
        self._slow_in_a_row = self._slow_in_a_row + 1 if seconds > FAR_SLOWER * usual else 0
        return usual if 0 < self._slow_in_a_row <= self._workers() else seconds

    @property
    def _least_seconds(self) -> float:
        for_all = self._dearness * self._tuning.seconds_per_worker * self._workers()
        return max(self._tuning.task_seconds, min(MOST_TASK_SECONDS, for_all))

    @property
    def _task_seconds(self) -> float:
        """How long a task should take now."""
        done, rest = self._epoch_seconds, self._last_epoch_seconds - self._epoch_seconds
        workers = self._workers()
        seconds = min(done, SHARE_OF_REST * rest / workers)
        if done / workers > LONG_EPOCH_SECONDS:
            seconds = max(seconds, LONG_TASK_SHARE * done / workers)
        return max(self._least_seconds, min(seconds, LONG_TASK_FACTOR * self._tuning.task_seconds))

    @property
    def step_seconds(self) -> float:
        least = LEAST_STEP_FACTOR * self._tuning.task_seconds
        return max(least, STEP_SLACK * self._task_seconds)

    def stream_seconds(self, streams: int, buffered_blocks: int, *, final: bool) -> float:
        """How long a step of one of so many streams may take.

        With a buffer to live on, the consumer gains more from fewer messages than from haste. So
        each block in it adds the seconds of a task.
        """
        tuning = self._tuning
        longest = LONG_TASK_FACTOR * tuning.task_seconds if final else self.step_seconds
        seconds = min(longest, STREAM_STEP_SECONDS + buffered_blocks * tuning.task_seconds)
        return max(seconds, tuning.seconds_per_worker * min(streams, self._workers()))

    def split_size(self, block_bytes: int, step_bytes: int) -> int:
        """Small elements are joined, and should stay in the cache. Large ones travel as they are.

        Each bound leaves room for a task that turns out larger, which would need a second step.
        """
        block_bytes = step_bytes if self._tuning.fills_steps else block_bytes
        nbytes = block_bytes / 2
        if self._bytes > self._outputs * block_bytes / FEW_ELEMENTS:
            nbytes = max(nbytes, min(STEP_FILL * step_bytes, FRESH_SHARE * self._all_bytes))
        room = min(self._task_seconds / (self._seconds + 1e-9), nbytes / (self._bytes + 1))
        least = self._fixed_cost.least_rows(nbytes) if self._fixed_cost else 1
        return max(1, min(self._ceiling, max(least, int(self._inputs * room))))

    @property
    def is_known(self) -> bool:
        return self._inputs > 0

    def inputs_in(self, nbytes: int) -> int:
        """How many inputs give about `nbytes`. It is 0 until a task has finished."""
        return int(nbytes * self._inputs / (self._bytes + 1))

    def bytes_of(self, inputs: int) -> int:
        return int(inputs * self._bytes / self._inputs) if self._inputs else 0

    def inputs_for(self, outputs: int) -> int:
        return max(1, int(outputs * (self._inputs + 1) / (self._outputs + 1)))
