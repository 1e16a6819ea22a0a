"""Where a stream starts, and how it could start again from any later element.

A stream's position is the count of the elements that it has given, and its state at that count.
`stream(run, cursor)` finds its starting position in the cursor, and leaves there a function from
later counts to states, by `cursor.track`.

- A stream that is read by position needs no state.
- A stage whose count tells that of its input hands its cursor on, and so has its input's state.
- Any other stage gives its input a cursor of its own, and notes enough to work out its states
  later. `logs.py` has the tools for that.

No state is worked out until a block leaves its worker. Then the last stage is asked for the states
of that block's counts, and asks the stages before it. Counts are always asked for in ascending
order, so each answer lets a stage forget all that came before.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from headrace.data.keys import Positions
from headrace.graph.state.columns import row
from headrace.graph.state.records import State, States, StreamPosition


class Cursor:
    __slots__ = ("count", "inlet", "layers_used", "state", "tracked", "tracker")

    def __init__(self, count: int = 0, state: State = None, tracked: bool = False) -> None:
        self.count = count
        self.state = state
        self.tracked = tracked
        """Whether states will be asked for. If not, a stage need not note anything."""

        self.tracker: Callable[[Positions], States] | None = None
        """Gives the states. Without it, `state` holds for all counts."""

        self.inlet: Cursor
        """Within a split: the cursor of the stream that the split was cut from."""

        self.layers_used = 0
        """On an inlet: how many stateful stages have got input, and so used their saved state."""

    @property
    def position(self) -> StreamPosition:
        return StreamPosition(self.count, self.state)

    def upstream(self, count: int = 0, state: State = None) -> Cursor:
        """A cursor for an input, which is tracked if this one is."""
        return Cursor(count, state, self.tracked) if self.tracked or count or state else START

    def track(self, tracker: Callable[[Positions], States]) -> None:
        if self.tracked:
            self.tracker = tracker

    def track_nothing(self) -> None:
        """For a stream whose count says all."""
        if self.tracked:
            self.state = None

    @property
    def is_stateless(self) -> bool:
        return self.tracker is None and self.state is None

    def states(self, counts: Positions) -> States:
        return self.state if self.tracker is None else self.tracker(counts)

    def state_at(self, count: int) -> State:
        return self.state if self.tracker is None else row(self.tracker(np.array([count])), 0)

    def states_after(self, count: int, length: int) -> States:
        """The state after each of the `length` elements that follow `count`."""
        if self.tracker is None:
            return self.state
        return self.tracker(np.arange(count + 1, count + length + 1))

    def as_input(self, counts: Positions) -> dict[str, States]:
        """The first two fields of the next stage's record, to be passed to `by_column`."""
        first = counts.item(0)
        if first == counts.item(-1):
            return {"input_count": first, "input_state": self.state_at(first)}
        return {"input_count": counts, "input_state": self.states(counts)}


START = Cursor()
"""From the first element, and not tracked. It is shared, so nothing is ever set on it."""
