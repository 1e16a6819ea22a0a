"""The phases of a mix whose weights or inputs have changed at a restore.

Stages after the mix may hold elements, which they read again and must find as they were. So the old
order stays up to the last element that the state has used, and a new phase begins there. Later
states carry the phases for as long as anything may read from them.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from headrace.data.keys import Positions
from headrace.graph.state.records import as_record, from_text
from headrace.operators.mixing.order import Order
from headrace.support.errors import StateError
from headrace.support.tags import tagged

Name = str | int

NO_INPUT = -1
"""In place of an input's number, for one that has been removed."""


class MixPhase(NamedTuple):
    """A stretch of a mix with one set of weights. A restore with others begins the next."""

    start: int
    names: tuple[Name | None, ...]
    """None for an input that has been removed since."""

    weights: tuple[float, ...]
    given: tuple[int, ...]
    """By each input before `start`."""


@tagged("operators.mixing.Schedule")
class Schedule:
    """The orders of some phases end to end, with inputs numbered as in `names`."""

    def __init__(self, phases: Sequence[MixPhase], seed: int, names: Sequence[Name]) -> None:
        numbers: dict[Name | None, int] = {name: number for number, name in enumerate(names)}
        self._inputs = len(names)
        self._starts = np.array([phase.start for phase in phases])
        self._orders = [Order(phase.weights, seed) for phase in phases]
        self._numbers = [
            np.array([numbers.get(n, NO_INPUT) for n in phase.names]) for phase in phases
        ]
        self._given = [np.array(phase.given) for phase in phases]

    def _by_phase(self, positions: Positions) -> Iterator[tuple[int, Any, Positions]]:
        if len(self._starts) == 1:
            yield 0, slice(None), positions - self._starts[0]
            return
        phases = self._starts[1:].searchsorted(positions, "right")
        for phase in np.unique(phases).tolist():
            yield phase, phases == phase, positions[phases == phase] - self._starts[phase]

    def route(self, positions: Positions) -> tuple[Positions, Positions]:
        inputs, within = np.empty((2, len(positions)), np.int64)
        for phase, which, own in self._by_phase(positions):
            chosen, before = self._orders[phase].route(own)
            inputs[which] = self._numbers[phase][chosen]
            within[which] = self._given[phase][chosen] + before
        return inputs, within

    def counts(self, totals: Positions) -> Positions:
        counts = np.zeros((self._inputs + 1, len(totals)), np.int64)  # the last row is NO_INPUT's
        for phase, which, own in self._by_phase(totals):
            part = counts[:, which]
            part[self._numbers[phase]] = (
                self._orders[phase].counts(own) + self._given[phase][:, None]
            )
            counts[:, which] = part
        return counts[:-1]


def parse(text: str) -> list[MixPhase]:
    return [as_record(MixPhase, phase) for phase in cast(Any, from_text(text))]


def changed(
    phases: list[MixPhase],
    now: MixPhase,
    names: Sequence[str],
    held: range,
    seed: int,
    *,
    can_drop: bool,
) -> list[MixPhase]:
    """The phases that `held` lies in, and then one with the inputs and weights of `now`.

    `names` are the inputs that the mix had at the end of `phases`.
    """
    counts = Schedule(phases, seed, names).counts(np.array([held.start, held.stop])).tolist()
    given: dict[Name | None, int] = {}
    for name, (first, last) in zip(names, counts, strict=True):
        given[name] = last
        if name not in now.names and first < last and not can_drop:
            raise StateError(
                f"The mix no longer has the input {name!r}, but a stage after it held elements of "
                "that when this state was saved, and has to read them again. Keep it with the "
                "weight 0 for now, and remove it at a later restore."
            )
    ends = [*(phase.start for phase in phases[1:]), held.stop]
    kept = [
        phase._replace(names=tuple(name if name in now.names else None for name in phase.names))
        for phase, end in zip(phases, ends, strict=True)
        if max(phase.start, held.start) < min(end, held.stop)
    ]
    return [*kept, now._replace(start=held.stop, given=tuple(given.get(n, 0) for n in now.names))]
