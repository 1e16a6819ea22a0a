"""An open HDF5 file, as the layouts see it."""

from typing import Any

from headrace.data.keys import Array
from headrace.episodes.arrays.tree import Arrays
from headrace.episodes.hdf5.fields import describe
from headrace.episodes.hdf5.files import (
    find,
    is_dataset,
    is_group,
    library,
    members_under,
    names_in,
)


class Hdf5Tree:
    """Its arrays are h5py's low-level datasets, which are far quicker to open."""

    def __init__(self, opened: Any) -> None:
        self._root = opened.id
        self._latest: tuple[str, Any] = "", self._root

    def _find(self, path: str) -> Any:
        if path != self._latest[0]:  # an episode's group is asked for several times in a row
            self._latest = path, find(self._root, path)
        return self._latest[1]

    def names_in(self, path: str) -> list[str] | None:
        return names_in(group) if is_group(group := self._find(path)) else None

    def array(self, path: str) -> Any:
        return member if is_dataset(member := self._find(path)) else None

    def arrays_under(self, path: str) -> Arrays:
        return {names: each for names, each in members_under(self._find(path)) if is_dataset(each)}

    def attribute(self, path: str, name: str) -> Any:
        return library().Group(self._find(path or "/")).attrs.get(name)

    def read(self, array: Any, start: int, stop: int) -> Array:
        rows = slice(start, stop) if array.shape else ()
        values: Array = library().Dataset(array, readonly=True)[rows]
        return values

    describe = staticmethod(describe)
