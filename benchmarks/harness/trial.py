"""One measurement of one contender, in a new interpreter that leads its own process group.

The runner pickles a call into a folder; this module, run as a program, makes the call and writes
the figures beside it. Output goes to a file, because stray workers would hold a pipe open.
"""

import itertools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from benchmarks.harness.clock import CLOCK_VARIABLE, Clock
from benchmarks.harness.cores import occupying_a_core
from benchmarks.harness.workload import Figures

_GRACE_SECONDS = 3.0
_LOG_LINES = 25


class TrialFailed(Exception):
    """The contender crashed, hung or gave wrong output. The first line says which."""


class Trial:
    """Runs `measure()` in a process of its own, and leaves no process behind once closed."""

    def __init__(
        self,
        measure: Callable[[], float | Figures],
        time_limit: float,
        variables: Mapping[str, str],
    ) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="headrace-trial-")
        self._folder = Path(self._temporary.name)
        (self._folder / "call").write_bytes(pickle.dumps(measure))
        self._clock = Clock(self._folder / "clock")
        self._time_limit = time_limit
        self._deadline = self._clock.now() + time_limit
        self._suspended: list[psutil.Process] = []
        self._suspended_at = 0.0
        self._turns = itertools.count()
        own = {"TMPDIR": str(self._folder), CLOCK_VARIABLE: str(self._folder / "clock")}
        with (self._folder / "log").open("wb") as log:
            self._leader = subprocess.Popen(
                [sys.executable, "-m", __name__, self._folder],
                env={**os.environ, **variables, **own},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def timing(self) -> bool:
        return self._clock.timing

    def run_for(self, seconds: float) -> Figures | None:
        """Gives the figures if the trial has ended by then, and else leaves it running."""
        self._resume()
        time.sleep(seconds)
        status = self._leader.poll()
        if status == 0:
            return pickle.loads((self._folder / "figures").read_bytes())
        if status is not None:
            error = self._folder / "error"
            self._fail(error.read_text() if error.exists() else f"exit status {status}")
        if self._clock.now() > self._deadline:
            self._fail(f"still running after {self._time_limit:.0f} s")
        return None

    def suspend(self) -> None:
        """Stops the workers too, so that no buffer fills meanwhile."""
        leader = psutil.Process(self._leader.pid)
        self._suspended = [leader, *leader.children(recursive=True)]
        self._suspended_at = time.perf_counter()
        self._signal_suspended(signal.SIGSTOP)

    def close(self) -> None:
        if self._folder.exists():
            self._resume()
            _end_group(self._leader)
            self._temporary.cleanup()

    def _resume(self) -> None:
        if self._suspended:
            self._clock.leave_out(time.perf_counter() - self._suspended_at)
            with occupying_a_core(next(self._turns)):
                self._signal_suspended(signal.SIGCONT)
            self._suspended = []

    def _signal_suspended(self, number: int) -> None:
        for process in self._suspended:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _fail(self, reason: str) -> NoReturn:
        lines = (self._folder / "log").read_text(errors="replace").splitlines()
        raise TrialFailed("\n".join([reason, *lines[-_LOG_LINES:]]))


def _end_group(leader: subprocess.Popen[bytes]) -> None:
    # SIGTERM comes first: multiprocessing's tracker outlives it and unlinks the shared memory.
    with suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        while _is_running(leader.pid) and time.monotonic() < deadline:
            time.sleep(0.02)
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()


def _is_running(group: int) -> bool:
    """Zombies do not count: a container's first process can be slow to reap them."""
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def _make_call(folder: Path) -> int:
    try:
        figure = pickle.loads((folder / "call").read_bytes())()
    except Exception as error:
        (folder / "error").write_text(f"{type(error).__name__}: {error}")
        traceback.print_exc()
        return 1
    figures = figure if isinstance(figure, Figures) else Figures(figure)
    (folder / "figures").write_bytes(pickle.dumps(figures))
    return 0


if __name__ == "__main__":
    # No clean-up: the runner ends the workers sooner than their libraries would.
    os._exit(_make_call(Path(sys.argv[1])))
