"""What the loader, the scheduler and the workers say to each other, in every mode.

    loader --(Begin, Resize, Submit, Taken, Stalled)--> scheduler --(Start, Pull, Cancel)--> worker
           <-----------------(Delivery)----------------           <--(Output, Stuck, ...)---

A job is one pass over the latest plan. A task is one split of a segment, and gives a stream of
blocks. It does so in steps: each `Pull` allows one, and an `Output` ends it. Messages between two
parties arrive in the order in which they were sent.
"""

from typing import Any, NamedTuple

from headrace.graph.context.skips import Skip, Skips
from headrace.graph.context.tally import Totals
from headrace.graph.state.records import State, States
from headrace.protocol.losses import BisectRanges
from headrace.protocol.packed_blocks import PackedBlock
from headrace.support.system.machine import Sharing


class Limits(NamedTuple):
    """The most that one rank's loader uses by default, of a machine or of a cluster."""

    cores: int
    memory: int


class Settings(NamedTuple):
    size: int | None
    memory: int
    adaptive: bool
    """Whether the buffer's depth follows the stalls."""

    workers: int | None
    most_workers: int
    sharing: Sharing = Sharing()


# From the loader to the scheduler.


class Begin(NamedTuple):
    job: int
    epoch: int
    taken: int
    state: State
    bisect_ranges: BisectRanges
    skips: Skips
    size: int | None
    """In place of the settings' own."""

    live_start: int = 0
    """Actors draw by it. It is 0 at an epoch's start, and random after a restore or a death."""


class Allow(NamedTuple):
    """Lets the actors of the stage with this number make more rounds."""

    job: int
    stage: int
    rounds: int = 1


class Resize(NamedTuple):
    """Changes the job's `size`."""

    job: int
    size: int


class Taken(NamedTuple):
    """Totals since the job began."""

    job: int
    elements: int
    nbytes: int
    blocks: int


class Stalled(NamedTuple):
    """A `Taken` from a consumer that has found the buffer empty."""

    job: int
    elements: int
    nbytes: int
    blocks: int


class Call(NamedTuple):
    number: int
    worker: int
    argument: Any


class Submit(NamedTuple):
    """More work for a job whose tasks are calls that the trainer hands in."""

    job: int
    calls: list[Call]


Request = Begin | Allow | Resize | Submit | Taken | Stalled


# From the scheduler to the loader.


class Delivery(NamedTuple):
    job: int
    packed: PackedBlock | None
    """None at the end of the data."""

    wants_acknowledgement: bool = True
    """Whether to send `Taken` after it. A deep buffer can do with a few."""

    skips: tuple[Skip, ...] = ()
    """Those since the last delivery."""


# From the scheduler to a worker.


class Start(NamedTuple):
    task: int
    segment: int
    split: Any
    epoch: int
    block_bytes: int
    length: int | None
    """How many elements the task gives, where that is known."""

    final: bool
    movable: bool
    """Whether a stuck worker should hand the task back if it has not begun it."""

    concurrent: bool
    """Whether the task mostly waits, and so runs beside others."""

    sharers: int
    """Among how many workers a `concurrency` is divided."""

    first: int
    """The count before the split in the segment's input; without a split, in its output."""

    states: States
    """The input's, for each count from the split's start to its end."""

    resume: State
    """The segment's own state, unless the task starts from scratch."""

    may_block: bool
    holds_back: tuple[int, int]
    """The range of segments whose tasks that `may_block` must wait while this one is half done."""


class Pull(NamedTuple):
    """Lets a task go on for one step."""

    task: int
    elements: int
    nbytes: int
    seconds: float
    until_bytes: int
    """The step is declined if the worker has by then sent this many bytes in its life."""

    traced: bool
    """Whether to make one call at a time, and send `Calling` before each."""


class Cancel(NamedTuple):
    task: int


# From a worker to the scheduler.


class Output(NamedTuple):
    task: int
    blocks: list[PackedBlock]
    ends_step: bool
    ends_task: bool
    seconds: float
    skipped: int
    """The worker's total."""

    layers_used: int
    """How many layers of `Start.resume` have been used."""

    meter: bytes
    """The worker's table."""

    totals: Totals | None = None


class Stuck(NamedTuple):
    """The current step is taking long. The worker is free again at its next `ends_step`."""

    task: int
    for_long: bool


class Calling(NamedTuple):
    task: int
    stage: str
    key: int


class Replayed(NamedTuple):
    """The worker's totals."""

    done: int
    total: int


class Returned(NamedTuple):
    task: int
    split: Any


class Logged(NamedTuple):
    """A record of `logging`, which the coordinator passes on to the loader."""

    fields: dict[str, Any]


class Ready(NamedTuple):
    """The worker has loaded the plan."""


FromWorker = Output | Stuck | Calling | Replayed | Returned | Ready
