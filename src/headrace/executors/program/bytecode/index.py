"""An index of all the user's code, which answers questions such as "who assigns this name?".

`scan` brings it up to date at each snapshot. It covers the script, a notebook's cells and the
user's loaded modules. It disassembles only code that mentions a name which it is asked about.
"""

import ast
import contextlib
import dis
import functools
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from headrace.executors.program.bytecode import names
from headrace.executors.program.bytecode.writes import LOADS_GLOBAL, Write, spelled, writes_in
from headrace.support.modules import SCRIPT

_UNLOCKS = re.compile(r"<(True|1)> (\S+ ){1,6}writeable=|\bsetflags <(True|1)>")


class _CodeScan(NamedTuple):
    module: ModuleType
    codes: list[CodeType]
    through_globals: list[Write]


_scans: dict[str, _CodeScan] = {}


def scan(own: dict[str, ModuleType]) -> None:
    """Makes the functions below answer for these modules and the script."""
    script = sys.modules[SCRIPT]
    cells = vars(script).get("_ih", ()) if "get_ipython" in vars(script) else ()
    modules = {**own, SCRIPT: script, **dict.fromkeys(cells, script)}
    if len(modules) == len(_scans) and all(
        name in _scans and _scans[name].module is module for name, module in modules.items()
    ):
        return
    for name in _scans.keys() - modules.keys():
        del _scans[name]
    for name, module in modules.items():
        if name not in _scans or _scans[name].module is not module:
            top = _compiled(name) if name in cells else names.top_level_code(module)
            codes = list(names.nested(top)) if top else []
            likely = (
                code
                for code in codes
                if "setattr" in code.co_names or _WRITES_THROUGH_GLOBAL.search(code.co_code[::2])
            )
            found = [each for code in likely for each in writes_in(code)]
            _scans[name] = _CodeScan(module, codes, found)
    for each in _naming, words, beside_setattr:
        each.cache_clear()


def _compiled(cell: str) -> CodeType | None:
    with contextlib.suppress(SyntaxError):
        code: CodeType = compile(cell, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        return code
    return None


def through_globals() -> Iterator[tuple[dict[str, Any], Write]]:
    """Writes such as `library.Class.size = 1`, each with the globals of its module."""
    for each in _scans.values():
        for write in each.through_globals:
            yield vars(each.module), write


@functools.cache
def words() -> frozenset[str]:
    """All names in the program, and all parts of its texts that could be a dotted name."""
    codes = [code for each in _scans.values() for code in each.codes]
    texts = (each for code in codes for each in _texts_in(code.co_consts))
    found = {*(name for code in codes for name in code.co_names), *texts}
    return frozenset(part for word in found for part in word.split(".") if part.isidentifier())


def _texts_in(constants: Iterable[Any]) -> Iterator[str]:
    for each in constants:
        if type(each) is str and " " not in each:
            yield each
        elif type(each) in (tuple, frozenset):
            yield from _texts_in(each)


@functools.cache
def beside_setattr() -> list[tuple[dict[str, Any], tuple[str, ...], frozenset[str]]]:
    """For each piece of code that calls `setattr`: its globals, its names and its texts."""
    return [
        (vars(each.module), code.co_names, frozenset(_texts_in(code.co_consts)))
        for each in _scans.values()
        for code in each.codes
        if "setattr" in code.co_names
    ]


def unlocks_arrays() -> bool:
    """Whether the program may make a read-only array writable again."""
    codes = _naming("writeable") + _naming("setflags")
    return any(_UNLOCKS.search(spelled(code)) for code in codes)


def writes_to(name: str) -> list[Write]:
    """All writes to variables and attributes of that name."""
    return [each for code in _naming(name) for each in writes_in(code) if each.path[-1] == name]


def is_called(code: CodeType) -> bool:
    """Whether `code` is a module's top level, or some code reads its name."""
    name = code.co_name
    return name == "<module>" or any(name in _read_by(each) for each in _naming(name))


def is_called_by_import(code: CodeType) -> bool:
    """Whether `code` is a module's top level, or the top level of its file reads its name."""
    return code.co_name == "<module>" or any(
        (each.co_name, each.co_filename) == ("<module>", code.co_filename)
        and code.co_name in _read_by(each)
        for each in _naming(code.co_name)
    )


@functools.lru_cache(names.MOST_REMEMBERED)
def _naming(name: str) -> list[CodeType]:
    return [
        code
        for each in _scans.values()
        for code in each.codes
        if name in code.co_names or ("setattr" in code.co_names and name in code.co_consts)
    ]


@functools.lru_cache(names.MOST_REMEMBERED)
def _read_by(code: CodeType) -> frozenset[str]:
    steps = dis.get_instructions(code)
    return frozenset(s.argval for s in steps if s.opcode in dis.hasname and "LOAD" in s.opname)


def _any_of(*operations: str) -> bytes:
    """A pattern for any of these opcodes that this version of Python has."""
    return b"[" + re.escape(bytes(dis.opmap[o] for o in operations if o in dis.opmap)) + b"]"


# Disassembling a whole project takes seconds, so a search of the bare opcodes picks the code first.
_WRITES_THROUGH_GLOBAL = re.compile(
    b"%s%s*(%s|%s%s*%s)"
    % (
        _any_of(*LOADS_GLOBAL),
        _any_of("CACHE", "EXTENDED_ARG", "LOAD_ATTR"),
        _any_of("STORE_ATTR"),
        _any_of("LOAD_CONST", "LOAD_SMALL_INT"),
        _any_of("CACHE"),
        _any_of("STORE_SUBSCR"),
    )
)
