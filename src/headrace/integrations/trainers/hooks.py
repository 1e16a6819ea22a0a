"""Teaches the libraries that have no hook of their own about our loaders.

Each library is patched once both it and Headrace are imported. The first loader would be too late:
in `accelerator.prepare(data.prefetch())`, Python looks the method up before it makes the argument.
A patch acts only on our loaders, and passes all else on.
"""

from __future__ import annotations

import copy
import functools
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Callable
from typing import Any

_unpatched = {
    "accelerate": "accelerate",
    "keras": "keras",
    "lightning.fabric": "fabric",
    "lightning_fabric": "fabric",
}
"""From a library's package to our module for it."""


def install() -> None:
    for package in [each for each in _unpatched if sys.modules.get(each)]:
        _patch(package)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a method by the decorated function, whose first argument is that method."""

    def replace(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def method(*arguments: Any, **options: Any) -> Any:
            return wrapper(original, *arguments, **options)

        setattr(owner, name, method)

    return replace


def _patch(package: str) -> None:
    if (module := _unpatched.pop(package, None)) is None:
        return
    try:
        importlib.import_module(f"{__package__}.{module}").patch(package)
    except (AttributeError, ImportError) as error:
        warnings.warn(
            f"This version of {package} cannot take Headrace's loaders: {error}. Install the one "
            "that docs/reference/frameworks.md lists.",
            stacklevel=2,
        )


class _PatchingFinder:
    def __init__(self) -> None:
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in _unpatched or name in self._asking:
            return None
        self._asking.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._asking.discard(name)
        if spec is not None and spec.loader is not None:
            loader, spec.loader = spec.loader, copy.copy(spec.loader)

            def execute_and_patch(module: Any) -> None:
                spec.loader = module.__loader__ = loader
                loader.exec_module(module)
                _patch(name)

            spec.loader.exec_module = execute_and_patch
        return spec


_finder = _PatchingFinder()
