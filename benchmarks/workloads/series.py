"""`series`: records, mostly filtered out in long runs, into batches of sliding windows."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from series_files import WIDTH

from benchmarks.harness.timing import pass_rate
from benchmarks.harness.workload import Target, Workload
from benchmarks.workloads.series_data import (
    BATCH,
    FILES,
    RECORDS_PER_FILE,
    WINDOW,
    Batch,
    Series,
    generate_series,
    require_pass,
)

if TYPE_CHECKING:
    import tensorflow as tf

    import headrace as hr


def headrace_per_row(paths: list[str]) -> hr.Dataset[Any]:
    return _headrace_windows(headrace_rows(paths))


def headrace_rows(paths: list[str]) -> hr.Dataset[Any]:
    return (
        _headrace_records(paths)
        .map(lambda r: (r["features"][2:], r["label"]))
        .filter(lambda xy: xy[1][0] in (3, 4))
        .map(lambda xy: (xy[0], xy[1] - 3))
    )


def headrace_batched(paths: list[str]) -> hr.Dataset[Any]:
    return _headrace_windows(
        _headrace_records(paths)
        .map(lambda r: (r["features"][:, 2:], r["label"]), batched=True)
        .filter(lambda xy: (xy[1][:, 0] == 3) | (xy[1][:, 0] == 4), batched=True)
        .map(lambda xy: (xy[0], xy[1] - 3), batched=True)
    )


def _headrace_records(paths: list[str]) -> hr.Dataset[Any]:
    import headrace as hr

    features = {"features": hr.Feature("float32", (WIDTH,)), "label": hr.Feature("float32", (1,))}
    return hr.tfrecord(paths, features)


def _headrace_windows(rows: hr.Dataset[Any]) -> hr.Dataset[Any]:
    return rows.window(WINDOW, shift=1, drop_remainder=True).batch(BATCH)


def tf_per_row(paths: list[str]) -> tf.data.Dataset:
    import tensorflow as tf

    # The functions are so small that handing them to threads costs more than it saves.
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.map_parallelization = False
    options.experimental_optimization.map_fusion = True
    options.experimental_optimization.map_and_filter_fusion = True
    return (
        tf.data.TFRecordDataset(paths, buffer_size=1 << 20)
        .map(lambda record: tf.io.parse_single_example(record, _tf_features()))
        .map(lambda r: (r["features"][2:], r["label"]))
        .filter(lambda x, y: (y[0] == 3) | (y[0] == 4))
        .map(lambda x, y: (x, y - 3))
        .window(WINDOW, shift=1, drop_remainder=True)
        .flat_map(lambda x, y: tf.data.Dataset.zip(x.batch(WINDOW), y.batch(WINDOW)))
        .batch(BATCH)
        .with_options(options)
    )


def tf_vectorised(paths: list[str]) -> tf.data.Dataset:
    import tensorflow as tf

    Rows = tuple[tf.Tensor, ...]

    def wanted_rows(records: tf.Tensor) -> Rows:
        parsed = tf.io.parse_example(records, _tf_features())
        x, y = parsed["features"], parsed["label"]
        wanted = (y[:, 0] == 3) | (y[:, 0] == 4)
        return tf.boolean_mask(x, wanted)[:, 2:], tf.boolean_mask(y, wanted) - 3

    def prepend_tail(tail: Rows, rows: Rows) -> tuple[Rows, Rows]:
        """Carries rows over, or the windows that span two chunks would be lost."""
        joined = tuple(tf.concat(pair, 0) for pair in zip(tail, rows, strict=True))
        return tuple(column[1 - WINDOW :] for column in joined), joined

    def windows(*rows: tf.Tensor) -> Rows:
        return tuple(tf.signal.frame(column, WINDOW, 1, axis=0) for column in rows)

    def read(path: tf.Tensor) -> tf.data.Dataset:
        return tf.data.TFRecordDataset(path, buffer_size=1 << 20).batch(4096).map(wanted_rows)

    # With autotuning, a pass often takes until the tuner next wakes, which can halve the rate.
    options = tf.data.Options()
    options.autotune.enabled = False
    threads = min(os.cpu_count() or 1, len(paths))
    return (
        tf.data.Dataset.from_tensor_slices(paths)
        # Files are read side by side; a block longer than a file's chunks keeps them in order.
        .interleave(read, cycle_length=threads, block_length=1000, num_parallel_calls=threads)
        .scan((tf.zeros((0, WIDTH - 2)), tf.zeros((0, 1))), prepend_tail)
        .map(windows, num_parallel_calls=threads)
        .rebatch(BATCH)
        .with_options(options)
    )


def _tf_features() -> dict[str, tf.io.FixedLenFeature]:
    import tensorflow as tf

    shapes = {"features": [WIDTH], "label": [1]}
    return {name: tf.io.FixedLenFeature(shape, tf.float32) for name, shape in shapes.items()}


@dataclass(frozen=True)
class Pipeline:
    """A dataset of either library, the arguments of its `prefetch`, and the files in a pass."""

    build: Callable[[list[str]], Any]
    prefetch: tuple[int, ...] = ()
    files: int = FILES


def measure(pipeline: Pipeline, series: Series, seconds: float) -> float:
    series = replace(series, paths=series.paths[: pipeline.files])
    batches: Iterable[Batch] = pipeline.build(series.paths).prefetch(*pipeline.prefetch)
    passes_per_second = pass_rate(
        run_pass=lambda: deque(batches, maxlen=0),
        warm_up=lambda: require_pass(batches, series),
        seconds=seconds,
    )
    return passes_per_second * series.records


SERIES: Workload[Pipeline] = Workload(
    name="series",
    summary=f"{FILES} TFRecord files of {RECORDS_PER_FILE:,} Examples, a tenth of them wanted: "
    f"slice, filter, relabel, windows of {WINDOW} with shift 1, batches of {BATCH}. Whole passes; "
    "those of tf.data-per-row cover the first file.",
    unit="input records/s",
    prepare=generate_series,
    contenders={
        "headrace": Pipeline(headrace_per_row),
        "headrace-batched": Pipeline(headrace_batched),
        "tf.data-per-row": Pipeline(tf_per_row, prefetch=(16,), files=1),
        "tf.data": Pipeline(tf_vectorised, prefetch=(64,)),
    },
    measure=measure,
    targets=[
        Target("headrace", ("tf.data-per-row",)),
        Target("headrace", ("tf.data",), must=2, aim=3, charted="series, a lambda a row"),
        Target("headrace-batched", ("tf.data",), must=5, aim=12, charted="series, batched"),
    ],
)
