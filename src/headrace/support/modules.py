"""Tells your own modules from installed ones."""

import os
import sys
import threading
import time
from types import ModuleType

SCRIPT, SPAWNED_SCRIPT = "__main__", "__mp_main__"
PROGRAM_START = time.time() - time.process_time()
"""Near enough, since `import headrace` loads this module, and imports keep a processor busy."""

_STANDARD = f"{os.__file__.rpartition('/')[0]}/", "<frozen "


class _Imports(threading.local):
    depth = 0
    """In a worker process, how many imports this thread is in the middle of."""


imports = _Imports()


def usual_name(module: str) -> str:
    """A process that `multiprocessing` has spawned knows the script by another name."""
    return SCRIPT if module == SPAWNED_SCRIPT else module


def is_installed(module: ModuleType | None) -> bool:
    if module is None or usual_name(module.__name__) == SCRIPT:
        return False
    top = module.__name__.partition(".")[0]
    file = vars(module).get("__file__")
    return top in ("headrace", *sys.builtin_module_names) or is_library_file(file or "")


def is_library_file(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path or path.startswith(_STANDARD)
