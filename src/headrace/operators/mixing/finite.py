"""`mix(stop=...)`: a mix that reads one epoch of its inputs.

It has the order of the endless mix, until an input is due that has no element left. With "first"
that is the end. With "all" a new phase begins there, in which that input has the weight 0. A stream
finds those places as it comes to them, and random access works the same ones out from the lengths.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from headrace.data.blocks import Block
from headrace.data.keys import Positions
from headrace.graph.access import is_read_by_position
from headrace.graph.context.run import Run
from headrace.graph.node import ENDLESS, Node
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.logs import Marks
from headrace.graph.state.records import State, States, as_record, by_column
from headrace.graph.traits import Traits
from headrace.operators.combining import has_lost_its_place, read_routed, replayed
from headrace.operators.mixing.merging import Merging, OpenInputs
from headrace.operators.mixing.phases import MixPhase, Schedule
from headrace.support.tags import IN_MEMORY, STAGE, tagged

_MOST_OFF_ITS_SHARE = 4
_PROBES = 256


class FiniteMixState(NamedTuple):
    start: int = 0
    """The count at which the present phase began."""

    given: tuple[int, ...] = ()
    """By each input before that."""

    going: tuple[int, ...] = ()
    """For each input, 1 if that phase reads it."""

    input_states: tuple[State, ...] = ()


@tagged("operators.mixing.FiniteMix", f"{STAGE} {IN_MEMORY} named names weights seed _parts _stop")
class FiniteMix(Merging):
    traits = Traits(keeps_length=True)

    def __init__(
        self, inputs: Mapping[Any, Node], weights: Any, seed: int, stop: str, *, named: bool
    ) -> None:
        if stop not in ("first", "all"):
            raise ValueError(f'Expected None, "first" or "all" as mix\'s stop, but got {stop!r}.')
        super().__init__(inputs, weights, seed, named=named)
        self._stop = stop
        read = [name for name, weight in zip(self.names, self.weights, strict=True) if weight]
        endless = [name for name in read if inputs[name].output.endless]
        if endless and stop == "all":
            raise ValueError(
                f'hr.mix(stop="all") expected inputs with an end, but {endless[0]!r} is endless. '
                'End it with take, or pass stop="first".'
            )
        self.output = self.output._replace(endless=endless == read)

    def arguments(self) -> dict[str, Any]:
        names = self.names if self.named else None
        return {"seed": self.seed, "weights": self.weights, "names": names, "stop": self._stop}

    def with_pieces_permuted(self, permute: Callable[[Node], Node]) -> Node:
        """With "first", inputs in another order would give other elements."""
        return self.with_inputs_permuted(permute) if self._stop == "all" else self

    def length(self) -> int:
        return sum(self._lengths()) if self._stop == "all" else self._plan().length

    def _lengths(self) -> tuple[int, ...]:
        each = zip(self.inputs, self.weights, strict=True)
        return tuple(node.length() if weight else 0 for node, weight in each)

    def _plan(self) -> _Plan:
        return _planned(self.weights, self.seed, self._lengths(), self._stop)

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        def read_input(number: int, within: Positions) -> Iterator[Block]:
            return self.keyed(number, self.inputs[number].read(within, run.wanting(1)))

        return read_routed(*self._plan().schedule.route(positions), read_input, run)

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        if is_read_by_position(self):
            return super().stream(run, cursor)
        if has_lost_its_place(self, cursor):
            return replayed(self, run, cursor)
        return self._merged(run.wanting(1), cursor)

    def _merged(self, run: Run, cursor: Cursor) -> Iterator[Block]:
        phase: _Phase | None = self._phase_at(cursor)
        assert phase is not None
        saved = as_record(FiniteMixState, cursor.state).input_states or [None] * len(self.inputs)
        sources = [
            cursor.upstream(count, state if count else None)
            for count, state in zip(phase.given_at(cursor.count), saved, strict=True)
        ]
        done, marks = cursor.count, Marks(cursor.count, phase)
        cursor.track(lambda counts: marks.states(counts, functools.partial(_states, sources)))
        with contextlib.closing(OpenInputs(self, sources, run)) as inputs:
            while phase is not None:
                marks.note(done + 1, phase)
                done, ended = yield from inputs.merged(phase.schedule, done)
                phase = phase.without(ended, done) if self._stop == "all" else None

    def _phase_at(self, cursor: Cursor) -> _Phase:
        if cursor.state is not None:
            start, given, going, _ = as_record(FiniteMixState, cursor.state)
            weights = tuple(weight * on for weight, on in zip(self.weights, going, strict=True))
            return _Phase(weights, self.seed, start, given)
        if cursor.count:  # It was read by position when the state was saved.
            return [phase for phase in self._plan().phases if phase.start < cursor.count][-1]
        return _Phase(self.weights, self.seed)


class _Phase:
    """A stretch in which no input ends. Inputs go by their numbers."""

    def __init__(
        self, weights: tuple[float, ...], seed: int, start: int = 0, given: tuple[int, ...] = ()
    ) -> None:
        self.start, self._seed = start, seed
        numbers = tuple(range(len(weights)))
        self.record = MixPhase(start, numbers, weights, given or (0,) * len(weights))
        self.schedule = Schedule([self.record], seed, numbers)

    def given_at(self, count: int) -> tuple[int, ...]:
        return tuple(self.schedule.counts(np.array([count]))[:, 0].tolist())

    def without(self, ended: int, start: int) -> _Phase | None:
        """The next phase, if any input is left."""
        weights = tuple(0.0 if i == ended else each for i, each in enumerate(self.record.weights))
        return _Phase(weights, self._seed, start, self.given_at(start)) if any(weights) else None

    def end(self, lengths: tuple[int, ...]) -> int:
        """The first position whose input has no element left for it."""
        _, _, weights, given = self.record
        beyond = (
            (length - before + _MOST_OFF_ITS_SHARE + 1) * (sum(weights) / weight)
            for length, before, weight in zip(lengths, given, weights, strict=True)
            if weight and length < ENDLESS
        )
        # Twice the estimate allows for shares that were rounded.
        low, high = self.start, int(min(ENDLESS, self.start + 2 * min(beyond, default=ENDLESS)))
        while high > low:
            totals = np.append(np.arange(low + 1, high, 1 + (high - low) // _PROBES), high)
            fitting = int((lengths >= self.schedule.counts(totals).T).all(axis=1).sum())
            low = totals.item(fitting - 1) if fitting else low
            high = totals.item(fitting) - 1 if fitting < len(totals) else high
        return low


class _Plan(NamedTuple):
    phases: list[_Phase]
    schedule: Schedule
    length: int


@functools.lru_cache(maxsize=32)
def _planned(weights: tuple[float, ...], seed: int, lengths: tuple[int, ...], stop: str) -> _Plan:
    """It goes by the lengths, since a source may grow between epochs."""
    phases: list[_Phase] = []
    phase: _Phase | None = _Phase(weights, seed)
    while phase is not None:
        phases.append(phase)
        end = phase.end(lengths)
        [ended], _ = phase.schedule.route(np.array([end]))
        phase = phase.without(int(ended), end) if stop == "all" else None
    schedule = Schedule([phase.record for phase in phases], seed, range(len(weights)))
    return _Plan(phases, schedule, end)


def _states(sources: list[Cursor], phase: _Phase, counts: Positions) -> States:
    start, _, weights, given = phase.record
    each = zip(sources, phase.schedule.counts(counts), strict=True)
    return by_column(
        FiniteMixState,
        start=start,
        given=given,
        going=tuple([int(weight > 0) for weight in weights]),
        input_states=tuple([source.as_input(own)["input_state"] for source, own in each]),
    )
