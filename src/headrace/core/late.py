"""NumPy and the engine, for the modules that a program imports before its workers start.

Both load at first use. A loader's processes begin as a new interpreter, and so the trainer can
import NumPy while that one does. Touch neither at the top level of such a module.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["_native", "np"]


def _stand_in(name: str) -> ModuleType:
    """Unlike `importlib.util.LazyLoader`, it leaves `sys.modules`, and so other code, alone."""
    module = ModuleType(name)

    def fetch(attribute: str) -> object:
        value = vars(module)[attribute] = getattr(importlib.import_module(name), attribute)
        return value

    vars(module)["__getattr__"] = fetch
    return module


if TYPE_CHECKING:
    import numpy as np

    from headrace.core import _native
else:
    np = _stand_in("numpy")
    _native = _stand_in("headrace.core._native")
