"""Larger splits of work, because a message through Ray costs many times one through a socket."""

from __future__ import annotations

from typing import Any

from headrace.protocol.messages import Pull, Settings
from headrace.scheduler.flow.task_sizer import TASK_SECONDS, TaskSizer

LEAST_STRETCH = 5
MOST_STRETCH = 20
STEP_BYTES = 96_000_000


def stretch_for(settings: Settings) -> int:
    """How many times longer a split takes. One coordinator hears from all the workers."""
    return min(MOST_STRETCH, max(LEAST_STRETCH, settings.most_workers // 2))


class StretchedPace(TaskSizer):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._longer = stretch_for(settings)

    def record(self, inputs: int, outputs: int, seconds: float, nbytes: int) -> None:
        super().record(inputs, outputs, seconds / self._longer, nbytes)

    def split_size(self, block_bytes: int, step_bytes: int) -> int:
        return super().split_size(step_bytes, step_bytes)


def stretched(message: Any, settings: Settings) -> Any:
    """A short step, for a stream whose consumer has nothing to live on, stays short."""
    if not isinstance(message, Pull) or message.seconds <= TASK_SECONDS:
        return message
    return message._replace(seconds=message.seconds * stretch_for(settings))
