"""What the scheduler must know of the way that its messages travel."""

from typing import NamedTuple


class Tuning(NamedTuple):
    """The defaults suit threads and processes on one machine."""

    least_stretch: float = 1
    most_stretch: float = 4
    workers_per_stretch: int = 64
    """Tasks and steps are stretched in time as workers grow in number, since one coordinator
    hears from them all. Where a message is dear, they are stretched from the start."""

    step_bytes: int = 32_000_000
    """The most that one step of a worker gives."""

    fills_steps: bool = False
    """Whether a task should fill a step, even if its blocks then outgrow the processor's cache."""

    always_has_room: bool = True
    """Whether a worker that is asked for is sure to start, so that work can queue for it."""

    def stretch(self, workers: int) -> float:
        return min(self.most_stretch, max(self.least_stretch, workers / self.workers_per_stretch))
