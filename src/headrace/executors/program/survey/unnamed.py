"""The variables of the user's modules that the pipeline's code does not name.

A project has thousands, and they seldom change. So their records are made once, and are used again
until anything that went into them has changed.
"""

import contextlib
import enum
import gc
import operator
from typing import Any

from headrace.executors.program.bytecode import names
from headrace.executors.program.modules.libraries import LoadedModules
from headrace.executors.program.records.recording import Recording
from headrace.executors.program.survey import members
from headrace.executors.program.survey.code import CodeSurvey
from headrace.executors.program.survey.table import VariableTable
from headrace.executors.program.survey.watching import ChangeWatch


class UnnamedVariables:
    def __init__(self, recording: Recording, survey: CodeSurvey, modules: LoadedModules) -> None:
        """Adds the variables to a pass that has the needed ones, and notes what that adds."""
        self._conditions = _conditions(survey, modules)
        needed, owned = {*recording.records, *recording.files}, set(recording.owners)
        judged = set(survey.table.unpicklable)
        named = {name: set(values) for name, values in survey.table.variables.items()}
        survey.table.namespaces.clear()
        for name, functions in modules.patches.items():
            for attribute, function in functions.items():
                survey.table.add(None, name, ("", attribute), function, light=True)
        for name, module in modules.own.items():
            _add_data(survey.table, name, "", names.variables_of(module))
        survey.follow_code(light=True)
        survey.table.judge_the_missing()
        self._records = _without(needed, recording.records)
        self._objects = _without(needed, recording.objects)
        self._files = _without(needed, recording.files)
        self._owners = _without(owned, recording.owners)
        self._borrowed = needed & {key for each in self._records.values() for key in each.holds}
        self._variables = {
            name: _without(named.get(name, set()), values)
            for name, values in survey.table.variables.items()
        }
        self._unpicklable = _without(judged, survey.table.unpicklable)
        self._script_values = survey.script_values
        self._values_before = self._values()
        objects = *self._objects.values(), *(value for _, value in self._owners.values())
        self._watch: ChangeWatch | None = None
        if not recording.found_sharing:  # If it has, the pass is made again.
            with contextlib.suppress(Exception):  # It holds something that cannot be digested.
                self._watch = ChangeWatch(objects, survey.table.namespaces)

    def add_if_unchanged(
        self, recording: Recording, survey: CodeSurvey, modules: LoadedModules
    ) -> bool:
        """Adds the same records to a later pass, if they still hold. It returns whether they do."""
        fits = (
            self._conditions == _conditions(survey, modules)
            and self._borrowed <= {*recording.records, *recording.files}
            and all(map(operator.is_, self._values_before, self._values()))
            and self._owners.keys().isdisjoint({*recording.owners, *recording.objects})
        )
        try:
            if not fits or self._watch is None or self._watch.has_changed():
                return False
        except Exception:
            return False
        recording.records = self._records | recording.records
        recording.objects |= self._objects
        recording.files |= self._files
        for name, values in self._variables.items():
            survey.table.variables[name] = values | survey.table.variables[name]
        survey.table.unpicklable |= self._unpicklable
        return True

    def _values(self) -> list[Any]:
        """The script's globals that light functions read. Its others change all the time."""
        return [variables.get(name) for variables, named in self._script_values for name in named]


def _conditions(survey: CodeSurvey, modules: LoadedModules) -> tuple[Any, ...]:
    return set(survey.table.added), set(survey.table.assigned), modules.own, modules.patches


def _without(keys: set[Any], items: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in items.items() if key not in keys}


def _add_data(table: VariableTable, module: str, owner: str, variables: Any) -> None:
    """Adds the variables of a module, or of its class `owner`, and of the classes defined there."""
    table.namespaces += gc.get_referents(variables) if owner else [variables]  # past the proxy
    for name, value in list(variables.items()):
        if members.is_special(name) or names.is_module(value):
            continue
        if names.is_class(value) and members.is_defined_there(value, module, (owner, name)):
            if issubclass(value, enum.Enum):
                table.add_enum(None, value, light=True)
            else:
                _add_data(table, module, value.__qualname__, vars(value))
        elif not members.is_made_by_import(value, (owner, name)):
            table.add(None, module, (owner, name), value, light=True)
