"""The variables that workers are given, each in the best form in which it can travel.

A value goes as a constant, or else as a record. If it cannot be pickled, a plain holder goes in
parts, and anything else is marked as missing. A worker then keeps the value that its own import has
made, unless that is known to differ, in which case any use of it raises. No worker imports the
script, so a needed variable of the script that cannot travel raises at once.
"""

import enum
import gc
import marshal
import pickle
from collections import defaultdict
from typing import Any, NamedTuple

from headrace.executors.program.bytecode import names, resets, usage
from headrace.executors.program.bytecode.names import is_class
from headrace.executors.program.manifest import (
    Constant,
    InRecord,
    Key,
    Missing,
    Parts,
    Slot,
    Value,
    kind_of,
)
from headrace.executors.program.objects import definitions, handles, reducing
from headrace.executors.program.records import recorder
from headrace.executors.program.records.recording import LONG_CONTAINER, Recording, TooLarge
from headrace.executors.program.survey import members

MOST_PART_LEVELS = 6
"""How deeply a value that cannot travel whole is taken apart."""


class Variable(NamedTuple):
    """As a key, it names the variable's record."""

    module: str
    slot: Slot
    path: tuple[Any, ...] = ()
    """Within its value, where that travels in parts."""


Unpicklable = dict[Variable, tuple[Any, bool]]
"""The values that cannot travel, each with whether the trainer has replaced the import's."""


class VariableTable:
    def __init__(self, recording: Recording, unpicklable_before: Unpicklable) -> None:
        self._recording = recording
        self._unpicklable_before = unpicklable_before
        self.unpicklable: Unpicklable = {}
        self.variables: defaultdict[str, dict[Slot, Value]] = defaultdict(dict)
        self.reads: defaultdict[Key, set[Key]] = defaultdict(set)
        """From records and definitions to the variables and definitions that they name."""

        self.added: set[Variable] = set()
        self.patched: set[Variable] = set()
        self.assigned: set[str] = set()
        """The names to which the pipeline's code assigns."""

        self.namespaces: list[Any] = []
        """Where the light variables were found, and those of them that could not travel."""

        self.blanks: defaultdict[str, set[Variable]] = defaultdict(set)
        """By name, the needed variables that are None or empty."""

        self._large: set[Variable] = set()
        self._missing: list[tuple[dict[Any, Value], Any, Variable, Any]] = []

    def add(
        self,
        reader: Key,
        module: str,
        slot: Slot,
        value: Any,
        *,
        light: bool = False,
        merged: bool = False,
    ) -> None:
        """Adds a variable that `reader` names. `merged` is for a library's registry."""
        variable = Variable(module, slot)
        self.reads[reader].add(variable)
        if variable in self.added:
            return
        self.added.add(variable)
        if members.is_defined_there(value, module, slot):
            self._recording.definitions.append((variable, value))
            if is_class(value) or not definitions.travels_by_value(value):
                return
        if not light and not merged and resets.is_blank(value):
            self.blanks[slot[1]].add(variable)
        values = self.variables[module]
        self._put(values, slot, variable, value, light)
        if merged and isinstance(values[slot], InRecord):
            values[slot] = InRecord(variable, merged=True)

    def add_enum(self, reader: Key, cls: type[enum.Enum], *, light: bool) -> None:
        """Adds the attributes of an enum and of its members, which stay those of the import."""
        self.namespaces += gc.get_referents(vars(cls))
        for name, value in list(vars(cls).items()):
            if not (name.endswith("_") or name in cls.__members__ or members.is_descriptor(value)):
                self.add(reader, cls.__module__, (cls.__qualname__, name), value, light=light)
        for name, member in cls.__members__.items():
            self.namespaces.append(vars(member))
            owner = f"{cls.__qualname__}.{name}"
            for attribute, value in definitions.attributes_of(member).items():
                self.add(reader, cls.__module__, (owner, attribute), value, light=light)

    def _put(
        self, values: dict[Any, Value], name: Any, variable: Variable, value: Any, light: bool
    ) -> None:
        if reducing.is_constant(value) and type(value) is not tuple:
            values[name] = Constant(marshal.dumps(value, 2))
            return
        is_of_a_script = not light and names.importable(variable.module) is None
        try:
            if is_of_a_script:
                recorder.add_omitting(self._recording, variable, value)
            else:
                recorder.add(self._recording, variable, value, light=light)
            values[name] = InRecord(variable)
            return
        except Exception as error:
            if is_of_a_script:
                raise pickle.PicklingError(
                    f"{error} (in the variable {variable.slot[1]})"
                ) from error
            if isinstance(error, TooLarge):
                self._large.add(variable)
            missing = Missing(kind_of(value), str(error), made_on_demand=False, replaced=False)
        parts = _parts_of(value) if len(variable.path) < MOST_PART_LEVELS else None
        self.namespaces += [value] if parts is None else [value, *gc.get_referents(value)]
        if parts is None:
            values[name] = missing
        else:
            values[name] = split = Parts(missing, {})
            self._recording.definitions.append((variable, type(value)))
            for key, part in parts.items():
                inner = variable._replace(path=(*variable.path, key))
                self.reads[variable].add(inner)
                self._put(split.parts, key, inner, part, light)
        self._missing.append((values, name, variable, value))

    def judge_the_missing(self) -> None:
        """Decides where a worker's own value may stand in. All code must have been followed."""
        for values, name, variable, value in self._missing:
            values[name] = self._judged(values[name], variable, value)
        self._missing.clear()

    def _judged(self, sent: Any, variable: Variable, value: Any) -> Value:
        module, name = names.importable(variable.module), variable.slot[1]
        if module is not None and names.is_library(module):
            on_demand, replaced = variable not in self.patched or name in self.assigned, False
        else:
            on_demand = not self.assigned.isdisjoint([name, *variable.path[-2:]])
            before, replaced = self._unpicklable_before.get(variable, (value, False))
            replaced = replaced or before is not value
            replaced = replaced or (not variable.path and usage.is_rebound(module, name))
            replaced |= handles.only_writes(value)  # The worker's own leads nowhere.
            replaced |= variable in self._large and usage.is_changed_after_import(module, name)
        self.unpicklable[variable] = value, replaced
        if isinstance(sent, Parts):
            return sent._replace(whole=sent.whole._replace(made_on_demand=on_demand))
        judged: Missing = sent._replace(made_on_demand=on_demand, replaced=replaced)
        return judged


def _parts_of(value: Any) -> dict[Any, Any] | None:
    """The items or attributes of a plain holder. Half of a library's object would be of no use."""
    kind = type(value)
    if issubclass(kind, dict):
        parts = dict(dict.items(value))
    elif reducing.is_namespace(kind) or (
        kind.__dictoffset__ and all(map(reducing.is_own, kind.__mro__[:-1]))
    ):
        parts = dict(object.__getattribute__(value, "__dict__"))
    else:
        return None
    return parts if len(parts) < LONG_CONTAINER and all(map(reducing.is_constant, parts)) else None
