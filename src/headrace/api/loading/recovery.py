"""What the loader does when one of its processes dies.

The death takes its place in the order as a `Lost`. When the consumer gets there, the loader starts
all its processes anew and resumes, as it would from a saved state. A dead worker leaves shared
memory half written and held for ever, and only new memory is sure to be free of that.

The work that was lost is redone in smaller tasks. So if one element is to blame, a few rounds bring
all the elements before it to the consumer, and name it and its stage.
"""

from collections import deque

from headrace.protocol.losses import NARROWING, BisectRange, BisectRanges, Lost
from headrace.scheduler.flow.task_sizer import LARGEST_SPLIT
from headrace.support.errors import HeadraceError, StateError, WorkerDied

DEATHS_AT_ONE_PLACE = 3
DEATHS_WITHOUT_PROGRESS = 8

# So many deaths within so many elements end the run too, though each came a little further on.
CLOSE_DEATHS = 16
CLOSE_ELEMENTS = 128

SERIAL = -1, 0
"""The key of the bisect_range for serial stages, whose process cannot say what it has lost."""

_DEBUGGING = "prefetch(workers=0) runs the same pipeline in the caller, for debugging."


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
