"""Iterators and datasets with a `state_dict` and a `load_state_dict`, which spare a replay.

A state can be dear to take, so `Snapshots` takes one only as often as a small share of the time
allows. A resume loads the latest, and replays the few elements since. States are kept as JSON that
keeps tuples, bytes and arrays, so nothing in a checkpoint is ever unpickled.
"""

import base64
import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from headrace.data import tensors
from headrace.data.digests import running_digests
from headrace.data.keys import Positions
from headrace.graph.context.scope import close_iterator
from headrace.graph.state.logs import Marks
from headrace.graph.state.records import State, States, Unsavable, by_column
from headrace.support.errors import StateError

# A state this cheap is taken after every element. A dearer one gets a share of the time, and the
# elements since the last one are replayed.
CHEAP_SECONDS = 30e-6
TIME_SHARE = 0.03

# The first states are slow to take even if they are cheap, so they are not yet judged.
WARM_UP_STATES = 4
WARM_UP_SECONDS = 0.004

# The cost of a state is measured anew once its text has grown by this factor and
# this many characters. Otherwise one that started small would count as cheap for ever.
GROWTH = 2
SMALL_LENGTH = 500

_OF_DATASET, _OF_ITERATOR = "the dataset's state", "the iterator's state"


def has_own_state(iterator: object) -> bool:
    """Hugging Face's streams are replayed instead: their state leaves out a shuffle's buffer."""
    if isinstance(iterator, getattr(sys.modules.get("datasets"), "IterableDataset", ())):
        return False
    return hasattr(iterator, "state_dict") and hasattr(iterator, "load_state_dict")


def is_within_a_step(iterator: object) -> bool:
    """Whether it holds outputs that its state leaves out, so that an earlier state has to serve."""
    return getattr(iterator, "is_within_a_step", False) is True


class DatasetPass:
    """An iterator over a dataset that has the state itself, in torchdata's way.

    The dataset's state is loaded before `iter` is called on it, and the iterator's own after.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._iterator = iter(dataset)
        self._stashed: dict[str, Any] = {}

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._iterator)

    def state_dict(self) -> Any:
        iterator = self._iterator
        own = iterator.state_dict() if has_own_state(iterator) else None
        return {_OF_DATASET: self.dataset.state_dict(), _OF_ITERATOR: own}

    def load_state_dict(self, state: Any) -> None:
        if isinstance(state, dict) and _OF_DATASET in state:
            attributes, given = getattr(self.dataset, "__dict__", {}), state[_OF_DATASET]
            before = dict(attributes)
            close_iterator(self._iterator)
            self.dataset.load_state_dict(given)
            if isinstance(given, dict):
                self._stashed = {
                    n: before.get(n) for n, each in attributes.items() if each is given
                }
            self._iterator, state = iter(self.dataset), state[_OF_ITERATOR]
        if has_own_state(self._iterator):
            self._iterator.load_state_dict(state)

    def close(self) -> None:
        """A dataset that only puts the state aside for `iter` would start each later
        epoch from there too."""
        try:
            close_iterator(self._iterator)
        finally:
            getattr(self.dataset, "__dict__", {}).update(self._stashed)


class IteratorState(NamedTuple):
    """The latest `state_dict` that was taken. A resume replays the elements since."""

    taken_at: tuple[int, int] | int
    """The count then, and a digest of the elements since. Version 1 has the count alone."""

    own: str
    input_count: int = 0
    input_state: State = None
    """These two are for a `transform`."""

    def count_and_digest(self) -> tuple[int, int | None]:
        return self.taken_at if isinstance(self.taken_at, tuple) else (self.taken_at, None)


class Snapshots:
    """The iterator's elements. It takes the iterator's state as often as that is cheap."""

    def __init__(self, iterator: Any, count: int, inputs: Callable[[], int]) -> None:
        self._iterator = iterator
        self._count = count
        self._inputs = inputs
        self._least_cost, self._judged_length = math.inf, 0
        self._first = count
        self._latest, self._digest = self._take(), 0
        self._marks = Marks(count, (*self._latest, 0))

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        element = next(self._iterator)
        self._count += 1
        is_due = time.perf_counter() >= self._due and not is_within_a_step(self._iterator)
        taken = self._take() if is_due else self._latest
        # A state that stays the same, as one with only the epoch does, tells nothing of the count.
        if taken[1] == self._latest[1]:
            self._digest = running_digests([element], self._digest).item()
        else:
            self._latest, self._digest = taken, 0
        self._marks.note(self._count, (*self._latest, self._digest))
        return element

    def since(self, earlier: tuple[int, str, int], digest: int) -> None:
        """After a replay: goes by the state that it began from, if the state is still that."""
        if earlier[1] == self._latest[1] or is_within_a_step(self._iterator):
            self._latest, self._digest = earlier, digest
            self._marks.note(self._count, (*earlier, digest))

    def _take(self) -> tuple[int, str, int]:
        started = time.perf_counter()
        text = saved(self._iterator)
        now = time.perf_counter()
        if len(text) > GROWTH * self._judged_length + SMALL_LENGTH:
            self._least_cost, self._judged_length = math.inf, len(text)
        self._least_cost = min(self._least_cost, now - started)
        given = self._count - self._first
        warming = given < WARM_UP_STATES or given * self._least_cost < WARM_UP_SECONDS
        cheap = warming or self._least_cost < CHEAP_SECONDS
        self._due = now + (0 if cheap else self._least_cost / TIME_SHARE)
        return self._count, text, self._inputs()

    def states(self, counts: Positions) -> States:
        snapshots, which = self._marks.spread(counts)
        taken_at, texts, inputs, digests = zip(*snapshots, strict=True)
        return by_column(
            IteratorState,
            taken_at=(np.array(taken_at)[which], np.array(digests)[which]),
            own=np.fromiter(texts, object, len(texts))[which],
            input_count=np.array(inputs)[which],
        )


def saved(owner: Any) -> str:
    try:
        return json.dumps(encoded(owner.state_dict()), separators=(",", ":"))
    except Exception as error:  # it matters only to someone who saves a state
        name = type(owner.dataset if type(owner) is DatasetPass else owner).__name__
        return Unsavable(
            f"{getattr(owner, 'state_name', f'The state_dict() of {name}')} cannot be saved: "
            f"{error}. Expected real numbers, text, bytes, arrays, tensors, and dicts, lists and "
            "tuples of them."
        )


def restore(iterator: Any, text: str) -> None:
    if isinstance(text, Unsavable):
        raise StateError(str(text))
    iterator.load_state_dict(decoded(json.loads(text)))


def encoded(value: Any) -> Any:
    """As JSON that keeps what JSON would lose. Each object has one key, which names its kind."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return list(map(encoded, value))
    if type(value) is tuple:
        return {"tuple": list(map(encoded, value))}
    if isinstance(value, Mapping):
        return {"dict": [[encoded(key), encoded(each)] for key, each in value.items()]}
    if type(value) is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcmMSU":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]}
    if tensors.is_plain(value):
        return {"tensor": [tensors.dtype_name(value.dtype), encoded(tensors.as_array(value))]}
    of_dtype = f" of {value.dtype}" if isinstance(value, np.ndarray) else ""
    raise TypeError(f"it holds a value of type {type(value).__name__}{of_dtype}")


def decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(decoded, value))
    if not isinstance(value, dict):
        return value
    [(kind, contents)] = value.items()
    if kind == "tuple":
        return tuple(map(decoded, contents))
    if kind == "dict":
        return dict(map(decoded, contents))
    if kind == "bytes":
        return base64.b64decode(contents)
    if kind == "tensor":
        return tensors.from_array(decoded(contents[1]), contents[0])
    dtype, shape, data = contents
    array = np.frombuffer(bytearray(base64.b64decode(data)), dtype).reshape(shape)
    return array if kind == "array" else array[()]
