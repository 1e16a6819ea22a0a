"""Where in the data a loader is, apart from how that is saved."""

from typing import NamedTuple

from headrace.graph.context.skips import Skip
from headrace.graph.state.records import State, StreamPosition


class ResumePoint(NamedTuple):
    """Where a pass over the data begins."""

    epoch: int = 0
    taken: int = 0
    state: State = None
    offset: int = 0
    """For the pipeline's `shard`, in an epoch that began on another number of ranks."""

    reordered: bool = False
    """Whether elements may have overtaken each other in this epoch."""

    mixed: str = ""
    """The phases of the pipeline's named mix, as JSON, in an epoch in which that has changed."""

    skips: tuple[Skip, ...] = ()
    """The elements ahead that `skip_errors` has dropped before."""

    before: "ResumePoint | None" = None
    """Where the pass before this one was left, if a source has a state of its own. It may change
    that as a pass ends, so a worker that has not run that pass must finish it first."""

    is_loaded: bool = False
    """Whether it comes from a saved state, and the workers know nothing of it."""

    @property
    def position(self) -> StreamPosition:
        return StreamPosition(self.taken, self.state)

    @property
    def is_within_epoch(self) -> bool:
        return bool(self.taken or self.offset)
