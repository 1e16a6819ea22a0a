"""The fields of a scan's state as JSON, from which they come back just as they were.

An iterator's own state is plain data that the user's code puts back in place. Here nobody does, so
the types of containers are kept, and so is an object that two places share. What cannot be kept is
refused. No class is ever looked up by a name in the text, other than the few listed here.
"""

import collections
import itertools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from headrace.graph.state import own_state

_SEQUENCES: dict[str, Any] = {
    each.__name__: each for each in (list, tuple, set, frozenset, collections.deque)
}
_MAPPINGS: dict[str, Any] = {
    each.__name__: each
    for each in (dict, collections.Counter, collections.OrderedDict, collections.defaultdict)
}
_FACTORIES = _SEQUENCES | _MAPPINGS | {each.__name__: each for each in (int, float, str, bool)}
_PLAIN = frozenset({type(None), bool, int, float, str})

_byte_bounds = getattr(np.lib, "array_utils", np).byte_bounds  # NumPy 2 has moved it.


def as_text(fields: Mapping[str, Any], *, is_canonical: bool = False) -> str:
    """With `is_canonical`, equal fields give the same text in any process. That is slower."""
    encoder, encoded = _Encoder(is_canonical), {}
    for name, value in fields.items():
        try:
            encoded[name] = encoder.encode(value, is_field=True)
        except TypeError as error:
            raise TypeError(f"in its field {name!r}, {error}") from None
    spans = sorted(encoder.spans)
    if any(start < stop for (_, stop), (start, _) in itertools.pairwise(spans)):
        raise TypeError("two of its arrays share memory, so keep a .copy() of one")
    return json.dumps(encoded, separators=(",", ":"))


def restore(state: Any, text: str) -> None:
    made: list[Any] = []
    for name, each in json.loads(text).items():
        value = _decoded(each, made)
        if type(value) is collections.defaultdict and value.default_factory is None:
            value.default_factory = getattr(getattr(state, name, None), "default_factory", None)
        object.__setattr__(state, name, value)  # The dataclass may be frozen.


class _Encoder:
    """Each value that is not plain becomes a list of its kind and its contents."""

    def __init__(self, is_canonical: bool) -> None:
        self._is_canonical = is_canonical
        self._numbers: dict[int, int] = {}
        """By `id`, the place of each value among those that are finished."""

        self.spans: list[tuple[int, int]] = []
        """The addresses of the arrays that can be written to."""

    def encode(self, value: Any, *, is_field: bool = False) -> Any:
        if type(value) in _PLAIN:
            return value
        if id(value) in self._numbers:
            return ["same", self._numbers[id(value)]]
        encoded = self._contents(value, is_field)
        self._numbers[id(value)] = len(self._numbers)
        return encoded

    def _contents(self, value: Any, is_field: bool) -> list[Any]:
        kind = type(value)
        name = kind.__name__
        if _SEQUENCES.get(name) is kind:
            is_sorted = self._is_canonical and isinstance(value, set | frozenset)
            items = sorted(value, key=repr) if is_sorted else value
            return [name, list(map(self.encode, items)), getattr(value, "maxlen", None)]
        if _MAPPINGS.get(name) is kind:
            factory = getattr(value, "default_factory", None)
            is_known = factory is None or factory in _FACTORIES.values()
            if not (is_known or is_field):  # A field takes its factory from the initial state.
                raise TypeError("a defaultdict within another value has a factory of your own")
            pairs = [self.encode(each) for pair in value.items() for each in pair]
            return [name, pairs, factory.__name__ if factory and is_known else None]
        if isinstance(value, Mapping | np.ndarray) and kind is not np.ndarray:
            raise TypeError(f"it holds a {name}")
        if kind is np.ndarray and value.flags.writeable and value.size:
            self.spans.append(_byte_bounds(value))
        return ["leaf", own_state.encoded(value)]


def _decoded(encoded: Any, made: list[Any]) -> Any:
    if not isinstance(encoded, list):
        return encoded
    kind, contents, *option = encoded
    if kind == "same":
        return made[contents]
    if kind == "leaf":
        value = own_state.decoded(contents)
    else:
        items = [_decoded(each, made) for each in contents]
        if kind in _SEQUENCES:
            value = _SEQUENCES[kind](items, *option if kind == "deque" else ())
        else:
            pairs = dict(zip(items[::2], items[1::2], strict=True))
            factory = [_FACTORIES.get(option[0])] if kind == "defaultdict" else []
            value = _MAPPINGS[kind](*factory, pairs)
    made.append(value)
    return value
