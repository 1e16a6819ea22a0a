"""Libraries that only some features need."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, *, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ModuleNotFoundError(
            f"{purpose} needs {module.partition('.')[0]}, which is not installed. In Headrace's "
            f'folder, run: pip install ".[{extra}]"',
            name=error.name,
        ) from None
