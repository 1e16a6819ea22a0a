"""What the planner, the checks and the advice may know about a stage.

`Traits` are a stage's own, and it declares them. `OutputTraits` describe the elements that come
out of it, and follow from its traits and from the outputs of its inputs. Every default is the
careful choice, so a stage that declares nothing is run correctly.
"""

import enum
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol


class Role(enum.Enum):
    """What a stage does to the data, where that matters to code outside it."""

    OTHER = enum.auto()
    MAP = enum.auto()
    """Calls a function on each element, and could keep several such calls in flight."""

    FILTER = enum.auto()
    SKIP_ERRORS = enum.auto()
    TAKE_WHILE = enum.auto()
    BATCH = enum.auto()
    """Stacks its inputs, each into one element only."""

    GENERATE = enum.auto()
    """Gives what an iterator of the user's yields, which nobody can foresee."""

    SHUFFLE = enum.auto()
    REPEAT = enum.auto()
    """Gives its input more than once."""

    CONCAT = enum.auto()
    CACHE = enum.auto()
    """Gives the elements that its pre-pass has stored."""


class Traits(NamedTuple):
    role: Role = Role.OTHER

    one_to_one: bool = False
    """Its element `i` is made from element `i` of its input, and it has its input's state."""

    only_chooses: bool = False
    """Its elements are some of those of its one input, untouched."""

    order_free: bool = False
    """Input in another order gives the same elements, in another order."""

    keeps_length: bool = False
    """Its length follows from the lengths of its inputs, even where those are streams."""

    streams_only: bool = False
    """It cannot be read by position, although its class has `read`."""

    in_memory: bool = False
    """It is a source whose elements cost no more to read again than to copy."""

    reads_again: bool = False
    """It resumes by reading some of its input again, which must be as it was."""

    regroups: bool = False
    """It holds elements, and gives them in groups whose number depends on their contents."""

    redraws: bool = False
    """Each position gives another element of its input in each epoch, by a random draw."""

    overlaps: bool = False
    """Neighbouring elements hold some of the same rows of its input."""

    calls_by_row: bool = False
    """It calls the user's function once for each element, though `batched=True` is possible."""

    seeds_globals: bool = False
    """It sets the global random generators, which threads would share."""

    concurrency: int = 1
    """How many calls it keeps in flight."""

    pinned_epoch: int | None = None
    """The epoch that it runs at, whichever epoch reads it."""

    samples: Literal["by position", "pooled"] | None = None
    """How it makes samples from episodes, if it does."""

    @property
    def gives_all(self) -> bool:
        """Whether it gives every element of its one input, untouched."""
        return self.role is Role.SHUFFLE or (
            self.only_chooses and self.order_free and self.keeps_length
        )


class SourceWatch(Protocol):
    """Notices that a source in memory has changed, for a stage that has to know."""

    changes: int
    """How many changes have made that stage count its input anew."""

    def look(self) -> None:
        """It is called at the start of each pass. It may raise."""


class OutputTraits(NamedTuple):
    indexed: bool = False
    """Whether `read` works."""

    has_length: bool = False
    """Whether `length` works. It does for a stream too, if its source states one."""

    endless: bool = False
    """Whether the data is known never to end. Unlike `length`, this needs no pre-pass."""

    in_memory: bool = False
    """Whether reading an element again costs no more than copying it."""

    depth: int = 1
    """How many stages the longest chain up to here has."""

    random_stages: int = 0
    """How many stages up to here draw random numbers."""

    repeats: int = 0
    """How many stages up to here repeat their input."""

    epoch_dependent: str | None = None
    """The name of a stage up to here whose output changes with the epoch."""

    sharded: bool = False
    padded: bool = False
    """Whether a `shard` may have added filler."""

    hides_filler: str | None = None
    """The name of a stage after which that filler cannot be told from other elements."""

    watches: tuple[SourceWatch, ...] = ()
    """Those of all stages up to here. In a worker each has become None."""

    live: bool = False
    """Whether a source up to here gives other elements each time that it is read."""

    rank_salt: int = 0
    """It differs between ranks that read their own files. A stage that draws by position, and not
    by key, adds it to `random_stages`."""


def fold(traits: Traits, inputs: Sequence[OutputTraits], *, can_read: bool) -> OutputTraits:
    """The output of a stage with these traits. `can_read` says that its class has `read`."""
    if not inputs:
        return OutputTraits(can_read, can_read, False, traits.in_memory)
    first = inputs[0] if len(inputs) == 1 else _together(inputs)
    indexed = can_read and first.indexed and not traits.streams_only
    has_length = indexed or (traits.keeps_length and first.has_length)
    in_memory = indexed and traits.only_chooses and first.in_memory
    return OutputTraits(indexed, has_length, first.endless, in_memory, first.depth + 1, *first[5:])


def _together(inputs: Sequence[OutputTraits]) -> OutputTraits:
    return OutputTraits(
        indexed=all(each.indexed for each in inputs),
        has_length=all(each.has_length for each in inputs),
        endless=all(each.endless for each in inputs),
        in_memory=all(each.in_memory for each in inputs),
        depth=max(each.depth for each in inputs),
        random_stages=sum(each.random_stages for each in inputs),
        repeats=sum(each.repeats for each in inputs),
        epoch_dependent=next(filter(None, (each.epoch_dependent for each in inputs)), None),
        sharded=any(each.sharded for each in inputs),
        padded=any(each.padded for each in inputs),
        hides_filler=next(filter(None, (each.hides_filler for each in inputs)), None),
        watches=tuple(watch for each in inputs for watch in each.watches),
        live=any(each.live for each in inputs),
        rank_salt=max(each.rank_salt for each in inputs),
    )


def look_at_sources(output: OutputTraits) -> int:
    """For the start of a pass. It gives a number that rises whenever anything is counted anew."""
    watches = list(filter(None, output.watches))
    for watch in watches:
        watch.look()
    return sum(watch.changes for watch in watches)
