"""Finds where the user's code assigns or edits a name, by reading its bytecode.

Some changes show in no variable that is compared: one to a library's class, or a reset of something
that only workers fill. The code that makes them does show. It is not known whether that code has
run, so a write is only ever a reason to look at a value, or to send it again.
"""

from __future__ import annotations

import dis
import enum
import functools
import re
from types import CodeType
from typing import Any, NamedTuple

from headrace.executors.program.bytecode import names

CONSTRUCTORS = "__init__", "__post_init__"

_EDITING_METHODS = frozenset(
    {"add", "append", "extend", "fill", "insert", "pop", "remove", "setdefault", "sort", "update"}
)
LOADS_GLOBAL = "LOAD_GLOBAL", "LOAD_NAME"
_LOADS_VARIABLE = (*LOADS_GLOBAL, "LOAD_FAST", "LOAD_DEREF")
_SETATTR = re.compile(r"\bsetattr ((?:\w+ )+)<'(\w+)'>")


class WriteKind(enum.Enum):
    ASSIGN = enum.auto()
    CLEAR = enum.auto()
    EDIT = enum.auto()


class Write(NamedTuple):
    path: tuple[str, ...]
    """The parts of a dotted name. The first is empty where that starts with an expression."""

    kind: WriteKind
    code: CodeType
    item: str | None = None
    """The key, of an edit such as `options["size"] = 1`."""

    @property
    def is_to_self(self) -> bool:
        return len(self.path) == 2 and self.path[0] == "self"


@functools.lru_cache(names.MOST_REMEMBERED)
def spelled(code: CodeType) -> str:
    """A word for each instruction, to search for idioms: what it loads, or else its operation."""

    def word(step: dis.Instruction) -> str:
        if not step.opname.startswith("LOAD"):
            return f"{step.argval}=" if step.opname == "STORE_ATTR" else step.opname
        is_name = step.opcode not in dis.hasconst and type(step.argval) is str
        return step.argval if is_name else f"<{step.argval!r:.80}>".replace(" ", "_")

    steps = (step for step in names.steps_of(code) if step.opname not in ("PRECALL", "KW_NAMES"))
    return "".join(f"{word(step)} " for step in steps)


@functools.lru_cache(names.MOST_REMEMBERED)
def writes_in(code: CodeType) -> tuple[Write, ...]:
    """The writes in `code` itself. A module's first binding of a global does not count."""
    found: list[Write] = []
    defined: set[str] = set()
    path: list[str] = [""]  # the dotted name whose value is on top of the stack
    starting_at: dict[Any, list[str]] = {}
    unplaced: list[tuple[dis.Instruction, list[str]]] = []  # each with the step before it
    steps = list(names.steps_of(code))
    for before, step in zip([steps[0], *steps], steps, strict=False):
        operation, name = step.opname, step.argval
        start = step.positions and (step.positions.lineno, step.positions.col_offset)
        if operation.startswith(_LOADS_VARIABLE):
            path = starting_at[start] = [name]
            if start is None:
                unplaced.append((before, path))
            continue
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            if before.opname == "COPY":  # as in `a.b += 1`
                found.append(Write((*path, name), WriteKind.ASSIGN, code))
            elif name == "clear" or name in _EDITING_METHODS:
                found.append(
                    Write(tuple(path), WriteKind.CLEAR if name == "clear" else WriteKind.EDIT, code)
                )
            path.append(name)
            continue
        if operation == "STORE_ATTR" and before.opname != "SWAP":
            found.append(Write((*path, name), WriteKind.ASSIGN, code))
        elif operation in ("STORE_SUBSCR", "STORE_SLICE"):
            key = before.argval if before.opname == "LOAD_CONST" else None
            item = key if type(key) is str else None
            # A name with no position is the container's, unless it is within the brackets.
            outside = (each for other, each in reversed(unplaced) if not _is_within(other, step))
            if container := starting_at.get(start) or next(outside, None):
                found.append(Write(tuple(container), WriteKind.EDIT, code, item))
        elif operation in ("STORE_GLOBAL", "STORE_NAME"):
            if name in defined or (operation == "STORE_GLOBAL" and code.co_name != "<module>"):
                found.append(Write((name,), WriteKind.ASSIGN, code))
            defined.add(name)
        if operation != "COPY":
            path = [""]
    for owner, name in _SETATTR.findall(spelled(code)) if "setattr" in code.co_names else ():
        found.append(Write((*owner.split(), name), WriteKind.ASSIGN, code))
    return tuple(found)


def _is_within(inner: dis.Instruction, outer: dis.Instruction) -> bool:
    line, _, column, _ = (each or 0 for each in inner.positions or dis.Positions())
    first, last, left, right = (each or 0 for each in outer.positions or dis.Positions())
    return (first, left) <= (line, column) < (last, right)
