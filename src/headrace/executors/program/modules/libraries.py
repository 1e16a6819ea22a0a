"""What the user has changed in installed libraries: constants, patched functions and plug-ins.

The trainer cannot tell a changed constant from one that is as the import left it. So it sends all,
and a worker compares them with its own as it imports each module.
"""

from __future__ import annotations

import contextlib
import marshal
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from headrace import _native
from headrace.executors.program.bytecode import names
from headrace.executors.program.objects import reducing
from headrace.support.modules import SCRIPT

MOST_ITEMS_OF_A_CONFIG = 100
LONGEST_TEXT = 4096

_SETTERS = "set", "enable", "disable", "use_", "config"
_OF_THE_PROCESS = frozenset({"headrace", "ray"})
_CONSTANTS = frozenset({type(None), bool, int, float, str})


class _LibraryScan(NamedTuple):
    module: ModuleType
    addresses: int
    constants: dict[str, Any]
    configs: dict[str, dict[Any, Any]]
    """Public dicts that are small and plain, or empty."""

    patches: dict[str, FunctionType]
    marshalled: bytes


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
                scan = _scans[name] = _scan(module)
            if marshalled := _with_configs(scan) if scan.configs else scan.marshalled:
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


def _scan(module: ModuleType) -> _LibraryScan:
    variables = vars(module)
    addresses, constants, configs, patches = _native.identities(variables), {}, {}, {}
    for name, value in list(variables.items()):
        kind = type(value)
        if kind in _CONSTANTS:
            is_of_this_machine = kind is str and value.startswith(sys.prefix)
            is_long = kind is str and len(value) > LONGEST_TEXT
            if not (name.startswith("__") or is_of_this_machine or is_long):
                constants[name] = value
        elif kind is dict and not name.startswith("_") and _as_config(value) is not None:
            configs[name] = value
        elif kind is FunctionType and _is_users(value):
            patches[name] = value
    marshalled = marshal.dumps(constants, 2) if constants else b""
    return _LibraryScan(module, addresses, constants, configs, patches, marshalled)


def _is_users(function: FunctionType) -> bool:
    home = str(function.__globals__.get("__name__"))
    return home == SCRIPT or (
        _kinds.get(home, (None, "own"))[1] == "own" and _is_in_own_file(function)
    )


def _is_in_own_file(function: FunctionType) -> bool:
    return function.__code__.co_filename.endswith(".py") and reducing.is_own(function)


def _as_config(value: dict[Any, Any]) -> bytes | None:
    if len(value) <= MOST_ITEMS_OF_A_CONFIG and all(map(_is_plain, value.items())):
        return marshal.dumps(value, 2)
    return None


def _is_plain(value: Any, levels: int = 6) -> bool:
    """Marshal takes more than this, but would turn it into something else."""
    kind = type(value)
    if kind in (dict, list, tuple) and levels and len(value) <= MOST_ITEMS_OF_A_CONFIG:
        return all(
            _is_plain(each, levels - 1) for each in (value.items() if kind is dict else value)
        )
    return kind in _CONSTANTS


_configs: dict[int, tuple[_LibraryScan, int | None, bytes]] = {}


def _with_configs(scan: _LibraryScan) -> bytes:
    """A dict may change in place, which the addresses of the module's values do not show."""
    digest = None
    with contextlib.suppress(ValueError):
        digest = _native.digest(scan.configs, id)
    before = _configs.get(id(scan.module))
    if before is None or before[0] is not scan or before[1] != digest:
        filled = {name: each for name, each in scan.configs.items() if each and _as_config(each)}
        values = scan.constants | filled
        before = _configs[id(scan.module)] = (
            scan,
            digest,
            marshal.dumps(values, 2) if values else b"",
        )
    return before[2]


def public_constants_differ(before: dict[str, bytes], now: dict[str, bytes]) -> bool:
    """Among the modules that both have."""
    for name, old in before.items():
        if (new := now.get(name, old)) != old:
            then, current = marshal.loads(old), marshal.loads(new)
            for variable in then.keys() & current.keys():
                if not variable.startswith("_") and repr(then[variable]) != repr(current[variable]):
                    return True
    return False


def apply_constants(module: ModuleType, marshalled: bytes, before: bytes | None) -> None:
    """In a worker. `before` is what was applied last, whose values the worker may have changed."""
    variables = names.variables_of(module)
    earlier = {} if before is None else marshal.loads(before)
    for name, value in marshal.loads(marshalled).items():
        own = variables.get(name, variables)
        if own is variables or _is_same(own, value) or _is_same(earlier.get(name, earlier), value):
            continue
        if type(value) is dict:
            if type(own) is dict:
                own.update(value)
        elif (value is not None or type(own) in _CONSTANTS) and _is_a_setting(variables, name):
            variables[name] = value


def _is_same(first: Any, second: Any) -> bool:
    return type(first) is type(second) and type(first) is not dict and bool(first == second)


def _is_a_setting(variables: dict[str, Any], name: str) -> bool:
    """A variable that the library's own functions assign is its state, unless they are setters."""
    assigners = [
        function.__name__
        for function in variables.values()
        if type(function) is FunctionType
        and name in function.__code__.co_names
        and name in names.names_in(function.__code__).assigned_variables
    ]
    return any(each.startswith(_SETTERS) for each in assigners) or not (
        assigners or name.startswith("_")
    )


_unused_imports: dict[int, tuple[ModuleType, list[str]]] = {}
_dependencies: dict[str, set[str]] = {}


def plugins_for(libraries: set[str]) -> list[str]:
    """Modules that the user imports and never names, and that build on one of `libraries`.

    Such an import is there for what it registers: an environment, a codec, a file system.
    """
    libraries = libraries - {"numpy", "headrace", *sys.stdlib_module_names}
    if not libraries:
        return []
    # Only the script's count. A worker runs the imports of each other module that it uses.
    script = sys.modules[SCRIPT]
    if id(script) not in _unused_imports:
        _unused_imports[id(script)] = script, list(_imported_and_unused(script))
    return [name for name in _unused_imports[id(script)][1] if _packages_of(name) & libraries]


def _imported_and_unused(module: ModuleType) -> Iterator[str]:
    code = names.top_level_code(module)
    named = None if code is None else names.names_in(code)
    for name in named.imports if named else ():
        package = name.partition(".")[0]
        is_bound = names.variables_of(module).get(package) is sys.modules.get(package)
        if named and is_bound and names.importable(name) and package not in named.variables:
            yield name


def _packages_of(name: str) -> set[str]:
    """The others that the modules of its package have imported."""
    package = name.partition(".")[0]
    if package not in _dependencies:
        found = set()
        for each, module in sys.modules.copy().items():
            if each.partition(".")[0] == package and names.is_module(module):
                for value in list(names.variables_of(module).values()):
                    if names.is_module(value):
                        found.add(names.variables_of(value).get("__name__"))
                    elif type(value) is FunctionType or reducing.is_class(value):
                        found.add(value.__module__)
        _dependencies[package] = {str(each).partition(".")[0] for each in found} - {package}
    return _dependencies[package]
