"""`pack`: short documents into rows for a language model, on one thread."""

import functools
import itertools
from collections.abc import Callable, Iterable

import numpy as np

from benchmarks.harness.checks import require
from benchmarks.harness.timing import steady_rate
from benchmarks.harness.workload import Figures, Target, Workload

Row = dict[str, np.ndarray]
Packer = Callable[[list[Row]], Iterable[Row]]

COUNT = 20_000
LENGTH = 2048
CHECKED_ROWS = 1024


def make_documents() -> list[Row]:
    """Each token is its document's number, from 1."""
    sizes = np.random.default_rng(0).lognormal(5, 0.9, COUNT).clip(4, LENGTH).astype(int)
    return [{"tokens": np.full(size, n, np.int32)} for n, size in enumerate(sizes, 1)]


def headrace(documents: list[Row]) -> Iterable[Row]:
    import headrace as hr

    return hr.source(documents).repeat().pack(LENGTH)


def grain(bins: int, documents: list[Row]) -> Iterable[Row]:
    import grain

    # Its manual advises against reading threads for data in memory.
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return grain.experimental.FirstFitPackIterDataset(
        grain.MapDataset.source(documents).repeat().to_iter_dataset(options),
        length_struct={"tokens": LENGTH},
        num_packing_bins=bins,
        shuffle_bins=False,
    )


def checked_fill(rows: Iterable[Row], documents: list[Row]) -> float:
    """The share of the rows that is not padding, once each segment is found to be a document."""
    seen: list[int] = []
    used = 0
    for row in rows:
        tokens = row["tokens"]
        ids, positions = (
            row.get(name, row.get(f"tokens_{name}")) for name in ("segment_ids", "positions")
        )
        require(len(tokens) == LENGTH and not tokens[ids == 0].any(), "a row is badly padded")
        for segment in range(1, ids.max() + 1):
            own = tokens[ids == segment]
            require(np.array_equal(own, documents[own[0] - 1]["tokens"]), "a document is cut")
            require(np.array_equal(positions[ids == segment], range(len(own))), "wrong positions")
            seen.append(int(own[0]))
            used += len(own)
    require(len(set(seen)) == len(seen), "a document came twice in a pass")
    require(set(range(1, len(seen) // 2)) <= set(seen), "a document was left out")
    return used / (CHECKED_ROWS * LENGTH)


def measure(packer: Packer, _: None, seconds: float) -> Figures:
    documents = make_documents()
    rows = iter(packer(documents))
    fill = checked_fill(itertools.islice(rows, CHECKED_ROWS), documents)
    return Figures(steady_rate(rows, seconds).rate * LENGTH * fill, {"% full": 100 * fill})


_GRAINS = {f"grain-{bins}": functools.partial(grain, bins) for bins in (8, 32, 128)}

PACK: Workload[Packer] = Workload(
    name="pack",
    summary=f"One thread: documents of log-normal lengths, about 220 tokens on average, whole, in "
    f"rows of {LENGTH}. grain-n is Grain's first-fit with n bins. Padding is not counted.",
    unit="tokens/s",
    contenders={"headrace": headrace, **_GRAINS},
    measure=measure,
    targets=[Target("headrace", tuple(_GRAINS), must=2), Target("headrace (% full)", must=97)],
)
