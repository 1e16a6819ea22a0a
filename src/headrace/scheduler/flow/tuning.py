"""What the scheduler must know of the way that its messages travel."""

from typing import NamedTuple


class Tuning(NamedTuple):
    """The defaults suit threads and processes on one machine."""

    task_seconds: float = 0.02
    """How long a task must take to dwarf the cost of its messages."""

    seconds_per_worker: float = 0.001
    """One coordinator hears from all workers, so a task takes at least this long for each of them.
    It is about twice what a task costs the coordinator, which so stays half idle."""

    step_bytes: int = 32_000_000
    """The most that one step of a worker gives."""

    fills_steps: bool = False
    """Whether a task should fill a step, even if its blocks then outgrow the processor's cache."""

    always_has_room: bool = True
    """Whether a worker that is asked for is sure to start, so that work can queue for it."""
