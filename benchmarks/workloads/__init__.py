"""The workloads, a module each. To add one, declare its `Workload` and list it here."""

from typing import Any

from benchmarks.harness.workload import Workload
from benchmarks.workloads import (
    gym,
    http,
    inner,
    memory,
    nested,
    pack,
    parquet,
    remote,
    rows,
    series,
    stall,
    state,
    tar,
    transport,
    windows,
)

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
        pack.PACK,
        inner.INNER,
        nested.NESTED,
        windows.WINDOWS,
        stall.STALL,
        state.STATE,
        memory.MEMORY,
        tar.TAR,
        remote.REMOTE,
        parquet.PARQUET,
    )
}
