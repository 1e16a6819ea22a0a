"""Saves and restores what decides the next random draws: generators, and counts of epochs."""

import base64
import contextlib
import functools
import inspect
import json
import random
import re
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from headrace.executors.program.bytecode import names, writes
from headrace.executors.program.objects.generators import global_generators, is_generator

Saved = dict[str, Any]
"""By path: a count as it is, and a generator's state or a list of indices as text."""

# The search is for a few settings, and not through the data.
MOST_LEVELS = 5
MOST_PARTS = 50

_GLOBALS = {"random": random, "numpy": np.random, "torch": torch.default_generator}
_EPOCHS = "epoch", "_epoch"

# As `writes.spelled` gives `self.passes += 1` and `shuffle(self.indices)`.
_COUNTS = re.compile(r"\bself (?:COPY |\w+ <1> BINARY_OP self (?=\w+=))(\w+)(?:=| <1> BINARY_OP)")
_SHUFFLES = re.compile(r"\bshuffle self (\w+) CALL")


class OrderState:
    """What `root` holds that decides its next epoch's order, other than through `beside`.

    That is generators, attributes named `epoch`, and what an iterable counts or shuffles in place.
    """

    def __init__(self, root: Any, beside: Any = None) -> None:
        self.generators: dict[str, Any] = {}
        self._attributes: dict[str, tuple[Any, str]] = {}
        self._seen = {id(beside), *map(id, global_generators().values())}
        self._find(root, "", MOST_LEVELS)

    def _find(self, value: Any, path: str, levels: int) -> None:
        kind: Any = type(value)
        if id(value) in self._seen or issubclass(kind, type | ModuleType | FunctionType):
            return
        self._seen.add(id(value))
        parts: Any = ()
        if is_generator(value):
            self.generators[path] = value
        elif kind in (list, tuple, dict) and len(value) <= MOST_PARTS:
            parts = value.items() if kind is dict else enumerate(value)
        elif kind.__dictoffset__:
            parts = list(object.__getattribute__(value, "__dict__").items())
            for name in (*_EPOCHS, *_changed_by_a_pass(kind)):
                self._attributes[f"{path}/{name}"] = value, name
        for name, part in parts if levels else ():
            self._find(part, f"{path}/{name}", levels - 1)

    def save(self) -> Saved:
        saved = {path: _state_of(each) for path, each in self.generators.items()}
        for path, (owner, name) in self._attributes.items():
            value = inspect.getattr_static(owner, name, None)
            if type(value) is int:
                saved[path] = value  # type: ignore[assignment]
            elif _are_indices(value):
                saved[path] = json.dumps(value, default=lambda each: each.tolist())
        return saved

    def restore(self, saved: Saved, *, only_counts: bool = False, with_epochs: bool = True) -> None:
        for path, value in saved.items():
            if path in self.generators and not only_counts:
                _set_state(self.generators[path], value)
            elif path in self._attributes:
                owner, name = self._attributes[path]
                if type(value) is not int:
                    if not only_counts:
                        _set_indices(owner, name, json.loads(value))
                elif with_epochs or name in _changed_by_a_pass(owner.__class__):
                    vars(owner)[name] = value


@functools.lru_cache(names.MOST_REMEMBERED)
def _changed_by_a_pass(kind: Any) -> tuple[str, ...]:
    if not hasattr(kind, "__iter__"):
        return ()
    found: list[str] = []
    for name, method in names.methods_of(kind):
        if name not in writes.CONSTRUCTORS and "shuffle" in method.__code__.co_names:
            found += _SHUFFLES.findall(writes.spelled(method.__code__))
        if name == "__iter__":
            found += _COUNTS.findall(writes.spelled(method.__code__))
    return tuple(found)


def _are_indices(value: Any) -> bool:
    while type(value) is list and value:
        if type(value := value[0]) is int:
            return True
    return isinstance(value, np.ndarray | np.integer) and value.dtype.kind in "iu"


def _set_indices(owner: Any, name: str, indices: list[Any]) -> None:
    own = inspect.getattr_static(owner, name, None)
    vars(owner)[name] = np.array(indices, own.dtype) if isinstance(own, np.ndarray) else indices


def save_globals() -> Saved:
    return {library: _state_of(each) for library, each in _GLOBALS.items()}


def restore_globals(saved: Saved) -> None:
    for library, generator in _GLOBALS.items():
        if library in saved:
            _set_state(generator, saved[library])


@contextlib.contextmanager
def globals_kept() -> Iterator[None]:
    saved = save_globals()
    try:
        yield
    finally:
        restore_globals(saved)


def seed_globals(seed: int) -> None:
    """All three are Mersenne Twisters, and would give the same numbers for the same seed."""
    first, second, third = np.random.SeedSequence(seed).generate_state(3, np.uint64).tolist()
    random.seed(first)
    np.random.seed(divmod(second, 1 << 32))
    torch.default_generator.manual_seed(third)


def _state_of(generator: Any) -> str:
    if hasattr(generator, "getstate"):
        version, words, gauss = generator.getstate()
        state: Any = version, np.array(words, np.uint32), gauss
    elif hasattr(generator, "manual_seed"):
        state = generator.get_state().numpy()
    elif isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    else:
        state = generator.get_state(legacy=False)
    return json.dumps(state, default=_array_as_text)


def _set_state(generator: Any, text: str) -> None:
    state = json.loads(text, object_hook=_array_from_text)
    if hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
    elif hasattr(generator, "manual_seed"):
        generator.set_state(torch.from_numpy(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _array_as_text(array: Any) -> dict[str, Any]:
    return {"bytes": base64.b64encode(array.tobytes()).decode(), "width": array.itemsize}


def _array_from_text(saved: dict[str, Any]) -> Any:
    if "bytes" not in saved:
        return saved
    return np.frombuffer(base64.b64decode(saved["bytes"]), f"u{int(saved['width'])}").copy()
