"""`headrace profile`."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

from headrace.cli.main import main

SCRIPT = """
import dataclasses, time, typing, warnings
from sys import exit as exit_now
import headrace as hr
from beside import double

print("loading")

@dataclasses.dataclass
class Sample:
    x: int

def decode(x):
    time.sleep(0.02)
    print("decoding", flush=True) if x == 0 else None
    return Sample(double(x))

def odd(x):
    time.sleep(0.02)
odd.__name__ = "[/bold]\\x1b]0;title\\x07"

def fail(x):
    raise ValueError("first\\n\\x1b[2Jsecond")

slow = hr.range(10**6).map(decode)
quick = hr.range(5).prefetch(workers=0)
named = hr.range(10**6).map(odd).prefetch(mode="thread")
failing = hr.range(3).map(fail)
empty = hr.range(3).filter(lambda x: False).prefetch(workers=0)
stuck = hr.range(3).map(lambda x: time.sleep(0.6))
quitting = hr.range(3).map(lambda x: exit_now(3))
number = 3

def make(count=7):
    return hr.range(count).prefetch(workers=0)

def as_a_script_would():
    @dataclasses.dataclass
    class Config:
        sample: "Sample"
    assert typing.get_type_hints(Config) == {"sample": Sample}
    warnings.warn("\\x1b[2Jcareful")
    return hr.range(3).prefetch(workers=0)

def needy(path): ...
def numbers(): yield 1

if __name__ == "__main__":
    raise SystemExit("the training ran")
"""
EARLY = """
import headrace as hr
def square(x): return x * x
with hr.range(3).map(square).prefetch(workers=1) as loader:
    data = hr.range(sum(loader)).prefetch(workers=0)
"""
COMMAND = [sys.executable, "-m", "headrace", "profile"]


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code/train.py").write_text(SCRIPT)
    (tmp_path / "my code/beside.py").write_text("def double(x):\n    return 2 * x\n")
    (tmp_path / "my code/early.py").write_text(EARLY)
    (tmp_path / "my code/syntax.py").write_text("def (")
    (tmp_path / "my code/quits.py").write_text("raise SystemExit(3)")


def profile(arguments):
    target, *options = arguments.split()
    done = subprocess.run([*COMMAND, f"my code/{target}", *options], capture_output=True, text=True)
    assert (done.stdout + done.stderr).replace("\n", "").isprintable()
    return done


@pytest.fixture
def profile_here(monkeypatch, capfd):
    """Quicker than a process. Under pytest, what the script prints is not redirected."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "argv", [])

    def run(arguments):
        target, *options = arguments.split()
        code = main(["profile", f"my code/{target}", *options])
        out, err = capfd.readouterr()
        return subprocess.CompletedProcess([], code, out.removeprefix("loading\n"), err)

    yield run
    sys.modules.pop("beside", None)


def test_a_slow_stage_is_named(tmp_path):
    done = profile(
        "train.py:slow --step-ms 1 --steps 30 --workers 2 --json --report out/r.html --trace t.json"
    )
    result = json.loads(done.stdout)
    assert (done.returncode, result["exit_code"], done.stderr) == (5, 5, "loading\ndecoding\n")
    assert (result["elements"], result["ended_by"], result["stats"]["workers"]) == (30, "steps", 2)
    assert result["stats"]["bottleneck"]["name"] == "map(decode)"
    assert "map(decode)" in (tmp_path / "out/r.html").read_text()
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"]


def test_a_loader_and_a_function(profile_here):
    done = profile_here("train.py:quick --step-ms 100")
    assert done.returncode == 0
    for words in ("Took 5 elements", "the data ended", "The consumer is the slow side"):
        assert words in done.stdout
    done = profile_here("train.py:make")
    assert (done.returncode, done.stdout[:15]) == (0, "Took 7 elements")


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("train.py", 2, "such as my code/train.py:dataset"),
        ("none.py:slow", 2, "no file my code/none.py"),
        ("train.py:slwo", 2, "Did you mean slow?"),
        ("train.py:zzz", 2, "It has slow, quick"),
        ("train.py:number", 2, "but it is int"),
        ("train.py:needy", 2, "needs path"),
        ("train.py:numbers", 2, "hr.generate(numbers)"),
        ("train.py:quick --workers 2", 2, "quick is a Loader"),
        ("train.py:slow --memory lots", 2, "Expected a size with a unit"),
        ("train.py:slow --step-ms nan", 2, "expected a number from 0 up"),
        ("train.py:slow --report .", 2, "is a folder"),
        ("train.py:slow --report x --trace x", 2, "would overwrite x"),
        ("train.py:slow --report /dev/null/x", 2, "is a file"),
        ("train.py:empty", 1, "filter(<lambda>) took 3 and gave none"),
        ("train.py:failing --workers 0", 1, "first \\x1b[2Jsecond. Raised in stage map(fail)"),
        ("train.py:stuck --mode thread --timeout 0.2", 1, 'last): File "my code/train.py'),
        ("train.py:quitting --workers 0", 1, "SystemExit: 3"),
        ("syntax.py:a", 1, "SyntaxError"),
        ("quits.py:a", 1, "called exit(3)"),
    ],
)
def test_a_fault_is_one_line(arguments, code, words, profile_here):
    done = profile_here(arguments)
    [line] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (code, "")
    assert words in line


def test_the_file_runs_as_a_script_does(profile_here):
    done = profile_here("early.py:data")
    assert (done.returncode, done.stdout[:15]) == (0, "Took 5 elements")
    done = profile_here("train.py:as_a_script_would")
    assert (done.returncode, done.stderr) == (0, "headrace: warning: \\x1b[2Jcareful\n")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full")
def test_a_report_that_cannot_be_written_is_not_the_files_fault(profile_here):
    done = profile_here("train.py:quick --report /dev/full")
    assert (done.returncode, done.stderr[:43]) == (1, "headrace: --report: /dev/full could not be ")


def test_the_traceback_on_request(profile_here):
    done = profile_here("train.py:failing --workers 0 --traceback --json")
    assert "in fail" in done.stderr
    assert "ValueError: first" in json.loads(done.stdout)["error"]


def test_progress_on_a_terminal_and_a_verdict_after_ctrl_c():
    screen, terminal = pty.openpty()
    command = [*COMMAND, "my code/train.py:named", "--step-ms", "1", "--seconds", "60"]
    shown = b""
    with subprocess.Popen(
        command,
        stdout=terminal,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "120"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(terminal)
        while shown.count(b"a second, waiting") < 3:
            shown += os.read(screen, 1 << 16)
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):
            while more := os.read(screen, 1 << 16):
                shown += more
    os.close(screen)
    assert process.returncode == 130
    assert b"Then it was interrupted" in shown
    assert b"map([/bold]\\x1b]0;title\\x07)" in shown
    assert b"\x1b]0;" not in shown


def test_the_console_script():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert EntryPoint("headrace", project["scripts"]["headrace"], "console_scripts").load() is main
