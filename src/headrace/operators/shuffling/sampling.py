"""`sample`: draws by weight or by class, new in each epoch.

Draw `i` is worked out from a hash of `i`, so any worker can make any of them, and a resume or a
shard costs nothing. Only weighted draws without replacement need a sort in each epoch.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from headrace.data.blocks import Block, raising
from headrace.data.keys import Array, Positions, extend, hash_ints, source_keys
from headrace.graph.access import IndexedStage
from headrace.graph.context.run import Run
from headrace.graph.interfaces import Drawing
from headrace.graph.node import Node, draw_random_numbers, watch
from headrace.graph.prepass import NeedsPrePass, PrePass, has_prepass, refuse_epoch_dependent
from headrace.graph.traits import Role, Traits
from headrace.operators.checks.recounting import Recount
from headrace.operators.mapping import Map
from headrace.operators.selecting import with_positions
from headrace.support import _native
from headrace.support.arguments import stage_name, type_name, whole_number
from headrace.support.errors import DataError, PipelineError
from headrace.support.tags import STAGE, tagged

_SAMPLE = 5  # It keeps these draws apart from those of a shuffle with the same seed.


def _uniform(key: int, positions: Positions) -> Array:
    """Above 0 and below 1. It takes the low bits, as the highest of a key is always set."""
    return ((extend(key, source_keys(positions)) & np.uint64(2**52 - 1)) + 0.5) / 2**52


class _Evenly:
    def __init__(self, length: int) -> None:
        self.length = self.most_distinct = length

    def draw(self, positions: Positions, count: int, key: int, *, replace: bool) -> Positions:
        if replace:
            return (_uniform(key, positions) * self.length).astype(np.int64)
        return _native.permute(positions, self.length, key)


@tagged("operators.sampling.ByWeight", "_weights length")
class _ByWeight:
    def __init__(self, given: Any) -> None:
        try:
            weights = np.array(given, np.float64)
        except (TypeError, ValueError):
            raise DataError("sample expected a number as each element's weight.") from None
        weights = weights[:, 0] if weights.shape[1:] == (1,) else weights
        if weights.ndim != 1:
            raise DataError(
                f"sample expected a weight for each element, but got the shape {weights.shape}."
            )
        for bad in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1]:
            raise DataError(
                f"sample expected finite weights of 0 or more, but element {bad} has "
                f"{weights[bad]}."
            )
        if not weights.any():
            raise DataError("sample expected a weight above 0, but there is none to draw by.")
        self.length, self.most_distinct = len(weights), int(np.count_nonzero(weights))
        self._weights = weights / weights.max()  # so that their sum is finite
        self._edges = self._weights.cumsum()

    def draw(self, positions: Positions, count: int, key: int, *, replace: bool) -> Positions:
        if replace:
            return np.asarray(self._edges.searchsorted(_uniform(key, positions) * self._edges[-1]))
        return _race(self, count, key)[positions]


@functools.lru_cache(8)
def _race(by_weight: _ByWeight, count: int, key: int) -> Positions:
    """Each element waits for an exponential time at its weight's rate, and the first are drawn."""
    weights = by_weight._weights
    with np.errstate(divide="ignore"):
        waits = np.log(-np.log(_uniform(key, np.arange(len(weights))))) - np.log(weights)
    first = waits.argpartition(count - 1)[:count]
    return np.asarray(first[np.lexsort([first, waits[first]])])


@tagged("operators.sampling.ByClass", "_members _starts")
class _ByClass:
    """The classes take turns, and each goes through its members before any comes again."""

    def __init__(self, labels: Any) -> None:
        numbers: dict[Hashable, int] = {}
        classes = np.array([numbers.setdefault(_label(each), len(numbers)) for each in labels], int)
        if not numbers:
            raise DataError("sample expected elements to draw from, but there are none.")
        sizes = np.bincount(classes)
        self.length, self.most_distinct = len(classes), len(sizes) * int(sizes.min())
        self._members, self._starts = classes.argsort(kind="stable"), np.cumsum([0, *sizes])

    def draw(self, positions: Positions, count: int, key: int, *, replace: bool) -> Positions:
        class_count = len(self._starts) - 1
        turns, places = np.divmod(_native.permute(positions, count, key), class_count)
        classes = _native.permute(places, class_count, hash_ints(key))  # for a last, short round
        chosen, order = np.empty_like(positions), classes.argsort()
        for some in np.split(order, np.flatnonzero(np.diff(classes[order])) + 1):
            number = classes.item(some[0])
            start, stop = self._starts[number : number + 2].tolist()
            own = _native.permute(
                turns[some] % (stop - start), stop - start, hash_ints(key, number)
            )
            chosen[some] = self._members[start + own]
        return chosen


def _label(value: Any) -> Hashable:
    """A tensor's own hash is that of its address."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(_label, value))
    if value != value or not isinstance(value, Hashable):
        raise DataError(
            "sample expected a class such as a number or a text to balance by, but got "
            f"{'NaN' if value != value else type_name(value)}."
        )
    return value


_Population = _Evenly | _ByWeight | _ByClass


@tagged("operators.sampling.Sample", f"{STAGE} seed _count replace _population _described")
class Sample(Drawing, IndexedStage):
    traits = Traits(only_chooses=True, redraws=True)

    def __init__(self, parent: Node, count: int | None, replace: bool, seed: int) -> None:
        super().__init__("sample", parent)
        if not parent.output.indexed or parent.output.endless:
            raise ValueError(
                f"sample expected an Indexed with an end, but {parent.name} gives "
                f"{'endless data' if parent.output.endless else 'a stream'}. Sample before that, "
                "or .cache() a stream first."
            )
        self._count = None if count is None else whole_number(count, "sample's n", 0)
        self.replace, self.seed = bool(replace), whole_number(seed, "sample's seed")
        self._population: _Population | None = None
        self._described: dict[str, Any] = {}
        draw_random_numbers(self)

    def arguments(self) -> dict[str, Any]:
        return {"n": self._count, "replace": self.replace, "seed": self.seed, **self._described}

    def draws(self) -> Hashable:
        return "sample", self.seed, self.output.random_stages

    def population(self) -> _Population:
        return self._population or _Evenly(self.parent.length())

    def length(self) -> int:
        population, length = self.population(), self.parent.length()
        if population.length != length:
            raise ValueError(
                f"sample expected a value for each of the {length:,} elements, but got "
                f"{population.length:,}. For a weight by class, write weights[labels]."
            )
        most = population.most_distinct
        count = (length if self.replace else most) if self._count is None else self._count
        if count > most and not (self.replace and most):
            raise ValueError(
                f"sample cannot draw {count:,} elements, as at most {most:,} can be drawn"
                + (" without replacement. Choose a smaller n, or replace=True." if most else ".")
            )
        return count

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        """Each draw has a key of its own, so that later stages treat two copies differently."""
        if not len(positions):
            return
        key = hash_ints(
            self.seed, run.epoch, self.output.random_stages + self.output.rank_salt, _SAMPLE
        )
        chosen = self.population().draw(positions, self.length(), key, replace=self.replace)
        for block, part in with_positions(self.parent.read(chosen, run), positions):
            yield block.with_keys(extend(block.keys, source_keys(part)))


@tagged(
    "operators.sampling.SampleByFunction",
    f"{STAGE} seed _count replace _described prepass _population",
)
class _SampleByFunction(NeedsPrePass, Sample):
    def population(self) -> _Population:
        found: _Population = self.prepass.result()
        return found


def sample(
    parent: Node, count: int | None, weights: Any, balance: Any, replace: bool, seed: int
) -> Sample:
    if weights is not None and balance is not None:
        raise TypeError("sample expected weights or balance, but got both.")
    name, given, kind = (
        ("weights", weights, _ByWeight) if balance is None else ("balance", balance, _ByClass)
    )
    node = (_SampleByFunction if callable(given) else Sample)(parent, count, replace, seed)
    if isinstance(node, _SampleByFunction):
        refuse_epoch_dependent(parent, f"sample's {name}")
        values = Map(parent, given)
        values.rename(stage_name("sample", given))
        node.prepass = PrePass(
            f"Evaluating {values.name}", values, functools.partial(_of_blocks, kind)
        )
        node._described = {name: "function"}
        watch(node, Recount(values.name, parent, [node.prepass.forget]))
    elif given is not None:
        node._population = population = kind(_values_in_order(parent, name, given))
        digest = population._weights if isinstance(population, _ByWeight) else population._members
        node._described = {name: zlib.crc32(np.ascontiguousarray(digest, "<f8").data)}
    if not has_prepass(node):
        node.length()
    return node


def _of_blocks(kind: Any, blocks: Iterator[Block]) -> Any:
    return kind([value for block in raising(blocks) for value in block.rows()])


def _values_in_order(parent: Node, name: str, given: Any) -> Any:
    if isinstance(given, str | bytes | dict) or not hasattr(given, "__len__"):
        raise TypeError(
            f"sample expected a function of an element, or a value for each element, as {name}, "
            f"but got {type_name(given)}. For a column, write lambda row: row[name]."
        )
    moves = (each.traits.role is Role.SHUFFLE or each.traits.redraws for each in parent.walk())
    if parent.output.epoch_dependent and any(moves):
        raise PipelineError(
            f"The values in sample's {name} go by position, but a stage before it gives another "
            "order in each epoch. Leave that out: the draws are in a random order anyway."
        )
    return given
