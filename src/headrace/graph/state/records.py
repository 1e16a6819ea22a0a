"""The records in which operators keep their state.

A state is None, an int, a str, or a tuple of states, so that it can be saved as JSON. Each operator
that needs one declares a `NamedTuple` for it. It reads its saved state with `as_record`, and writes
new ones with `by_column`. To all other code a state is an opaque `object`, so mypy refuses to look
inside it.

There is one convention. The record of a stage that reads its input at its own pace begins with that
input's position, as `input_count` and `input_state`. `input_of` reads those two.

Saved states hold these records as plain lists. So a field is never removed or moved, and a new one
comes last and has a default.
"""

import json
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

from headrace.support.errors import StateError

State: TypeAlias = object

States: TypeAlias = object
"""The states for several counts, held by column as `columns.py` describes."""

R = TypeVar("R", bound=tuple[Any, ...])


class StreamPosition(NamedTuple):
    """All that a stream needs to go on: how many elements it has given, and its state then."""

    count: int = 0  # type: ignore[assignment]
    state: State = None


class InputState(NamedTuple):
    """The record of a stage that needs nothing but its input's position."""

    input_count: int = 0
    input_state: State = None


UNKNOWN: State = object()
"""Stands for the state at a count for which none was saved."""


class Unsavable(str):
    """Stands for a state that could not be taken. Its text is the reason."""


def as_record(record: type[R], state: State) -> R:
    """A state under its fields' names. None, the state at the start, gives the defaults."""
    return record(*cast(Any, state or ()))


def by_column(record: type[R], **fields: States) -> States:
    """The states whose fields have these values. A value that differs by count is an array.

    Fields at the end may be left out. The result is a plain tuple, so it can go to any process.
    """
    return record(**fields)[: len(fields)]


def input_of(state: State) -> StreamPosition:
    """The position of the input, with which a stateful stage's record begins."""
    return StreamPosition(*cast(Any, state or ())[:2])


def outer_layers(state: State, layers: int) -> State:
    """The state of the last `layers` stateful stages of a chain, without those before them."""
    if not (state and layers):
        return None
    count, inner, *own = cast(Any, state)
    return count, outer_layers(inner, layers - 1), *own


def as_text(state: State) -> str:
    """A state as JSON. It raises `StateError` if a part of it is `Unsavable`."""
    if type(state) is int:
        return str(state)
    if isinstance(state, tuple):
        parts = [str(each) if type(each) is int else as_text(each) for each in state]
        return f"[{','.join(parts)}]"
    if isinstance(state, Unsavable):
        raise StateError(str(state))
    if state is None:
        return "null"
    if isinstance(state, str):
        return json.dumps(state)
    raise StateError(
        f"Expected None, ints, text and tuples in an operator's state, but got {state!r:.80} of "
        f"type {type(state).__name__}. Convert it where the operator notes its record."
    )


def from_text(text: str) -> State:
    return _frozen(json.loads(text))


def _frozen(value: Any) -> State:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
