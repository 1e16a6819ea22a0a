"""Runs a workload's contenders in turn, round after round."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from benchmarks.harness.results import Results
from benchmarks.harness.trial import TrialFailed, run_trial
from benchmarks.harness.workload import Workload


def run_workload(
    workload: Workload[Any], names: Sequence[str], rounds: int, seconds: float
) -> Results:
    """Measures the named contenders. One that fails is left out of the later rounds."""
    figures: dict[str, list[float]] = {name: [] for name in names}
    failures: dict[str, str] = {}
    with workload.prepare() as inputs:
        for number in range(1, rounds + 1):
            # Every other round runs backwards, so that a drifting machine favours nobody.
            for name in names if number % 2 else reversed(names):
                if name in failures:
                    continue
                measure = partial(workload.measure, workload.contenders[name], inputs, seconds)
                try:
                    figures[name].append(run_trial(measure, time_limit=60 + 5 * seconds))
                    outcome = f"{figures[name][-1]:,.2f} {workload.unit}"
                except TrialFailed as failure:
                    del figures[name]
                    failures[name] = str(failure).splitlines()[0]
                    outcome = f"FAILED: {failure}"
                print(f"{workload.name} {number}/{rounds} {name}: {outcome}", file=sys.stderr)
    constants = {name: [value] * rounds for name, value in workload.constants.items()}
    return Results(workload, figures | constants, failures)
