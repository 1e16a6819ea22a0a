"""Makes up a labelled time series and writes it as TFRecord files.

Every record is an `Example` with "features" (132 floats) and "label" (one float). Short runs of
the labels 3 and 4, the rows worth training on, lie between long runs of 0, 1 and 2.
"""

from pathlib import Path

import numpy as np

WIDTH = 132


def make_series(rows: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Returns features of shape (rows, 132) and labels of shape (rows, 1)."""
    rng = np.random.default_rng(seed)
    labels: list[int] = []
    while len(labels) < rows:
        labels += rng.integers(0, 3, rng.integers(3000, 6001)).tolist()
        labels += rng.integers(3, 5, rng.integers(300, 701)).tolist()
    return rng.random((rows, WIDTH), np.float32), np.array(labels[:rows], np.float32)[:, None]


def write_series(folder: Path, features: np.ndarray, labels: np.ndarray, files: int) -> list[str]:
    """Writes the rows, in order, to `files` files in `folder`, and returns their paths."""
    import headrace as hr  # not at the top, as benchmarks of other libraries import this module

    paths = [str(folder / f"part-{i:03}.tfrecord") for i in range(files)]
    parts = zip(paths, np.array_split(features, files), np.array_split(labels, files), strict=True)
    for path, x, y in parts:
        hr.write_tfrecord(hr.arrays({"features": x, "label": y}), path)
    return paths
