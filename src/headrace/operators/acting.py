"""`actors`: generators that run side by side, in step with a policy that the trainer changes.

On workers, each actor is a task of its own, and the scheduler decides when it may take a step
(`scheduler/runners/actors.py`). So no worker ever waits for the trainer, and any number serves.
The stream is live: nothing is replayed, and the state is only the policy's version, for `stats()`.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from headrace.data.blocks import Block, Failure
from headrace.data.keys import hash_ints
from headrace.graph.context.global_generators import OwnGenerators
from headrace.graph.context.origin import ACTOR, Actor, Pass
from headrace.graph.context.run import BLOCK_SECONDS, Run
from headrace.graph.context.scope import close_iterator
from headrace.graph.context.shared import Shared, wait_for_a_set
from headrace.graph.interfaces import Acting
from headrace.graph.live import LiveIterator
from headrace.graph.node import Node, Stage
from headrace.graph.state.cursor import START, Cursor
from headrace.graph.state.logs import Marks
from headrace.graph.traits import Role, Traits
from headrace.operators.calls.iterating import iterator_of
from headrace.support.arguments import stage_name, type_name, whole_number
from headrace.support.system.ranks import own_rank

MOST_ACTORS = 4096


class Actors(Acting):
    traits = Traits(Role.GENERATE)

    def __init__(
        self,
        fn: Callable[[int, np.random.Generator], Any],
        count: int,
        policy: Shared[Any] | None,
        lag: int | None,
        seed: int,
    ) -> None:
        if inspect.isgenerator(fn) or inspect.isasyncgen(fn):
            raise TypeError(
                f"actors expected a function of (index, rng), but got the generator that calling "
                f"{fn.__name__} returns. Pass the function itself, and not a call of it."
            )
        super().__init__(stage_name("actors", fn))
        if not isinstance(policy, Shared | None):
            raise TypeError(
                f"actors expected an hr.Shared as its policy, but got {type_name(policy)}. Write "
                "policy = hr.Shared(weights), and call policy.set(weights) after each update."
            )
        if lag is not None and policy is None:
            raise TypeError("actors got a lag, but no policy to count it by. Pass that as policy=.")
        self.count = whole_number(count, "the number of actors", 1)
        if self.count > MOST_ACTORS:
            raise ValueError(
                f"Expected at most {MOST_ACTORS} actors, but got {self.count}. For more "
                "environments, give each actor a vector of them."
            )
        self.lag = None if lag is None else whole_number(lag, "the lag of actors", 0)
        self.policy, self._fn, self._identity = policy, fn, int.from_bytes(os.urandom(4))
        self._seed, self._rank = whole_number(seed, "the seed of actors"), own_rank()
        self.output = self.output._replace(live=True, sharded=True, epoch_dependent=self.name)

    def arguments(self) -> dict[str, Any]:
        """None of them keeps a state from being restored, as nothing is made again."""
        return {}

    def read_split(self, split: Any, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        index, start = split
        return self._tracked(self._steps(index, start, run, lambda: run.scope.wanted), cursor)

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        start = int.from_bytes(os.urandom(8)) if cursor.count else 0
        return self._tracked(self._in_turn(start, cursor.count % self.count, run), cursor)

    def _in_turn(
        self, start: int, first: int, run: Run
    ) -> Generator[tuple[Block, int], None, None]:
        """With no workers, an actor takes its step only when that is wanted."""
        version, origin, ended = self._version(), Pass(), set[int]()
        with contextlib.ExitStack() as stack:
            stack.callback(origin.end)
            actors = [
                stack.enter_context(contextlib.closing(self._steps(index, start, run, lambda: 1)))
                for index in range(self.count)
            ]
            for number in itertools.count():
                if self.lag is not None and self.policy is not None:
                    wait_for_a_set(self.policy, version + number - self.lag, self)
                for index in range(0 if number else first, self.count):
                    step = next(actors[index], None)
                    if step is None:
                        ended.add(index)
                    else:
                        origin.note_data()
                        yield step
                if len(ended) == self.count:
                    return

    def _version(self) -> int:
        return 0 if self.policy is None else self.policy.version

    def _tracked(
        self, steps: Generator[tuple[Block, int], None, None], cursor: Cursor
    ) -> Iterator[Block]:
        versions, given = Marks(cursor.count, self._version()), cursor.count
        cursor.track(versions.as_states)
        with contextlib.closing(steps):
            for block, version in steps:
                if cursor.tracked:
                    versions.note(given + 1, version)
                given += len(block)
                yield block

    def _steps(
        self, index: int, start: int, run: Run, wanted: Callable[[], int]
    ) -> Generator[tuple[Block, int], None, None]:
        """One actor's blocks, each with the version of the policy that the actor had last read."""
        key = hash_ints(self._seed, self._rank, index, run.epoch, start)
        generators, live = OwnGenerators(self.name, key), None
        actor, first_version = Actor(hash_ints(self._identity, index)), self._version()
        try:
            while not (live and live.ended):
                with generators.in_use(), _as(actor):
                    if live is None:
                        made = self._fn(index, np.random.default_rng(key))
                        iterator = iterator_of(made, run, f"The function of {self.name}")
                        live = LiveIterator(iterator, key)
                    live.pull(wanted(), run.block_bytes, BLOCK_SECONDS)
                if (block := live.cut()) is not None:
                    read = actor.values.get(self.policy) if self.policy else None
                    yield block, read[0] if read else first_version
            if live.error is not None:
                raise live.error
        except Exception as error:
            error.add_note(f"Raised in actor {index}.")
            yield Failure.at(self.name, key, error), self._version()
        finally:
            close_iterator(live and live.iterator)


@contextlib.contextmanager
def _as(actor: Actor) -> Iterator[None]:
    token = ACTOR.set(actor)
    try:
        yield
    finally:
        ACTOR.reset(token)


class Afresh(Stage):
    """Follows a stage that would resume by reading its input again, where that input is live.

    The stage starts anew instead, and what it held is gone. It runs at another epoch then, so that
    any other data that it reads does not come in the same order again.
    """

    def __init__(self, parent: Node) -> None:
        super().__init__("live", parent)

    def demand(self, count: int) -> int:
        return count

    def stream(self, run: Run, cursor: Cursor = START) -> Iterator[Block]:
        cursor.track_nothing()
        epoch = hash_ints(run.epoch, cursor.count) if cursor.count else run.epoch
        return self.parent.stream(run.at_epoch(epoch))
