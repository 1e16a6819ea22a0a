"""How large a segment's units of work should be, going by those that have finished."""

from __future__ import annotations

# Long enough to dwarf the cost of a message, and short enough to keep all workers busy.
TASK_SECONDS = 0.02
LARGEST_UNIT = 65_536

_MEMORY = 0.7


class Pace:
    """Sums that fade, so that a large unit counts for more than a small one."""

    def __init__(self) -> None:
        self._inputs = self._outputs = self._seconds = self._bytes = 0.0
        self._ceiling = 1
        self.finished_inputs = 0

    def restart(self) -> None:
        """An epoch's first elements should not wait for a full unit."""
        self._ceiling = max(1, self._ceiling // 8)

    def record(self, inputs: int, outputs: int, seconds: float, nbytes: int) -> None:
        self._inputs = self._inputs * _MEMORY + inputs
        self._outputs = self._outputs * _MEMORY + outputs
        self._seconds = self._seconds * _MEMORY + seconds
        self._bytes = self._bytes * _MEMORY + nbytes
        self._ceiling = min(LARGEST_UNIT, max(self._ceiling // 2, 4 * inputs))
        self.finished_inputs += inputs

    def unit_size(self, block_bytes: int) -> int:
        # Half a block leaves room for a unit that turns out larger, which would need a second step.
        room = min(TASK_SECONDS / (self._seconds + 1e-9), block_bytes / 2 / (self._bytes + 1))
        return max(1, min(self._ceiling, int(self._inputs * room)))

    def inputs_for(self, outputs: int) -> int:
        return max(1, int(outputs * (self._inputs + 1) / (self._outputs + 1)))
