"""What many tests share."""

import contextlib
import dataclasses
import os
import pty
import re
import subprocess
import sys
import textwrap
import time

import numpy as np
import psutil

import headrace as hr

EXECUTORS = {
    "inline": {"workers": 0},
    "thread": {"mode": "thread", "workers": 3},
    "process": {"workers": 2},
}

MB = 1_000_000

NUMPY_2 = np.lib.NumpyVersion(np.__version__) >= "2.0.0"

# Adds the tests that CI has no time for, and more rounds of the others.
SLOW = "HEADRACE_SLOW" in os.environ


def assert_same(got, expected, path="output"):
    """Equal in values, types, dtypes and order."""
    assert type(got) is type(expected), f"{path}: {type(got)} is not {type(expected)}"
    if isinstance(expected, np.ndarray):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), path
        if expected.dtype == object:
            assert_same(list(got.flat), list(expected.flat), path)
        else:
            assert np.array_equal(got, expected, equal_nan=expected.dtype.kind == "f"), path
    elif isinstance(expected, dict):
        assert list(got) == list(expected), path
        assert_same(list(got.values()), list(expected.values()), path)
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected), f"{path}: {len(got)} items, not {len(expected)}"
        for i, pair in enumerate(zip(got, expected, strict=True)):
            assert_same(*pair, f"{path}[{i}]")
    elif isinstance(expected, hr.Episode):
        assert_same([got.meta, *got], [expected.meta, *expected], path)
    elif dataclasses.is_dataclass(expected) and not isinstance(expected, type):
        for field in dataclasses.fields(expected):
            assert_same(getattr(got, field.name), getattr(expected, field.name), path)
    else:
        assert got == expected, f"{path}: {got!r} != {expected!r}"


def load(dataset, **options):
    with dataset.prefetch(**options) as loader:
        return list(loader)


def until_error(elements):
    """The elements before the exception, and the exception."""
    before = []
    try:
        for element in elements:
            before.append(element)
    except Exception as error:
        return before, error
    raise AssertionError(f"no error came after {len(before)} elements")


def full_text(error):
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


class Log:
    """Lines that any process can add to."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def add(self, line):
        with self.path.open("a") as file:
            file.write(f"{line}\n")

    def lines(self):
        return self.path.read_text().splitlines()


class Machine:
    """One that only this test's loaders run on, and whose size the test chooses."""

    def __init__(self, root, monkeypatch):
        self.root, self._monkeypatch = root, monkeypatch
        monkeypatch.setattr("headrace.support.system.machine.ROOT", str(root))
        self.write("proc/cpuinfo", "")
        self.write("proc/meminfo", "")
        self.set_available(8000 * MB)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def set_available(self, nbytes):
        with (self.root / "proc/meminfo").open("r+") as file:  # so that it is never seen empty
            file.write(f"MemAvailable: {nbytes // 1024:16} kB\n")

    def set_cores(self, count):
        self._monkeypatch.setattr(os, "cpu_count", lambda: count)
        self._monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(count)))


def start_script(folder, code, *prefix, **options):
    """An unguarded script, with the usual imports, in a process group of its own."""
    script = folder / "script.py"
    imports = "import os, signal, sys, time\nimport numpy as np\nimport headrace as hr\n"
    script.write_text(imports + textwrap.dedent(code))
    return subprocess.Popen(
        [*prefix, sys.executable, "-u", "-W", "error", str(script)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=folder,
        start_new_session=True,
        **options,
    )


def run_script(folder, code, *prefix, may_say="", **options):
    """The output of a script that must succeed with nothing on stderr but the pattern `may_say`."""
    with start_script(folder, code, *prefix, **options) as process:
        try:
            out, err = process.communicate(timeout=100)
        finally:
            process.kill()
    assert (process.returncode, re.sub(may_say, "", err)) == (0, ""), err
    return out


def shown_on_terminal(code):
    """What a script writes to a stderr that is a terminal."""
    screen, terminal = pty.openpty()
    command = [sys.executable, "-c", f"import time\nimport headrace as hr\n{code}"]
    shown = b""
    with subprocess.Popen(command, stderr=terminal, env={**os.environ, "TERM": "xterm"}):
        os.close(terminal)
        with contextlib.suppress(OSError):
            while more := os.read(screen, 1 << 16):
                shown += more
    os.close(screen)
    return shown.decode()


def descendants(pid=None):
    """Without the interpreter that warm_start.py keeps, but with what that has forked."""
    return [each for each in psutil.Process(pid).children(recursive=True) if not _is_warm(each)]


def _is_warm(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.ppid() == os.getpid() and "warm_start" in " ".join(process.cmdline())
    return False


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Folder:
    """A dataset that holds a list, as an image folder does."""

    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, i):
        return self.samples[i]
