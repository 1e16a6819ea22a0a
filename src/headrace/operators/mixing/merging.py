"""What every mix does: it checks its weights, and takes from its inputs as a schedule says."""

from __future__ import annotations

import math
import numbers
from collections.abc import Generator, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from headrace.data.blocks import Block, Failure
from headrace.data.keys import Positions, extend, hash_ints, source_keys
from headrace.graph.context.run import Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.interfaces import Drawing
from headrace.graph.node import Node
from headrace.graph.state.cursor import Cursor
from headrace.graph.state.rereading import Removed
from headrace.operators.adjacency import unknown_neighbours
from headrace.operators.combining import Combination, join_in_order
from headrace.operators.mixing.labelling import made_alike
from headrace.operators.mixing.order import LEAST_SHARE
from headrace.operators.mixing.phases import NO_INPUT, Name, Schedule
from headrace.support.arguments import type_name, whole_number

_ROUTES_AT_ONCE = 1024


class Merging(Drawing, Combination):
    """Inputs are known by their names, which in a list are their numbers."""

    def __init__(self, inputs: Mapping[Any, Node], weights: Any, seed: int, *, named: bool) -> None:
        if named and (odd := [name for name in inputs if not isinstance(name, str)]):
            raise TypeError(f"hr.mix expected text as names, but got {type_name(odd[0])}.")
        by_name = _checked_weights(weights, list(inputs), named)
        self.named = named
        self.names: tuple[Name, ...] = tuple(sorted(inputs))
        self.weights = tuple(by_name[name] for name in self.names)
        self.seed = whole_number(seed, "mix's seed")
        super().__init__("mix", made_alike([inputs[name] for name in self.names]))
        # What later stages draw must not change with the inputs. Their keys keep the draws apart.
        self.output = self.output._replace(random_stages=0, repeats=0)
        self._parts = [_key_part(name) for name in self.names]

    def draws(self) -> Hashable:
        return "mix", self.seed, len(self.inputs)

    def with_keys_in_runs(self) -> Node:
        raise unknown_neighbours(self, "takes from its inputs in turn", "Put window in each input.")

    def keyed(self, number: int, blocks: Iterator[Block]) -> Iterator[Block]:
        try:
            for block in blocks:
                yield block.with_keys(extend(block.keys, self._parts[number]))
        finally:
            close_iterator(blocks)


class OpenInputs:
    """An input is read only when it is due, after all that came before has been given."""

    def __init__(self, mix: Merging, sources: list[Cursor], run: Run) -> None:
        self._mix, self._sources, self._run = mix, sources, run
        self._streams: dict[int, Iterator[Block]] = {}
        self._heads: dict[int, Block] = {}

    def merged(self, schedule: Schedule, done: int) -> Generator[Block, None, tuple[int, int]]:
        """From position `done` until an input has no element for its turn. It returns that
        position, and the input's number."""
        heads = self._heads
        while True:
            routes = schedule.route(np.arange(done, done + _ROUTES_AT_ONCE))[0].tolist()
            start = 0
            while start < len(routes):
                if (due := routes[start]) == NO_INPUT:
                    heads[due] = next(placeholders(np.array([start])))
                elif due not in heads:
                    if (head := next(self._stream(due), None)) is None:
                        return done + start, due
                    heads[due] = head
                stop = _first_not_at_hand(routes, start, heads)
                yield from _dealt(routes[start:stop], heads)
                start = stop
            done += len(routes)

    def _stream(self, number: int) -> Iterator[Block]:
        if number not in self._streams:
            blocks = self._mix.inputs[number].stream(self._run, self._sources[number])
            self._streams[number] = self._mix.keyed(number, blocks)
        return self._streams[number]

    def close(self) -> None:
        for stream in self._streams.values():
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


def placeholders(positions: Positions) -> Iterator[Block]:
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
