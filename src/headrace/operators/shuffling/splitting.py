"""`split`: disjoint parts that hold the same elements in every epoch."""

import datetime
import hashlib
import itertools
import math
import numbers
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from headrace.data.blocks import Block
from headrace.data.keys import Positions, hash_ints
from headrace.graph.access import IndexedStage
from headrace.graph.context.run import Run
from headrace.graph.interfaces import Drawing
from headrace.graph.node import Node, watch
from headrace.graph.prepass import has_prepass, origins_of, refuse_epoch_dependent
from headrace.graph.traits import Role, Traits
from headrace.operators.checks.same_lengths import SameLengths, SameOrder
from headrace.operators.filtering import Filter, IndexedFilter
from headrace.operators.shuffling.permutation import SPLIT_TAG, Shuffle
from headrace.operators.shuffling.sampling import Sample
from headrace.support import _native
from headrace.support.arguments import stage_name, type_name, whole_number
from headrace.support.errors import DataError, PipelineError
from headrace.support.tags import IN_MEMORY, STAGE, tagged


@tagged("operators.shuffling.Part", f"{STAGE} _fractions _seed _key {IN_MEMORY} _total")
class Part(IndexedStage):
    """The elements between two fractions of a permutation that no epoch changes."""

    traits = Traits(only_chooses=True)

    _total: int | None = None
    """What the counts sum to, if the edges are counts."""

    def __init__(
        self,
        parent: Node,
        edges: tuple[float, float],
        total: int | None,
        seed: int | None,
        order: SameOrder,
    ) -> None:
        """With no `seed`, the elements keep their order."""
        super().__init__("split", parent)
        self._fractions = edges
        self._seed = seed
        self._key = None if seed is None else hash_ints(seed, SPLIT_TAG)
        if total is not None:
            self._total = total
        self.same_lengths = SameLengths(parent, "split")
        watch(self, order)

    def arguments(self) -> dict[str, Any]:
        return {"part": [float(edge) for edge in self._fractions], "seed": self._seed}

    def _bounds(self) -> tuple[int, ...]:
        length = self.parent.length()
        if self._total is None:
            return tuple(length if part == 1 else round(part * length) for part in self._fractions)
        if self._total != length:
            raise ValueError(
                f"split expected counts that sum to the data's length, {length:,}, but they sum "
                f"to {self._total:,}. For shares, write fractions such as [0.8, 0.2]."
            )
        return tuple(map(int, self._fractions))

    def length(self) -> int:
        self.same_lengths.check(self.parent)
        start, stop = self._bounds()
        return stop - start

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        chosen = positions + self._bounds()[0]
        if self._key is not None:
            chosen = _native.permute(chosen, self.parent.length(), self._key)
        return self.parent.read(chosen, run)


def split(
    parent: Node,
    fractions: Sequence[float],
    seed: int,
    key: Callable[[Any], object] | None,
    shuffle: bool,
    allow_overlap: bool,
) -> list[Node]:
    edges, total = _edges(fractions)
    seed = whole_number(seed, "split's seed")
    if key is not None:
        if total is not None or not shuffle:
            raise ValueError(
                "split by key goes by a hash, so it takes neither counts nor shuffle=False. Give "
                "fractions, such as [0.9, 0.1]."
            )
        return _by_key(parent, edges, seed, key)
    _refuse_leaks(parent)
    if not allow_overlap:
        _refuse_overlap(parent)
    parent = _with_fixed_order(parent)
    order = SameOrder(parent, "split")
    parts = [Part(parent, each, total, seed if shuffle else None, order) for each in edges]
    if total is not None and not has_prepass(parent):
        parts[0].length()
    return list(parts)


def _edges(given: Sequence[float]) -> tuple[list[tuple[float, float]], int | None]:
    """Where each part starts and stops, and the sum of the counts if those are given."""
    parts = list(given) if np.ndim(given) == 1 else [math.nan]
    if all(isinstance(part, numbers.Real) and float(part) >= 0 for part in parts):
        if math.isclose(sum(parts), 1, abs_tol=1e-6):
            inner = (min(1.0, edge) for edge in itertools.accumulate(parts[:-1]))
            return list(itertools.pairwise([0.0, *inner, 1.0])), None
        if parts and all(isinstance(part, numbers.Integral) for part in parts):
            edges = [0, *itertools.accumulate(map(int, parts))]
            return list(itertools.pairwise(edges)), edges[-1]
    raise ValueError(
        "split expected fractions of 0 or more that sum to 1, such as [0.9, 0.1], or counts, such "
        f"as [900, 100], but got {given!r:.200}."
    )


def _refuse_leaks(parent: Node) -> None:
    if parent.output.endless:
        raise ValueError("split expected data with an end. Split first, then repeat each part.")
    if not parent.output.indexed:
        raise ValueError(
            f"split by position needs an Indexed, but {parent.name} gives a stream. Split earlier, "
            "or .cache() first, or split by a hash with key=."
        )
    for node in parent.walk() if parent.output.epoch_dependent else ():
        if node.traits.redraws:
            raise PipelineError(
                f"split expected the same elements in each epoch, but {node.name} draws new ones, "
                f"so held-out elements would be trained on. Split before {node.name}."
            )
    for node in _whole(parent):
        if node.traits.role is Role.REPEAT or (isinstance(node, Sample) and node.replace):
            raise PipelineError(
                "split expected each element once, but got data that repeats, so held-out elements "
                f"would be trained on. Split first, then {node.name} each part."
            )


def _refuse_overlap(node: Node) -> None:
    if node.traits.overlaps:
        raise PipelineError(
            f"split expected elements that share no data, but those of {node.name} overlap, so "
            f"held-out rows would be trained on. Split the episodes or rows before {node.name} "
            "(rows with shuffle=False), or keep each group on one side with key=. If the overlap "
            "does no harm, pass allow_overlap=True."
        )
    for each in origins_of(node):
        _refuse_overlap(each)


def _whole(node: Node) -> Iterator[Node]:
    """The stages of which it gives every element, with no new draws."""
    yield node
    passes_all = node.traits.gives_all or node.traits.role in (Role.CONCAT, Role.CACHE)
    if passes_all or (node.traits.one_to_one and not isinstance(node, Drawing)):
        for each in origins_of(node):
            yield from _whole(each)


def _with_fixed_order(node: Node) -> Node:
    """A shuffle upstream would move elements between the parts from one epoch to the next."""
    if not node.output.epoch_dependent:
        return node
    node = node.with_inputs(*map(_with_fixed_order, node.inputs))
    if isinstance(node, Shuffle):
        node._fixed, node.traits = True, node.traits._replace(pinned_epoch=0)
    return node


def _by_key(
    parent: Node, edges: list[tuple[float, float]], seed: int, key: Callable[[Any], object]
) -> list[Node]:
    name, is_indexed = stage_name("split", key), parent.output.indexed and not parent.output.endless
    if is_indexed:
        refuse_epoch_dependent(parent, "split by key")
    kind = _IndexedKeyedPart if is_indexed else _KeyedPart
    parts = [kind(parent, _IsOnSide(key, seed, each), batched=False) for each in edges]
    for part, each in zip(parts, edges, strict=True):
        part.name, part.described = name, {"part": list(map(float, each)), "seed": seed}
    return list(parts)


@tagged("operators.splitting.KeyedPart", f"{STAGE} _fn step described")
class _KeyedPart(Filter):
    described: dict[str, Any]

    def arguments(self) -> dict[str, Any]:
        return self.described


@tagged("operators.splitting.IndexedKeyedPart", f"{STAGE} prepass described")
class _IndexedKeyedPart(IndexedFilter):
    described: dict[str, Any]

    def arguments(self) -> dict[str, Any]:
        return self.described


@tagged("operators.splitting.IsOnSide")
class _IsOnSide:
    def __init__(self, key: Callable[[Any], object], seed: int, edges: tuple[float, float]) -> None:
        self.__name__ = "split"
        self._key, self._salt, self._edges = key, b"%d:" % seed, edges

    def __call__(self, element: Any) -> bool:
        digest = hashlib.blake2b(self._salt + _spelled(self._key(element)), digest_size=6).digest()
        return self._edges[0] <= int.from_bytes(digest) / 2**48 < self._edges[1]


def _spelled(key: Any) -> bytes:
    """Users rely on an element keeping its side, so this never changes.

    Equal values are spelled alike, whichever of Python's, NumPy's or torch's types they have.
    """
    if isinstance(key, datetime.datetime) and key.tzinfo:
        key = key.astimezone(datetime.UTC).replace(tzinfo=None)
    if issubclass(type(key), datetime.date | np.datetime64):
        key = str(np.array(key, "M8[us]"))
    elif hasattr(key, "tolist"):
        key = key.tolist()
    if isinstance(key, os.PathLike | uuid.UUID):
        key = str(key)
    if isinstance(key, str):
        return key.encode(errors="surrogatepass")
    if isinstance(key, bytes):
        return key
    if isinstance(key, int | float) and key == key:
        return b"%d" % key if isinstance(key, int) or key.is_integer() else repr(key).encode()
    if isinstance(key, list | tuple):
        return b"".join(b"%d:%s" % (len(part), part) for part in map(_spelled, key))
    raise DataError(
        "split expected a text, a number, a date or a tuple of those as an element's key, but got "
        f"{'NaN' if isinstance(key, float) else type_name(key)}."
    )
