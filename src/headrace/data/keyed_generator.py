"""NumPy generators keyed by a hash."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from headrace.support import _native

_INCREMENT = 0x5851F42D4C957F2D14057B7EF767814F


class _Spawner(ISpawnableSeedSequence):
    """Makes `rng.spawn` depend on the element too, and costs little to make a generator from."""

    key = 0
    spawned = 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return np.full(n_words, 1, dtype)

    def spawn(self, n_children: int) -> list[Self]:
        self.spawned += 1
        children: Any = np.random.SeedSequence([self.key, self.spawned]).spawn(n_children)
        return list(children)


class KeyedGenerator:
    """One generator that is set anew for each element, which is far cheaper than making one."""

    def __init__(self) -> None:
        self._spawner = _Spawner()
        self._bits = np.random.PCG64(self._spawner)  # type: ignore[arg-type]
        self._generator = np.random.Generator(self._bits)
        self._words = {"state": 0, "inc": _INCREMENT}
        self._state: Any = {
            "bit_generator": "PCG64",
            "state": self._words,
            "has_uint32": 0,
            "uinteger": 0,
        }

    def at(self, key: int) -> np.random.Generator:
        self._spawner.key, self._spawner.spawned = key, 0
        self._words["state"] = key << 64 | _native.mix(key, 0)
        self._bits.state = self._state
        return self._generator
