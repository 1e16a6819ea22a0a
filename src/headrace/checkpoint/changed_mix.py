"""A restore into a named mix whose weights or inputs have changed.

The stages after the mix may hold elements, which they read again and must find as they were. Each
of them is asked which stretch of its input that is, from the last stage back to the mix. The mix
then keeps its old order over that stretch, and begins a new phase after it.
"""

from headrace.graph.access import Stateful
from headrace.graph.context.skips import Skip
from headrace.graph.interfaces import Mixing, MixInput, Sharding, named_mix
from headrace.graph.node import Node, on_top
from headrace.graph.reordering import Reordered
from headrace.graph.state.records import UNKNOWN, StreamPosition
from headrace.graph.traits import Role
from headrace.support.errors import StateError


def lines_of(inputs: dict[str, MixInput]) -> dict[str, range]:
    """The numbers of each input's stages, which are also its lines in a saved pipeline."""
    lines, first = {}, 0
    for name, each in inputs.items():
        lines[name], first = range(first, first + each.stages), first + each.stages
    return lines


def in_phases(node: Node, phases: str) -> Node:
    """The pipeline with the phases that a state has saved."""
    found = named_mix(node) if phases else None
    return node if found is None else on_top(found[1], found[0].in_phases(phases))


def phases_from(
    node: Node, position: StreamPosition, phases: str, before: dict[str, MixInput]
) -> str:
    """The phases with which `node` goes on from `position`, where it had the inputs `before`."""
    oldest = furthest = position
    can_drop, out_of_step = False, None
    while not isinstance(node, Mixing):
        if node.traits.one_to_one:
            node = node.inputs[0]
            continue
        if isinstance(node, Sharding) and node.count > 1 and out_of_step:
            raise StateError(
                f"The mix has changed, but {out_of_step} lets the ranks reach different places "
                "in it, from which they would no longer agree on who takes what. Keep the mix "
                "as it was. It can change if each input is sharded before the mix."
            )
        if not isinstance(node, Stateful):
            raise _cannot_follow(node)
        if not node.traits.keeps_length or node.traits.role is Role.SHUFFLE:
            out_of_step = "ordered=False" if isinstance(node, Reordered) else node.name
        can_drop = node.traits.regroups and oldest.count == furthest.count
        start, end = node.input_position(oldest), _furthest_read(node, furthest)
        if start is None or end is None:
            raise _cannot_follow(node)
        node, oldest, furthest = node.counted_input, start, end
    held = range(oldest.count, max(oldest.count, furthest.count))
    return node.phases_after(phases, before, held, can_drop=can_drop)


def _furthest_read(node: Stateful, position: StreamPosition) -> StreamPosition | None:
    if position.state is not UNKNOWN:
        return node.furthest_read(position)
    count = node.most_read(position.count)
    return None if count is None else StreamPosition(count, UNKNOWN)


def renumbered(
    skips: tuple[Skip, ...], before: dict[str, range], now: dict[str, range], shift: int
) -> tuple[Skip, ...]:
    """The skips, with their stages' new numbers. That of the mix has moved by `shift`."""
    numbers: dict[int, int | None] = {}
    for name, stages in before.items():
        numbers |= zip(stages, now[name], strict=True) if name in now else dict.fromkeys(stages)
    moved = ((numbers.get(skip.stage, skip.stage + shift), skip) for skip in skips)
    return tuple(skip._replace(stage=number) for number, skip in moved if number is not None)


def _cannot_follow(node: Node) -> StateError:
    return StateError(
        f"The mix has changed, but past {node.name} this state does not tell how far the mix had "
        "been read. Keep the mix as it was, or start afresh. It can change if that stage is moved "
        "into each input."
    )
