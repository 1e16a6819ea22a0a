"""In the trainer: sorts the loaded modules, and collects libraries' constants and patched
functions.

The trainer cannot tell a changed constant from one that is as the import left it. So it sends all,
and a worker compares them with its own as it imports each module.
"""

import contextlib
import marshal
import sys
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from headrace.executors.program.bytecode import names
from headrace.executors.program.modules import constants
from headrace.executors.program.objects import reducing
from headrace.support import _native
from headrace.support.modules import SCRIPT

MOST_ITEMS_OF_A_CONFIG = 100
MOST_LEVELS_OF_A_CONFIG = 6
LONGEST_TEXT = 4096

_OF_THE_PROCESS = frozenset({"headrace", "ray"})


class _LibraryScan:
    """What a library's module holds. It is valid while the `addresses` of its values are."""

    def __init__(self, module: ModuleType) -> None:
        self.addresses = _native.identities(vars(module))
        self.patches: dict[str, FunctionType] = {}
        self._constants: dict[str, Any] = {}
        self._configs: dict[str, dict[Any, Any]] = {}
        """Public dicts that are small and plain, or empty."""

        self._latest: tuple[int | None, bytes] | None = None
        for name, value in list(vars(module).items()):
            kind = type(value)
            if kind in constants.TYPES:
                is_of_this_machine = kind is str and value.startswith(sys.prefix)
                is_long = kind is str and len(value) > LONGEST_TEXT
                if not (name.startswith("__") or is_of_this_machine or is_long):
                    self._constants[name] = value
            elif kind is dict and not name.startswith("_") and _is_config(value):
                self._configs[name] = value
            elif kind is FunctionType and _is_users(value):
                self.patches[name] = value

    def marshalled(self) -> bytes:
        """Its constants and configs. A config may change in place, which no address shows."""
        digest = None
        if self._configs:
            with contextlib.suppress(ValueError):
                digest = _native.digest(self._configs, id)
        if self._latest is None or self._latest[0] != digest:
            filled = {
                name: each for name, each in self._configs.items() if each and _is_config(each)
            }
            values = self._constants | filled
            self._latest = digest, marshal.dumps(values, 2) if values else b""
        return self._latest[1]


class LoadedModules(NamedTuple):
    own: dict[str, ModuleType]
    constants: dict[str, bytes]
    patches: dict[str, dict[str, FunctionType]]
    """The user's functions that stand in a library's module."""


_scans: dict[str, _LibraryScan] = {}
_kinds: dict[str, tuple[Any, str]] = {}


def scan_modules() -> LoadedModules:
    found = LoadedModules({}, {}, {})
    for name, module in sys.modules.copy().items():
        known = _kinds.get(name)
        if known is None or known[0] is not module:
            known = _kinds[name] = module, _kind_of(name, module)
        if known[1] == "own":
            found.own[name] = module
        elif known[1] == "library":
            scan, variables = _scans.get(name), module.__dict__
            if scan is None or scan.addresses != _native.identities(variables):
                scan = _scans[name] = _LibraryScan(module)
            if marshalled := scan.marshalled():
                found.constants[name] = marshalled
            if scan.patches:
                found.patches[name] = scan.patches
    return found


def _kind_of(name: str, module: Any) -> str:
    if type(module) is not ModuleType or names.importable(name) is None:
        return "other"
    variables, package = vars(module), name.partition(".")[0]
    if variables.get("__name__") != name or not str(variables.get("__file__")).endswith(".py"):
        return "other"
    if not names.is_library(module):
        return "own"
    is_passed_over = package in sys.stdlib_module_names or package in _OF_THE_PROCESS
    return "other" if is_passed_over else "library"


def _is_users(function: FunctionType) -> bool:
    home = str(function.__globals__.get("__name__"))
    return home == SCRIPT or (
        _kinds.get(home, (None, "own"))[1] == "own"
        and function.__code__.co_filename.endswith(".py")
        and reducing.is_own(function)
    )


def _is_config(value: dict[Any, Any]) -> bool:
    return len(value) <= MOST_ITEMS_OF_A_CONFIG and all(map(_is_plain, value.items()))


def _is_plain(value: Any, levels: int = MOST_LEVELS_OF_A_CONFIG) -> bool:
    """Marshal takes more than this, but would turn it into something else."""
    kind = type(value)
    if kind in (dict, list, tuple) and levels and len(value) <= MOST_ITEMS_OF_A_CONFIG:
        return all(
            _is_plain(each, levels - 1) for each in (value.items() if kind is dict else value)
        )
    return kind in constants.TYPES
