"""What actors get of the trainer: its surroundings, the plan's files, and `Shared` values."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import ray

from headrace.core import shared
from headrace.core.memory_file import MemoryFile
from headrace.runtime.processes import shipping
from headrace.runtime.processes.executor import gpu_environment

# Each actor has its own copy of a file up to this size, and so may write to the arrays in it.
LARGEST_COPIED_FILE = 16_000_000


class Surroundings(NamedTuple):
    """So that imports and relative paths mean on a node what they mean in the trainer."""

    path: list[str]
    folder: str | None
    environment: dict[str, str]

    @classmethod
    def of_this_process(cls) -> Surroundings:
        uploaded = "working_dir" in ray.get_runtime_context().runtime_env
        environment = {k: v for k, v in os.environ.items() if k.startswith("HEADRACE_")}
        environment |= gpu_environment()
        return cls(list(map(str, sys.path)), None if uploaded else str(Path.cwd()), environment)

    def enter(self) -> None:
        sys.path += [entry for entry in self.path if entry not in sys.path]
        os.environ.update(self.environment)
        if self.folder is not None:
            with contextlib.suppress(OSError):  # this node need not have it
                os.chdir(self.folder)


class Parts(NamedTuple):
    """A shipment, with each of its files: a reference to the contents, or a pickle of its path."""

    shipment: shipping.Shipment
    files: dict[bytes, Any]

    def unopened(self) -> shipping.Unopened:
        return shipping.Unopened(self.shipment, self._attach)

    def _attach(self) -> None:
        for token, stored in self.files.items():
            if token not in shipping.attached:
                on_disk = isinstance(stored, bytes)
                shipping.attached[token] = pickle.loads(stored) if on_disk else _file(token, stored)


class Load(NamedTuple):
    plan: Parts
    programs: Parts


def store(file: MemoryFile) -> Any:
    return ray.put(file.view()) if type(file) is MemoryFile else pickle.dumps(file)


def mirror(token: bytes, contents: Any) -> None:
    """Brings this process's copy of a `Shared` value up to date."""
    if token not in shipping.attached:
        shipping.attached[token] = MemoryFile(token=token)
    shared.mirror(shipping.attached[token], ray.get(contents))


def _file(token: bytes, ref: Any) -> MemoryFile:
    contents = ray.get(ref)
    if len(contents) > LARGEST_COPIED_FILE:
        return _InStore(token, contents)
    file = MemoryFile(token=token)
    file.append(contents)
    return file


class _InStore(MemoryFile):
    """One read-only copy for all the actors of a node."""

    def __init__(self, token: bytes, contents: np.ndarray[Any, Any]) -> None:
        super().__init__(token=token)
        self._contents = contents

    def view(self) -> np.ndarray[Any, Any]:
        return self._contents
