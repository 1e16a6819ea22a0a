"""Finds the script's imports that only register something, such as an environment or a codec.

Only the script's count, since a worker runs the imports of each other module that it uses.
"""

import functools
import sys
from types import FunctionType, ModuleType

from headrace.executors.program.bytecode import names
from headrace.support.modules import SCRIPT


def plugins_for(libraries: set[str]) -> list[str]:
    """The modules that the script imports and never names, and that build on one of `libraries`."""
    libraries = libraries - {"numpy", "headrace", *sys.stdlib_module_names}
    unused = _imported_and_unused(sys.modules[SCRIPT]) if libraries else []
    return [name for name in unused if _imported_by(name.partition(".")[0]) & libraries]


@functools.cache
def _imported_and_unused(script: ModuleType) -> list[str]:
    if (code := names.top_level_code(script)) is None:
        return []
    named, unused = names.names_in(code), []
    for name in named.imports:
        package = name.partition(".")[0]
        is_bound = names.variables_of(script).get(package) is sys.modules.get(package)
        if is_bound and names.importable(name) and package not in named.variables:
            unused.append(name)
    return unused


@functools.cache
def _imported_by(package: str) -> set[str]:
    """The other packages that the modules of this one have imported."""
    found = set()
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] == package and names.is_module(module):
            for value in list(names.variables_of(module).values()):
                if names.is_module(value):
                    found.add(names.variables_of(value).get("__name__"))
                elif type(value) is FunctionType or names.is_class(value):
                    found.add(value.__module__)
    return {str(each).partition(".")[0] for each in found} - {package}
