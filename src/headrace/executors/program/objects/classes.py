"""Classes that the trainer sent by value, such as those of its script, go back by a token.

By value again, every packed block would carry their code and all the globals that it uses.
"""

import io
import os
import weakref
from collections.abc import Callable
from typing import Any

from headrace.support import pickling

_by_token: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_tokens: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()

load_class: Callable[[int], type] = _by_token.__getitem__
"""For a token that this process has not met. The coordinator loads the workers' code only then."""


def token_for(cls: type) -> int:
    if cls not in _tokens:
        register(int.from_bytes(os.urandom(8)), cls)  # a worker may start a loader of its own
    return _tokens[cls]


def register(token: int, cls: type) -> None:
    _by_token[token], _tokens[cls] = cls, token


def _class_of(token: int) -> type:
    found = _by_token.get(token)
    return load_class(token) if found is None else found


class ReturningPickler(pickling.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value in _tokens:
            return _class_of, (_tokens[value],)
        return super().reducer_override(value)


def dumps(value: Any) -> bytes | None:
    """The pickle of `value`, or None if it cannot be pickled."""
    stream = io.BytesIO()
    try:
        ReturningPickler(stream, 5).dump(value)
    except Exception:
        return None
    return stream.getvalue()
