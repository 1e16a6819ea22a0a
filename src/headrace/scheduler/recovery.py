"""What the loader does when one of its processes dies.

The death takes its place in the order as a `Lost`. When the consumer gets there, the loader starts
all its processes anew and resumes, as it would from a saved state. A dead worker leaves shared
memory half written and held for ever, and only new memory is sure to be free of that.

The work that was lost is redone in smaller splits. So if one element is to blame, a few rounds bring
all the elements before it to the consumer, and name it and its stage.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from headrace.data.keys import describe_key
from headrace.scheduler.flow.task_sizer import LARGEST_SPLIT
from headrace.support.errors import Breakdown, HeadraceError, StateError, WorkerDied

if TYPE_CHECKING:
    from headrace.scheduler.runners.runner import Task

DEATHS_AT_ONE_PLACE = 3
DEATHS_WITHOUT_PROGRESS = 8
NARROWING = 64

# So many deaths within so many elements end the run too, though each came a little further on.
CLOSE_DEATHS = 16
CLOSE_ELEMENTS = 128

SERIAL = -1, 0
"""The key of the bisect_range for serial stages, whose process cannot say what it has lost."""

_DEBUGGING = "prefetch(workers=0) runs the same pipeline in the caller, for debugging."


class BisectRange(NamedTuple):
    """Between two counts, work is done `most` elements at a time."""

    start: int
    stop: int
    most: int

    def singles_out(self, count: int) -> bool:
        return self.most == 1 and self.start <= count < self.stop

    def limit(self, count: int, size: int) -> int:
        if count >= self.stop:
            return size
        return min(size, self.most if count >= self.start else self.start - count)


BisectRanges = dict[tuple[int, int | None], BisectRange]
"""By segment and None, for its inputs; by segment and input, for what that input expands into."""


class Lost(Breakdown):
    """Without `bisect_ranges`, it is the coordinator that has died."""

    def __init__(self, who: str, how: str, where: str, bisect_ranges: BisectRanges | None) -> None:
        super().__init__(who, how, where, bisect_ranges)
        self.who, self.how, self.where, self.bisect_ranges = who, how, where, bisect_ranges

    def __str__(self) -> str:
        return f"{self.who} {self.how} {self.where}"


def bisect_ranges_for(lost: list[Task]) -> BisectRanges:
    bisect_ranges: BisectRanges = {}
    for task in lost:
        segment, span = task.feed.segment.number, task.split.span
        if not task.feed.segment.is_one_task:
            own = BisectRange(span.start, span.end, -(-task.split.length // NARROWING))
            other = bisect_ranges.get((segment, None), own)
            bisect_ranges[segment, None] = BisectRange(
                min(own.start, other.start), max(own.stop, other.stop), max(own.most, other.most)
            )
        if task.feed.segment.expands and task.split.length == 1 and task.credits:
            made, allowed = span.given + task.made, max(1, task.credits[0].elements)
            bisect_ranges[segment, span.start] = BisectRange(
                made, made + allowed, -(-allowed // NARROWING)
            )
    return bisect_ranges


def is_traced(task: Task, bisect_ranges: BisectRanges) -> bool:
    if not bisect_ranges:
        return False
    if task.feed.segment.expands or task.feed.segment.is_one_task:
        return task.bisect_range is not None and task.bisect_range.singles_out(
            task.split.span.given + task.made
        )
    bisect_range = bisect_ranges.get((task.feed.segment.number, None))
    return bisect_range is not None and bisect_range.singles_out(task.split.span.start)


def whereabouts(task: Task) -> str:
    if task.calling is not None:
        stage, key = task.calling
        return f"in stage {stage}{describe_key(key) or _positions(task)}"
    return f"with work of stage {task.feed.segment.name}{_positions(task)}"


def _positions(task: Task) -> str:
    segment, span, text = task.feed.segment, task.split.span, ""
    if not segment.is_one_task:
        more = f"s {span.start} to {span.end - 1}" if task.split.length > 1 else f" {span.start}"
        text = f", at position{more}"
    if segment.expands and task.split.length == 1:
        text += f", after {span.given + task.made} of its elements"
        if task.credits and task.credits[0].elements > 1:
            text += f" and within the next {task.credits[0].elements}"
    return text


class Deaths:
    """Those of one epoch, and the bisect_ranges that follow from them."""

    def __init__(self) -> None:
        self._recent: deque[tuple[int, str]] = deque(maxlen=CLOSE_DEATHS)
        self.bisect_ranges: BisectRanges = {}

    def verdict(self, lost: Lost, latest: Lost | None, taken: int) -> WorkerDied | None:
        """The error to end with, if it is time to give up. `latest` may be a death since `lost`."""
        for each in (lost, latest):
            self.bisect_ranges = self.bisect_ranges | ((each and each.bisect_ranges) or {})
        if lost.bisect_ranges is None:
            before = self.bisect_ranges.get(SERIAL)
            again = before is not None and taken < before.stop
            width = before.most if before and again else LARGEST_SPLIT // NARROWING
            self.bisect_ranges[SERIAL] = BisectRange(
                taken, taken + 2 * width, -(-width // NARROWING)
            )
        self._recent.append((taken, lost.where))
        here = [where for count, where in self._recent if count == taken]
        if here.count(lost.where) >= DEATHS_AT_ONE_PLACE or len(here) >= DEATHS_WITHOUT_PROGRESS:
            return WorkerDied(
                f"{lost}. That is death {len(here)} with no element since. {_DEBUGGING}"
            )
        if len(self._recent) == CLOSE_DEATHS and taken - self._recent[0][0] < CLOSE_ELEMENTS:
            return WorkerDied(
                f"{lost}. That is death {CLOSE_DEATHS} in a short stretch. {_DEBUGGING}"
            )
        return None


def not_replayable(lost: Lost | None, stage: str) -> HeadraceError:
    """`lost` is None if the replay was for a saved state, or for an iterator that went on."""
    cause = (
        f"stage {stage} did not get the same elements when the epoch so far was run again, so "
        "going on would repeat some and lose others. Give seed= to each stage up to there that "
        "draws random numbers, retries= to a map that fails now and then, or state_dict and "
        "load_state_dict to a generator's iterator. Keep times and the like out of its elements."
    )
    if lost is None:
        return StateError(
            f"The loader cannot go on from its place: {cause} To start the next epoch instead, "
            "call loader.set_epoch(loader.epoch + 1)."
        )
    return WorkerDied(f"{lost}, and the work cannot be redone: {cause} {_DEBUGGING}")
