"""`steps` and `tables`: samples from small columns, and series and statistics from Parquet."""

import contextlib
import itertools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.harness.checks import require, require_equal
from benchmarks.harness.timing import steady_rate
from benchmarks.harness.workload import Figures, Target, Workload
from benchmarks.workloads.memory import SCALE, most_megabytes, total_megabytes

EPISODES, BATCH = 1000, 256
OFFSETS = {"state": np.array([-1, 0]), "action": np.arange(16), "reward": np.array(0)}

ROWS, SERIES = 500_000, 200
VALUES = [f"value_{number}" for number in range(8)]
MEMORY_MEGABYTES = 32  # so that the larger table is spilled


def _columns() -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The steps of all episodes end to end, and where each episode starts. A reward is its row."""
    rng = np.random.default_rng(0)
    starts = np.cumsum([0, *rng.integers(50, 150, EPISODES)])
    state, action = (rng.standard_normal((starts[-1], width), np.float32) for width in (14, 7))
    return {"state": state, "action": action, "reward": np.arange(starts[-1], dtype="f4")}, starts


def _by_numpy(columns: dict[str, np.ndarray], starts: np.ndarray) -> Callable[[Any], Any]:
    firsts, lasts = (np.repeat(each, np.diff(starts)) for each in (starts[:-1], starts[1:] - 1))

    def batch(rows: np.ndarray) -> Any:
        values, valid, first, last = {}, {}, firsts[rows, None], lasts[rows, None]
        for path, offsets in OFFSETS.items():
            wanted = rows[:, None] + offsets.ravel()
            clamped = np.minimum(np.maximum(wanted, first), last)
            valid[path] = (clamped == wanted).reshape(len(rows), *offsets.shape)
            values[path] = columns[path].take(clamped.reshape(valid[path].shape), axis=0)
        return values, valid

    return batch


def numpy_steps() -> Iterator[Any]:
    columns, starts = _columns()
    batch, rng = _by_numpy(columns, starts), np.random.default_rng(0)
    while True:
        order = rng.permutation(starts[-1])
        yield from (batch(order[at : at + BATCH]) for at in range(0, len(order) - BATCH, BATCH))


def headrace_steps(prefetch: bool) -> Iterator[Any]:
    import headrace as hr

    columns, starts = _columns()
    bounds = itertools.pairwise(starts)
    episodes = [hr.Episode({path: columns[path][a:b] for path in columns}) for a, b in bounds]
    batches = hr.steps(episodes, OFFSETS).shuffle().repeat().batch(BATCH)
    return iter(batches.prefetch() if prefetch else batches)


def measure_steps(contender: Callable[[], Iterator[Any]], _: None, seconds: float) -> float:
    batches = contender()
    rate = steady_rate(batches, seconds).rate * BATCH
    got = next(batches)
    rows = got[0]["reward"].astype(int)
    require(np.diff(rows).std() > EPISODES, "the samples are barely shuffled")
    for (part, expected), path in itertools.product(
        zip(got, _by_numpy(*_columns())(rows), strict=True), OFFSETS
    ):
        require_equal(part[path], expected[path], path)
    return rate


STEPS: Workload[Any] = Workload(
    name="steps",
    summary=f"`hr.steps` over {EPISODES:,} episodes in memory: 2 states, 16 actions and a reward, "
    f"with their masks, in shuffled batches of {BATCH}. NumPy gathers the same from flat columns.",
    unit="samples/s",
    contenders={
        "headrace": partial(headrace_steps, prefetch=False),
        "headrace-prefetch": partial(headrace_steps, prefetch=True),
        "numpy": numpy_steps,
    },
    measure=measure_steps,
    targets=[
        Target(name, ("numpy",), must=0.25, aim=0.7) for name in ("headrace", "headrace-prefetch")
    ],
)


@contextlib.contextmanager
def generate_tables() -> Iterator[Path]:
    """They are sorted by time, so that the series' rows alternate."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng, names = np.random.default_rng(0), pa.array([f"sensor-{n:03}" for n in range(SERIES)])
    with tempfile.TemporaryDirectory(prefix="headrace-tables-") as folder:
        for number in range(SCALE):
            rows = np.arange(ROWS) + number * ROWS
            columns = {
                "series": names.take(rows % SERIES),
                "time": (rows // SERIES).astype("M8[s]"),
                **{name: rng.standard_normal(ROWS, np.float32) for name in VALUES},
            }
            pq.write_table(pa.table(columns), Path(folder, f"{number}.parquet"), ROWS // 5)
        yield Path(folder)


def pyarrow_series(folder: Path) -> list[np.ndarray]:
    import pyarrow.parquet as pq

    table = pq.read_table(folder / "0.parquet", read_dictionary=["series"]).unify_dictionaries()
    names = table["series"].combine_chunks()
    codes = np.argsort(np.argsort(names.dictionary.to_pylist()))[names.indices.to_numpy()]
    order = np.lexsort([table["time"].to_numpy(), codes])
    cuts = np.flatnonzero(np.diff(codes[order])) + 1
    columns = {name: np.split(table[name].to_numpy()[order], cuts) for name in ["time", *VALUES]}
    return columns[VALUES[0]]


def headrace_series(folder: Path, files: int = 1, **options: Any) -> Any:
    import headrace as hr

    rows = hr.parquet([folder / f"{number}.parquet" for number in range(files)])
    episodes = hr.series(rows, by="series", time="time", **options)
    require(len(episodes) == SERIES, "series are missing")
    return (episode[VALUES[0]] for episode in episodes)


def pyarrow_statistics(folder: Path) -> list[np.ndarray]:
    import pyarrow.parquet as pq

    table, found = pq.read_table(folder / "0.parquet", columns=VALUES), []
    for name in VALUES:
        values = table[name].to_numpy()
        moments = values.mean(dtype=float), values.std(dtype=float), values.min(), values.max()
        found.append(np.array([*moments, *np.quantile(values, [0.01, 0.99])]))
    return found


def headrace_statistics(folder: Path) -> list[np.ndarray]:
    import headrace as hr

    stats = hr.statistics(hr.parquet(folder / "0.parquet", VALUES), VALUES, workers=0).values()
    return [np.array([s.mean, s.std, s.min, s.max, *s.quantile([0.01, 0.99])]) for s in stats]


def _milliseconds(job: Callable[[Path], Any], oracle: Callable[[Path], Any], folder: Path) -> float:
    times = []
    for _ in range(6):
        start = perf_counter()
        found = job(folder)
        times.append(perf_counter() - start)
    for got, expected in zip(found, oracle(folder), strict=True):
        require(np.allclose(got, expected, atol=1e-2), "the values differ from pyarrow's")
    return 1000 * statistics.median(times[1:])


def _spilled(files: int, folder: Path) -> Figures:
    """MB is what the process takes beyond what it needs to read the files."""
    import headrace as hr

    for _ in hr.parquet(folder / "0.parquet").batch(4096):
        pass
    before, start = total_megabytes(), perf_counter()
    with most_megabytes(every=0.02) as most:
        series = headrace_series(folder, files, memory=f"{MEMORY_MEGABYTES}MB")
    milliseconds = 1000 * (perf_counter() - start)
    require_equal(next(series)[: ROWS // SERIES], pyarrow_series(folder)[0], "the first series")
    return Figures(milliseconds, {"MB": max(most), "MB more": max(most) - before})


def measure_table(contender: Callable[[Path], Any], folder: Path, seconds: float) -> Any:
    return contender(folder)


TABLES: Workload[Any] = Workload(
    name="tables",
    summary=f"{ROWS:,} Parquet rows of {SERIES} series, with a text, a time and {len(VALUES)} "
    "floats, in one process: `hr.series`, and `hr.statistics` of the floats. The spilled ones have "
    f"memory={MEMORY_MEGABYTES}MB, at once and at {SCALE} times the rows. MB is the greatest PSS.",
    unit="ms",
    prepare=generate_tables,
    contenders={
        "series": partial(_milliseconds, headrace_series, pyarrow_series),
        "pyarrow-series": partial(_milliseconds, pyarrow_series, pyarrow_series),
        "statistics": partial(_milliseconds, headrace_statistics, pyarrow_statistics),
        "pyarrow-statistics": partial(_milliseconds, pyarrow_statistics, pyarrow_statistics),
        "spilled": partial(_spilled, 1),
        "spilled-10x": partial(_spilled, SCALE),
    },
    measure=measure_table,
    targets=[
        Target("series", ("pyarrow-series",), must=5, aim=2),
        Target("statistics", ("pyarrow-statistics",), must=5, aim=2),
        Target("spilled-10x (MB)", ("spilled (MB)",), must=1.2),
    ],
    lower_is_better=True,
    in_turns=False,
)
