"""`start`: how long a new interpreter takes to import the package, and to get its first batch."""

import os
import subprocess
import sys
from statistics import median
from time import perf_counter

from benchmarks.harness.checks import require
from benchmarks.harness.workload import Target, Workload

_DONE = "print('done', flush=True)"

FIRST_BATCH = """\
import headrace as hr
loader = hr.range(1000).map(lambda i: {"x": 2 * i}).batch(4).prefetch()
assert next(iter(loader))["x"].tolist() == [0, 2, 4, 6]"""


def seconds_to_run(program: str) -> float:
    """From before the interpreter starts to the program's last line."""
    # As in an installed package, which pip has compiled.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, "-c", f"{program}\n{_DONE}"]
    start = perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        line = process.stdout.readline()
        seconds = perf_counter() - start
    require(line == b"done\n" and process.returncode == 0, "the program failed")
    return seconds


def measure(program: str, _: None, seconds: float) -> float:
    seconds_to_run(program)
    times = [seconds_to_run(program)]
    while sum(times) < seconds:
        times.append(seconds_to_run(program))
    return 1000 * median(times)


START: Workload[str] = Workload(
    name="start",
    summary="A new interpreter that imports NumPy, imports Headrace, or gets the first batch of a "
    "small pipeline from worker processes.",
    unit="ms",
    contenders={
        "import-numpy": "import numpy",
        "import-headrace": "import headrace",
        "first-batch": FIRST_BATCH,
    },
    measure=measure,
    targets=[
        Target("first-batch", ("import-numpy",), must=3),
        Target("import-headrace", ("import-numpy",), must=1.5),
    ],
    lower_is_better=True,
)
