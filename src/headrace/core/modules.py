"""Tells your own modules from installed ones, and which of them another process can import."""

from __future__ import annotations

import functools
import os
import sys
from types import ModuleType

SCRIPT = "__main__"


def usual_name(module: str) -> str:
    """A process that `multiprocessing` has spawned knows the script by another name."""
    return SCRIPT if module == "__mp_main__" else module


def is_installed(module: ModuleType | None) -> bool:
    if module is None or usual_name(module.__name__) == SCRIPT:
        return False
    top = module.__name__.partition(".")[0]
    file = vars(module).get("__file__")
    return top in ("headrace", *sys.builtin_module_names) or is_library_file(file or "")


def is_library_file(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path or path.startswith(_standard())


@functools.cache
def _standard() -> tuple[str, str]:
    import sysconfig

    return f"{sysconfig.get_path('stdlib')}/", "<frozen "


def is_out_of_reach(top: ModuleType) -> bool:
    """Whether importing this top-level module by its name would fail, or find another file."""
    name, file = top.__name__, vars(top).get("__file__")
    if usual_name(name) == SCRIPT:
        return True
    if not isinstance(file, str) or not file.endswith(".py") or is_installed(top):
        return False
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, None)) is not None:
            return spec.origin is None or os.path.realpath(spec.origin) != os.path.realpath(file)
    return True
