"""`parquet`: a table of numbers into batches, on one thread."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.checks import require_equal
from benchmarks.harness.timing import steady_rate
from benchmarks.harness.workload import Target, Workload

Batch = dict[str, np.ndarray]
Reader = Callable[[str], Iterator[Any]]

BATCH = 1024
GROUP = 100_000
COUNT = 1000 * BATCH  # decoded, several times what Headrace keeps of recent row groups
WIDTH = 32


def make_table() -> Batch:
    rng = np.random.default_rng(0)
    return {
        "id": np.arange(COUNT),
        "label": rng.integers(0, 1000, COUNT, np.int32),
        **{f"x{i}": rng.random(COUNT, np.float32) for i in range(8)},
        "embedding": rng.random((COUNT, WIDTH), np.float32),
    }


@contextlib.contextmanager
def prepare() -> Iterator[str]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = make_table()
    columns["embedding"] = pa.FixedSizeListArray.from_arrays(columns["embedding"].ravel(), WIDTH)
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "table.parquet"))
        pq.write_table(pa.table(columns), path, row_group_size=GROUP)
        yield path


def headrace(path: str) -> Iterator[Batch]:
    import headrace as hr

    return iter(hr.parquet(path).batch(BATCH).repeat())


def _record_batches(path: str, *, threads: bool) -> Iterator[Any]:
    import pyarrow.parquet as pq

    file = pq.ParquetFile(path)
    while True:
        yield from file.iter_batches(BATCH, use_threads=threads)


def pyarrow(path: str) -> Iterator[Any]:
    return _record_batches(path, threads=False)


def pyarrow_threads(path: str) -> Iterator[Any]:
    return _record_batches(path, threads=True)


def _as_arrays(batch: Any) -> Batch:
    if isinstance(batch, dict):
        return batch
    arrays = {name: batch[name].to_numpy() for name in batch.schema.names[:-1]}
    return arrays | {"embedding": batch["embedding"].flatten().to_numpy().reshape(-1, WIDTH)}


def measure(reader: Reader, path: str, seconds: float) -> float:
    table, batches = make_table(), reader(path)
    for number, batch in enumerate(itertools.islice(batches, COUNT // BATCH)):
        expected = {name: column[number * BATCH :][:BATCH] for name, column in table.items()}
        require_equal(_as_arrays(batch), expected, f"batch {number}")
    del table
    return steady_rate(batches, seconds).rate * BATCH


PARQUET: Workload[Reader] = Workload(
    name="parquet",
    summary=f"Ten numeric columns and a list of {WIDTH} floats, in row groups of {GROUP:,}, into "
    f"batches of {BATCH}. Headrace gives writable NumPy arrays; pyarrow's `iter_batches` stops at "
    "Arrow's own.",
    unit="rows/s",
    contenders={"headrace": headrace, "pyarrow": pyarrow, "pyarrow-threads": pyarrow_threads},
    measure=measure,
    targets=[Target("headrace", ("pyarrow", "pyarrow-threads"), must=0.7)],
    prepare=prepare,
)
