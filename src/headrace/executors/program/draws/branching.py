"""In a worker: gives each random generator that the program keeps a stream of its own.

Every worker starts with the same copies, and would draw the same numbers. So each moves its copies
to streams that depend on its first task, which no other worker of the loader has had. A generator
function that runs once has no rival, and draws what it would in the plain loop.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from headrace.data.keys import hash_ints
from headrace.executors.program.manifest import DrawnBy, Key, Manifest
from headrace.executors.program.objects import generators
from headrace.graph.context.global_generators import Seeder
from headrace.protocol.messages import Start


class GeneratorStreams:
    def __init__(self, *, in_pool: bool) -> None:
        self._in_pool = in_pool
        self._manifest: Manifest
        self._start: Start | None = None
        self._waiting: dict[Key, Any] = {}
        self._first_states: dict[Key, Any] = {}
        self._drawn_from: dict[Key, Any] = {}
        """The last state of each copy that was used, and is replaced since the trainer drew too."""

        self._globals_seen: set[generators.Home] = set()
        self._keeps_globals: bool | None = None

    def update(self, manifest: Manifest, dropped: dict[Key, Any]) -> None:
        """Notes which of the `dropped` generators were drawn from, so that no draw is repeated."""
        self._manifest, self._start = manifest, None
        for key, old in dropped.items():
            self._waiting.pop(key, None)
            if key in self._first_states:
                state = generators.state_of(old)
                if self._first_states.pop(key) != state and key in manifest.records:
                    self._drawn_from[key] = state

    def adopt(self, key: Key, value: Any) -> None:
        """Looks at each object that is made from a record, and keeps the generators."""
        if type(key) is not int or not generators.is_generator(value):
            return
        self._first_states[key] = generators.state_of(value)
        earlier = self._drawn_from.pop(key, None)
        if earlier is not None and not generators.was_just_seeded(value):
            generators.branch(value, hash_ints(*repr(earlier).encode()))
        if key in self._manifest.generators:
            self._waiting[key] = value
            self._branch_waiting()

    def before_task(self, start: Start) -> None:
        self._start = start
        if self._keeps_globals is None:
            keeper = self._manifest.keeps_global_draws
            is_keeper = self._in_pool and start.segment == keeper
            is_first = not (self._manifest.loader or any(self._salt()))
            self._keeps_globals = is_keeper or (keeper is None and is_first)
        self._branch_waiting()
        for home, generator in generators.global_generators().items():
            if home not in self._globals_seen:
                self._branch_global(home, generator)

    @contextlib.contextmanager
    def around_import(self) -> Iterator[None]:
        """A module may seed the global generators at its top, and be imported by a function."""
        loaded = generators.global_generators()
        before = {home: generators.state_of(each) for home, each in loaded.items()}
        yield
        if any(isinstance(finder, Seeder) for finder in sys.meta_path):
            return  # They are set for the element, and for the next one again.
        for home, generator in generators.global_generators().items():
            if generators.state_of(generator) != before.get(home):
                self._globals_seen.discard(home)
                if self._start is not None:
                    self._branch_global(home, generator)

    def _branch_global(self, home: generators.Home, generator: Any) -> None:
        self._globals_seen.add(home)
        if not self._keeps_globals:
            generators.branch(generator, hash_ints(self._manifest.loader, *self._salt()))

    def _branch_waiting(self) -> None:
        for key in list(self._waiting) if self._start else ():
            sharing, salt = self._manifest.generators.get(key, (None, 0))
            # An element is read once an epoch, but in the next one maybe by another worker.
            if sharing is DrawnBy.ONE_ELEMENT and self._start and self._start.epoch <= 0:
                continue
            generator = self._waiting.pop(key, None)
            if generator is not None and sharing is not None and (salt or any(self._salt())):
                generators.branch(generator, hash_ints(salt, *self._salt()))

    def _salt(self) -> tuple[int, ...]:
        """All zeros for a first run's first task, so that one worker equals the plain loop."""
        start = self._start
        assert start is not None
        return start.task, start.epoch, start.first, self._manifest.rank
