"""The ring under `hr.Replay`, from `native/replay/`. Any thread or process may call any method."""

from typing import Any

import numpy as np

from headrace.data.keys import Array, Positions

CONTESTED: int
MOST_STEPS: int
MOST_STREAMS: int

_Counters = tuple[int, int, int, int, float]
"""The oldest id, the next id, the draws so far, the streams in use, and the highest weight."""

class Request:
    @property
    def sample_bytes(self) -> int: ...

class Ring:
    def __init__(self, file: int, capacity: int, exponent: float | None, is_new: bool, /) -> None:
        """`file` has to stay open. A step's weight is its priority to the power `exponent`."""

    def span(self) -> tuple[int, int]:
        """The oldest id that is held, and the next one to be given."""

    def define(self, description: str, row_bytes: int, /) -> None:
        """Makes room for the rows, unless that was done before."""

    def description(self) -> str:
        """That of the first `define`, or "" before it."""

    def bind(self, columns: list[tuple[str, np.dtype[Any], tuple[int, ...]]], /) -> None:
        """Tells this process the path, dtype and shape of each column. All below need that."""

    def add(self, steps: object, stream: object, writer: int, /) -> int | None:
        """0 once they are added, or the length of an episode that is too long, or `CONTESTED` if
        another writer has added to the stream within this one's episode.

        It is None unless `steps` is a dict by path with an array or a list that fits each column.
        """

    def cut_off(self, stream: int, /) -> None:
        """Ends the stream's unfinished episode where it is."""

    def request(self, parts: list[tuple[int, tuple[int, ...], list[int]]], /) -> Request:
        """For the number of each column, and the shape and the values of its offsets."""

    def sample(
        self, request: Request, count: int, seed: int, /
    ) -> tuple[dict[str, Array], dict[str, Array]] | None:
        """It is None if no step can be drawn."""

    def update(self, ids: Array, priorities: Array, /) -> int | None:
        """The index of an id or a priority that is refused, in which case nothing has changed."""

    def finished(self) -> tuple[Positions, Positions]:
        """The ids of the whole episodes, end to end, and their lengths."""

    def take(self, column: int, ids: Positions, /) -> Array:
        """It takes no lock, so only the values of steps that are held afterwards are right."""

    def write(self, file: int, /) -> _Counters | None:
        """It writes nothing, and gives None, if there are steps but `bind` has not been called."""

    def read(self, file: int, offset: int, counters: _Counters, /) -> bool:
        """Fills a new ring. False if the contents make no sense, and then it must not be used."""
