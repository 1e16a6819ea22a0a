"""What the scheduler remembers of each task and of each worker."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from headrace.graph.context.tally import Totals
from headrace.graph.state.records import State, States
from headrace.graph.state.remainder import InputSpan
from headrace.protocol.packed_blocks import PackedBlock
from headrace.scheduler.flow.credit_window import Credit
from headrace.scheduler.planning.segments import Segment


@dataclass(eq=False, slots=True, weakref_slot=True)
class Task:
    runner: Hashable
    """The key of the runner that it belongs to."""

    segment: Segment
    span: InputSpan
    """Where it lies in the segment's input."""

    contents: Any = None
    """What its worker reads. It is None while the worker has it."""

    length: int = 1
    input_states: States = None
    """The input's state for each count from the task's start to its end."""

    resume: State = None
    """The segment's own state, if some of the task's output has been given before."""

    number: int = -1
    """It is given anew each time that the task is sent to a worker."""

    turn: int = 0
    """Its place in the line for workers and credit."""

    worker: WorkerState | None = None
    credits: deque[Credit] = field(default_factory=deque)
    """One for each pull that is not yet answered."""

    blocks: deque[PackedBlock] = field(default_factory=deque)
    """Those that it has made, and the reader has not got."""

    done: bool = False
    half_done: bool = False
    made: int = 0
    nbytes: int = 0
    seconds: float = 0.0

    calling: tuple[str, int] | None = None
    """The stage and the key of its latest call, if it is traced."""

    @property
    def allowed(self) -> int:
        """The elements that it has made, or has credit for."""
        return self.made + sum(credit.elements for credit in self.credits)


@dataclass(eq=False, slots=True)
class WorkerState:
    """To the scheduler's caller, this is only the token by which both know a worker."""

    index: int
    """It is -1 for the thread of a serial segment."""

    ready: bool = True
    tasks: dict[int, Task] = field(default_factory=dict)
    last_task: int = -1
    steps: int = 0
    """The pulls that it has yet to answer."""

    streams: int = 0
    """Its tasks that cannot move, and last as long as their iterators."""

    stuck_in: int | None = None
    stuck_for_long: bool = False
    received_bytes: int = 0
    skipped: int = 0
    totals: Totals | None = None
    meter: bytes = b""
    replayed: tuple[int, int] = (0, 0)
