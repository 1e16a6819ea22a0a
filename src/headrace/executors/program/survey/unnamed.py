"""The variables of the user's modules that the pipeline's code does not name.

A project has thousands, and they seldom change. So their records are made once, and are used again
until anything that went into them has changed.
"""

from __future__ import annotations

import contextlib
import operator
from typing import Any

from headrace.executors.program.modules.libraries import LoadedModules
from headrace.executors.program.records.recorder import Recording
from headrace.executors.program.survey.code import CodeSurvey
from headrace.executors.program.survey.watching import ChangeWatch


class UnnamedVariables:
    def __init__(self, recording: Recording, survey: CodeSurvey, modules: LoadedModules) -> None:
        """Adds them to a pass that has all that is needed, and notes what that has added."""
        self._conditions = _conditions(survey, modules)
        needed, owned = {*recording.records, *recording.files}, set(recording.owners)
        judged = set(survey.unpicklable)
        named = {name: set(values) for name, values in survey.variables.items()}
        survey.namespaces.clear()
        survey.add_the_rest(modules.own, modules.patches)
        survey.judge_the_missing()
        self._records = _without(needed, recording.records)
        self._objects = _without(needed, recording.objects)
        self._files = _without(needed, recording.files)
        self._owners = _without(owned, recording.owners)
        self._borrowed = needed & {key for each in self._records.values() for key in each.holds}
        self._variables = {
            name: _without(named.get(name, set()), values)
            for name, values in survey.variables.items()
        }
        self._unpicklable = _without(judged, survey.unpicklable)
        self._script_values = survey.script_values
        self._values_before = self._values()
        objects = *self._objects.values(), *(value for _, value in self._owners.values())
        self._watch: ChangeWatch | None = None
        if not recording.found_sharing:  # If it has, the pass is made again.
            with contextlib.suppress(Exception):  # It holds something that cannot be digested.
                self._watch = ChangeWatch(objects, survey.namespaces)

    def add_if_unchanged(
        self, recording: Recording, survey: CodeSurvey, modules: LoadedModules
    ) -> bool:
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
            survey.variables[name] = values | survey.variables[name]
        survey.unpicklable |= self._unpicklable
        return True

    def _values(self) -> list[Any]:
        """A script's other globals, such as its count of epochs, change all the time."""
        return [variables.get(name) for variables, named in self._script_values for name in named]


def _conditions(survey: CodeSurvey, modules: LoadedModules) -> tuple[Any, ...]:
    return set(survey.added), set(survey.assigned), modules.own, modules.patches


def _without(keys: set[Any], items: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in items.items() if key not in keys}
