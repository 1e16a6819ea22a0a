"""`start`: how long a new interpreter takes to import the package, and to get its first batch."""

import subprocess
import sys
from statistics import median
from time import perf_counter

from benchmarks.harness.checks import require
from benchmarks.harness.timing import WARM_UP_SECONDS
from benchmarks.harness.workload import Figures, Target, Workload

_DONE = "print('done', flush=True)"

FIRST_BATCH = """\
import headrace as hr
loader = hr.range(1000).map(lambda i: {"x": 2 * i}).batch(4).prefetch()
assert next(iter(loader))["x"].tolist() == [0, 2, 4, 6]"""


def seconds_to_run(program: str) -> float:
    """From before the interpreter starts to the program's last line."""
    command = [sys.executable, "-c", f"{program}\n{_DONE}"]
    start = perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        line = process.stdout.readline()
        seconds = perf_counter() - start
    require(line == b"done\n" and process.returncode == 0, "the program failed")
    return seconds


PROGRAMS = {
    "first batch": FIRST_BATCH,
    # Otherwise the trainer imports NumPy while the workers' interpreter does.
    "first batch, NumPy imported first": f"import numpy\n{FIRST_BATCH}",
    "import headrace": "import headrace",
    # Names load at first use, so the import alone says little.
    "import and first use": "import headrace; headrace.range(1)",
    "import numpy": "import numpy",
}


def measure(programs: dict[str, str], _: None, seconds: float) -> Figures:
    """They take turns within a trial, as a machine's speed can change from one to the next."""
    turns, start = [], perf_counter()
    while len(turns) < 3 or perf_counter() - start < WARM_UP_SECONDS + 5 * seconds:
        turns.append([1000 * seconds_to_run(program) for program in programs.values()])
    first, *others = map(median, zip(*turns[1:], strict=True))
    return Figures(first, dict(zip(list(programs)[1:], others, strict=True)))


_NUMPY = ("start (import numpy)",)

START: Workload[dict[str, str]] = Workload(
    name="start",
    summary="A new interpreter, to the first batch of a small pipeline from worker processes; "
    "and to the end of some imports.",
    unit="ms",
    contenders={"start": PROGRAMS},
    measure=measure,
    targets=[
        Target("start", _NUMPY, must=4),
        Target("start (first batch, NumPy imported first)", _NUMPY),
        Target("start (import headrace)", _NUMPY),
        Target("start (import and first use)", _NUMPY, aim=1.5),
    ],
    lower_is_better=True,
)
