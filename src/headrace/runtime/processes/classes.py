"""Classes that the trainer sent by value, such as those of its script, go back by a token.

By value again, every parcel would carry their code and all the globals that it uses.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any

from headrace.core import pickling

_by_token: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_tokens: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()
_unused_tokens = itertools.count()
_received: list[type] = []

load_more: Callable[[], object] = list
"""Called on meeting an unknown token. The coordinator loads the workers' code only then."""


def token_for(cls: type) -> int:
    if cls not in _tokens:
        _tokens[cls] = token = next(_unused_tokens)
        _by_token[token] = cls
    return _tokens[cls]


def register(classes: dict[int, type]) -> None:
    global _unused_tokens
    _by_token.update(classes)
    _tokens.update({cls: token for token, cls in classes.items()})
    _received.extend(classes.values())
    _unused_tokens = itertools.count(max(_by_token, default=0) + 1)  # for a loader inside a worker


def _class_of(token: int) -> type:
    if token not in _by_token:
        load_more()
    return _by_token[token]


class ReturningPickler(pickling.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value in _tokens:
            return _class_of, (_tokens[value],)
        return super().reducer_override(value)
