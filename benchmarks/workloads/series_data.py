"""The TFRecord files of `series` and `stall`, and the batches that they must give."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from series_files import make_series, write_series

from benchmarks.harness.checks import require, require_equal

Batch = tuple[np.ndarray, np.ndarray]

FILES = 8
RECORDS_PER_FILE = 50_000
WINDOW = 64
BATCH = 32


@dataclass(frozen=True)
class Series:
    """The files, and an archive of the wanted rows, worked out by NumPy, with their positions."""

    paths: list[str]
    answers: Path

    @property
    def records(self) -> int:
        return len(self.paths) * RECORDS_PER_FILE

    def expected_batches(self) -> list[Batch]:
        with np.load(self.answers) as answers:
            rows = np.searchsorted(answers["position"], self.records)
            x, y = (sliding_window_view(answers[k][:rows], WINDOW, 0).swapaxes(1, 2) for k in "xy")
        return [(x[i : i + BATCH], y[i : i + BATCH]) for i in range(0, len(x), BATCH)]


@contextmanager
def generate_series() -> Iterator[Series]:
    with tempfile.TemporaryDirectory(prefix="headrace-series-") as folder:
        yield _write(Path(folder))


def _write(folder: Path) -> Series:
    features, labels = make_series(FILES * RECORDS_PER_FILE)
    wanted = np.flatnonzero(np.isin(labels, (3, 4)))
    answers = folder / "answers.npz"
    np.savez(answers, position=wanted, x=features[wanted, 2:], y=labels[wanted] - 3)
    return Series(write_series(folder, features, labels, FILES), answers)


def require_pass(batches: Iterable[Batch], series: Series) -> None:
    """Checks a whole pass, value for value."""
    pairs = itertools.zip_longest(batches, series.expected_batches())
    for i, (actual, expected) in enumerate(pairs):
        require(actual is not None, f"the pass ends early, at batch {i}")
        require(expected is not None, f"the pass goes on after its {i} batches")
        require_equal(actual, expected, f"batch {i}")
