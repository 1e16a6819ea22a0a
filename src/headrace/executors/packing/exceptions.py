"""Exceptions that cross between processes with their type, notes and traceback."""

import pickle
import sys
import traceback
from typing import Any, NamedTuple

from headrace.executors.program.objects.classes import dumps
from headrace.support.errors import PipelineError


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
    return PackedException(_pickled(error), dumps(kind), summary, notes, text)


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


def _pickled(error: BaseException) -> bytes | None:
    """Pickle calls the class with `args`, which is wrong for most with their own `__init__`."""
    for candidate in (error, _WithoutInit(error)):
        data = dumps(candidate)
        copy = _loads(data)
        if type(copy) is type(error) and (
            candidate is not error or _message(copy) == _message(error)
        ):
            return data
    return None


class _WithoutInit:
    def __init__(self, error: BaseException) -> None:
        self._error = error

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
        return _rebuild, (cls, error.args, {**vars(error), **state})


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
