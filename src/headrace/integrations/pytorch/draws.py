"""Saves and restores what decides the next random draws: generators, and counts of epochs."""

from __future__ import annotations

import base64
import contextlib
import json
import random
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from headrace.runtime.program.generators import global_generators, is_generator

Saved = dict[str, Any]
"""By path: a generator's state as text, or an epoch's number."""

MOST_LEVELS = 5
MOST_PARTS = 50

_EPOCHS = "epoch", "_epoch"


class Held:
    """The generators and counts of epochs that `root` holds, other than through `beside`."""

    def __init__(self, root: Any, beside: Any = None) -> None:
        self.generators: dict[str, Any] = {}
        self._counters: dict[str, tuple[dict[str, Any], str]] = {}
        self._seen = {id(beside), *map(id, global_generators().values())}
        self._find(root, "", MOST_LEVELS)

    def _find(self, value: Any, path: str, levels: int) -> None:
        kind = type(value)
        if id(value) in self._seen or issubclass(kind, type | ModuleType | FunctionType):
            return
        self._seen.add(id(value))
        parts: Any = ()
        if is_generator(value):
            self.generators[path] = value
        elif kind in (list, tuple, dict) and len(value) <= MOST_PARTS:
            parts = value.items() if kind is dict else enumerate(value)
        elif kind.__dictoffset__:
            attributes = object.__getattribute__(value, "__dict__")
            parts = list(attributes.items())
            for name in _EPOCHS:
                if type(attributes.get(name)) is int:
                    self._counters[f"{path}/{name}"] = attributes, name
        for name, part in parts if levels else ():
            self._find(part, f"{path}/{name}", levels - 1)

    def save(self) -> Saved:
        counts = {path: holder[name] for path, (holder, name) in self._counters.items()}
        return counts | {path: _state_of(each) for path, each in self.generators.items()}

    def restore(self, saved: Saved, *, only_counts: bool = False) -> None:
        for path, value in saved.items():
            if path in self._counters:
                holder, name = self._counters[path]
                holder[name] = value
            elif path in self.generators and not only_counts:
                _set_state(self.generators[path], value)


def save_globals() -> Saved:
    return {place: _state_of(each) for place, each in _globals().items()}


def restore_globals(saved: Saved) -> None:
    for place, generator in _globals().items():
        if place in saved:
            _set_state(generator, saved[place])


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


def _globals() -> dict[str, Any]:
    return {"random": random, "numpy": np.random, "torch": torch.default_generator}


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
