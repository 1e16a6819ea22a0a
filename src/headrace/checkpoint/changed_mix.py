"""A restore into a named mix whose weights or inputs have changed.

Stages after the mix may hold elements, which they read again and must find as they were. So the old
order stays up to the last element that the state has used, and the new one begins there, as an
`MixPhase` that later states carry. Stage by stage, the states tell which stretch is read again.
"""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

import numpy as np

from headrace.graph.context.skips import Skip
from headrace.graph.node import ElementWise, Node
from headrace.graph.reordering import Reordered, on_top, remainder_at, split_chain
from headrace.graph.state import columns
from headrace.graph.state.remainder import Remainder
from headrace.operators.batching import Batch, Unbatch
from headrace.operators.expand import Expand
from headrace.operators.filtering import Filter, SkipErrors
from headrace.operators.mixing.mix import Mix, MixPhase, Schedule
from headrace.operators.packing.bucket import Bucket
from headrace.operators.packing.pack import Pack
from headrace.operators.repeating import Epoch
from headrace.operators.selecting import Enumerate, Span
from headrace.operators.sharding import Shard
from headrace.operators.shuffling.buffer import BufferShuffle
from headrace.operators.shuffling.high_water import HighWaterShuffle
from headrace.operators.windowing import Window
from headrace.support.errors import StateError

_NAMED_MIX = re.compile(r"mix\(seed=(-?\d+), inputs=(\{.*\})\)")
_UNKNOWN = object()

_Place = tuple[int, columns.State]


class Input(NamedTuple):
    weight: float
    first: int
    """The number of the first of `lines` in the description of its pipeline."""

    lines: list[str]


def named_mix(node: Node) -> tuple[Mix, list[Node]] | None:
    """The mix that all of the pipeline comes from, and the stages after it, last first."""
    after = []
    while len(node.inputs) == 1 and not isinstance(node, Mix):
        after.append(node)
        node = node.inputs[0]
    return (node, after) if isinstance(node, Mix) and node.named else None


def inputs_in(pipeline: list[str], at: int, seed: int) -> dict[str, Input] | None:
    """Those of the mix that line `at` describes, if it is a named one with this seed."""
    found = _NAMED_MIX.fullmatch(pipeline[at]) if at >= 0 else None
    if found is None or int(found[1]) != seed:
        return None
    inputs, first = {}, 0
    for name, (weight, stages) in json.loads(found[2]).items():
        inputs[name] = Input(weight, first, pipeline[first : first + stages])
        first += stages
    return inputs


def in_phases(node: Node, mixed: str) -> Node:
    """The pipeline with the phases of a state's `mixed`."""
    found = named_mix(node) if mixed else None
    return node if found is None else on_top(found[1], found[0].in_phases(_parse(mixed)))


def _parse(mixed: str) -> list[MixPhase]:
    return [MixPhase(*phase) for phase in columns.parse(mixed)]


def changed(node: Node, place: _Place, mixed: str, before: dict[str, Input]) -> str:
    """The phases with which `node` goes on from a `place` that had the inputs `before`."""
    mix, oldest, reach, forgives = _read_again(node, place)
    names = tuple(before)
    weights = tuple(each.weight for each in before.values())
    phases = _parse(mixed) if mixed else [MixPhase(0, names, weights, (0,) * len(names))]
    then, now = Schedule(phases, mix.seed, names).counts(np.array([oldest, reach])).T.tolist()
    for name, first, last in zip(names, then, now, strict=True):
        if name not in mix.names and first < last and not forgives:
            raise StateError(
                f"The mix no longer has the input {name!r}, but a stage after it held elements of "
                "that when this state was saved, and has to read them again. Keep it with the "
                "weight 0 for now, and remove it at a later restore."
            )
    given = dict[Any, int](zip(names, now, strict=True))
    ends = [*(phase.start for phase in phases[1:]), reach]
    kept = [
        phase._replace(names=tuple(name if name in mix.names else None for name in phase.names))
        for phase, end in zip(phases, ends, strict=True)
        if max(phase.start, oldest) < min(end, reach)
    ]
    new = MixPhase(reach, mix.names, mix.weights, tuple(given.get(name, 0) for name in mix.names))
    return json.dumps([*kept, new], separators=(",", ":")) if reach else ""


def renumbered(
    skips: tuple[Skip, ...], before: dict[str, Input], now: dict[str, Input], shift: int
) -> tuple[Skip, ...]:
    """With their stages' numbers in the changed pipeline. The mix's own has moved by `shift`."""
    numbers: dict[int, int | None] = {}
    for name, (_, first, lines) in before.items():
        for offset in range(len(lines)):
            numbers[first + offset] = now[name].first + offset if name in now else None
    moved = ((numbers.get(skip.stage, skip.stage + shift), skip) for skip in skips)
    return tuple(skip._replace(stage=number) for number, skip in moved if number is not None)


def _read_again(node: Node, place: _Place) -> tuple[Mix, int, int, bool]:
    """The mix, and its counts between which a resume must find the same elements. The last is
    whether they go to a stage that can do without some."""
    oldest = reach = place
    forgives, out_of_step = False, None
    while not isinstance(node, Mix):
        if not _keeps_places(node):
            if isinstance(node, Shard) and node.count > 1 and out_of_step:
                raise StateError(
                    f"The mix has changed, but {out_of_step} lets the ranks reach different places "
                    "in it, from which they would no longer agree on who takes what. Keep the mix "
                    "as it was. It can change if each input is sharded before the mix."
                )
            if not isinstance(node, Batch | Span | Shard | Window):
                out_of_step = "ordered=False" if isinstance(node, Reordered) else node.name
            forgives = isinstance(node, Pack | Bucket) and oldest[0] == reach[0]
            oldest, reach = _restart(node, oldest), _reach(node, reach)
        node = split_chain(node.parent)[1] if isinstance(node, Reordered) else node.inputs[0]
    return node, oldest[0], max(oldest[0], reach[0]), forgives


def _keeps_places(node: Node) -> bool:
    return isinstance(node, Enumerate | Epoch) or (
        isinstance(node, ElementWise) and node.one_to_one
    )


def _restart(node: Node, place: _Place) -> _Place:
    """Where the input of `node` starts, for `node` to start at `place`."""
    count, state = place
    if isinstance(node, Reordered | Expand):
        return _remainder(node, place)[:2]
    if isinstance(node, HighWaterShuffle) and state is not None:
        return state[0][0], state[0][1]
    if isinstance(node, Batch | Shard) and (state is None or state[0] is None):
        return node.demand(count) or 0, state and state[1]
    holders = Batch | Shard | Span | Window | Unbatch | Pack | Bucket | BufferShuffle
    if not isinstance(node, holders | Filter | SkipErrors):
        raise _cannot_follow(node)
    if state is not None or not count:
        return state[:2] if state else (0, None)
    if isinstance(node, Window):
        return count * node.arguments()["shift"], None
    if not node.indexed and node.demand(0):  # as a stream, a skip needs the state that it lacks
        raise _cannot_follow(node)
    return node.demand(count) or 0, None


def _reach(node: Node, place: _Place) -> _Place:
    """A place of the input of `node` from which on nothing was used to get to `place`."""
    count, state = place
    if state is None and not count:
        return _restart(node, place)
    if isinstance(node, HighWaterShuffle) and state is not _UNKNOWN:
        return state[1], state[2]
    if state is _UNKNOWN or isinstance(node, Window | BufferShuffle):
        needed = None if isinstance(node, SkipErrors | Reordered) else node.demand(count)
        if needed is None and isinstance(node, BufferShuffle) and state is not _UNKNOWN:
            slots = state[3][-1][1]  # right after they were cut by a sixteenth, it holds more
            needed = count + slots + slots // 15 + 1
        if needed is None:
            raise _cannot_follow(node)
        return needed, _UNKNOWN
    if isinstance(node, Pack | Bucket):
        return state[2], state[3]
    if isinstance(node, Unbatch) and state[2]:
        return state[0] + 1, _UNKNOWN
    if isinstance(node, Reordered | Expand):
        rest = _remainder(node, place)
        reach = rest.spans[-1].start + bool(rest.spans[-1].given)
        return reach, rest.state if reach == rest.count else _UNKNOWN
    return _restart(node, place)


def _remainder(node: Reordered | Expand, place: _Place) -> Remainder:
    if isinstance(node, Expand):
        return Remainder.at(*place)
    chain, _ = split_chain(node.parent)
    return remainder_at(*place, sum(not stage.one_to_one for stage in chain))


def _cannot_follow(node: Node) -> StateError:
    return StateError(
        f"The mix has changed, but past {node.name} this state does not tell how far the mix had "
        "been read. Keep the mix as it was, or start afresh. It can change if that stage is moved "
        "into each input."
    )
