"""Makes a worker import each of your modules from the file that the trainer has it from.

`sys.path` alone does not tell: a module may have been loaded by its path, or through an entry that
is gone or relative. The worker would then find nothing, or a namesake.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from headrace.core.modules import is_installed


class Origin(NamedTuple):
    file: str
    folders: list[str] | None
    """Of a package's modules."""


def origins() -> dict[str, Origin]:
    found = {}
    for name, module in sys.modules.copy().items():
        # Any attribute of a subclass, such as a lazy module, may run code.
        spec = vars(module).get("__spec__") if type(module) is ModuleType else None
        file = spec.origin if isinstance(spec, ModuleSpec) and spec.name == name else None
        if file and file.endswith(".py") and not is_installed(module):
            folders = vars(module).get("__path__")
            found[name] = Origin(file, None if folders is None else list(folders))
    return found


class _Finder:
    def __init__(self) -> None:
        self.origins: dict[str, Origin] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        origin = self.origins.get(name)
        if origin is None or not Path(origin.file).is_file():  # it may be in a zip
            return None
        usual = PathFinder.find_spec(name, path)
        if usual is not None and usual.origin == origin.file:
            return None
        return spec_from_file_location(name, origin.file, submodule_search_locations=origin.folders)


class _LastResort:
    """Makes up the packages above such a module, where they are only folders."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        below = [each for known, each in _finder.origins.items() if known.startswith(f"{name}.")]
        if any(Path(each.file).is_file() for each in below):
            return ModuleSpec(name, None, is_package=True)
        return None


_finder = _Finder()


def import_from(known: dict[str, Origin]) -> None:
    if _finder not in sys.meta_path:
        sys.meta_path[:] = [_finder, *sys.meta_path, _LastResort()]
    _finder.origins |= known
