"""Exceptions that cross between processes with their type, notes and traceback."""

import pickle
import sys
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple

from headrace.executors.program.objects.classes import dumps
from headrace.support.errors import PipelineError

# An exception's attributes may refer back to it, so the search for parts that can travel must end.
DEEPEST_PART = 4


class WorkerTraceback(Exception):
    """The cause of an exception from another process: its traceback there, as text."""

    def __str__(self) -> str:
        return f"\n{self.args[0].rstrip()}"


class PackedException(NamedTuple):
    pickled: bytes | None
    kind: bytes | None
    summary: str
    notes: list[str]
    traceback: str | None


def pack(error: BaseException, kind: type) -> PackedException:
    cause = error.__cause__
    if error.__traceback__ is None and (cause is None or isinstance(cause, WorkerTraceback)):
        text = cause.args[0] if cause else None  # it has only been passed on since
    else:
        text = "".join(traceback.format_exception(error))
    notes = list(getattr(error, "__notes__", ()))
    summary = f"{type(error).__name__}: {_message(error)}"
    pickled = _pickled(error)
    if (copy := _loads(pickled)) is not None and _message(copy) != _message(error):
        notes.append(f"Before it left its process, it read: {summary}")
    return PackedException(pickled, dumps(kind), summary, notes, text)


def unpack(packed: PackedException) -> tuple[BaseException, type]:
    error = _loads(packed.pickled)
    if not isinstance(error, BaseException):
        error = PipelineError(
            f"A worker raised an exception that cannot be pickled: {packed.summary}. "
            "Its traceback is above."
        )
    if packed.notes:
        error.__notes__ = packed.notes
    if packed.traceback:
        error.__cause__ = WorkerTraceback(packed.traceback)
    return error, _loads(packed.kind) or type(error)


def _pickled(error: BaseException, depth: int = 0) -> bytes | None:
    """Pickle calls the class with `args`, which is wrong for most with their own `__init__`."""
    for candidate in (error, _WithoutInit(error, depth)):
        data = dumps(candidate)
        copy = _loads(data)
        if type(copy) is type(error) and (
            candidate is not error or _message(copy) == _message(error)
        ):
            return data
    return None


class _WithoutInit:
    """Pickles as the error's class and attributes, less what cannot leave the process."""

    def __init__(self, error: BaseException, depth: int) -> None:
        self._error = error
        self._depth = depth

    def __reduce__(self) -> tuple[Any, ...]:
        error: Any = self._error
        cls = type(error)
        if cls is getattr(sys.modules.get("urllib.error"), "HTTPError", None):
            return cls, (error.filename, error.code, error.msg, error.hdrs, None)  # less its socket
        names = [name for base in cls.__mro__ for name in getattr(base, "__slots__", ())]
        if isinstance(error, OSError):
            names += [n for n in ("errno", "strerror", "filename") if getattr(error, n) is not None]
        state = {
            n: getattr(error, n) for n in names if not n.startswith("__") and hasattr(error, n)
        }
        state = {n: _portable(each, self._depth) for n, each in (vars(error) | state).items()}
        return _rebuild, (cls, tuple(_portable(each, self._depth) for each in error.args), state)


def _portable(value: Any, depth: int) -> Any:
    """`value`, with None for each part that does not survive pickling, such as a socket."""
    if _survives(value):
        return value
    if depth == DEEPEST_PART:
        return None
    if isinstance(value, BaseException):
        return _loads(_pickled(value, depth + 1))
    if isinstance(value, Mapping):
        # The copy of a read-only view, such as aiohttp's headers, still ignores the case of keys.
        if hasattr(value, "copy") and _survives(copy := value.copy()):
            return copy
        return {key: _portable(each, depth + 1) for key, each in value.items() if _survives(key)}
    if isinstance(value, tuple | list):
        parts = [_portable(each, depth + 1) for each in value]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return tuple.__new__(type(value), parts)
        return parts if isinstance(value, list) else tuple(parts)
    return None


def _survives(value: Any) -> bool:
    return value is None or _loads(dumps(value)) is not None


def _rebuild(cls: Any, args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    builtin: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error = builtin.__new__(cls, *args)
    for name, value in {"args": args, **state}.items():
        object.__setattr__(error, name, value)
    return error


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<no message>"


def _loads(data: bytes | None) -> Any:
    try:
        return None if data is None else pickle.loads(data)
    except Exception:
        return None
