"""One measurement of one contender, in a new interpreter that leads its own process group.

The runner pickles a call into a folder; this module, run as a program, makes the call and writes
the figures beside it. Output goes to a file, because stray workers would hold a pipe open.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.harness.workload import Figures

_GRACE_SECONDS = 3.0
_LOG_LINES = 25


class TrialFailed(Exception):
    """The contender crashed, hung or gave wrong output. The first line says which."""


def run_trial(measure: Callable[[], float | Figures], time_limit: float) -> Figures:
    """Returns what `measure()` gives in a process of its own, and leaves no process behind."""
    with tempfile.TemporaryDirectory(prefix="headrace-trial-") as name:
        folder = Path(name)
        (folder / "call").write_bytes(pickle.dumps(measure))
        with (folder / "log").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__, name],
                env=os.environ | {"TMPDIR": name},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            status = process.wait(time_limit)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _end_group(process)
        if status == 0:
            return pickle.loads((folder / "figures").read_bytes())
        if status is None:
            reason = f"still running after {time_limit:.0f} s"
        elif (folder / "error").exists():
            reason = (folder / "error").read_text()
        else:
            reason = f"exit status {status}"
        lines = (folder / "log").read_text(errors="replace").splitlines()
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
