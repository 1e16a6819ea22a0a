"""Cuts a graph of objects into records.

An object has a record of its own if it must keep its identity or its state while what holds it
changes: functions, classes, random generators, the objects that stages hold, and whatever two
records share. Sharing shows only during a pass, so a pass that finds more must be made again.

Looking at each object from Python is slow. So long containers are only digested, natively, and are
pickled again when their digest has changed.
"""

from __future__ import annotations

import contextlib
import pickle
from collections import defaultdict
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from headrace import _native
from headrace.executors.program.bytecode import names, resets
from headrace.executors.program.manifest import Key, PickleRecord
from headrace.executors.program.objects import generators, long_lists, memos, rebuilding, reducing
from headrace.executors.program.objects.memos import Memoised
from headrace.executors.program.objects.reducing import is_class
from headrace.executors.program.records.blobs import BlobStore
from headrace.executors.program.records.omissions import OmittedAttribute
from headrace.executors.program.records.picklers import LIGHT_OBJECTS, BlobReferences, RecordPickler
from headrace.support.system.memory_file import MemoryFile

# A list that the user's code holds is no true list once it is shared, so that must be worth it.
LONG_LIST_OF_USER = 50_000


class TooLarge(pickle.PicklingError):
    """For a value that was to be light."""


class RecordCache:
    """What a pass leaves for the next. It keeps objects alive, and so their ids unique."""

    def __init__(self) -> None:
        self.blobs = BlobStore()
        self.shared: dict[int, Any] = {}
        self.contents: dict[Key, BlobReferences] = {}
        self.lists: dict[int, long_lists.ListVersion] = {}
        self.arrays: dict[int, tuple[Any, int]] = {}
        """Digests. Those of writable arrays hold for one snapshot only."""

        self.kept: list[Any] = []


class Recording:
    """One pass. `elements` are the lists that sources read, by id."""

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
        self.omitted: dict[OmittedAttribute, str] = {}
        """The attributes that cannot be pickled, each with the reason."""

        self.attributes: list[tuple[OmittedAttribute, Any]] = []
        """Those that could be omitted, with their values, in the order in which they were met."""

        self.bound_methods: set[str] = set()
        self.blanks: defaultdict[str, set[Key]] = defaultdict(set)
        """For the name of each attribute that is None or empty, the records that have it."""

        self.generator_holders: list[Any] = []
        self._room: float = np.inf

    def add(self, key: Key, value: Any, *, engine: bool = False, light: bool = False) -> None:
        """Makes a record under `key`. If it is to be `light`, a large value raises."""
        self._room = LIGHT_OBJECTS if light else np.inf
        self.allow_sharing([value])
        self._write(key, (rebuilding.same, (value,)), engine=engine)

    def add_omitting(self, key: Key, value: Any, *, engine: bool = False) -> None:
        """As `add`, but objects of the user's go without the attributes that cannot be pickled."""
        while True:
            self.attributes = []
            try:
                return self.add(key, value, engine=engine)
            except Exception:
                if not self._omit_the_culprit():
                    raise

    def _omit_the_culprit(self) -> bool:
        """Of nested attributes, the innermost was met last."""
        for attribute, value in reversed(self.attributes):
            trial = Recording(self.known, self.elements)
            trial.omitted = self.omitted
            try:
                trial.add(None, value)
            except Exception as error:
                is_new = attribute not in self.omitted
                self.omitted[attribute] = str(error)
                return is_new
        return False

    def spend(self, objects: int) -> None:
        self._room -= objects
        if self._room < 0:
            raise TooLarge("it is large, and no code of the pipeline names it")

    def allow_sharing(self, values: Any) -> None:
        """For values that only Python code will see."""
        for value in values:
            if type(value) is list and len(value) >= LONG_LIST_OF_USER:
                self.long_lists.add(id(value))

    def stands_alone(self, value: Any) -> bool:
        """Whether it has its own record, wherever it is met."""
        kind = type(value)
        if kind is FunctionType or is_class(value):
            return reducing.travels_by_value(value)
        is_code = kind is Memoised or (names.is_module(value) and not _is_imported(value))
        return is_code or id(value) in self.known.shared or generators.is_generator(value)

    def key_of(self, value: Any) -> Key:
        key = id(value)
        if key not in self.objects:
            self.objects[key] = value
            try:
                self._write_object(key, value)
            except BaseException:
                del self.objects[key]
                raise
        return key

    def _write_object(self, key: Key, value: Any) -> None:
        kind = type(value)
        if kind is FunctionType or kind is Memoised or is_class(value):
            self.definitions.append((key, value))
        if kind is FunctionType:
            try:
                self.allow_sharing(reducing.closure_of(value).values())
                self._write(key, reducing.reduce_function(value))
            except Exception:
                if not names.is_found_by_name(value):
                    raise
                self._write(key, reducing.reduce_by_name(value))
        elif kind is Memoised:
            self._write_memoised(key, value)
        elif is_class(value):
            self.allow_sharing(vars(value).values())
            for name, member in vars(value).items():
                if resets.is_blank(member):
                    self.blanks[name].add(key)
            self._write(key, reducing.reduce_class(value))
        else:
            self._write(key, value, engine=reducing.is_engine(kind) or key in self.elements)

    def _write_memoised(self, key: Key, function: Any) -> None:
        """A worker computes for itself the results that are large, or cannot be pickled."""
        if reducing.is_own(function) and (results := memos.singletons_of(function)):
            room, self._room = self._room, LIGHT_OBJECTS
            try:
                with contextlib.suppress(Exception):
                    return self._write(key, memos.reduce_memoised(function, results))
            finally:
                self._room = room
        by_value = reducing.travels_by_value(function)
        return self._write(key, memos.reduce_memoised(function, []) if by_value else function)

    def _write(self, key: Key, what: Any, *, engine: bool = False) -> None:
        """`what` is the object of that key, or else how to make the record's value."""
        pickler = RecordPickler(self, key, engine)
        try:
            self.records[key] = pickler.record(what)
        except BaseException:
            for identity in pickler.owned:
                del self.owners[identity]
            raise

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
            return self._identity(value)
        return reducing.contents_of(value)

    def _identity(self, value: Any) -> int:
        if not is_class(value):
            self.known.kept.append(value)
        return id(value)


def _is_imported(module: Any) -> bool:
    return names.importable(names.variables_of(module).get("__name__")) is not None
