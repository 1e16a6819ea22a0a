"""The global generators of `random`, NumPy and torch: set for an element, and put back after.

They belong to the whole process, so one lock lets only one seeded call use them at a time. The
caller's own draws go on afterwards as if no stage had run.
"""

import contextlib
import copy
import importlib.util
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.graph.context.scope import giving_up_turn
from headrace.support import _native
from headrace.support.errors import PipelineError
from headrace.support.system.threads import CALL_THREAD

thread_mode_is_used = False
"""Whether this process has threads of ours that work beside the user's own."""

_in_use = threading.RLock()
"""Beside a `map` with `concurrency`, a worker runs its stages on several threads."""


def no_threads(stage: str, cause: str) -> str:
    return (
        f"{stage} has a seed, which sets generators that all threads share, but {cause}. Run it "
        'as a plain function with mode="process", or use random_map, which has its own generator.'
    )


def _is_beside_other_threads() -> bool:
    thread = threading.current_thread().name
    return thread == CALL_THREAD or (thread_mode_is_used and thread.startswith("headrace-"))


class Seeder:
    """Within `with`, `seed` sets the generators. Leaving restores them."""

    def __init__(self, stage: str, *, nested: bool) -> None:
        # The loader has looked at its own stages. This is for a dataset that a function makes.
        if nested and _is_beside_other_threads():
            raise PipelineError(no_threads(stage, "it runs on one of a loader's threads"))
        self._key = 0
        self._torch: Any = None
        self._holder: int | None = None

    def __enter__(self) -> None:
        if not _in_use.acquire(blocking=False):
            with giving_up_turn():  # its holder may be waiting for the turn
                _in_use.acquire()
        self._holder = threading.get_ident()
        self._states = random.getstate(), np.random.get_state(legacy=False)
        self._torch = getattr(sys.modules.get("torch"), "default_generator", None)
        if self._torch is None:
            sys.meta_path.insert(0, self)
        else:
            self._torch_state = self._torch.get_state()

    def seed(self, key: int) -> None:
        # All three are Mersenne Twisters, and would give the same numbers for the same seed.
        self._key = key
        random.seed(_native.mix(key, 1))
        np.random.seed(divmod(_native.mix(key, 2), 1 << 32))
        if self._torch is not None:
            self._torch.manual_seed(_native.mix(key, 3))

    def __exit__(self, *_: object) -> None:
        try:
            if self in sys.meta_path:
                sys.meta_path.remove(self)
            random.setstate(self._states[0])
            np.random.set_state(self._states[1])
            if self._torch is not None:
                self._torch.set_state(self._torch_state)
        finally:
            self._holder = None
            _in_use.release()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Lends the generators to other stages in the midst of a call, which then draws on."""
        if self._holder != threading.get_ident():
            yield
            return
        states = self.states()
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()
            self.go_on(states)

    def states(self) -> tuple[Any, Any, Any]:
        torch_state = None if self._torch is None else self._torch.get_state()
        return random.getstate(), np.random.get_state(legacy=False), torch_state

    def go_on(self, states: tuple[Any, Any, Any]) -> None:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if states[2] is not None:
            self._torch.set_state(states[2])
        elif self._torch is not None:  # It has been imported meanwhile.
            self._torch.manual_seed(_native.mix(self._key, 3))

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        """A function that imports torch itself must find it seeded, at its first call too."""
        if name != "torch":
            return None
        place = sys.meta_path.index(self)
        sys.meta_path.remove(self)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(place, self)  # this may be a look, with the import still to come
        if spec is not None and spec.loader is not None:
            loader, spec.loader = spec.loader, copy.copy(spec.loader)

            def execute_and_seed(module: Any) -> None:
                spec.loader = module.__loader__ = loader
                states = random.getstate(), np.random.get_state(legacy=False)
                loader.exec_module(module)
                random.setstate(states[0])
                np.random.set_state(states[1])
                self._torch = module.default_generator
                self._torch_state = self._torch.get_state()
                self._torch.manual_seed(_native.mix(self._key, 3))

            spec.loader.exec_module = execute_and_seed
        return spec


class OwnGenerators:
    """For code that takes turns with other code, and should draw as if it had the process alone.

    Threads that run side by side cannot have that, and draw from the process's own generators.
    """

    def __init__(self, stage: str, key: int) -> None:
        self._seeder = None if _is_beside_other_threads() else Seeder(stage, nested=False)
        self._key = key
        self._states: tuple[Any, Any, Any] | None = None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        if (seeder := self._seeder) is None:
            yield
            return
        with seeder:
            if self._states is None:
                seeder.seed(self._key)
            else:
                seeder.go_on(self._states)
            yield
            self._states = seeder.states()
