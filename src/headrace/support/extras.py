"""Libraries that only some features need."""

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
    except ImportError as error:
        # pip does not prevent this, since pyarrow does not declare which NumPy it needs.
        if "pyarrow requires NumPy 2" in str(error):
            error.add_note(f'{purpose} needs pyarrow. Beside NumPy 1: pip install "pyarrow<26"')
        raise
