"""`epochs` and `epoch-check`: what the start of an epoch costs, if the data may have changed."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from statistics import median
from time import perf_counter, sleep, thread_time
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness.checks import require, require_equal
from benchmarks.harness.timing import WARM_UP_SECONDS
from benchmarks.harness.workload import Figures, Target, Workload

TIMED_EPOCHS = 40
BATCHES = 20
BATCH = 32
WORK_SECONDS = 0.005
STEP_SECONDS = 0.005


def compute(seconds: float) -> None:
    """Goes by the processor's time, so a contender that takes the core away pays for that."""
    end = thread_time() + seconds
    while thread_time() < end:
        pass


class Samples:
    """Each sample tells the epoch that the dataset was in when it was made."""

    def __init__(self) -> None:
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return BATCHES * BATCH

    def __getitem__(self, index: int) -> dict[str, Any]:
        compute(WORK_SECONDS / BATCH)
        return {"x": np.full(32, index, np.float32), "id": index, "epoch": self.epoch}


class Contender(NamedTuple):
    loader: Callable[[Samples], Iterable[Any]]
    sees_changes: bool = True


def no_loader(samples: Samples) -> Iterable[Any]:
    """The batches are made beforehand, so this is the rate of the steps alone."""
    return [{"id": ids} for ids in np.arange(len(samples)).reshape(BATCHES, BATCH)]


def headrace(samples: Samples) -> Iterable[Any]:
    import headrace as hr

    return hr.source(samples).shuffle().batch(BATCH).prefetch()


def torch(samples: Samples, *, workers: int, persistent: bool, tensors: bool) -> Iterable[Any]:
    """Without `tensors`, a batch is pickled, which spares a shared-memory file for each field."""
    from torch.utils.data import DataLoader

    def as_arrays(rows: list[dict[str, Any]]) -> dict[str, Any]:
        return {name: np.array([row[name] for row in rows]) for name in rows[0]}

    return DataLoader(
        samples,
        BATCH,
        shuffle=True,
        collate_fn=None if tensors else as_arrays,
        num_workers=workers,
        prefetch_factor=4,
        persistent_workers=persistent,
        multiprocessing_context="fork",
    )


def measure(contender: Contender, _: None, seconds: float) -> float:
    """A trial is a fixed number of epochs, whatever `seconds` is."""
    samples, epochs = Samples(), itertools.count()
    loader, seen = contender.loader(samples), {}

    def train() -> None:
        samples.set_epoch(epoch := next(epochs))
        batches = seen[epoch] = []
        for batch in loader:
            sleep(STEP_SECONDS)  # as while an accelerator works
            batches.append({name: batch[name].tolist() for name in batch.keys() - {"x"}})

    train()
    start = perf_counter()
    while perf_counter() - start < WARM_UP_SECONDS:
        train()
    start = perf_counter()
    for _ in range(TIMED_EPOCHS):
        train()
    rate = TIMED_EPOCHS * BATCHES / (perf_counter() - start)

    for epoch, batches in seen.items():
        ids = sorted(index for batch in batches for index in batch["id"])
        require_equal(ids, np.arange(len(samples)), f"the ids of epoch {epoch}")
        if contender.sees_changes:
            made_in = {each for batch in batches for each in batch["epoch"]}
            require(made_in == {epoch}, f"epoch {epoch} has samples of the epochs {made_in}")
    return rate


def _torches(*, persistent: bool) -> dict[str, Contender]:
    """Persistent workers keep the dataset as it was at their start, so they miss `set_epoch`."""
    return {
        f"torch{'-persistent' * persistent}-{workers}{'-tensors' * tensors}": Contender(
            partial(torch, workers=workers, persistent=persistent, tensors=tensors), not persistent
        )
        for workers, tensors in [(1, False), (2, False), (2, True)]
    }


_PERSISTENT, _FRESH = _torches(persistent=True), _torches(persistent=False)

EPOCHS: Workload[Contender] = Workload(
    name="epochs",
    summary=f"{TIMED_EPOCHS} epochs of {BATCHES} batches, with {1000 * WORK_SECONDS:g} ms of work "
    f"and a step of {1000 * STEP_SECONDS:g} ms for each. The trainer calls the dataset's "
    "`set_epoch` before each epoch, which torch's persistent workers do not see.",
    unit="batches/s",
    contenders={
        "headrace": Contender(headrace),
        "no-loader": Contender(no_loader, sees_changes=False),
        **_PERSISTENT,
        **_FRESH,
    },
    measure=measure,
    in_turns=False,
    targets=[
        Target("headrace", tuple(_PERSISTENT), must=1.3, charted="short epochs"),
        Target("headrace", tuple(_FRESH)),
        Target("headrace", ("no-loader",), aim=0.95),
        Target("no-loader", tuple(_PERSISTENT)),
    ],
)

PATHS = 1_000_000
PATH_SECONDS = 10e-6  # about what it takes to open and read a small file from the page cache
CHECKED_EPOCHS = 2
EDITED_POSITION = 100_003


def length_of(path: str) -> int:
    compute(PATH_SECONDS)
    return len(path)


def measure_check(count: int, _: None, seconds: float) -> Figures:
    """The time to the first batch is an upper bound on the check, wherever that is made."""
    import headrace as hr

    paths = [f"/data/train/class_{i % 1000:04}/image_{i:08}.jpg" for i in range(count)]
    openings, epochs = [], []
    with hr.source(paths).map(length_of).batch(BATCH).prefetch() as loader:
        for _ in range(1 + CHECKED_EPOCHS):
            start = perf_counter()
            batches = iter(loader)
            first = next(batches)
            openings.append(perf_counter() - start)
            taken = len(first) + sum(map(len, batches))
            epochs.append(perf_counter() - start)
            require(taken == count, f"an epoch has {taken:,} elements")
        paths[EDITED_POSITION] = "edited"
        number, row = divmod(EDITED_POSITION, BATCH)
        batch = next(itertools.islice(loader, number, None))
        require(batch[row] == len("edited"), "an edited path was not seen in the next epoch")
    opening, epoch = median(openings[1:]), median(epochs[1:])
    return Figures(100 * opening / epoch, {"ms to start": 1000 * opening, "s an epoch": epoch})


EPOCH_CHECK: Workload[int] = Workload(
    name="epoch-check",
    summary=f"A list of {PATHS:,} paths that has not changed, with {1e6 * PATH_SECONDS:g} µs of "
    "work for each: the time from `iter` to the first batch, which holds the check for changes.",
    unit="% of an epoch",
    contenders={"headrace": PATHS},
    measure=measure_check,
    in_turns=False,
    targets=[Target("headrace", must=2)],
    lower_is_better=True,
)
