"""The workloads, a module each. To add one, declare its `Workload` and list it here."""

from typing import Any

from benchmarks.harness.workload import Workload
from benchmarks.workloads import (
    cluster,
    convert,
    defaults,
    diagnosis,
    dropin,
    epochs,
    gym,
    http,
    images,
    inner,
    many_workers,
    memory,
    nested,
    pack,
    parquet,
    photos,
    remote,
    rows,
    series,
    stall,
    start,
    state,
    tar,
    trainer,
    transport,
    verdicts,
    video,
    windows,
)

_PREFETCHED: tuple[Workload[Any], ...] = (
    *(transport.BIG, transport.MID, transport.SMALL),
    *(gym.GYM, http.HTTP, series.SERIES, windows.WINDOWS),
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
        inner.INNER,
        nested.NESTED,
        windows.WINDOWS,
        epochs.EPOCHS,
        epochs.EPOCH_CHECK,
        dropin.CROPS,
        dropin.READY,
        stall.STALL,
        start.START,
        trainer.TRAINER,
        memory.MEMORY,
        memory.SCALING,
        images.IMAGES,
        photos.PHOTOS,
        video.VIDEO,
        video.POOL,
        video.CACHED,
        convert.CONVERT,
        many_workers.MANY_WORKERS,
        pack.PACK,
        state.STATE,
        diagnosis.STATISTICS,
        diagnosis.ADVICE,
        verdicts.VERDICTS,
        tar.TAR,
        remote.REMOTE,
        parquet.PARQUET,
        cluster.RAY,
        cluster.RAY_BIG,
        *map(defaults.against_hand_picked, _PREFETCHED),
    )
}
