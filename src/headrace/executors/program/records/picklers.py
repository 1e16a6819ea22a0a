"""Pickles one record, and notes the other records, the blobs and the files that it refers to.

`RecordPickler` sees every object, so it can tell when two records hold the same one. That is slow,
so it sets long containers aside as the record's *bulk*. A `_ReferencePickler` pickles the bulk into
a blob, at nearly pickle's own speed, and only when the bulk's digest is new.
"""

import enum
import io
import itertools
import pickle
from collections import Counter
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from headrace.data import tensors
from headrace.executors.program.bytecode import names, resets
from headrace.executors.program.bytecode.names import is_class
from headrace.executors.program.manifest import Key, PickleRecord
from headrace.executors.program.objects import (
    definitions,
    generators,
    handles,
    rebuilding,
    reducing,
    text_sets,
)
from headrace.executors.program.objects.rebuilding import Reduced
from headrace.executors.program.records import long_lists, omissions
from headrace.executors.program.records.omissions import OmittedAttribute
from headrace.executors.program.records.recording import (
    LIGHT_OBJECTS,
    LONG_CONTAINER,
    BlobReferences,
    Recording,
)
from headrace.support import _native
from headrace.support.system.memory_file import MemoryFile

SHARED_ARRAY_BYTES = 64_000
"""From this size on, an array becomes a blob, of which all workers map one copy."""

BYTES_PER_OBJECT = 100
"""In the weight of a light value, so many bytes count as one object."""

KeyOf = Callable[[Recording, Any], Key]
"""Gives the key of an object's own record, which it first makes if there is none."""

_VALUES = reducing.CONSTANTS | {range, slice}
_WITHOUT_IDENTITY = np.dtype, np.generic, enum.Enum, BuiltinFunctionType, MethodType, CodeType
_CONTAINERS = dict, list, set, tuple, frozenset


class _ReferencePickler(pickle.Pickler):
    """Replaces what lives elsewhere by a reference. Pickle never asks it about built-in values."""

    def __init__(self, recording: Recording, key: Key, key_of: KeyOf) -> None:
        self.stream = io.BytesIO()
        super().__init__(self.stream, 5)
        self.recording, self.key, self._key_of = recording, key, key_of
        self.holds: set[Key] = set()
        self.contents = BlobReferences([], [])
        self._equal_arrays: Counter[int] = Counter()
        # A long list brings the same few classes and functions again with each element.
        self._definitions: dict[int, Any] = {}
        self._plain_classes: set[type] = set()

    def refer_to(self, value: Any) -> Reduced | None:
        """How a worker finds `value`, or None for a definition that pickle can name."""
        recording = self.recording
        if issubclass(type(value), MemoryFile):
            recording.files[value.token] = value
            self.holds.add(value.token)
            return rebuilding.file, (value.token,)
        if recording.stands_alone(value):
            self.holds.add(self._key_of(recording, value))
            return rebuilding.value, (id(value),)
        recording.definitions.append((self.key, value))
        return None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind in self._plain_classes and id(value) not in self.recording.known.shared:
            return NotImplemented
        if id(value) in self._definitions:
            return self._definitions[id(value)]
        if kind is FunctionType or is_class(value):
            reduced = self._definitions[id(value)] = self._reduce_definition(value)
            return reduced
        if (
            names.is_module(value)
            or issubclass(kind, MemoryFile)
            or self.recording.stands_alone(value)
        ):
            self.contents.objects.append(value)
            if (reduced := self.refer_to(value)) is not None:
                return reduced
        reduced = self.reduce(value)
        if type(self) is _ReferencePickler and reducing.is_only_attributes(value, reduced):
            self._plain_classes.add(kind)
        return reduced

    def _reduce_definition(self, value: Any) -> Any:
        if str(value.__module__).startswith("headrace.") and names.is_found_by_name(value):
            return NotImplemented
        self.contents.objects.append(value)
        return self.refer_to(value) or definitions.reduce_named(value)

    def reduce(self, value: Any) -> Reduced | str:
        kind = type(value)
        is_large = kind in (np.ndarray, np.memmap) and value.nbytes >= SHARED_ARRAY_BYTES
        if (is_large or kind is np.memmap) and (mapped := handles.reduce_mapped(value)):
            return mapped
        if is_large and _native.is_plain_array(array := np.asarray(value)):
            return self._reduce_array(array)
        if tensors.is_tensor(value) and not value.is_cpu:
            self.recording.spend(LIGHT_OBJECTS + 1)  # A tensor on a device is never light.
        return reducing.reduce_object(value)

    def _reduce_array(self, array: np.ndarray[Any, Any]) -> Reduced:
        self.recording.spend(array.nbytes // BYTES_PER_OBJECT)
        digest = self.recording.digest_of_array(array)
        # Equal arrays must not share their memory, since a worker may write to one.
        self._equal_arrays[digest] += 1
        key = self.key, digest, array.dtype.itemsize, self._equal_arrays[digest]
        order = "F" if array.flags.f_contiguous else "C"
        self.recording.known.blobs.offer(key, array.T if order == "F" else array)
        self.holds.add(key)
        self.contents.blobs.append(key)
        return rebuilding.array, (key, array.dtype, array.shape, order, array.flags.writeable)


class RecordPickler(_ReferencePickler):
    def __init__(self, recording: Recording, key: Key, key_of: KeyOf, *, engine: bool) -> None:
        super().__init__(recording, key, key_of)
        self._engine = engine
        self._bulk: dict[int, tuple[int, Any, int]] = {}
        self._attributes: dict[int, OmittedAttribute] = {}
        self.owned: list[int] = []

    def record(self, what: Any) -> PickleRecord:
        reduced = self._reduce_own(what) if id(what) == self.key else what
        create, arguments, *filling = reducing.with_lists(reduced)
        self.dump((create, arguments))
        self.dump(filling)
        bulk = self._pack_bulk() if self._bulk else None
        return PickleRecord(self.stream.getvalue(), frozenset(self.holds), bulk)

    def _reduce_own(self, value: Any) -> Reduced:
        kind = type(value)
        if _is_long(value):
            if (shared := self._as_shared_list(value)) is not None:
                return shared
            if self._add_to_bulk(value):
                return rebuilding.same, (_InBulk(value),)
        if kind is dict:
            return dict, (), None, None, value.items()
        if kind is list:
            return list, (), None, value
        if text_sets.is_text_set(value):
            return text_sets.in_order, (kind, list(value))
        if kind in _CONTAINERS:
            return kind, (list(value),)
        reduced = self.reduce(value)
        return (pickle.loads, (pickle.dumps(value),)) if isinstance(reduced, str) else reduced

    def reduce(self, value: Any) -> Reduced | str:
        reduced = super().reduce(value)
        kind = type(value)
        if kind is MethodType:
            self.recording.bound_methods.add(getattr(value, "__name__", ""))
        if len(reduced) < 3 or type(state := reduced[2]) is not dict or reducing.is_engine(kind):
            return reduced
        if not hasattr(kind, "__setstate__"):
            self.recording.allow_sharing(state.values())
        if not omissions.may_have_omissions(kind):
            return reduced
        for name, each in state.items():
            if type(each) not in _VALUES:
                self._attributes[id(each)] = OmittedAttribute(kind, name, type(each))
            if resets.is_blank(each):
                self.recording.blanks[name].add(self.key)
            elif type(each) not in _VALUES and generators.is_generator(each):
                self.recording.generator_holders.append(value)
        if self.recording.omitted:
            state = omissions.without(self.recording.omitted, kind, state)
        return *reduced[:2], state, *reduced[3:]

    def persistent_id(self, value: Any) -> Any:
        kind, recording = type(value), self.recording
        if kind in _VALUES:
            recording.spend(1 + (len(value) // BYTES_PER_OBJECT if kind is bytes else 0))
            return None
        recording.spend(1)
        identity = id(value)
        if identity in self._attributes:
            recording.attributes.append((self._attributes.pop(identity), value))
        if kind is _InBulk:
            return [self._bulk[id(value.container)][0]]
        if kind is pickle.PickleBuffer and value.raw().nbytes >= SHARED_ARRAY_BYTES:
            return self._reduce_array(np.frombuffer(value.raw(), np.uint8))[1]
        if kind is FunctionType or is_class(value) or issubclass(kind, _WITHOUT_IDENTITY):
            return None
        is_small = kind in (tuple, frozenset) and len(value) < LONG_CONTAINER
        if is_small and not text_sets.is_text_set(value):
            return None
        if self._has_record(value):
            self.holds.add(self._key_of(recording, value))
            return identity
        if names.is_module(value) or issubclass(kind, MemoryFile):
            return None
        if identity not in recording.owners:
            recording.owners[identity] = self.key, value
            self.owned.append(identity)
        elif recording.owners[identity][0] != self.key:
            recording.share(value)
            return identity  # This pass is void, so it need go no further here.
        return [self._bulk[identity][0]] if _is_long(value) and self._add_to_bulk(value) else None

    def _has_record(self, value: Any) -> bool:
        recording, identity, kind = self.recording, id(value), type(value)
        if identity in recording.objects or identity in recording.known.shared:
            return True
        if identity in recording.elements or identity in recording.long_lists:
            return True
        if text_sets.is_text_set(value):
            return True
        if self._engine and kind.__dictoffset__ and not reducing.is_engine(kind):
            if identity in recording.owners:  # Another record has a copy of it.
                recording.share(value)
            return not names.is_module(value)
        return kind not in _CONTAINERS and recording.stands_alone(value)

    def _add_to_bulk(self, container: Any) -> bool:
        if id(container) not in self._bulk:
            self.recording.spend(len(container))
            try:
                digest = self.recording.digest_of(container)
            except ValueError:  # It is nested too deeply for that.
                return False
            self._bulk[id(container)] = len(self._bulk), container, digest
        return True

    def _pack_bulk(self) -> Key:
        _, containers, digests = zip(*self._bulk.values(), strict=True)
        key = "bulk", digests, self.key
        if not self._reuse(key):
            pickler = _ReferencePickler(self.recording, key, self._key_of)
            pickler.dump(containers)
            self._keep(key, pickler, {key: pickler.stream.getbuffer()})
        return key

    def _as_shared_list(self, items: Any) -> Reduced | None:
        recording = self.recording
        if id(items) not in recording.elements and id(items) not in recording.long_lists:
            return None
        recording.spend(len(items))
        try:
            key = "list", recording.digest_of(items), self.key
        except ValueError:
            return None
        ends = key, "ends"
        if not self._reuse(key):
            pickler = _ReferencePickler(recording, key, self._key_of)
            if (numbers := long_lists.as_numbers(items)) is not None:
                self._keep(key, pickler, {(key, numbers.dtype.str): numbers})
            elif long_lists.are_independent(items, _ReferencePickler(recording, key, self._key_of)):
                data, offsets = long_lists.pickle_each(items, pickler)
                self._keep(key, pickler, {ends: offsets, (key, "|u1"): data})
            else:
                return None
        blobs = recording.known.contents[key].blobs
        data_key: Any = blobs[-1]
        return rebuilding.shared_list, (data_key, ends if ends in blobs[-2:] else None, data_key[1])

    def _keep(self, key: Key, pickler: _ReferencePickler, blobs: dict[Key, Any]) -> None:
        known = self.recording.known
        objects = list({id(each): each for each in pickler.contents.objects}.values())
        keys = [*pickler.contents.blobs, *itertools.starmap(known.blobs.offer, blobs.items())]
        known.contents[key] = BlobReferences(objects, keys)
        self._reuse(key)

    def _reuse(self, key: Key) -> bool:
        """Whether the blobs of `key` exist. If so, this record now holds what they refer to."""
        contents = self.recording.known.contents.get(key)
        if contents is None:
            return False
        self.holds.update([key, *contents.blobs])
        for value in contents.objects:
            self.refer_to(value)
        return True


class _InBulk(NamedTuple):
    container: Any


def _is_long(value: Any) -> bool:
    kind = type(value)
    is_container = kind in _CONTAINERS or (
        kind.__module__ == "collections" and kind.__base__ is dict
    )
    return is_container and len(value) >= LONG_CONTAINER
