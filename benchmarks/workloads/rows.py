"""`rows`: the cost per row of shuffle, map and batch, on one thread."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks.harness.checks import require, require_equal
from benchmarks.harness.timing import steady_rate
from benchmarks.harness.workload import Target, Workload

Row = dict[str, Any]
Table = dict[str, np.ndarray]
Batcher = Callable[[Table], Iterable[Row]]

COUNT = 200_000
BATCH = 128
BATCHES_PER_PASS = -(-COUNT // BATCH)
_CHECK_SECONDS = 1.0


def make_table() -> Table:
    return {"x": np.random.default_rng(0).random((COUNT, 32), np.float32), "id": np.arange(COUNT)}


def as_rows(table: Table) -> list[Row]:
    return [{"x": x, "id": i} for x, i in zip(table["x"], table["id"].tolist(), strict=True)]


def scale(row: Row) -> Row:
    """The mapped function, which suits a row and a batch alike."""
    return {"x": row["x"] * 2, "id": row["id"]}


def headrace(table: Table) -> Iterable[Row]:
    import headrace as hr

    return hr.source(as_rows(table)).shuffle().map(scale).batch(BATCH).repeat()


def headrace_arrays(table: Table) -> Iterable[Row]:
    import headrace as hr

    return hr.arrays(table).shuffle().map(scale, batched=True).batch(BATCH).repeat()


def torch(table: Table) -> Iterable[Row]:
    from torch import set_num_threads
    from torch.utils.data import DataLoader, Dataset

    rows = as_rows(table)

    class Scaled(Dataset[Row]):
        def __len__(self) -> int:
            return len(rows)

        def __getitem__(self, index: int) -> Row:
            return scale(rows[index])

    set_num_threads(1)
    loader = DataLoader(Scaled(), batch_size=BATCH, shuffle=True)
    return itertools.chain.from_iterable(itertools.repeat(loader))


def grain(table: Table) -> Iterable[Row]:
    import grain

    batches = grain.MapDataset.source(as_rows(table)).shuffle(seed=0).map(scale).batch(BATCH)
    # Its manual advises against reading threads for data in memory.
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return batches.repeat().to_iter_dataset(options)


def tf_data(table: Table) -> Iterable[Row]:
    import tensorflow as tf

    # The default optimisations hand each row to another thread, which costs more than it saves.
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    # Spared the Python source: `from_generator` is about nine times slower.
    rows = tf.data.Dataset.from_tensor_slices(table).shuffle(COUNT, seed=0)
    return rows.map(scale).batch(BATCH).repeat().with_options(options)


def python_by_hand(table: Table) -> Iterator[Row]:
    """No library at all: the most that a peer could reach with a collate function of your own."""
    rows = as_rows(table)
    for chosen in _shuffled_indices():
        batch = [scale(rows[i]) for i in chosen.tolist()]
        yield {key: np.array([row[key] for row in batch]) for key in table}


def numpy_by_hand(table: Table) -> Iterator[Row]:
    for chosen in _shuffled_indices():
        # `take` is much faster than `column[chosen]`.
        yield scale({key: column.take(chosen, axis=0) for key, column in table.items()})


def _shuffled_indices() -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    while True:
        order = rng.permutation(COUNT)
        yield from (order[start : start + BATCH] for start in range(0, COUNT, BATCH))


def require_shuffled(batches: Iterator[Row], table: Table) -> None:
    """Checks the first pass, or as much of it as a slow contender gives in a second."""
    ids: list[int] = []
    deadline = None
    for batch in itertools.islice(batches, BATCHES_PER_PASS):
        chosen = np.asarray(batch["id"])
        require(len(chosen) == min(BATCH, COUNT - len(ids)), f"a batch of {len(chosen)} rows")
        expected = scale({key: column[chosen] for key, column in table.items()})
        require_equal(batch, expected, f"the batch at row {len(ids)}")
        ids += chosen.tolist()
        deadline = deadline or perf_counter() + _CHECK_SECONDS
        if perf_counter() > deadline:
            break
    require(len(set(ids)) == len(ids), "a row came twice in a pass")
    require(ids != sorted(ids), "the rows are not shuffled")


def measure(batcher: Batcher, _: None, seconds: float) -> float:
    table = make_table()
    batches = iter(batcher(table))
    require_shuffled(batches, table)
    return steady_rate(batches, seconds).rate * COUNT / BATCHES_PER_PASS


ROWS: Workload[Batcher] = Workload(
    name="rows",
    summary=f"One thread: a list of {COUNT:,} dicts with 32 floats; shuffle, map, batches of "
    f"{BATCH}. headrace-arrays and numpy start from arrays and map whole batches.",
    unit="rows/s",
    contenders={
        "headrace": headrace,
        "torch": torch,
        "grain": grain,
        "tf.data": tf_data,
        "python": python_by_hand,
        "headrace-arrays": headrace_arrays,
        "numpy": numpy_by_hand,
    },
    measure=measure,
    targets=[
        Target(
            "headrace", ("torch", "grain", "tf.data"), must=1.7, aim=3, charted="rows, one thread"
        ),
        Target("headrace-arrays", ("numpy",), aim=0.9),
    ],
)
