"""How a lower layer reaches code that lies above it. The package's root names the modules."""

import importlib
from typing import Any

modules: dict[str, str] = {}


def load(name: str) -> Any:
    return importlib.import_module(modules[name])
