"""What the loader, the coordinator and the workers say to each other, in every mode."""

from typing import Any, NamedTuple, Protocol

from headrace.data.blocks import Block, Failure
from headrace.data.keys import counted_keys
from headrace.diagnosis.consumption import History
from headrace.graph.context.skips import Skip, Skips
from headrace.graph.state.records import State, States
from headrace.scheduler.recovery import BisectRanges, Lost
from headrace.support.system.machine import Sharing

DATA, FAILURE, FATAL = range(3)


class PackedBlock(NamedTuple):
    """A block on its way. Whoever holds a packed block must pass it on or `receive` it, once."""

    length: int
    nbytes: int
    kind: int
    """`DATA`, a `FAILURE` that can be skipped, or the `FATAL` error that ended a stream."""

    contents: Any
    states: States = None
    """For the count after each of its elements."""


class Codec(Protocol):
    """How blocks get from one worker to the next."""

    def pack(self, block: Block, *, final: bool) -> PackedBlock:
        """Uses up `block`. A `final` one is for the consumer. May raise `CannotTravel`."""

    def receive(self, packed: PackedBlock) -> Block:
        """Dropping the block unread frees the block."""

    def deliver(self, packed: PackedBlock) -> list[Any]:
        """The elements of a final block, which belong to the caller."""

    def prepare_thread(self) -> None:
        """Called by each thread that will make and pack blocks."""


def pack_fatal(codec: Codec, error: BaseException) -> PackedBlock:
    return codec.pack(Failure(error, counted_keys(0, 1)), final=False)._replace(kind=FATAL)


class Settings(NamedTuple):
    size: int | None
    memory: int
    adaptive: bool
    """Whether the buffer's depth follows the stalls."""

    workers: int | None
    most_workers: int
    sharing: Sharing = Sharing()


# From the loader to the coordinator. A job is one pass over the latest plan.


class Begin(NamedTuple):
    job: int
    epoch: int
    taken: int
    state: State
    bisect_ranges: BisectRanges
    skips: Skips
    size: int | None
    """In place of the settings' own."""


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
    """More work for a job whose segment `takes_calls`."""

    job: int
    calls: list[Call]


Request = Begin | Resize | Submit | Taken | Stalled


class Ask(NamedTuple):
    """Asks for a `Report`."""

    number: int
    filling: bool
    history: bool = False


# From the coordinator to the loader.


class Delivery(NamedTuple):
    job: int
    packed: PackedBlock | None
    """None at the end of the data."""

    wants_receipt: bool = True
    """Whether to send `Taken` after it. A deep buffer can do with a few."""

    skips: tuple[Skip, ...] = ()
    """Those since the last delivery."""


class Report(NamedTuple):
    number: int = 0
    elements: int = 0
    nbytes: int = 0
    full: bool = True
    ended: bool = False
    skipped: int = 0
    workers: int = 0
    worker_pids: tuple[int, ...] = ()
    replay: tuple[int, int] = (0, 0)
    """The elements that this job has replayed, and those that it is known to have to."""

    lost: Lost | None = None
    meter: bytes = b""
    depth: int | None = None
    most_buffered: int = 0
    element_bytes: float = 0.0
    ready_at: float = 0.0
    """When the first worker process had loaded the pipeline."""

    history: History | None = None
    starting: bool = False
    """Whether no worker has loaded the latest plan yet."""

    memory: int | None = None
    """The buffer's bound at present."""


# From the coordinator to a worker. A task is one split of a segment, and gives a stream of blocks.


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


# From a worker to the coordinator.


class Output(NamedTuple):
    task: int
    blocks: list[PackedBlock]
    ends_step: bool
    ends_task: bool
    seconds: float
    skipped: int
    """The worker's total."""

    fed: int
    """How many layers of `Start.resume` have been used."""

    meter: bytes
    """The worker's table."""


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
