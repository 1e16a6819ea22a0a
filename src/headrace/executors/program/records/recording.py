"""What one pass over the program has found, and what it leaves for the next.

Looking at each object from Python is slow. So long containers and large arrays are only digested,
natively, and are pickled or copied again when their digest has changed.
"""

from __future__ import annotations

import pickle
from collections import defaultdict
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from headrace.executors.program.bytecode import index, names
from headrace.executors.program.bytecode.names import is_class
from headrace.executors.program.manifest import Key, PickleRecord
from headrace.executors.program.objects import definitions, generators, rebuilding, reducing
from headrace.executors.program.objects.memos import Memoised
from headrace.executors.program.records import long_lists
from headrace.executors.program.records.blobs import BlobStore
from headrace.executors.program.records.omissions import OmittedAttribute
from headrace.support import _native
from headrace.support.system.memory_file import MemoryFile

LONG_CONTAINER = 1000
"""From this length on, a container is digested natively, and pickled only if it has changed."""

LIGHT_OBJECTS = 10_000
"""The most objects in a *light* value, which is one that is sent only in case it is needed."""

# A list that the user's code holds is no true list once it is shared, so that must be worth it.
LONG_LIST_OF_USER = 50_000


class TooLarge(pickle.PicklingError):
    """A value that was to be light has too many objects."""


class BlobReferences(NamedTuple):
    """What a long container's pickle refers to."""

    objects: list[Any]
    blobs: list[Key]


class RecordCache:
    """What a pass leaves for the next. It keeps objects alive, and so their ids unique."""

    def __init__(self) -> None:
        self.blobs = BlobStore()
        self.shared: dict[int, Any] = {}
        """The objects that several records hold, and that so need a record of their own."""

        self.contents: dict[Key, BlobReferences] = {}
        self.lists: dict[int, long_lists.ListVersion] = {}
        self.arrays: dict[int, tuple[Any, int]] = {}
        """Large arrays with their digests. That of a writable one holds for one snapshot only."""

        self.kept: list[Any] = []
        """Objects whose ids have gone into the latest digests."""

    def forget_writable_arrays(self) -> None:
        trusted = {} if self.arrays and index.unlocks_arrays() else self.arrays
        self.arrays = {key: each for key, each in trusted.items() if _is_frozen(each[0])}

    def keep_only(self, used: set[Key], recording: Recording) -> None:
        self.shared = {key: each for key, each in self.shared.items() if key in recording.objects}
        self.contents = {key: each for key, each in self.contents.items() if key in used}
        self.lists = {key: each for key, each in self.lists.items() if key in recording.digested}
        self.arrays = {key: each for key, each in self.arrays.items() if key in recording.digested}


class Recording:
    """The state of one pass. `elements` are the lists that sources read, by id."""

    def __init__(self, known: RecordCache, elements: dict[int, Any]) -> None:
        self.known = known
        self.elements = elements
        self.records: dict[Key, PickleRecord] = {}
        self.objects: dict[Key, Any] = {}
        self.files: dict[Key, MemoryFile] = {}
        self.definitions: list[tuple[Key, Any]] = []
        """The functions, classes and modules met, each with the record that refers to it."""

        self.found_sharing = False
        self.long_lists: set[int] = set()
        self.digested: set[Key] = set()
        self.owners: dict[int, tuple[Key, Any]] = {}
        """By id, each mutable object that lies within a record, with the key of that record."""

        self.omitted: dict[OmittedAttribute, str] = {}
        """The attributes that cannot be pickled, each with the reason."""

        self.attributes: list[tuple[OmittedAttribute, Any]] = []
        """Those that could be omitted, with their values, in the order in which they were met."""

        self.bound_methods: set[str] = set()
        self.blanks: defaultdict[str, set[Key]] = defaultdict(set)
        """For the name of each attribute that is None or empty, the records that have it."""

        self.generator_holders: list[Any] = []
        self.room: float = np.inf
        """How many more objects the value that is being added may have."""

    def share(self, value: Any) -> None:
        """Notes that a second record holds `value`, which makes this pass void."""
        self.known.shared[id(value)], self.found_sharing = value, True

    def spend(self, objects: int) -> None:
        self.room -= objects
        if self.room < 0:
            raise TooLarge("it is large, and no code of the pipeline names it")

    def allow_sharing(self, values: Any) -> None:
        """Lets long lists among `values` be `SharedList`s, since only Python code sees them."""
        for value in values:
            if type(value) is list and len(value) >= LONG_LIST_OF_USER:
                self.long_lists.add(id(value))

    def stands_alone(self, value: Any) -> bool:
        """Whether `value` has a record of its own, wherever it is met."""
        kind = type(value)
        if kind is FunctionType or is_class(value):
            return definitions.travels_by_value(value)
        is_code = kind is Memoised or (
            names.is_module(value)
            and names.importable(names.variables_of(value).get("__name__")) is None
        )
        return is_code or id(value) in self.known.shared or generators.is_generator(value)

    def digest_of_array(self, array: np.ndarray[Any, Any]) -> int:
        arrays = self.known.arrays
        if id(array) not in arrays:
            # The transpose of an array in Fortran order has the same bytes, and needs no copy.
            in_order = array.T if array.flags.f_contiguous else array
            arrays[id(array)] = array, _native.digest(in_order, rebuilding.same)
        self.digested.add(id(array))
        return arrays[id(array)][1]

    def digest_of(self, container: Any) -> int:
        if type(container) in (list, tuple):
            self.digested.add(id(container))
            version = long_lists.version_of(container, self.known.lists)
            if version is not None:
                return version
        return _native.digest(container, self._describe)

    def _describe(self, value: Any) -> Any:
        kind = type(value)
        if (
            is_class(value)
            or kind in (FunctionType, BuiltinFunctionType, MemoryFile)
            or long_lists.never_changes(kind)
            or self.stands_alone(value)
        ):
            if not is_class(value):
                self.known.kept.append(value)
            return id(value)
        return reducing.contents_of(value)


def _is_frozen(array: np.ndarray[Any, Any]) -> bool:
    while isinstance(array.base, np.ndarray) and not array.flags.writeable:
        array = array.base
    return not array.flags.writeable and (array.base is None or isinstance(array.base, bytes))
