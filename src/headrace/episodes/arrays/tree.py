"""What the layouts need to know of a file, whatever its format."""

from typing import Any, Protocol

from headrace.data.keys import Array
from headrace.episodes.arrays.fields import ArrayField
from headrace.episodes.fields import Names

_NAMES_SHOWN = 12

Arrays = dict[Names, Any]
"""A format's own handles of arrays, by their names within a group. Each has a `shape`."""


class ArrayTree(Protocol):
    """Paths start with "/", but for that of the root, which is empty."""

    def names_in(self, path: str) -> list[str] | None:
        """The members of a group, or None if there is no such group."""

    def array(self, path: str) -> Any:
        """The handle of an array, or None if there is no such array."""

    def arrays_under(self, path: str) -> Arrays:
        """The arrays of a group and of all groups in it."""

    def attribute(self, path: str, name: str) -> Any:
        """An attribute of a group, or None if it has no such attribute."""

    def read(self, array: Any, start: int, stop: int) -> Array:
        """These rows, as they are stored."""

    def describe(self, names: Names, array: Any, *, from_opencv: bool) -> ArrayField:
        """What an array of at least one axis holds for each step."""


def rows_of(array: Any) -> int:
    return int((array.shape or [0])[0])


def listed(names: list[str]) -> str:
    more = " and more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more or "nothing"
