"""Finds the variables, of modules and of classes, that a worker must be given.

Those that the pipeline's code names are *needed*, and are followed to the code that they hold. Code
can also reach a variable in ways that do not show, as through `getattr` or the name of a module in
a config. So all other variables of the user's modules are sent too, if they are light.
"""

from __future__ import annotations

import argparse
import enum
import functools
import gc
import marshal
import pickle
import sys
from collections import defaultdict
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from headrace.executors.program import counters
from headrace.executors.program.bytecode import names, resets, writes
from headrace.executors.program.checks import hashing
from headrace.executors.program.manifest import (
    PLAN,
    Constant,
    InRecord,
    Key,
    Missing,
    Parts,
    Slot,
    Value,
    kind_of,
)
from headrace.executors.program.modules import patches
from headrace.executors.program.objects import handles, reducing
from headrace.executors.program.objects.memos import Memoised
from headrace.executors.program.objects.reducing import is_class
from headrace.executors.program.records import omissions
from headrace.executors.program.records.picklers import LONG_CONTAINER
from headrace.executors.program.records.recorder import Recording, TooLarge
from headrace.support.modules import SCRIPT

# How many calls into a library are followed, in search of the registries that it reads.
LIBRARY_CALLS = 3
MOST_PART_LEVELS = 6

_METHODS = FunctionType, Memoised, staticmethod, classmethod, property, functools.cached_property


class Variable(NamedTuple):
    """As a key, it names the variable's record."""

    module: str
    slot: Slot
    path: tuple[Any, ...] = ()
    """Within its value, where that travels in parts."""


class CodeSurvey:
    """`unpicklable` has the values that could not travel before, to tell if one was replaced."""

    def __init__(self, recording: Recording, unpicklable: dict[Variable, tuple[Any, bool]]) -> None:
        self._packer = recording
        self._unpicklable_before = unpicklable
        self.unpicklable: dict[Variable, tuple[Any, bool]] = {}
        self.variables: defaultdict[str, dict[Slot, Value]] = defaultdict(dict)
        self.reads: defaultdict[Key, set[Key]] = defaultdict(set)
        """From records and definitions to the variables and definitions that they name."""

        self.libraries: set[str] = set()
        """The packages that the pipeline's code names."""

        self.added: set[Variable] = set()
        self.assigned: set[str] = set()
        """The names to which the pipeline's code assigns."""

        self.namespaces: list[Any] = []
        """Where the light variables were found, and those of them that could not travel."""

        self.script_values: list[tuple[dict[str, Any], tuple[str, ...]]] = []
        """A script's globals, with those of their names that light functions read."""

        self.counters: set[Slot] = set()
        self._classes: list[type] = []
        self._functions: list[FunctionType] = []
        """The user's, which the pipeline's code reaches."""

        self.blanks: defaultdict[str, set[Variable]] = defaultdict(set)
        """By name, the needed variables that are None or empty."""

        self._patched: set[Variable] = set()
        self._large: set[Variable] = set()
        self._light = False
        self._followed: dict[int, int] = {}
        self._modules: dict[str, ModuleType] = {}
        self._attributes: set[str] = set()
        self._missing: list[tuple[dict[Any, Value], Any, Variable, Any]] = []

    def follow_code(self) -> None:
        """Adds what the records so far need, and what that needs in turn."""
        definitions = self._packer.definitions
        while definitions:
            while definitions:
                self._follow(*definitions.pop())
            for name, module in list(self._modules.items()):
                variables = names.variables_of(module)
                for attribute in sorted(self._attributes.intersection(variables)):
                    self.add(("code", id(module)), name, ("", attribute), variables[attribute])

    def subclasses(self) -> list[type]:
        """Of the classes that it names, if the pipeline's code asks a class for them."""
        if "__subclasses__" not in self._attributes:
            return []
        found = list(self._classes)
        for cls in found:
            below: list[type] = type.__subclasses__(cls)
            found += [each for each in below if each not in found]
        return [each for each in found[len(self._classes) :] if reducing.is_own(each)]

    def refuse_omissions_in_use(self) -> None:
        """A worker would raise at the use, but the user's code may catch that."""
        recording = self._packer
        if recording.omitted:
            in_use = omissions.attributes_in_use(self._functions, recording.bound_methods)
            for attribute, reason in recording.omitted.items():
                if attribute.name in in_use and not omissions.is_made_on_demand(attribute):
                    raise pickle.PicklingError(f"{reason.rstrip('.')} (in {attribute})")

    def run_by_workers(self) -> list[FunctionType]:
        return omissions.run_by_workers(self._functions, self._packer.bound_methods)

    def add_patches(self) -> None:
        """They count as needed, since any code of a library may read them."""
        self._light = True
        for module, slot, value in patches.assigned():
            self._patched.add(Variable(module, slot))
            self.add(PLAN, module, slot, value)
        self.follow_code()
        self._light = False

    def add_the_rest(
        self, modules: dict[str, ModuleType], patched: dict[str, dict[str, Any]]
    ) -> None:
        self._light = True
        for name, functions in patched.items():
            for attribute, function in functions.items():
                self.add(None, name, ("", attribute), function)
        for name, module in modules.items():
            self._add_data(name, "", names.variables_of(module))
        self.follow_code()

    def judge_the_missing(self) -> None:
        for values, place, variable, value in self._missing:
            values[place] = self._judged(values[place], variable, value)
        self._missing.clear()

    def _add_data(self, module: str, owner: str, variables: Any) -> None:
        self.namespaces += gc.get_referents(variables) if owner else [variables]  # past the proxy
        for name, value in list(variables.items()):
            if _is_special(name) or names.is_module(value):
                continue
            place = Variable(module, (owner, name))
            if is_class(value) and _is_defined_there(value, place):
                if issubclass(value, enum.Enum):
                    self._add_enum(None, value)
                else:
                    self._add_data(module, value.__qualname__, vars(value))
            elif not _is_made_by_import(value, place):
                self.add(None, module, place.slot, value)

    def _add_enum(self, reader: Key, cls: type[enum.Enum]) -> None:
        """Its members stay those of the import, but they and the class may have attributes."""
        self.namespaces += gc.get_referents(vars(cls))
        for name, value in list(vars(cls).items()):
            if not (name.endswith("_") or name in cls.__members__ or _is_descriptor(value)):
                self.add(reader, cls.__module__, (cls.__qualname__, name), value)
        for name, member in cls.__members__.items():
            self.namespaces.append(vars(member))
            for attribute, value in reducing.attributes_of(member).items():
                self.add(reader, cls.__module__, (f"{cls.__qualname__}.{name}", attribute), value)

    def _follow(self, reader: Key, definition: Any, calls: int = 0) -> None:
        code = "code", id(definition)
        self.reads[reader].add(code)
        if self._followed.get(id(definition), LIBRARY_CALLS + 1) <= calls:
            return
        self._followed[id(definition)] = calls
        if names.is_module(definition):
            name = names.variables_of(definition)["__name__"]
            if names.is_library(definition):
                self._note_library(name)
            elif not self._light:
                self._modules[name] = definition
        elif is_class(definition):
            self._follow_class(code, definition)
        else:
            # A library's decorator hides the function that it wraps.
            if (wrapped := vars(definition).get("__wrapped__")) is not None:
                self._meet(code, wrapped, calls)
            if type(definition) is FunctionType and reducing.is_own(definition):
                self._follow_function(code, definition)
            elif type(definition) is FunctionType:
                self._follow_library(code, definition, calls)

    def _meet(self, reader: Key, value: Any, calls: int = 0) -> None:
        if type(value) in (FunctionType, Memoised):
            self._follow(reader, value, calls)

    def _note_library(self, module: object) -> None:
        if not self._light:
            self.libraries.add(str(module).partition(".")[0])

    def _follow_class(self, code: Key, cls: type) -> None:
        self._packer.definitions += [(code, base) for base in cls.__bases__]
        if not reducing.is_own(cls):
            self._note_library(cls.__module__)
            return
        if not self._light:
            self._classes.append(cls)
            self.counters |= counters.counters_of(cls)
        if names.is_found_by_name(cls) and not self._light:
            for name, member in list(vars(cls).items()):
                if type(member) in _METHODS:
                    if _is_generated(member) or name == "__del__":
                        continue
                elif _is_special(name) or issubclass(cls, enum.Enum) or _is_descriptor(member):
                    continue
                self.add(code, cls.__module__, (cls.__qualname__, name), member)
            if issubclass(cls, enum.Enum):
                self._add_enum(code, cls)

    def _follow_function(self, code: Key, function: FunctionType) -> None:
        if self._light and not reducing.travels_by_value(function):
            return
        named, variables = names.names_in(function.__code__), function.__globals__
        module = reducing.namespace_of(function)
        if not self._light:
            self._functions.append(function)
            self._attributes.update(named.attributes)
            self.assigned |= named.assigned_variables | named.assigned_attributes
            if named.assigns_items:
                self.assigned.update(named.variables, named.attributes)
        for name in named.variables:
            if name in variables and name not in ("__name__", "__builtins__"):
                self.add(code, module, ("", name), variables[name])
        if "hash" in named.variables and "hash" not in variables and not _is_hash(function):
            self.add(code, module, ("", "hash"), hashing.TRAINERS_HASH)
        if self._light and named.variables and names.module_of(function) is None:
            self.script_values.append((variables, named.variables))
        light, self._light = self._light, True
        for name in reducing.variables_read_by(function):  # It may read `globals()`.
            self.add(code, module, ("", name), variables[name])
        self._light = light
        imported = list(names.imported_by(function))
        self._packer.definitions += [(code, each) for each in imported]
        closure = reducing.closure_of(function).values()
        for value in (*map(variables.get, named.variables), *closure, *imported):
            if names.is_module(value) and names.is_library(value):
                self._follow_attributes(code, value, named.attributes, 0)

    def _follow_attributes(
        self, code: Key, module: Any, attributes: tuple[str, ...], calls: int
    ) -> None:
        """What `library.part.function` stands for, in code that names `library`."""
        variables = names.variables_of(module)
        name = variables["__name__"]
        for attribute in attributes:
            value = variables.get(attribute)
            if not names.is_module(value):
                self._meet(code, value, calls)
            elif names.variables_of(value).get("__name__") == f"{name}.{attribute}":
                if not calls:  # The user may have imported it elsewhere.
                    self.add(code, name, ("", attribute), value)
                self._follow_attributes(code, value, attributes, calls)

    def _follow_library(self, code: Key, function: FunctionType, calls: int) -> None:
        module = str(function.__globals__.get("__name__"))
        package = module.partition(".")[0]
        if self._light or package in sys.stdlib_module_names or package in ("headrace", "numpy"):
            return
        if not calls:
            self._note_library(package)
        named = names.names_in(function.__code__)
        for name in named.variables:
            value = function.__globals__.get(name)
            if type(value) in (dict, list, set) and value and not name.startswith("_"):
                self.add(None, module, ("", name), value, merged=True)
            elif calls < LIBRARY_CALLS and names.is_module(value):
                self._follow_attributes(code, value, named.attributes, calls + 1)
            elif calls < LIBRARY_CALLS:
                self._meet(code, value, calls + 1)
        for each in names.imported_by(function) if calls < LIBRARY_CALLS else ():
            self._follow_attributes(code, each, named.attributes, calls + 1)

    def add(
        self, reader: Key, module: str, slot: Slot, value: Any, *, merged: bool = False
    ) -> None:
        variable = Variable(module, slot)
        self.reads[reader].add(variable)
        if variable in self.added:
            return
        self.added.add(variable)
        if _is_defined_there(value, variable):
            self._packer.definitions.append((variable, value))
            if is_class(value) or not reducing.travels_by_value(value):
                return
        if not self._light and not merged and resets.is_blank(value):
            self.blanks[slot[1]].add(variable)
        self._put(self.variables[module], slot, variable, value, merged)

    def _put(
        self, values: dict[Any, Value], place: Any, variable: Variable, value: Any, merged: bool
    ) -> None:
        if reducing.is_constant(value) and type(value) is not tuple:
            values[place] = Constant(marshal.dumps(value, 2))
            return
        is_of_a_script = not self._light and names.importable(variable.module) is None
        try:
            if is_of_a_script:
                self._packer.add_omitting(variable, value)
            else:
                self._packer.add(variable, value, light=self._light)
            values[place] = InRecord(variable, merged)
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
            values[place] = missing
        else:
            values[place] = split = Parts(missing, {})
            self._packer.definitions.append((variable, type(value)))
            for name, part in parts.items():
                inner = variable._replace(path=(*variable.path, name))
                self.reads[variable].add(inner)
                self._put(split.parts, name, inner, part, False)
        self._missing.append((values, place, variable, value))

    def _judged(self, sent: Any, variable: Variable, value: Any) -> Value:
        """Says whether the worker's own value may stand in, now that all code has been seen."""
        module, name = names.importable(variable.module), variable.slot[1]
        if module is not None and names.is_library(module):
            on_demand, replaced = variable not in self._patched or name in self.assigned, False
        else:
            on_demand = not self.assigned.isdisjoint([name, *variable.path[-2:]])
            before, replaced = self._unpicklable_before.get(variable, (value, False))
            replaced |= before is not value or (not variable.path and _is_rebound(module, name))
            replaced |= handles.only_writes(value)  # The worker's own leads nowhere.
            replaced |= variable in self._large and _is_changed_after_import(module, name)
        self.unpicklable[variable] = value, replaced
        if isinstance(sent, Parts):
            return sent._replace(whole=sent.whole._replace(made_on_demand=on_demand))
        judged: Missing = sent._replace(made_on_demand=on_demand, replaced=replaced)
        return judged


def _is_hash(function: FunctionType) -> bool:
    return function.__code__.co_name == "__hash__"


def _is_changed_after_import(module: ModuleType | None, name: str) -> bool:
    file = getattr(module, "__file__", None)
    return any(
        not writes.is_called_by_import(each.code)
        if each.code.co_filename == file
        else len(each.path) > 1 or each.kind is not writes.WriteKind.ASSIGN
        for each in writes.to(name)
        if not each.is_to_self
    )


def _is_special(name: str) -> bool:
    return (name.startswith("__") and name.endswith("__")) or name == "_abc_impl"


def _is_descriptor(value: Any) -> bool:
    """A `partial` has `__get__` from Python 3.13 on, but its arguments are values as before."""
    return hasattr(type(value), "__get__") and not issubclass(type(value), functools.partial)


def _is_made_by_import(value: Any, variable: Variable) -> bool:
    """Code under its own name is taken to be, unless it is the script's. So are annotations."""
    if type(value) is FunctionType and names.module_of(value) is None:
        return _is_generated(value)
    if type(value) is FunctionType and "<locals>" in value.__qualname__ and not variable.slot[0]:
        return False  # Its closure may have changed.
    if is_class(value) or _is_descriptor(value):
        owner, name = variable.slot
        return bool(owner) or getattr(value, "__name__", name) == name
    return type(value).__module__ in ("typing", "__future__")


def _is_generated(method: Any) -> bool:
    """As the methods of a dataclass or a named tuple are."""
    function = getattr(method, "__func__", method)
    is_function = type(function) is FunctionType
    return is_function and function.__code__.co_filename == "<string>" and not _is_scripts(function)


def _is_scripts(function: FunctionType) -> bool:
    return function.__globals__.get("__name__") == SCRIPT


def _is_defined_there(value: Any, variable: Variable) -> bool:
    if not (type(value) is FunctionType or is_class(value)) or value.__module__ != variable.module:
        return False
    return bool(value.__qualname__ == ".".join(filter(None, variable.slot)))


def _parts_of(value: Any) -> dict[Any, Any] | None:
    """Half of a library's object would be of no use, so only plain holders are taken apart."""
    kind = type(value)
    if issubclass(kind, dict):
        parts = dict(dict.items(value))
    elif kind in (SimpleNamespace, argparse.Namespace) or (
        kind.__dictoffset__ and all(map(reducing.is_own, kind.__mro__[:-1]))
    ):
        parts = dict(object.__getattribute__(value, "__dict__"))
    else:
        return None
    return parts if len(parts) < LONG_CONTAINER and all(map(reducing.is_constant, parts)) else None


def _is_rebound(module: ModuleType | None, name: str) -> bool:
    """Whether the script assigns the variable, or calls a function of its module that does."""
    script = names.top_level_code(sys.modules[SCRIPT])
    if module is None or script is None:
        return False
    named, variables = names.names_in(script), names.variables_of(module)
    setters = (variables.get(each) for each in (*named.variables, *named.attributes))
    return any(
        type(setter) is FunctionType and name in names.names_in(setter.__code__).assigned_variables
        for setter in setters
    ) or (
        name in named.assigned_attributes
        and any(len(each.path) > 1 and not each.is_to_self for each in writes.to(name))
        and id(module) in map(id, vars(sys.modules[SCRIPT]).values())
    )
