"""Cuts a graph of objects into records.

An object has a record of its own if it must keep its identity or its state while what holds it
changes: functions, classes, random generators, the objects that stages hold, and whatever two
records share. Sharing shows only during a pass, so a pass that finds more must be made again.
"""

import contextlib
from types import FunctionType
from typing import Any

import numpy as np

from headrace.executors.program.bytecode import names, resets
from headrace.executors.program.bytecode.names import is_class
from headrace.executors.program.manifest import Key
from headrace.executors.program.objects import definitions, memos, rebuilding, reducing
from headrace.executors.program.objects.memos import Memoised
from headrace.executors.program.records.picklers import RecordPickler
from headrace.executors.program.records.recording import LIGHT_OBJECTS, Recording


def add(
    recording: Recording, key: Key, value: Any, *, engine: bool = False, light: bool = False
) -> None:
    """Makes a record under `key`. If the value is to be `light`, a large one raises.

    With `engine`, the value is Headrace's own, and each of the user's objects in it gets a record.
    """
    recording.room = LIGHT_OBJECTS if light else np.inf
    recording.allow_sharing([value])
    _write(recording, key, (rebuilding.same, (value,)), engine=engine)


def add_omitting(recording: Recording, key: Key, value: Any, *, engine: bool = False) -> None:
    """As `add`, but objects of the user's go without the attributes that cannot be pickled."""
    while True:
        recording.attributes = []
        try:
            return add(recording, key, value, engine=engine)
        except Exception:
            if not _omit_the_culprit(recording):
                raise


def _omit_the_culprit(recording: Recording) -> bool:
    """Whether it has found one more attribute to omit. It tries the innermost first."""
    for attribute, value in reversed(recording.attributes):
        trial = Recording(recording.known, recording.elements)
        trial.omitted = recording.omitted
        try:
            add(trial, None, value)
        except Exception as error:
            is_new = attribute not in recording.omitted
            recording.omitted[attribute] = str(error)
            return is_new
    return False


def _key_of(recording: Recording, value: Any) -> Key:
    key = id(value)
    if key not in recording.objects:
        recording.objects[key] = value
        try:
            _write_object(recording, key, value)
        except BaseException:
            del recording.objects[key]
            raise
    return key


def _write_object(recording: Recording, key: Key, value: Any) -> None:
    kind = type(value)
    if kind is FunctionType or kind is Memoised or is_class(value):
        recording.definitions.append((key, value))
    if kind is FunctionType:
        try:
            recording.allow_sharing(reducing.closure_of(value).values())
            _write(recording, key, definitions.reduce_function(value))
        except Exception:
            if not names.is_found_by_name(value):
                raise
            _write(recording, key, definitions.reduce_by_name(value))
    elif kind is Memoised:
        _write_memoised(recording, key, value)
    elif is_class(value):
        recording.allow_sharing(vars(value).values())
        for name, member in vars(value).items():
            if resets.is_blank(member):
                recording.blanks[name].add(key)
        _write(recording, key, definitions.reduce_class(value))
    else:
        _write(recording, key, value, engine=reducing.is_engine(kind) or key in recording.elements)


def _write_memoised(recording: Recording, key: Key, function: Any) -> None:
    """A worker computes for itself the results that are large, or cannot be pickled."""
    if reducing.is_own(function) and (results := memos.singletons_of(function)):
        room, recording.room = recording.room, LIGHT_OBJECTS
        try:
            with contextlib.suppress(Exception):
                return _write(recording, key, memos.reduce_memoised(function, results))
        finally:
            recording.room = room
    by_value = definitions.travels_by_value(function)
    return _write(recording, key, memos.reduce_memoised(function, []) if by_value else function)


def _write(recording: Recording, key: Key, what: Any, *, engine: bool = False) -> None:
    """`what` is the object of that key, or else how to make the record's value."""
    pickler = RecordPickler(recording, key, _key_of, engine=engine)
    try:
        recording.records[key] = pickler.record(what)
    except BaseException:
        for identity in pickler.owned:
            del recording.owners[identity]
        raise
