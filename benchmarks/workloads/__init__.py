"""The workloads, a module each. To add one, declare its `Workload` and list it here."""

from typing import Any

from benchmarks.harness.workload import Workload
from benchmarks.workloads import gym, http, rows, series, stall, transport

WORKLOADS: dict[str, Workload[Any]] = {
    workload.name: workload
    for workload in (
        transport.BIG,
        transport.MID,
        transport.SMALL,
        gym.GYM,
        http.HTTP,
        series.SERIES,
        rows.ROWS,
        stall.STALL,
    )
}
