"""Pickles code for a process that has a fresh interpreter."""

from __future__ import annotations

import io
import sys
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from headrace.core import modules


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle takes any loaded module but `__main__` to be importable. This one checks."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._checked = {modules.SCRIPT}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            self._check(value.__module__)
        elif type(value) is ModuleType:
            self._check(value.__name__)
        return super().reducer_override(value)

    def _check(self, module: object) -> None:
        name = str(module).partition(".")[0]
        if name in self._checked or name in sys.stdlib_module_names:
            return
        self._checked.add(name)
        top = sys.modules.get(name)
        if isinstance(top, ModuleType) and top.__name__ == name and modules.is_out_of_reach(top):
            cloudpickle.register_pickle_by_value(top)


def dumps(value: Any) -> bytes:
    stream = io.BytesIO()
    Pickler(stream, 5).dump(value)
    return stream.getvalue()
