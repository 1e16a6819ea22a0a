"""A block on its way between two workers, or to the consumer."""

from typing import Any, NamedTuple, Protocol

from headrace.data.blocks import Block, Columns, Failure
from headrace.data.keys import counted_keys
from headrace.graph.state.records import States

DATA, FAILURE, FATAL = range(3)


class PackedBlock(NamedTuple):
    """Whoever holds one must pass it on or `receive` it, exactly once, or its memory leaks."""

    length: int
    nbytes: int
    kind: int
    """`DATA`, a `FAILURE` that can be skipped, or the `FATAL` error that ended a stream."""

    contents: Any
    states: States = None
    """The stream's state after each of its elements."""

    @property
    def elements(self) -> int:
        return self.length if self.kind == DATA else 0


class CannotTravel(Exception):
    """The element at `index` of a block cannot be pickled. The block is still whole."""

    def __init__(self, index: int, reason: str) -> None:
        self.index = index
        self.reason = reason


def is_for_the_consumer(block: Block, epoch: int) -> bool:
    """For a pipeline's last stage. A pre-pass takes columns as they are, and needs no rows."""
    return epoch >= 0 or not isinstance(block, Columns)


class Codec(Protocol):
    """How blocks get from one worker to the next."""

    def pack(self, block: Block, *, final: bool) -> PackedBlock:
        """Uses up `block`. A `final` one is for the consumer. It may raise `CannotTravel`."""

    def receive(self, packed: PackedBlock) -> Block:
        """Dropping the block unread frees its memory."""

    def deliver(self, packed: PackedBlock) -> list[Any]:
        """The elements of a final block, which belong to the caller."""

    def prepare_thread(self) -> None:
        """Each thread that will make and pack blocks calls this first."""


def pack_fatal(codec: Codec, error: BaseException) -> PackedBlock:
    return codec.pack(Failure(error, counted_keys(0, 1)), final=False)._replace(kind=FATAL)
