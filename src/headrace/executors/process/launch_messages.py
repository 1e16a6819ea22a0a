"""What the launcher and the processes around it say to each other, and how long it waits."""

from typing import Any, NamedTuple

from headrace.executors.process.portability import MemoryLayout
from headrace.protocol.messages import Settings

GRACE_SECONDS = 1.0

# For a child that has said it is cleaning up, unless the trainer is dead.
CLEAN_UP_SECONDS = 10.0


class Setup(NamedTuple):
    settings: Settings
    memory: int
    layout: MemoryLayout
    control: int
    deliveries: int
    given: tuple[Any, Any] | None = None
    """If the launcher was started with them: the plan, and a function that gives its programs."""


class Spawn(NamedTuple):
    """Comes with the descriptor of the worker's socket."""

    region: int
    worker: int


class Spawned(NamedTuple):
    region: int
    pid: int


class Exited(NamedTuple):
    pid: int
    how: str


class Stacks(NamedTuple):
    """The trainer's question, and the answer: what `faulthandler` wrote in each child."""

    dumps: dict[str, str]


class Closing(NamedTuple):
    """The trainer is alive, and is closing the loader."""
