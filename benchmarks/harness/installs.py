"""Peers that are installed in a folder each, which only their own trials see."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".venv-peers"

_INSTALLED, _FAILED = "installed.txt", "failed.txt"


@dataclass(frozen=True)
class Install:
    """`arguments` are for pip, and `probe` is a statement that runs once the peer is usable.

    `link_libraries(folder, libraries)` puts what the dynamic loader must find into `libraries`.
    """

    name: str
    arguments: tuple[str, ...]
    probe: str
    link_libraries: Callable[[Path, Path], None] | None = None

    @property
    def folder(self) -> Path:
        return FOLDER / self.name

    def variables(self) -> dict[str, str]:
        """What a process needs in its environment to import the peer."""
        paths = {"PYTHONPATH": self.folder, "LD_LIBRARY_PATH": self.folder / "libraries"}
        return {
            name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)]))
            for name, path in paths.items()
        }

    def why_absent(self) -> str | None:
        installed, failed = self.folder / _INSTALLED, self.folder / _FAILED
        if installed.exists() and installed.read_text() == self._description():
            return None
        if failed.exists():
            return f"{self.name} could not be installed on this machine ({failed.read_text()})"
        return f"{self.name} is not installed (`make bench` installs it)"

    def make(self) -> None:
        """Installs the peer anew. A failure is kept for `why_absent`, and is not raised."""
        shutil.rmtree(self.folder, ignore_errors=True)
        (self.folder / "libraries").mkdir(parents=True)
        pip = ["-m", "pip", "install", "--disable-pip-version-check", "--only-binary", ":all:"]
        try:
            _run_python([*pip, "--no-compile", "--target", str(self.folder), *self.arguments], {})
            if self.link_libraries:
                self.link_libraries(self.folder, self.folder / "libraries")
            _run_python(["-c", self.probe], self.variables())
        except subprocess.CalledProcessError as error:
            lines = error.stderr.strip().splitlines() or [f"exit status {error.returncode}"]
            (self.folder / _FAILED).write_text(lines[-1])
        else:
            (self.folder / _INSTALLED).write_text(self._description())

    def _description(self) -> str:
        return " ".join([str(sys.implementation.cache_tag), *self.arguments])


def _run_python(arguments: list[str], variables: dict[str, str]) -> None:
    command = [sys.executable, *arguments]
    subprocess.run(command, env=os.environ | variables, check=True, capture_output=True, text=True)
