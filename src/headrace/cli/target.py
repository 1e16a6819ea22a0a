"""Finds the pipeline that `FILE.py:NAME` names."""

import difflib
import inspect
import sys
import types
from pathlib import Path
from typing import Any

import cloudpickle

from headrace.api.dataset import Dataset
from headrace.api.loading.loader import Loader
from headrace.cli.outcome import CommandError, Exit
from headrace.support.arguments import type_name

_MODULE = "__headrace_profile__"
_NAMES_SHOWN = 8
_KINDS = "a Dataset, a Loader or a function that returns one"


def split_target(target: str) -> tuple[Path, str]:
    file, _, name = target.rpartition(":")
    if not (file and name.isidentifier()):
        example = f"{target.removesuffix(':')}:dataset" if ".py" in target[-4:] else "train.py:data"
        raise CommandError(
            Exit.USAGE, f"Expected FILE.py:NAME, such as {example}, but got {target!r}."
        )
    if not Path(file).is_file():
        raise CommandError(Exit.USAGE, f"There is no file {file}. Give the path of a Python file.")
    return Path(file), name


def pipeline_in(file: Path, name: str) -> Dataset[Any] | Loader[Any]:
    try:
        return _pipeline_among(_run(file), file, name)
    except SystemExit as error:
        raise CommandError(
            Exit.FAILED,
            f"{file} called exit({error.code!r}) before it gave a pipeline. Move its argument "
            'parsing and its training under if __name__ == "__main__".',
        ) from error


def _run(file: Path) -> dict[str, Any]:
    """As Python runs a script, less its `__main__` block.

    The module stays, since dataclasses and type hints look it up by its name. No worker can import
    it, so its functions are copied to them.
    """
    sys.path.insert(0, str(file.resolve().parent))
    sys.argv = [str(file)]
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    module.__file__ = str(file)
    cloudpickle.register_pickle_by_value(module)
    exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), vars(module))
    return vars(module)


def _pipeline_among(names: dict[str, Any], file: Path, name: str) -> Dataset[Any] | Loader[Any]:
    if name not in names:
        raise CommandError(Exit.USAGE, f"{file} defines no {name!r}. {_suggestion(name, names)}")
    found = names[name]
    if isinstance(found, Dataset | Loader):
        return found
    if not callable(found) or inspect.iscoroutinefunction(found):
        kind = "an async function" if callable(found) else type_name(found)
        raise CommandError(Exit.USAGE, f"Expected {name} to be {_KINDS}, but it is {kind}.")
    if needed := _required_arguments(found):
        raise CommandError(
            Exit.USAGE,
            f"{name} is called with no arguments, but needs {', '.join(needed)}. Give them "
            "defaults, or name a function that passes them.",
        )
    made = found()
    if not isinstance(made, Dataset | Loader):
        fix = f" Wrap it: hr.generate({name})." * inspect.isgenerator(made)
        raise CommandError(
            Exit.USAGE,
            f"Expected {name}() to return a Dataset or a Loader, but got {type_name(made)}.{fix}",
        )
    return made


def _required_arguments(function: Any) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some built-in functions have none
        return []
    return [
        each.name
        for each in parameters
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def _suggestion(name: str, names: dict[str, Any]) -> str:
    pipelines = [key for key, each in names.items() if isinstance(each, Dataset | Loader)]
    functions = [
        key
        for key, each in names.items()
        if inspect.isfunction(each) and each.__module__ == _MODULE and not _required_arguments(each)
    ]
    if close := difflib.get_close_matches(name, pipelines + functions, 1):
        return f"Did you mean {close[0]}?"
    if pipelines or functions:
        return f"It has {', '.join((pipelines + functions)[:_NAMES_SHOWN])}."
    return f"Define {_KINDS} at its top level, outside any __main__ block."
