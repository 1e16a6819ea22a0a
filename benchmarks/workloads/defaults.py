"""`defaults-...`: a loader that tunes itself, beside the same one with hand-picked settings."""

import dataclasses
from functools import partial, partialmethod
from typing import Any

from benchmarks.harness.workload import Figures, Target, Workload

Options = dict[str, Any]

HAND_PICKED: dict[str, Options] = {
    "1-worker-256MB": {"workers": 1, "memory": "256MB"},
    "2-workers-64MB": {"workers": 2, "memory": "64MB"},
    "2-workers-1GB": {"workers": 2, "memory": "1GB"},
    "4-workers-256MB": {"workers": 4, "memory": "256MB"},
}


def measure(base: Workload[Any], options: Options, inputs: Any, seconds: float) -> float | Figures:
    import headrace as hr

    # A trial has a process of its own, and the workload calls `prefetch()` with no arguments.
    hr.Dataset.prefetch = partialmethod(hr.Dataset.prefetch, **options)  # type: ignore[assignment]
    return base.measure(base.contenders["headrace"], inputs, seconds)


def against_hand_picked(base: Workload[Any]) -> Workload[Options]:
    return dataclasses.replace(
        base,
        name=f"defaults-{base.name}",
        summary=f"Headrace on `{base.name}`, with its defaults and with hand-picked settings.",
        contenders={"defaults": {}, **HAND_PICKED},
        measure=partial(measure, base),
        targets=[Target("defaults", tuple(HAND_PICKED), must=0.9)],
        constants={},
    )
