"""`map` and `random_map`."""

import copy
import functools
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType
from typing import Any

import numpy as np

from headrace.data import trees
from headrace.data.blocks import Block, Column, Columns, Failure
from headrace.data.keys import hash_ints
from headrace.data.results import detach
from headrace.graph.access import ElementWise
from headrace.graph.context.event_loop import EventLoop
from headrace.graph.context.pacing import Paced
from headrace.graph.context.run import Run
from headrace.graph.interfaces import Drawing
from headrace.graph.node import Node, draw_random_numbers
from headrace.graph.traits import Role
from headrace.operators.calls import concurrent
from headrace.operators.calls.calling import (
    RowWise,
    Step,
    call_rows,
    call_stacked,
    one_by_one,
    with_seeds,
)
from headrace.operators.calls.policy import CallPolicy, RetryOn
from headrace.support.arguments import is_async, seconds, stage_name, type_name, whole_number
from headrace.support.errors import PipelineError
from headrace.support.tags import STAGE, tagged


@tagged("operators.mapping.Map", f"{STAGE} _batched _is_async _fn step")
class Map(Paced, RowWise):
    traits = RowWise.traits._replace(role=Role.MAP, calls_by_row=True)

    def __init__(
        self,
        parent: Node,
        fn: Callable[[Any], Any],
        *,
        batched: bool = False,
        concurrency: int = 1,
        retries: int = 0,
        timeout: float | None = None,
        rate: float | None = None,
        retry_on: RetryOn | None = None,
    ) -> None:
        super().__init__(stage_name("map", fn, allow_async=True), parent)
        if type(fn) is FunctionType and fn.__code__.co_argcount == 2 and not fn.__defaults__:
            raise TypeError(
                f"{self.name} expected a function of one element, but got one of two arguments. "
                "For a random generator as the second, use random_map. A tuple comes as one "
                "argument, so unpack it inside."
            )
        concurrency = whole_number(concurrency, "map's concurrency", 1)
        policy = CallPolicy.checked(self.name, fn, retries, rate, retry_on)
        self._batched = batched
        self._is_async = is_async(fn)
        if timeout is not None:
            if not self._is_async:
                raise ValueError(
                    f"{self.name} has a timeout, but only an async function can be interrupted. "
                    "Make it async, or give the timeout to the blocking call inside it."
                )
            fn = concurrent.TimeLimited(fn, seconds(timeout, "map's timeout"))
        self._plain_fn = fn
        self._has_retries = bool(policy and policy.retries)
        if policy is not None:
            self.pace = policy.pace
            fn = (concurrent.AsyncRetrying if self._is_async else concurrent.Retrying)(fn, policy)
        self._fn = fn
        if batched or self._is_async or concurrency > 1:
            self.traits = self.traits._replace(calls_by_row=False, concurrency=concurrency)
        elif rate is None:
            self.step = Step(self.name, fn)

    def made_from(self) -> object:
        """A rate changes no element, so adding one keeps a cache."""
        if self.pace is None or self.pace.rate is None:
            return super().made_from()
        plain = copy.copy(self)
        plain._fn, plain.pace = self._fn if self._has_retries else self._plain_fn, None
        if self.traits.calls_by_row:
            plain.step = Step(self.name, plain._fn)
        return plain.made_from()

    def apply(self, blocks: Iterator[Block], run: Run) -> Iterator[Block]:
        if self.traits.concurrency == 1 and (self._batched or not self._is_async):
            return super().apply(blocks, run)
        if self._batched:
            return concurrent.map_blocks(
                self, lambda b: list(self.apply_block(b, run)), blocks, run
            )
        detaching = _async_detaching if self._is_async else _detaching
        fn = functools.partial(detaching, self._fn)
        return concurrent.map_rows(self, fn, self._is_async, blocks, run)

    def apply_block(self, block: Block, run: Run) -> Iterator[Block]:
        if self.step:
            return self.apply_steps(block, run)
        if not self._batched:
            rows = one_by_one(block)
            return (made for row in rows for made in call_rows(self.name, self._fn, row, run))
        if not self._is_async:
            return self._map_stacked(self._fn, block)
        loop = EventLoop.of(run.scope)
        return self._map_stacked(lambda rows: loop.submit(self._fn(rows)).result(), block)

    def _map_stacked(self, fn: Callable[[Any], Any], block: Block) -> Iterator[Block]:
        for part, result in call_stacked(self.name, fn, block):
            if isinstance(part, Failure):
                yield part
                continue
            leaves, structure = trees.flatten(result)
            for i, leaf in enumerate(leaves):
                if not has_rows(leaf) or len(leaf) != len(part):
                    got = f"{len(leaf)}" if has_rows(leaf) else type_name(leaf)
                    raise PipelineError(
                        f"{self.name} is batched and got {len(part)} rows, so it should return as "
                        f"many in {trees.describe_path(list(trees.paths(structure))[i])}, but it "
                        f"returned {got}. Keep the first axis, or drop batched=True."
                    )
            yield Columns(structure, list(map(as_column, leaves)), part.keys)


def _detaching(fn: Callable[[Any], Any], element: Any) -> Any:
    return detach([fn(element)])[0]


async def _async_detaching(fn: Callable[[Any], Any], element: Any) -> Any:
    return detach([await fn(element)])[0]


def has_rows(leaf: Any) -> bool:
    return isinstance(leaf, list) or getattr(leaf, "ndim", 0) > 0


def as_column(leaf: Any) -> Column:
    return leaf if type(leaf) is np.ndarray else list(leaf)


@tagged("operators.mapping.RandomMap", f"{STAGE} _fn _seed _upstream_stages")
class RandomMap(Drawing, ElementWise):
    def __init__(self, parent: Node, fn: Callable[[Any, Any], Any], seed: int) -> None:
        super().__init__(stage_name("random_map", fn), parent)
        self._fn = fn
        self._seed = whole_number(seed, "random_map's seed")
        self._upstream_stages = self.output.random_stages
        draw_random_numbers(self)

    def arguments(self) -> dict[str, Any]:
        return {"seed": self._seed}

    def draws(self) -> Hashable:
        return "random_map", self._seed, self.output.random_stages

    def apply_block(self, block: Block, run: Run) -> Iterator[Block]:
        from headrace.data.keyed_generator import KeyedGenerator  # numpy.random is slow to import.

        salt = hash_ints(self._seed, run.epoch, self._upstream_stages)
        fn, generator = self._fn, KeyedGenerator()
        pairs = with_seeds(block, salt)
        return call_rows(self.name, lambda pair: fn(pair[0], generator.at(pair[1])), pairs, run)
