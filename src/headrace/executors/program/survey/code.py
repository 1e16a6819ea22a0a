"""Follows the pipeline's code to the variables that it names, and those to the code that they hold.

The recorder lists each function, class and module that it meets. The survey adds the variables that
these name to the table, which records their values and so may list more, until none is left.
Library code is followed only a few calls deep, in search of registries that the user has filled.
"""

import enum
import functools
import pickle
import sys
from types import FunctionType, ModuleType
from typing import Any

from headrace.executors.program.bytecode import names, usage
from headrace.executors.program.bytecode.names import is_class
from headrace.executors.program.checks import hashing
from headrace.executors.program.manifest import PLAN, Key, Slot
from headrace.executors.program.modules import patches
from headrace.executors.program.objects import definitions, reducing
from headrace.executors.program.objects.memos import Memoised
from headrace.executors.program.records import omissions
from headrace.executors.program.records.recording import Recording
from headrace.executors.program.survey import members
from headrace.executors.program.survey.table import Variable, VariableTable

LIBRARY_CALLS = 3
"""How many calls deep a library's code is followed."""

_METHODS = FunctionType, Memoised, staticmethod, classmethod, property, functools.cached_property


class CodeSurvey:
    """Follows the definitions that `recording` has met, and fills `table`."""

    def __init__(self, recording: Recording, table: VariableTable) -> None:
        self._recording, self.table = recording, table
        self.libraries: set[str] = set()
        """The packages that the pipeline's code names."""

        self.script_values: list[tuple[dict[str, Any], tuple[str, ...]]] = []
        """A script's globals, with those of their names that light functions read."""

        self.counters: set[Slot] = set()
        self._classes: list[type] = []
        self._functions: list[FunctionType] = []
        """The user's functions that the pipeline's code reaches."""

        self._light = False
        self._followed: dict[int, int] = {}
        """By the id of each definition, the fewest calls into a library by which it was reached."""

        self._modules: dict[str, ModuleType] = {}
        self._attributes: set[str] = set()

    def follow_code(self, *, light: bool = False) -> None:
        """Adds what the records so far name. With `light`, what is large is left out."""
        waiting, self._light = self._recording.definitions, light
        while waiting:
            while waiting:
                self._follow(*waiting.pop())
            for name, module in list(self._modules.items()):
                variables = names.variables_of(module)
                for attribute in sorted(self._attributes.intersection(variables)):
                    self._add(("code", id(module)), name, ("", attribute), variables[attribute])

    def subclasses(self) -> list[type]:
        """The user's subclasses of the classes met, if the code calls `__subclasses__`."""
        if "__subclasses__" not in self._attributes:
            return []
        found = list(self._classes)
        for cls in found:
            below: list[type] = type.__subclasses__(cls)
            found += [each for each in below if each not in found]
        return [each for each in found[len(self._classes) :] if reducing.is_own(each)]

    def refuse_omissions_in_use(self) -> None:
        """Raises now, since the user's code may catch what a worker would raise at the use."""
        recording = self._recording
        if recording.omitted:
            in_use = usage.attributes_in_use(self._functions, recording.bound_methods)
            for attribute, reason in recording.omitted.items():
                if attribute.name in in_use and not omissions.is_made_on_demand(attribute):
                    raise pickle.PicklingError(f"{reason.rstrip('.')} (in {attribute})")

    def run_by_workers(self) -> list[FunctionType]:
        return usage.run_by_workers(self._functions, self._recording.bound_methods)

    def add_patches(self) -> None:
        """Adds what the user has assigned within libraries, since any of their code may read it."""
        for module, slot, value in patches.assigned():
            self.table.patched.add(Variable(module, slot))
            self.table.add(PLAN, module, slot, value, light=True)
        self.follow_code(light=True)

    def _follow(self, reader: Key, definition: Any, calls: int = 0) -> None:
        code = "code", id(definition)
        self.table.reads[reader].add(code)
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

    def _add(self, reader: Key, module: str, slot: Slot, value: Any) -> None:
        self.table.add(reader, module, slot, value, light=self._light)

    def _meet(self, reader: Key, value: Any, calls: int = 0) -> None:
        if type(value) in (FunctionType, Memoised):
            self._follow(reader, value, calls)

    def _note_library(self, module: object) -> None:
        if not self._light:
            self.libraries.add(str(module).partition(".")[0])

    def _follow_class(self, code: Key, cls: type) -> None:
        self._recording.definitions += [(code, base) for base in cls.__bases__]
        if not reducing.is_own(cls):
            self._note_library(cls.__module__)
            return
        if self._light:
            return
        self._classes.append(cls)
        self.counters |= usage.counters_of(cls)
        if names.is_found_by_name(cls):
            for name, member in list(vars(cls).items()):
                if type(member) in _METHODS:
                    if members.is_generated(member) or name == "__del__":
                        continue
                elif (
                    members.is_special(name)
                    or issubclass(cls, enum.Enum)
                    or members.is_descriptor(member)
                ):
                    continue
                self._add(code, cls.__module__, (cls.__qualname__, name), member)
            if issubclass(cls, enum.Enum):
                self.table.add_enum(code, cls, light=False)

    def _follow_function(self, code: Key, function: FunctionType) -> None:
        if self._light and not definitions.travels_by_value(function):
            return
        named, variables = names.names_in(function.__code__), function.__globals__
        module = definitions.namespace_of(function)
        if not self._light:
            self._functions.append(function)
            self._attributes.update(named.attributes)
            self.table.assigned |= named.assigned_variables | named.assigned_attributes
            if named.assigns_items:
                self.table.assigned.update(named.variables, named.attributes)
        for name in named.variables:
            if name in variables and name not in ("__name__", "__builtins__"):
                self._add(code, module, ("", name), variables[name])
        is_hash_method = function.__code__.co_name == "__hash__"
        if "hash" in named.variables and "hash" not in variables and not is_hash_method:
            self._add(code, module, ("", "hash"), hashing.TRAINERS_HASH)
        if self._light and named.variables and names.module_of(function) is None:
            self.script_values.append((variables, named.variables))
        for name in definitions.variables_read_by(function):  # It may read `globals()`.
            self.table.add(code, module, ("", name), variables[name], light=True)
        imported = list(names.imported_by(function))
        self._recording.definitions += [(code, each) for each in imported]
        closure = reducing.closure_of(function).values()
        for value in (*map(variables.get, named.variables), *closure, *imported):
            if names.is_module(value) and names.is_library(value):
                self._follow_attributes(code, value, named.attributes, 0)

    def _follow_attributes(
        self, code: Key, module: Any, attributes: tuple[str, ...], calls: int
    ) -> None:
        """Follows what `library.part.function` stands for, in code that names `library`."""
        variables = names.variables_of(module)
        name = variables["__name__"]
        for attribute in attributes:
            value = variables.get(attribute)
            if not names.is_module(value):
                self._meet(code, value, calls)
            elif names.variables_of(value).get("__name__") == f"{name}.{attribute}":
                if not calls:  # The user may have imported it elsewhere.
                    self._add(code, name, ("", attribute), value)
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
                self.table.add(None, module, ("", name), value, merged=True)
            elif calls < LIBRARY_CALLS and names.is_module(value):
                self._follow_attributes(code, value, named.attributes, calls + 1)
            elif calls < LIBRARY_CALLS:
                self._meet(code, value, calls + 1)
        for each in names.imported_by(function) if calls < LIBRARY_CALLS else ():
            self._follow_attributes(code, each, named.attributes, calls + 1)
