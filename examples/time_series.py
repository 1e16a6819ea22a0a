"""Turns TFRecord rows, most of them unwanted, into batches of sliding windows.

python examples/time_series.py                       # on files that it makes up
python examples/time_series.py "series/*.tfrecord"   # on yours, with the same features
"""

import sys
import tempfile
import time
from pathlib import Path

from series_files import make_series, write_series

import headrace as hr


def run_epoch(name, loader):
    start = time.perf_counter()
    windows = sum(len(x) for x, _ in loader)
    print(f"{name}: {windows:,} windows in {time.perf_counter() - start:.2f} s")


def demonstrate(paths):
    features = {"features": hr.Feature("float32", (132,)), "label": hr.Feature("float32", (1,))}
    rows = (
        hr.tfrecord(paths, features)
        .map(lambda r: (r["features"][2:], r["label"]))
        .filter(lambda xy: xy[1][0] in (3, 4))
        .map(lambda xy: (xy[0], xy[1] - 3))
    )

    # The filter drops thousands of rows in a row. A full buffer carries training over those gaps.
    batches = rows.window(64, shift=1, drop_remainder=True).batch(32)
    with batches.prefetch(memory="256MB") as loader:
        loader.fill()
        print(loader.stats())
        run_epoch("From the files", loader)

    # Where the wanted rows fit in memory, read them once. Windows then shuffle across all files.
    in_ram = rows.cache().window(64, shift=1, drop_remainder=True).shuffle().batch(32)
    with in_ram.prefetch() as loader:
        run_epoch("Shuffled, while building the cache", loader)
        run_epoch("Shuffled anew, from the cache", loader)


if len(sys.argv) > 1:
    demonstrate(sys.argv[1:])
else:
    with tempfile.TemporaryDirectory() as folder:
        demonstrate(write_series(Path(folder), *make_series(200_000), files=4))
