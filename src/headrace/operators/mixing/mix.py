"""`mix`: several inputs without end, in fixed proportions."""

from __future__ import annotations

import copy
import json
import math
import numbers
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, Self, cast

import numpy as np

from headrace.data.blocks import Block, Failure
from headrace.data.keys import Positions, extend, hash_ints, source_keys
from headrace.graph.access import is_read_by_position
from headrace.graph.context.run import Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.interfaces import Drawing, Mixing, MixInput
from headrace.graph.node import ENDLESS, Node
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.records import States
from headrace.graph.state.rereading import Removed
from headrace.graph.traits import Traits
from headrace.operators.combining import Combination, join_in_order, read_routed
from headrace.operators.mixing.order import LEAST_SHARE
from headrace.operators.mixing.phases import NO_INPUT, MixPhase, Name, Schedule, changed, parse
from headrace.operators.repeating import Repeat
from headrace.support.arguments import type_name, whole_number
from headrace.support.errors import DataError
from headrace.support.tags import IN_MEMORY, NODE, tagged

_ROUTES_AT_ONCE = 1024

_DESCRIPTION = re.compile(r"mix\(seed=(-?\d+), inputs=(\{.*\})\)")
"""What `describe` gives for a named mix."""


@tagged(
    "operators.mixing.Mix",
    f"named names weights seed {NODE} indexed=output.indexed {IN_MEMORY} _parts _schedule",
)
class Mix(Mixing, Drawing, Combination):
    """Inputs are known by their names, which in a list are their numbers."""

    traits = Traits()

    def __init__(self, inputs: Mapping[Any, Node], weights: Any, seed: int, *, named: bool) -> None:
        if named and (odd := [name for name in inputs if not isinstance(name, str)]):
            raise TypeError(f"hr.mix expected text as names, but got {type_name(odd[0])}.")
        by_name = _checked_weights(weights, list(inputs), named)
        self.named = named
        self.names: tuple[Name, ...] = tuple(sorted(inputs))
        self.weights = tuple(by_name[name] for name in self.names)
        self.seed = whole_number(seed, "mix's seed")
        nodes = [inputs[name] for name in self.names]
        super().__init__("mix", [n if n.output.endless else Repeat(n, None) for n in nodes])
        # What later stages draw must not change with the inputs. Their keys keep the draws apart.
        self.output = self.output._replace(random_stages=0, repeats=0)
        self._parts = [_key_part(name) for name in self.names]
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
        return json.dumps(later, separators=(",", ":")) if held.stop else ""

    def draws(self) -> Hashable:
        return "mix", self.seed, len(self.inputs)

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
                return _placeholders(within)
            if not self.inputs[number].length():
                raise self._empty(number)
            return self._keyed(number, self.inputs[number].read(within, each))

        return read_routed(*self._schedule.route(positions), read_input, run)

    def _keyed(self, number: int, blocks: Iterator[Block]) -> Iterator[Block]:
        try:
            for block in blocks:
                yield block.with_keys(extend(block.keys, self._parts[number]))
        finally:
            close_iterator(blocks)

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
        """An input is read only when it is due, after all that came before has been given."""
        streams: dict[int, Iterator[Block]] = {}
        heads: dict[int, Block] = {}
        try:
            while True:
                routes = self._schedule.route(np.arange(done, done + _ROUTES_AT_ONCE))[0].tolist()
                done, start = done + len(routes), 0
                while start < len(routes):
                    if (due := routes[start]) == NO_INPUT:
                        heads[due] = next(_placeholders(np.array([start])))
                    elif due not in heads:
                        if due not in streams:
                            blocks = self.inputs[due].stream(run, sources[due])
                            streams[due] = self._keyed(due, blocks)
                        if (head := next(streams[due], None)) is None:
                            raise self._empty(due)
                        heads[due] = head
                    stop = _first_not_at_hand(routes, start, heads)
                    yield from _dealt(routes[start:stop], heads)
                    start = stop
        finally:
            for stream in streams.values():
                close_iterator(stream)


def _first_not_at_hand(routes: list[int], start: int, heads: dict[int, Block]) -> int:
    left = {number: len(head) for number, head in heads.items()}
    for stop in range(start, len(routes)):
        if not left.get(routes[stop]):
            return stop
        left[routes[stop]] -= 1
    return len(routes)


def _dealt(routes: list[int], heads: dict[int, Block]) -> Iterator[Block]:
    """The next element of `heads[number]` for each number in `routes`."""
    parts = []
    for number in sorted(set(routes)):
        part, rest = heads.pop(number).split(routes.count(number))
        parts.append(part)
        if rest is not None:
            heads[number] = rest
    if len(parts) == 1:
        return iter(parts)
    return join_in_order(parts, np.array(routes).argsort(kind="stable").argsort())


def _placeholders(positions: Positions) -> Iterator[Block]:
    error = Removed("This element is of an input that was removed from the mix.")
    return (Failure(error, key) for key in source_keys(positions)[:, None])


def _key_part(name: Name) -> int:
    if isinstance(name, int):
        return name
    return hash_ints(*name.encode(errors="surrogatepass"))


def _checked_weights(weights: Any, names: list[Name], named: bool) -> dict[Name, float]:
    if weights is None:
        return dict.fromkeys(names, 1.0)
    if isinstance(weights, Mapping):
        if not named or set(weights) != set(names):
            expected = f"weights for {names}" if named else "a list of weights for a list"
            raise ValueError(f"hr.mix expected {expected}, but got them for {list(weights)}.")
        given = [weights[name] for name in names]
    elif isinstance(weights, str) or not hasattr(weights, "__len__"):
        raise TypeError(f"hr.mix expected a list or dict of weights, but got {type_name(weights)}.")
    elif len(given := list(weights)) != len(names):
        raise ValueError(
            f"hr.mix expected a weight for each of {len(names)} inputs, but got {len(given)}."
        )
    for name, weight in zip(names, given, strict=True):
        if not isinstance(weight, numbers.Real):
            raise TypeError(
                f"hr.mix expected a number as the weight of input {name!r}, but got "
                f"{type_name(weight)}."
            )
        if not 0 <= float(weight) < math.inf:
            raise ValueError(
                f"hr.mix expected a finite weight of 0 or more for input {name!r}, but got "
                f"{weight}."
            )
    by_name = dict(zip(names, map(float, given), strict=True))
    total = sum(by_name.values())
    if not total:
        raise ValueError("hr.mix expected a weight above 0 for some input, but all are 0.")
    for name, weight in by_name.items():
        if 0 < weight < LEAST_SHARE * total:
            raise ValueError(
                f"hr.mix expected each weight to be 0 or at least {LEAST_SHARE:g} of their sum, "
                f"but that of input {name!r} is {weight / total:.2g} of it."
            )
    return by_name
