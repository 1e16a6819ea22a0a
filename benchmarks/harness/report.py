"""Results as Markdown tables and as JSON."""

import os
import platform
from collections.abc import Sequence
from dataclasses import asdict
from importlib import metadata
from statistics import median
from typing import Any

from benchmarks.harness.results import Results, Verdict

_PACKAGES = ("headrace", "numpy", "torch", "grain", "spdl", "tensorflow", "tensorflow-cpu")
_VERDICT_HEADER = ["Target", "Measured", "Spread", "Must", "Aim"]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_machine() -> str:
    versions = [
        f"{name} {package.version}"
        for name in _PACKAGES
        for package in list(metadata.distributions(name=name))[:1]
    ]
    system = f"{usable_cores()} cores, {platform.system()} {platform.machine()}"
    return ", ".join([system, f"Python {platform.python_version()}", *versions])


def as_markdown(results: Results) -> str:
    workload = results.workload
    figures = [
        [name, number(median(values)), _spread(values)] for name, values in results.figures.items()
    ]
    failures = [[name, "FAILED", reason] for name, reason in results.failures.items()]
    parts = [
        f"### {workload.name}",
        workload.summary,
        _table(["Contender", workload.unit, "Spread"], figures + failures),
        *(
            f"{name} was not run, so no target counts it: {why}."
            for name, why in results.absent.items()
        ),
    ]
    if verdicts := [_verdict_row(v, workload.lower_is_better) for v in results.verdicts()]:
        parts.append(_table(_VERDICT_HEADER, verdicts))
    if unjudged := len(workload.targets) - len(verdicts):
        parts.append(f"Targets not judged, for lack of a contender's figure: {unjudged}.")
    return "\n\n".join(parts)


def as_summary(everything: Sequence[Results]) -> str:
    """One table of all the targets."""
    rows = [
        [results.workload.name, *_verdict_row(verdict, results.workload.lower_is_better)]
        for results in everything
        for verdict in results.verdicts()
    ]
    return f"### All targets\n\n{_table(['Workload', *_VERDICT_HEADER], rows)}"


def as_json(results: Results) -> dict[str, Any]:
    return {
        "unit": results.workload.unit,
        "figures": results.figures,
        "failures": results.failures,
        "absent": results.absent,
        "verdicts": [asdict(verdict) for verdict in results.verdicts()],
        "passed": results.passed,
    }


def _verdict_row(verdict: Verdict, lower_is_better: bool) -> list[str]:
    def bound(value: float | None, reached: bool | None, miss: str) -> str:
        if value is None:
            return ""
        return f"{'≤' if lower_is_better else '≥'} {value:g}: {'reached' if reached else miss}"

    target = verdict.target
    rival = f"best ({verdict.rival})" if len(target.against) > 1 else verdict.rival
    return [
        f"{target.contender} / {rival}" if rival else target.contender,
        number(verdict.value),
        _spread(verdict.by_round),
        bound(target.must, verdict.must_reached, "MISSED"),
        bound(target.aim, verdict.aim_reached, "not yet"),
    ]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _spread(values: Sequence[float]) -> str:
    low, high = number(min(values)), number(max(values))
    return "" if low == high else f"{low} to {high}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
