"""Runs a workload's contenders in turn, round after round."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from benchmarks.harness.results import Results
from benchmarks.harness.trial import TrialFailed
from benchmarks.harness.turns import run_round
from benchmarks.harness.workload import Workload


def run_workload(
    workload: Workload[Any], names: Sequence[str], rounds: int, seconds: float
) -> Results:
    """Measures the named contenders. One that fails is left out of the later rounds."""
    needs = {name: peer for name, peer in workload.needs.items() if name in names}
    absent = {name: reason for name, peer in needs.items() if (reason := peer.why_absent())}
    variables = {name: peer.variables() for name, peer in needs.items()}
    trials: dict[str, list[dict[str, float]]] = {name: [] for name in names if name not in absent}
    failures: dict[str, str] = {}
    with _temporary_cache(), workload.prepare() as inputs:
        for number in range(1, rounds + 1):
            # Every other round runs backwards, so that a drifting machine favours nobody.
            measures = {
                name: partial(workload.measure, workload.contenders[name], inputs, seconds)
                for name in (list(trials) if number % 2 else reversed(trials))
            }
            ended = run_round(
                measures,
                variables=variables,
                time_limit=workload.spare_seconds + 5 * seconds,
                in_turns=workload.in_turns,
            )
            for name, trial in ended:
                if isinstance(trial, TrialFailed):
                    del trials[name]
                    failures[name] = str(trial).splitlines()[0]
                    outcome = f"FAILED: {trial}"
                else:
                    trials[name].append(trial.named(name))
                    outcome = f"{trial.main:,.2f} {workload.unit}"
                print(f"{workload.name} {number}/{rounds} {name}: {outcome}", file=sys.stderr)
    figures = {key: [each[key] for each in own] for own in trials.values() for key in own[0]}
    constants = {name: [value] * rounds for name, value in workload.constants.items()}
    return Results(workload, figures | constants, failures, absent)


@contextmanager
def _temporary_cache() -> Iterator[None]:
    """Keeps the indexes of generated files out of the user's cache folder."""
    with tempfile.TemporaryDirectory(prefix="headrace-cache-") as folder:
        os.environ["HEADRACE_CACHE"] = folder
        yield
