"""Closes half-read plain iterators as Python exits, while the modules that they need are whole.

Where a library such as TensorFlow keeps all modules alive, Python clears ours before the globals of
the script. `atexit` would be too soon, as other handlers and daemon threads may still be reading.
"""

import atexit
import sys
from collections.abc import Generator
from types import ModuleType
from typing import Any
from weakref import WeakSet

iterators: WeakSet[Generator[Any, None, None]] = WeakSet()


class _Closer(ModuleType):
    """Only `sys.modules` holds it, which Python empties before it clears any module."""

    def __del__(self) -> None:
        for iterator in list(iterators):
            if not iterator.gi_running:  # type: ignore[attr-defined]
                iterator.close()


@atexit.register
def _close_later() -> None:
    name = f"{__name__}.closer"
    sys.modules[name] = _Closer(name)
