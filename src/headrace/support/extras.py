"""Libraries that only some features need."""

import importlib
import re
from typing import Any


def require(module: str, *, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ModuleNotFoundError(
            f"{purpose} needs {module.partition('.')[0]}, which is not installed. Run: pip install "
            f'{_requirements(extra)} (or in a clone of Headrace: pip install ".[{extra}]")',
            name=error.name,
        ) from None
    except ImportError as error:
        # pip does not prevent this, since pyarrow does not declare which NumPy it needs.
        if "pyarrow requires NumPy 2" in str(error):
            error.add_note(f'{purpose} needs pyarrow. Beside NumPy 1: pip install "pyarrow<26"')
        raise


def _requirements(extra: str) -> str:
    """By their own names, so that the command works however Headrace was installed."""
    from importlib.metadata import requires  # It is slow to import, and only an error needs it.

    lines = (line.partition(";") for line in requires("headrace") or ())
    wanted = re.compile(rf"extra == ['\"]{extra}['\"]")
    return " ".join(f'"{name.strip()}"' for name, _, marker in lines if wanted.search(marker))
