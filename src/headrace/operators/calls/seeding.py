"""`seed=`, for functions that draw from the global generators of `random`, NumPy and torch.

The generators are set before each call from the seed, the epoch and the element's key, and before
each step of an iterator from its count too. So no draw depends on who runs it, or on what ran
before.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from headrace.data.blocks import Block
from headrace.data.keys import hash_ints
from headrace.graph.context.global_generators import Seeder, no_threads
from headrace.graph.context.run import Run
from headrace.graph.context.scope import IDLE, close_iterator
from headrace.graph.node import Node, draw_random_numbers
from headrace.graph.state.own_state import has_own_state, is_within_a_step
from headrace.operators.calls import concurrent
from headrace.operators.calls.calling import call_rows, with_seeds
from headrace.operators.calls.iterating import iterator_of
from headrace.operators.calls.policy import CallPolicy
from headrace.support import _native
from headrace.support.arguments import whole_number

T = TypeVar("T")


class Seeded(Node):
    """A stage that may have a seed. It calls the user's function through one of these methods."""

    _seed: int | None = None
    _upstream_stages = 0

    def _take_seed(self, seed: int | None, operator: str) -> None:
        if seed is not None:
            self._seed = whole_number(seed, f"{operator}'s seed")
            self._upstream_stages = self.output.random_stages
            self.traits = self.traits._replace(seeds_globals=True)
            draw_random_numbers(self)

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | seed_argument(self._seed)

    def _draws(self, run: Run) -> SeededDraws:
        assert self._seed is not None
        seeder = Seeder(self.name, nested=self.number == IDLE)
        return SeededDraws(
            self.name, seeder, hash_ints(self._seed, run.epoch, self._upstream_stages)
        )

    def _call_rows(
        self, fn: Callable[[Any], Any], block: Block, run: Run, policy: CallPolicy | None = None
    ) -> Iterator[Block]:
        """`fn` of each row of a block."""
        if self._seed is None:
            return call_rows(self.name, fn, block, run)
        return self._draws(run).call_rows(fn, block, run, policy)

    def _keyed(self, fn: Callable[[Any], T], run: Run) -> Callable[[Any, int], T]:
        """`fn` as a function of one element and its key."""
        if self._seed is None:
            return lambda element, _: fn(element)
        draws = self._draws(run)
        return lambda element, key: draws.of_key(key).start(lambda: fn(element))


def seed_argument(seed: int | None) -> dict[str, int]:
    """What a saved state knows of a seed."""
    return {} if seed is None else {"seed": seed}


def refuse_idle_seed(seed: int | None, fn: object, operator: str, parameter: str) -> None:
    if seed is not None and fn is None:
        raise TypeError(
            f"{operator} got a seed, which is for its function, but no {parameter}=. Leave the "
            "seed out, or give it to the stage that draws random numbers."
        )


class SeededDraws:
    """The random numbers of one stage in one epoch, or of one element there."""

    def __init__(self, stage: str, seeder: Seeder, salt: int) -> None:
        self._stage = stage
        self.seeder = seeder
        self._salt = salt

    def of_key(self, key: int) -> SeededDraws:
        return SeededDraws(self._stage, self.seeder, _native.mix(self._salt, key))

    def start(self, call: Callable[[], T]) -> T:
        """Makes the call that comes before any step."""
        with self.seeder:
            self.seeder.seed(hash_ints(self._salt, -1))
            return call()

    def step(self, iterator: Iterator[T], count: int) -> T:
        with self.seeder:
            self.seeder.seed(_native.mix(self._salt, count))
            return next(iterator)

    def iterator(self, make: Callable[[], Any], run: Run) -> Iterator[Any]:
        """Over the iterable that `make` returns."""
        return self.steps(self.start(lambda: self.opened(make(), run)))

    def opened(self, iterable: Any, run: Run) -> Iterator[Any]:
        if hasattr(iterable, "__aiter__"):
            raise ValueError(no_threads(self._stage, "an async iterable needs a thread"))
        return iterator_of(iterable, run, f"The function of {self._stage}")

    def steps(self, iterator: Iterator[Any]) -> Iterator[Any]:
        return (_Resumable if has_own_state(iterator) else _SeededSteps)(iterator, self)

    def call_rows(
        self, fn: Callable[[Any], Any], block: Block, run: Run, policy: CallPolicy | None
    ) -> Iterator[Block]:
        """The caller's generators are put back once a block, as that costs more than seeding."""
        seeder = self.seeder

        def call(pair: tuple[Any, int]) -> Any:
            seeder.seed(pair[1])
            return fn(pair[0])

        # Each try is seeded anew, so a result does not depend on which try it came from.
        tried = concurrent.Retrying(call, policy) if policy else call
        blocks = call_rows(self._stage, tried, with_seeds(block, self._salt), run)
        made = 0
        while made < len(block):
            with seeder:
                ready = [next(blocks)]
            made += len(ready[0])
            if made == len(block):
                close_iterator(blocks)  # an array with no other owner is sent without a copy
            yield ready.pop()


class _SeededSteps:
    def __init__(self, iterator: Any, draws: SeededDraws) -> None:
        self._iterator = iterator
        self._draws = draws
        self._count = 0

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        self._count += 1
        return self._draws.step(self._iterator, self._count - 1)

    def close(self) -> None:
        close_iterator(self._iterator)


class _Resumable(_SeededSteps):
    def state_dict(self) -> dict[str, Any]:
        return {"own": self._iterator.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._draws.start(lambda: self._iterator.load_state_dict(state["own"]))

    @property
    def is_within_a_step(self) -> bool:
        return is_within_a_step(self._iterator)

    def resumed_after(self, count: int) -> None:
        self._count = count
