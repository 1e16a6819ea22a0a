"""What happens to the scheduler, and what it wants done.

Its events are the loader's `Request`s and those below. Its commands must be carried out in their
order. A runner is known by a key, which its reader chooses.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

from headrace.graph.access import Split
from headrace.graph.state.records import StreamPosition
from headrace.protocol.messages import Cancel, Delivery, FromWorker, Pull, Request, Start
from headrace.protocol.packed_blocks import PackedBlock
from headrace.scheduler.planning.exchange import InnerStream
from headrace.scheduler.planning.planner import Plan
from headrace.scheduler.planning.segments import Segment
from headrace.scheduler.tasks import WorkerState

# Events.


class Planned(NamedTuple):
    """Ends the job. Later ones run this plan, or give the error that came in its place."""

    plan: Plan | Exception
    is_new: bool = True
    """If not, only what its stages hold has changed, and what was learnt of their pace stays."""


class Heard(NamedTuple):
    worker: WorkerState
    message: FromWorker


class Died(NamedTuple):
    worker: WorkerState
    who: str
    how: str


class Allowed(NamedTuple):
    """The loader's share of the machine has changed."""

    memory: int
    workers: int


class TimerRang(NamedTuple):
    pass


class Filling(NamedTuple):
    """The consumer waits for a full buffer, so more workers are welcome."""


class Opened(NamedTuple):
    """A serial stage or a task source starts to read a segment."""

    runner: Hashable
    job: int
    segment: Segment
    epoch: int
    position: StreamPosition


class WantsBlock(NamedTuple):
    """The reader waits for one `Answer`."""

    runner: Hashable
    stream: Any = None
    """For an ordered interleave, the handle of the inner stream."""


class WantsStream(NamedTuple):
    """The reader of an ordered interleave waits for one `Answer`."""

    runner: Hashable


class Closed(NamedTuple):
    runner: Hashable


class Supplied(NamedTuple):
    """The reply to a `CutSplit`."""

    runner: Hashable
    split: Split | PackedBlock | None
    """In place of a split comes the fatal error that ended the input, or None at its end."""


Event = (
    Request
    | Planned
    | Heard
    | Died
    | Allowed
    | TimerRang
    | Filling
    | Opened
    | WantsBlock
    | WantsStream
    | Closed
    | Supplied
)

# Commands.


class StartWorker(NamedTuple):
    worker: WorkerState


class StartSerial(NamedTuple):
    """Starts a worker of its own for a serial segment."""

    worker: WorkerState
    job: int
    segment: Segment


class StopSerial(NamedTuple):
    worker: WorkerState


class Send(NamedTuple):
    worker: WorkerState
    messages: tuple[Start | Pull | Cancel, ...]


class Free(NamedTuple):
    """Nobody will read this block."""

    packed: PackedBlock


class SetTimer(NamedTuple):
    """Asks for a `TimerRang`. A timer that rings sooner stays as it is."""

    seconds: float


class Answer(NamedTuple):
    runner: Hashable
    value: PackedBlock | InnerStream | None
    is_closed: bool = False
    """If so, nobody waits for the reader any more, and it should stop."""


class StartSource(NamedTuple):
    """Starts the source of a runner's tasks, at a position of the segment's input."""

    runner: Hashable
    job: int
    segment: Segment
    epoch: int
    position: StreamPosition


class CutSplit(NamedTuple):
    """Asks the source for up to `size` inputs from `start` on. One is asked for at a time."""

    runner: Hashable
    start: int
    size: int


class StopSource(NamedTuple):
    runner: Hashable


Command = (
    Delivery
    | StartWorker
    | StartSerial
    | StopSerial
    | Send
    | Free
    | SetTimer
    | Answer
    | StartSource
    | CutSplit
    | StopSource
)
