"""`mix`: several inputs without end, in fixed proportions."""

from __future__ import annotations

import copy
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from headrace.data.blocks import Block, Failure
from headrace.data.keys import Positions, extend, hash_ints, source_keys
from headrace.graph.context.run import Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.node import ENDLESS, Node
from headrace.graph.state.columns import States
from headrace.graph.state.cursor import START, Cursor
from headrace.operators.combining import join_in_order, read_routed
from headrace.operators.mixing.order import LEAST_SHARE, Order
from headrace.operators.repeating import Repeat
from headrace.support.arguments import type_name, whole_number
from headrace.support.errors import DataError
from headrace.support.tags import NODE, tagged

Name = str | int

_ROUTES_AT_ONCE = 1024
_NO_INPUT = -1


class MixPhase(NamedTuple):
    """A stretch of a mix with one set of weights. A restore with others begins the next."""

    start: int
    names: tuple[Name | None, ...]
    """None for an input that has been removed since."""

    weights: tuple[float, ...]
    given: tuple[int, ...]
    """By each input before `start`."""


class Removed(DataError):
    """Holds the place of a removed input's element, for a stage that is re-reading what it held."""


@tagged(
    "operators.mixing.Mix", f"named names weights seed {NODE} indexed in_memory _parts _schedule"
)
class Mix(Node):
    """Inputs are known by their names, which in a list are their numbers."""

    endless = True

    def __init__(self, inputs: Mapping[Any, Node], weights: Any, seed: int, *, named: bool) -> None:
        if named and (odd := [name for name in inputs if not isinstance(name, str)]):
            raise TypeError(f"hr.mix expected text as names, but got {type_name(odd[0])}.")
        by_name = _checked_weights(weights, list(inputs), named)
        self.named = named
        self.names: tuple[Name, ...] = tuple(sorted(inputs))
        self.weights = tuple(by_name[name] for name in self.names)
        self.seed = whole_number(seed, "mix's seed")
        nodes = [inputs[name] for name in self.names]
        super().__init__("mix", *(node if node.endless else Repeat(node, None) for node in nodes))
        self.indexed = all(node.indexed for node in nodes)
        self.in_memory = all(node.in_memory for node in nodes)
        # What later stages draw must not change with the inputs. Their keys keep the draws apart.
        self.random_stages = self.repeats = 0
        self._parts = [_key_part(name) for name in self.names]
        self._set_phases([MixPhase(0, self.names, self.weights, (0,) * len(nodes))])

    def _set_phases(self, phases: Sequence[MixPhase]) -> None:
        self._schedule = Schedule(phases, self.seed, self.names)

    def in_phases(self, phases: Sequence[MixPhase]) -> Self:
        clone = copy.copy(self)
        clone._set_phases(phases)
        return clone

    @property
    def sequential(self) -> bool:
        return any(node.sequential for node in self.inputs)

    def with_pieces_permuted(self, permute: Callable[[Node], Node]) -> Node:
        return self.with_inputs(*(node.with_pieces_permuted(permute) for node in self.inputs))

    def demand(self, count: int) -> int:
        return count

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
            if number == _NO_INPUT:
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
        if self.indexed and not self.sequential:
            return super().stream(run, cursor)
        saved = dict(cursor.state or ())
        given = self._schedule.counts(np.array([cursor.count]))[:, 0].tolist()
        sources = [
            cursor.upstream(count, saved.get(name) if count else None)
            for name, count in zip(self.names, given, strict=True)
        ]

        def states(counts: Positions) -> States:
            if all(source.trail is None and source.state is None for source in sources):
                return None
            each = zip(self.names, sources, self._schedule.counts(counts), strict=True)
            return tuple([(name, source.places(own)[1]) for name, source, own in each])

        cursor.follow(states)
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
                    if (due := routes[start]) == _NO_INPUT:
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


def is_placeholder(failure: Failure) -> bool:
    return failure.kind is Removed


@tagged("operators.mixing.Schedule")
class Schedule:
    """The orders of some phases end to end, with inputs numbered as in `names`."""

    def __init__(self, phases: Sequence[MixPhase], seed: int, names: Sequence[Name]) -> None:
        numbers: dict[Name | None, int] = {name: number for number, name in enumerate(names)}
        self._inputs = len(names)
        self._starts = np.array([phase.start for phase in phases])
        self._orders = [Order(phase.weights, seed) for phase in phases]
        self._numbers = [
            np.array([numbers.get(n, _NO_INPUT) for n in phase.names]) for phase in phases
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
        counts = np.zeros((self._inputs + 1, len(totals)), np.int64)  # the last row is _NO_INPUT's
        for phase, which, own in self._by_phase(totals):
            part = counts[:, which]
            part[self._numbers[phase]] = (
                self._orders[phase].counts(own) + self._given[phase][:, None]
            )
            counts[:, which] = part
        return counts[:-1]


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
