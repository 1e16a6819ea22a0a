"""Larger units of work, because a message through Ray costs many times one through a socket."""

from __future__ import annotations

from typing import Any

from headrace.runtime.budget import Budget
from headrace.runtime.messages import Pull, Settings
from headrace.runtime.pace import TASK_SECONDS, Pace

LEAST_STRETCH = 5
MOST_STRETCH = 50


def stretch_for(settings: Settings) -> int:
    """How many times longer a unit takes. One coordinator hears from all the workers."""
    return min(MOST_STRETCH, max(LEAST_STRETCH, settings.most_workers // 2))


class StretchedPace(Pace):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        budget = Budget(0, settings)
        self._longer = stretch_for(settings)
        self._larger = budget.step_bytes // budget.block_bytes

    def record(self, inputs: int, outputs: int, seconds: float, nbytes: int) -> None:
        super().record(inputs, outputs, seconds / self._longer, nbytes // self._larger)


class Paces(dict[int, Pace]):
    """Gives a job stretched paces in place of those that it would make."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def setdefault(self, segment: int, default: Any = None, /) -> Pace:
        return super().setdefault(segment, StretchedPace(self._settings))


def stretched(message: Any, stretch: int) -> Any:
    """A short step, for a stream whose consumer has nothing to live on, stays short."""
    if isinstance(message, Pull) and message.seconds > TASK_SECONDS:
        return message._replace(seconds=message.seconds * stretch)
    return message
