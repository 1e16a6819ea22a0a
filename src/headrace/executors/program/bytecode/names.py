"""What compiled code refers to, and which definitions a worker can import."""

from __future__ import annotations

import dis
import functools
import re
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeGuard

import cloudpickle

from headrace.support.modules import SCRIPT, is_installed, usual_name

MOST_REMEMBERED = 2**14

_READS_VARIABLE = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
_READS_ATTRIBUTE = frozenset({"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"})


class CodeNames(NamedTuple):
    """What a piece of code, and the functions that it defines, name. Tuples are in source order."""

    variables: tuple[str, ...]
    attributes: tuple[str, ...]
    """With the text constants that `getattr` could take."""

    imports: tuple[str, ...]
    assigned_variables: frozenset[str]
    assigned_attributes: frozenset[str]
    assigns_items: bool
    probed_attributes: frozenset[str]
    """Those that it asks for with `hasattr` or `getattr`."""

    tested_attributes: frozenset[str]
    """Those that it compares with None, or takes as a condition."""

    filled_attributes: frozenset[str]
    """Those to which it assigns something other than None."""


@functools.lru_cache(MOST_REMEMBERED)
def names_in(code: CodeType) -> CodeNames:
    steps = [step for each in nested(code) for step in steps_of(each)]

    def named_by(*operations: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(step.argval for step in steps if step.opname in operations))

    texts = [s.argval for s in steps if s.opcode in dis.hasconst and type(s.argval) is str]
    attributes = (*named_by(*_READS_ATTRIBUTE), *filter(str.isidentifier, texts))
    triples = list(zip(steps, steps[1:], steps[2:], strict=False))
    return CodeNames(
        named_by(*_READS_VARIABLE),
        attributes,
        named_by("IMPORT_NAME"),
        frozenset(named_by("STORE_GLOBAL")),
        frozenset(named_by("STORE_ATTR")),
        "setdefault" in attributes or bool(named_by("STORE_SUBSCR", "STORE_SLICE")),
        frozenset(str(s[2].argval) for s in triples if s[0].argval in ("hasattr", "getattr")),
        frozenset(s[0].argval for s in triples if s[0].opname == "LOAD_ATTR" and _tests(*s[1:])),
        frozenset(
            s[2].argval for s in triples if s[2].opname == "STORE_ATTR" and not _is_none(s[0])
        ),
    )


def _is_none(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_CONST" and step.argval is None


def _tests(first: dis.Instruction, second: dis.Instruction) -> bool:
    if second.opname == "LOAD_SPECIAL":  # From 3.14 on, `with` begins with a copy too.
        return False
    is_condition = "_IF_" in first.opname or first.opname in ("TO_BOOL", "UNARY_NOT", "COPY")
    return is_condition or (_is_none(first) and second.opname in ("IS_OP", "COMPARE_OP"))


def is_method(code: CodeType) -> bool:
    owner = code.co_qualname.rpartition(".")[0]
    return bool(owner) and not owner.endswith(">")


def methods_of(cls: type) -> Iterator[tuple[str, FunctionType]]:
    """The functions of a class and of its bases, including those of properties."""
    for base in cls.__mro__[:-1]:
        for name, member in list(vars(base).items()):
            for each in (member.fget, member.fset) if type(member) is property else (member,):
                if type(each) is FunctionType:
                    yield name, each


def steps_of(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions of `code`, in about the same form on every version of Python.

    From 3.13 on, one instruction may handle two local variables. It comes as two here, of which the
    second has no position in the source.
    """
    for step in dis.get_instructions(code):
        if step.opcode in dis.haslocal and type(step.argval) is tuple:
            first, second = re.findall("(?:LOAD|STORE)_FAST", step.opname)
            yield step._replace(opname=first, argval=step.argval[0])
            yield step._replace(opname=second, argval=step.argval[1], positions=None)
        elif step.opname not in ("EXTENDED_ARG", "PUSH_NULL"):
            yield step


def nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and the code of all that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def is_class(value: object) -> bool:
    """Unlike `isinstance`, this runs no code of a proxy."""
    return issubclass(type(value), type)


def is_module(value: object) -> TypeGuard[ModuleType]:
    """Unlike `isinstance`, this runs no code of a proxy."""
    return issubclass(type(value), ModuleType)


def variables_of(module: ModuleType) -> dict[str, Any]:
    """Unlike `vars`, this does not make a lazy module load."""
    variables: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return variables


def importable(name: object) -> ModuleType | None:
    """The loaded module of that name, unless it is a script or was made up at run time."""
    module = sys.modules.get(name) if isinstance(name, str) and usual_name(name) != SCRIPT else None
    if module is None or not is_module(module):
        return None
    copied = cloudpickle.list_registry_pickle_by_value()  # as for Ray nodes that lack the code
    if copied and any(f"{name}.".startswith(f"{each}.") for each in copied):
        return None
    variables = variables_of(module)
    is_real = variables.get("__spec__") or variables.get("__file__") or is_library(module)
    return module if is_real or _parent_is_library(str(name)) else None


def _parent_is_library(name: str) -> bool:
    parent = importable(name.rpartition(".")[0])
    return parent is not None and is_library(parent)


def is_library(module: ModuleType) -> bool:
    variables = variables_of(module)
    name = str(variables.get("__name__"))
    if variables.get("__file__") is None and usual_name(name) != SCRIPT:
        # A built-in module, a part of a compiled library, or a folder without `__init__.py`.
        return name.partition(".")[0] in sys.stdlib_module_names or _parent_is_library(name)
    return type(module) is not ModuleType or is_installed(module)


def module_of(function: Any) -> ModuleType | None:
    """The importable module whose variables are the function's globals."""
    module = importable(function.__globals__.get("__name__"))
    return module if module is not None and variables_of(module) is function.__globals__ else None


def is_found_by_name(definition: Any) -> bool:
    """Whether importing its module gives a function or class under the name that it states."""
    found: Any = importable(getattr(definition, "__module__", None))
    for part in getattr(definition, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return found is definition


def imported_by(function: Any) -> Iterator[ModuleType]:
    """The loaded modules that its import statements may mean, relative ones included."""
    package = str(function.__globals__.get("__package__") or "").split(".")
    prefixes = [".".join(package[:count]) for count in range(len(package) + 1)]
    for name in names_in(function.__code__).imports:
        candidates = {name.partition(".")[0], *(f"{p}.{name}".strip(".") for p in prefixes)}
        yield from filter(None, map(importable, sorted(candidates)))


def top_level_code(module: ModuleType) -> CodeType | None:
    """What ran, or runs, when the module is imported. A notebook has none."""
    variables = variables_of(module)
    # A variable that held this function's own frame would keep all of its callers alive.
    for innermost in (sys._current_frames() | {threading.get_ident(): sys._getframe(1)}).values():
        frame: FrameType | None = innermost
        while frame is not None:
            if frame.f_globals is variables and frame.f_code.co_name == "<module>":
                return frame.f_code if "get_ipython" not in variables else None
            frame = frame.f_back
    try:
        code: CodeType | None = variables["__loader__"].get_code(variables["__name__"])
    except Exception:  # It has no source, or that has been edited since.
        return None
    return code
