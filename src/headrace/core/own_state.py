"""Iterators that have their own `state_dict` and `load_state_dict`, and so need no replay."""

from __future__ import annotations

import base64
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from headrace.core.cursor import Marks
from headrace.core.hints import Hints, Unsavable
from headrace.core.keys import Positions

# A state this cheap is taken after every element. A dearer one gets a share of the time, and the
# elements since the last one are replayed.
CHEAP_SECONDS = 30e-6
TIME_SHARE = 0.03

# The first states are slow to take even if they are cheap, so they are not yet judged.
WARM_UP_STATES = 4
WARM_UP_SECONDS = 0.004


def has_own_state(iterator: object) -> bool:
    return hasattr(iterator, "state_dict") and hasattr(iterator, "load_state_dict")


class Snapshots:
    """The iterator's elements. The hint is a count, and its state and `inputs()` at that count."""

    def __init__(self, iterator: Any, count: int, inputs: Callable[[], int]) -> None:
        self._iterator = iterator
        self._count = count
        self._inputs = inputs
        self._least_cost = math.inf
        self._first = count
        self._marks = Marks(count, self._take())

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        element = next(self._iterator)
        self._count += 1
        if time.perf_counter() >= self._due:
            self._marks.note(self._count, self._take())
        return element

    def _take(self) -> tuple[int, str, int]:
        started = time.perf_counter()
        try:
            text = json.dumps(_encoded(self._iterator.state_dict()), separators=(",", ":"))
        except Exception as error:  # it matters only to someone who saves a state
            text = Unsavable(
                f"The state_dict() of {type(self._iterator).__name__} cannot be saved: {error}. "
                "Expected numbers, text, bytes, NumPy arrays, and dicts, lists and tuples of them."
            )
        now = time.perf_counter()
        self._least_cost = min(self._least_cost, now - started)
        given = self._count - self._first
        warming = given < WARM_UP_STATES or given * self._least_cost < WARM_UP_SECONDS
        cheap = warming or self._least_cost < CHEAP_SECONDS
        self._due = now + (0 if cheap else self._least_cost / TIME_SHARE)
        return self._count, text, self._inputs()

    def hints(self, counts: Positions) -> Hints:
        snapshots, which = self._marks.spread(counts)
        taken_at, texts, inputs = zip(*snapshots, strict=True)
        return (
            np.array(taken_at)[which],
            np.fromiter(texts, object, len(texts))[which],
            np.array(inputs)[which],
        )


def restore(iterator: Any, text: str) -> None:
    iterator.load_state_dict(_decoded(json.loads(text)))


def _encoded(value: Any) -> Any:
    """As JSON that keeps what JSON would lose. Each object has one key, which names its kind."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return list(map(_encoded, value))
    if type(value) is tuple:
        return {"tuple": list(map(_encoded, value))}
    if isinstance(value, Mapping):
        return {"dict": [[_encoded(key), _encoded(each)] for key, each in value.items()]}
    if type(value) is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcmMSU":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]}
    raise TypeError(f"it holds a value of type {type(value).__name__}")


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decoded, value))
    if not isinstance(value, dict):
        return value
    [(kind, contents)] = value.items()
    if kind == "tuple":
        return tuple(map(_decoded, contents))
    if kind == "dict":
        return dict(map(_decoded, contents))
    if kind == "bytes":
        return base64.b64decode(contents)
    dtype, shape, data = contents
    array = np.frombuffer(bytearray(base64.b64decode(data)), dtype).reshape(shape)
    return array if kind == "array" else array[()]
