"""`seed=` on `source` and `map`, for code that draws from the global generators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from headrace.core import _native, global_generators
from headrace.core.arguments import is_async, stage_name, whole_number
from headrace.core.blocks import Block, Rows
from headrace.core.cursor import Cursor
from headrace.core.global_generators import Seeder, no_threads
from headrace.core.keys import Positions, hash_ints, source_keys
from headrace.core.live import Live
from headrace.core.node import ElementWise, Node
from headrace.core.own_state import has_own_state
from headrace.core.run import Run
from headrace.core.scope import IDLE, close_iterator
from headrace.core.tags import STAGE, tagged
from headrace.operators import concurrent
from headrace.operators.calling import call_rows, with_seeds
from headrace.operators.sources import Generate, Items, generated, iterator_of


class Seeded(Node):
    def _take_seed(self, seed: int, what: str) -> None:
        self._seed = whole_number(seed, what)
        self._upstream_stages = self.random_stages
        self.draws_random_numbers()

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "seed": self._seed}

    def _salt(self, run: Run) -> int:
        return hash_ints(self._seed, run.epoch, self._upstream_stages)

    def _seeder(self) -> Seeder:
        return Seeder(self.name, nested=self.number == IDLE)

    def _call_seeded(
        self, fn: Callable[[Any], Any], block: Block, run: Run, retries: int = 0
    ) -> Iterator[Block]:
        seeder = self._seeder()

        def call(pair: tuple[Any, int]) -> Any:
            seeder.seed(pair[1])
            return fn(pair[0])

        # Each try is seeded anew, so a result does not depend on which try it came from.
        tried = concurrent.Retrying(call, retries) if retries else call
        blocks = call_rows(self.name, tried, with_seeds(block, self._salt(run)), run)
        made = 0
        while made < len(block):
            with seeder:
                ready = [next(blocks)]
            made += len(ready[0])
            if made == len(block):
                close_iterator(blocks)  # an array with no other owner is sent without a copy
            yield ready.pop()


def prepare_for_threads(pipeline: Node) -> None:
    for node in pipeline.walk():
        if isinstance(node, Seeded):
            raise ValueError(no_threads(node.name, 'prefetch has mode="thread"'))
    global_generators.thread_mode_is_used = True


@tagged("operators.seeding.SeededMap", f"{STAGE} _fn _retries _seed _upstream_stages")
class SeededMap(Seeded, ElementWise):
    def __init__(
        self,
        parent: Node,
        fn: Callable[[Any], Any],
        seed: int,
        *,
        batched: bool,
        concurrency: int,
        retries: int,
        timeout: float | None,
    ) -> None:
        ElementWise.__init__(self, stage_name("map", fn, allow_async=True), parent)
        if is_async(fn) or timeout is not None:
            raise ValueError(no_threads(self.name, "async functions and timeouts need a thread"))
        if whole_number(concurrency, "map's concurrency", 1) > 1:
            raise ValueError(no_threads(self.name, f"it has concurrency={concurrency}"))
        if batched:
            raise ValueError(
                f"{self.name} has a seed, which is set for each element, but batched=True gives it "
                "any number at once. Put it after batch, without batched=True."
            )
        self._fn = fn
        self._retries = whole_number(retries, "map's retries", 0)
        self._take_seed(seed, "map's seed")

    def apply_block(self, block: Block, run: Run) -> Iterator[Block]:
        return self._call_seeded(self._fn, block, run, self._retries)


@tagged("operators.seeding.SeededItems")
class SeededItems(Seeded, Items):
    def __init__(self, name: str, items: Any, seed: int) -> None:
        Items.__init__(self, name, items)
        self.in_memory = False
        self._take_seed(seed, "hr.source's seed")

    def made_from(self) -> object:
        return super().made_from(), self._seed

    def read(self, positions: Positions, run: Run) -> Iterator[Block]:
        indices = Rows(positions.tolist(), source_keys(positions))
        many = getattr(type(self._items), "__getitems__", None) is not None
        return self._call_seeded(
            self._one_of_many if many else self._items.__getitem__, indices, run
        )

    def _one_of_many(self, index: int) -> Any:
        [row] = self._items.__getitems__([index])
        return row


@tagged(
    "operators.seeding.SeededStream",
    "name inputs _make _seed _upstream_stages random_stages unpinned",
)
class SeededStream(Seeded, Generate):
    def __init__(self, name: str, iterable: Any, seed: int) -> None:
        make = tagged("SeededStream.__init__.<locals>.<lambda>")(lambda: iterable)
        Generate.__init__(self, name, make)
        if hasattr(iterable, "__aiter__"):
            raise ValueError(no_threads(name, "an async iterable needs a thread"))
        self._take_seed(seed, "hr.source's seed")

    def task(self, unit: None, run: Run, cursor: Cursor) -> Iterator[Live]:
        def start() -> Iterator[Any]:
            seeder, salt = self._seeder(), self._salt(run)
            with seeder:
                seeder.seed(hash_ints(salt, -1))
                iterator = iterator_of(self._make(), run, self.name)
            return (_Resumable if has_own_state(iterator) else _Steps)(iterator, seeder, salt)

        return generated(
            self.name, start, run, lambda live: live.resume(cursor, self.name, run.scope)
        )


class _Steps:
    def __init__(self, iterator: Any, seeder: Seeder, salt: int) -> None:
        self._iterator = iterator
        self._seeder = seeder
        self._salt = salt
        self._count = 0

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        with self._seeder:
            self._seeder.seed(_native.mix(self._salt, self._count))
            self._count += 1
            return next(self._iterator)

    def close(self) -> None:
        close_iterator(self._iterator)


class _Resumable(_Steps):
    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count, "own": self._iterator.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._seeder:
            self._seeder.seed(hash_ints(self._salt, -1))
            self._iterator.load_state_dict(state["own"])
        self._count = state["count"]
