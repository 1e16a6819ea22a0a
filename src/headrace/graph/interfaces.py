"""What the planner, checkpoints and checks need of particular kinds of stage.

They test for these classes and never for an operator's, so a new operator of one of these kinds
is treated like the ones that are there.
"""

import copy
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from headrace.data.keys import Positions
from headrace.graph.access import Generating, Splittable, Stateful, state_layers_of
from headrace.graph.context.shared import Shared
from headrace.graph.node import Node, Stage
from headrace.graph.state.records import StreamPosition
from headrace.graph.state.remainder import Remainder


class ReadsFiles(Node):
    def file_paths(self) -> Sequence[object]:
        """The files that it reads or gives, in its order. `str` of each is fit to be shown."""
        raise NotImplementedError


class UserSource(Node):
    """A source over data that the user holds in Python, and may change."""

    @property
    def dataset(self) -> Any:
        """The user's own object, if it reads the same one in every pass."""
        return None

    def sequences(self) -> Sequence[Any]:
        """The lists and arrays whose order is the order of its elements."""
        return ()

    def hold_length(self) -> int | None:
        """Keeps the length as it is now, so that a list which grows does not upset an epoch."""
        return None


def user_sources(pipeline: Node) -> Iterator[UserSource]:
    return (node for node in pipeline.walk() if isinstance(node, UserSource))


class Drawing(Node):
    """A stage with a seed that has a default."""

    default_seed: object = None
    """If the seed was left at the default: a token that only this stage and its copies have."""

    def draws(self) -> Hashable:
        """Stages for which this is equal draw the same numbers in one epoch."""
        raise NotImplementedError


class Grouping(Stage):
    """A stage whose every element stacks some of its inputs."""

    def members(self, position: int) -> Positions:
        """The positions of the inputs that one element stacks."""
        raise NotImplementedError

    @property
    def rereads(self) -> bool:
        """Whether reading by position makes an input again for each element that it is in."""
        return False


class Expanding(Generating, Stateful, Splittable):
    """A stage whose every input opens into a stream of its own. Its state is a `Remainder`."""

    run_length = 1
    """How many elements it takes from one open stream, before it turns to the next."""

    reordered = False
    """Whether the planner may let the open streams overtake each other."""

    _cycle: int | None = 1

    def cycle(self) -> int:
        """How many streams are open at once."""
        raise NotImplementedError

    @property
    def opens_all(self) -> bool:
        return self._cycle is None

    @property
    def interleaves(self) -> bool:
        return self._cycle != 1

    def in_any_order(self) -> Self:
        clone = copy.copy(self)
        clone.reordered = True
        return clone

    @property
    def state_layers(self) -> int:
        return state_layers_of(self.parent) + 1

    def input_position(self, position: StreamPosition) -> StreamPosition:
        return Remainder.at(position).input_position

    def furthest_read(self, position: StreamPosition) -> StreamPosition:
        return Remainder.at(position).furthest_read


class OfOneRank(Stage):
    """A stage that gives the part of the data that is for rank `index` of `count`."""

    index: int
    count: int
    remainder: str | None


class Acting(Splittable):
    """A live source of `count` streams. A split is the index of one and the number of a start."""

    count: int
    policy: Shared[Any] | None
    lag: int | None
    """By how many rounds of one element each they may be ahead. None is any number."""


class Sharding(OfOneRank):
    """A stage that gives one rank every `count`-th element, from `index` on."""

    def after(self, offset: int) -> Self:
        """The same, for data of which all ranks together have taken `offset` elements."""
        raise NotImplementedError


class MixInput(NamedTuple):
    weight: float
    stages: int


class Mixing(Node):
    """A mix. If its inputs have names, a state may be restored with other inputs or weights.

    Each such change begins a new phase. Outside the mix, its phases are opaque text.
    """

    named: bool

    def inputs_in(self, description: str) -> dict[str, MixInput] | None:
        """The inputs of the mix that `describe` gave this for, if that can turn into this one."""
        raise NotImplementedError

    def in_phases(self, phases: str) -> Self:
        raise NotImplementedError

    def phases_after(
        self, phases: str, before: dict[str, MixInput], held: range, *, can_drop: bool
    ) -> str:
        """The phases with which this goes on from a mix that had `phases` and the inputs `before`.

        Later stages read the elements at `held` again. `can_drop` says that they can do without
        some of them.
        """
        raise NotImplementedError


def named_mix(node: Node) -> tuple[Mixing, list[Node]] | None:
    """The named mix that all of a pipeline comes from, and the stages after it, last first."""
    after = []
    while len(node.inputs) == 1 and not isinstance(node, Mixing):
        after.append(node)
        node = node.inputs[0]
    return (node, after) if isinstance(node, Mixing) and node.named else None
