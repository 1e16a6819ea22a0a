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

from headrace.executors.process.executor import gpu_environment, hash_environment
from headrace.executors.program.manifest import Shipment
from headrace.graph.context import shared
from headrace.support.system.memory_file import MemoryFile

# Each actor has its own copy of a file up to this size, and so may write to the arrays in it.
LARGEST_COPIED_FILE = 16_000_000


def runtime_environment() -> dict[str, Any]:
    """What must be set before an actor's interpreter starts. Ray adds it to the job's."""
    return {"env_vars": hash_environment()}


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


class StoredLoad(NamedTuple):
    shipment: Shipment
    files: dict[bytes, Any]
    """For each but a `Shared` value's: a reference to its contents, or a pickle of its path."""

    is_new_plan: bool


class ActorFiles:
    """One actor's copies of the trainer's memory files."""

    def __init__(self) -> None:
        self._stored: dict[bytes, MemoryFile] = {}
        self._mirrors: dict[bytes, MemoryFile] = {}

    def of(self, load: StoredLoad) -> dict[bytes, MemoryFile]:
        self._stored = {
            token: self._stored.get(token) or _file(token, stored)
            for token, stored in load.files.items()
        }
        return self._stored | self._mirrors

    def mirror(self, token: bytes, contents: Any) -> None:
        """Brings this process's copy of a `Shared` value up to date."""
        if token not in self._mirrors:
            self._mirrors[token] = MemoryFile(token=token)
        shared.mirror(self._mirrors[token], ray.get(contents))


def store(file: MemoryFile) -> Any:
    return ray.put(file.view()) if type(file) is MemoryFile else pickle.dumps(file)


def _file(token: bytes, ref: Any) -> MemoryFile:
    if isinstance(ref, bytes):
        on_disk: MemoryFile = pickle.loads(ref)
        return on_disk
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
