"""`mix`: several inputs without end, in fixed proportions."""

from __future__ import annotations

import contextlib
import copy
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, cast

import numpy as np

from headrace.data.blocks import Block
from headrace.data.keys import Positions
from headrace.graph.access import is_read_by_position
from headrace.graph.context.run import Run
from headrace.graph.interfaces import Mixing, MixInput
from headrace.graph.node import ENDLESS, Node
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.records import States
from headrace.graph.traits import Traits
from headrace.operators.combining import read_routed
from headrace.operators.mixing.merging import Merging, OpenInputs, placeholders
from headrace.operators.mixing.phases import NO_INPUT, MixPhase, Schedule, changed, parse
from headrace.operators.repeating import Repeat
from headrace.support.errors import DataError
from headrace.support.tags import IN_MEMORY, NODE, tagged

_DESCRIPTION = re.compile(r"mix\(seed=(-?\d+), inputs=(\{.*\})\)")
"""What `describe` gives for a named mix."""


@tagged(
    "operators.mixing.Mix",
    f"named names weights seed {NODE} indexed=output.indexed {IN_MEMORY} _parts _schedule",
)
class Mix(Mixing, Merging):
    traits = Traits()

    def __init__(self, inputs: Mapping[Any, Node], weights: Any, seed: int, *, named: bool) -> None:
        endless = {key: n if n.output.endless else Repeat(n, None) for key, n in inputs.items()}
        super().__init__(endless, weights, seed, named=named)
        self._schedule = Schedule([self._first_phase()], self.seed, self.names)

    def _first_phase(self) -> MixPhase:
        return MixPhase(0, self.names, self.weights, (0,) * len(self.names))

    def inputs_in(self, description: str) -> dict[str, MixInput] | None:
        found = _DESCRIPTION.fullmatch(description)
        if found is None or int(found[1]) != self.seed:
            return None
        return {name: MixInput(*each) for name, each in json.loads(found[2]).items()}

    def in_phases(self, phases: str) -> Self:
        clone = copy.copy(self)
        clone._schedule = Schedule(parse(phases), self.seed, self.names)
        return clone

    def phases_after(
        self, phases: str, before: dict[str, MixInput], held: range, *, can_drop: bool
    ) -> str:
        names, weights = tuple(before), tuple(each.weight for each in before.values())
        earlier = parse(phases) if phases else [MixPhase(0, names, weights, (0,) * len(names))]
        later = changed(earlier, self._first_phase(), names, held, self.seed, can_drop=can_drop)
        gone = [name for name in names if name not in self.names and before[name].weight]
        if gone and (new := [name for name in self.names if name not in names]):
            logging.getLogger("headrace").warning(
                "The saved mix had %s, which this one lacks, and not %s, which will be read from "
                "the start. If an input was only renamed, give it its old name.",
                ", ".join(map(repr, gone)),
                ", ".join(map(repr, new)),
            )
        return json.dumps(later, separators=(",", ":")) if held.stop else ""

    def with_pieces_permuted(self, permute: Callable[[Node], Node]) -> Node:
        return self.with_inputs(*(node.with_pieces_permuted(permute) for node in self.inputs))

    def arguments(self) -> dict[str, Any]:
        if not self.named:
            return {"seed": self.seed, "weights": self.weights}
        # With the number of its stages, a saved state can tell which lines describe an input.
        stages = [sum(1 for _ in node.walk()) for node in self.inputs]
        described = zip(self.names, self.weights, stages, strict=True)
        return {"seed": self.seed, "inputs": {name: rest for name, *rest in described}}

    def length(self) -> int:
        return ENDLESS

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        each = run.wanting(1)

        def read_input(number: int, within: Positions) -> Iterator[Block]:
            if number == NO_INPUT:
                return placeholders(within)
            if not self.inputs[number].length():
                raise self._empty(number)
            return self.keyed(number, self.inputs[number].read(within, each))

        return read_routed(*self._schedule.route(positions), read_input, run)

    def _empty(self, number: int) -> DataError:
        return DataError(
            f"mix expected elements from its input {self.names[number]!r}, but that has none. "
            "Leave it out, or give it the weight 0."
        )

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        """The state is a name and a state for each input. Their counts follow from the mix's."""
        if is_read_by_position(self):
            return super().stream(run, cursor)
        saved = dict(cast(Any, cursor.state or ()))
        given = self._schedule.counts(np.array([cursor.count]))[:, 0].tolist()
        sources = [
            cursor.upstream(count, saved.get(name) if count else None)
            for name, count in zip(self.names, given, strict=True)
        ]

        def states(counts: Positions) -> States:
            if all(source.is_stateless for source in sources):
                return None
            each = zip(self.names, sources, self._schedule.counts(counts), strict=True)
            return tuple(
                [(name, source.as_input(own)["input_state"]) for name, source, own in each]
            )

        cursor.track(states)
        return self._merged(sources, cursor.count, run.wanting(1))

    def _merged(self, sources: list[Cursor], done: int, run: Run) -> Iterator[Block]:
        with contextlib.closing(OpenInputs(self, sources, run)) as inputs:
            _, ended = yield from inputs.merged(self._schedule, done)
        raise self._empty(ended)
