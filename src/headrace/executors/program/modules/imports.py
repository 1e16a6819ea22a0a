"""In a worker: imports the user's modules from the trainer's files, and reports each import.

`sys.path` alone does not tell the file: a module may have been loaded by its path, or through an
entry that is gone or relative. The worker would then find nothing, or a namesake.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from headrace.executors.program.manifest import ModuleOrigin
from headrace.executors.program.modules import overwrites
from headrace.support import modules


def origins(own: dict[str, ModuleType]) -> dict[str, ModuleOrigin]:
    found = {}
    for name, module in own.items():
        folders = vars(module).get("__path__")
        found[name] = ModuleOrigin(str(module.__file__), None if folders is None else list(folders))
    return found


def is_finished(name: str) -> bool:
    """A module enters `sys.modules` half made, and another thread may be importing it now."""
    return name in sys.modules and not _is_under_way(name)


def finished() -> list[str]:
    """The names of the imported modules. It waits for the imports of other threads."""
    names = list(sys.modules)
    for name in filter(_is_under_way, names):
        with suppress(Exception):  # The thread that wants the module gets its error.
            __import__(name)
    return list(filter(is_finished, names))


def _is_under_way(name: str) -> bool:
    module = sys.modules.get(name)
    if not issubclass(type(module), ModuleType):
        return False
    # Asking a lazy module for any attribute would load it.
    spec = object.__getattribute__(module, "__dict__").get("__spec__")
    return bool(getattr(spec, "_initializing", False))


class _Finished(threading.local):
    def __init__(self) -> None:
        self.names: list[str] = []


class _OriginFinder:
    def __init__(self) -> None:
        self.origins: dict[str, ModuleOrigin] = {}
        self.after: Callable[[list[str]], None]
        self.around: Callable[[], AbstractContextManager[Any]]
        self._finished = _Finished()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = self._at_origin(name, path)
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = spec or finder.find_spec(name, path, target)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            self._watch(name, spec.loader)
        return spec

    def _at_origin(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        origin = self.origins.get(name)
        if origin is None or not Path(origin.file).is_file():  # it may be in a zip
            return None
        usual = PathFinder.find_spec(name, path)
        if usual is not None and usual.origin == origin.file:
            return None
        return spec_from_file_location(name, origin.file, submodule_search_locations=origin.folders)

    def _watch(self, name: str, loader: Any) -> None:
        execute = loader.exec_module

        def execute_and_tell(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            is_outermost = not modules.imports.depth
            modules.imports.depth += 1
            try:
                with ExitStack() as stack:
                    if is_outermost and not modules.is_installed(module):
                        stack.enter_context(self.around())
                        stack.enter_context(overwrites.prevented())
                    execute(module)
                self._finished.names.append(name)
            finally:
                modules.imports.depth -= 1
            if is_outermost:
                finished, self._finished.names = self._finished.names, []
                self.after(finished)

        loader.exec_module = execute_and_tell


class _LastResort:
    """Makes up the packages above a module of the user's, where they are only folders."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        below = [each for known, each in _finder.origins.items() if known.startswith(f"{name}.")]
        if any(Path(each.file).is_file() for each in below):
            return ModuleSpec(name, None, is_package=True)
        return None


_finder = _OriginFinder()


def watch(
    known: dict[str, ModuleOrigin],
    after: Callable[[list[str]], None],
    around: Callable[[], AbstractContextManager[Any]],
) -> None:
    """Installs the hooks. Each outermost import ends by giving `after` the modules it has loaded.

    If it imports a module of the user's, it runs within `around()`.
    """
    _finder.origins |= known
    _finder.after, _finder.around = after, around
    if _finder not in sys.meta_path:
        sys.meta_path[:] = [_finder, *sys.meta_path, _LastResort()]
