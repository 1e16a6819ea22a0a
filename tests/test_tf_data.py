"""tf.data as the oracle."""

import itertools

import numpy as np
import pytest
from support import assert_same, load, wait_until
from tfrecord_writer import example, write_tfrecord

import headrace as hr

tf = pytest.importorskip("tensorflow")
pytestmark = pytest.mark.framework

GRID = list(itertools.product([1, 4, 16], [None, 1, 3, 20], [1, 2, 5], [False, True]))


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("series"), np.random.default_rng(0)
    for file in range(3):
        runs = [rng.choice(labels, rng.integers(5, 40)) for labels in [[0, 1, 2], [3, 4]] * 2]
        rows = [
            {"features": rng.random(132).tolist(), "label": [float(label)]}
            for label in np.concatenate(runs)
        ]
        write_tfrecord(folder / f"{file}.tfrecord", map(example, rows))
    return sorted(map(str, folder.iterdir()))


def our_rows(paths, batched=False):
    features = {"features": hr.Feature("float32", (132,)), "label": hr.Feature("float32", (1,))}
    return (
        hr.tfrecord(paths, features)
        .map(lambda r: (r["features"][..., 2:], r["label"]), batched=batched)
        .filter(lambda xy: np.isin(xy[1][..., 0], (3, 4)), batched=batched)
        .map(lambda xy: (xy[0], xy[1] - 3), batched=batched)
    )


@pytest.fixture(scope="module")
def their_rows(series):
    shapes = {"features": [132], "label": [1]}
    features = {name: tf.io.FixedLenFeature(shape, tf.float32) for name, shape in shapes.items()}
    return (
        tf.data.TFRecordDataset(series)
        .map(lambda record: tf.io.parse_single_example(record, features))
        .map(lambda r: (r["features"][2:], r["label"]))
        .filter(lambda x, y: (y[0] == 3) | (y[0] == 4))
        .map(lambda x, y: (x, y - 3))
        .cache()
    )


def their_windows(rows, size, *arguments):
    windows = rows.window(size, *arguments)
    return windows.flat_map(lambda x, y: tf.data.Dataset.zip(x.batch(size), y.batch(size)))


@pytest.mark.parametrize("arguments", GRID, ids=str)
def test_the_series_pipeline(arguments, series, their_rows):
    windows = their_windows(their_rows, *arguments)
    expected = list(windows.padded_batch(8).as_numpy_iterator())
    assert expected
    variants = [our_rows(series), our_rows(series, batched=True), our_rows(series).cache()]
    for rows in variants:
        assert_same(list(rows.window(*arguments).batch(8, pad=0)), expected)
    assert_same(list(variants[2].window(*arguments)[::-1]), list(windows.as_numpy_iterator())[::-1])
    options = {"workers": 2, "mode": "process" if GRID.index(arguments) % 5 == 0 else "thread"}
    assert_same(
        load(variants[arguments[3]].window(*arguments).batch(8, pad=0), **options), expected
    )


def test_a_huge_size_puts_all_of_the_series_in_the_buffer(series, their_rows, mode):
    expected = list(their_windows(their_rows, 64, 1, 1, True).batch(4).as_numpy_iterator()) * 50
    dataset = our_rows(series).window(64, shift=1, drop_remainder=True).batch(4).repeat(50)
    with dataset.prefetch(10**15, mode=mode) as loader:
        batches = iter(loader)
        wait_until(lambda: loader.stats().buffered_elements == len(expected))
        assert loader.stats().buffered_bytes >= sum(x.nbytes + y.nbytes for x, y in expected)
        assert_same(list(batches), expected)


@pytest.mark.parametrize(("cycle", "run"), list(itertools.product([1, 2, 3, 20], [1, 2, 4])))
def test_interleave(cycle, run):
    lengths = [3, 0, 8, 1, 4, 4, 0, 0, 2, 9, 2]
    theirs = tf.data.Dataset.from_tensor_slices(np.array(lengths)).enumerate()
    theirs = theirs.interleave(lambda i, n: tf.data.Dataset.range(10 * i, 10 * i + n), cycle, run)
    ours = hr.source(lengths).enumerate()
    ours = ours.interleave(
        lambda pair: iter(range(10 * pair[0], 10 * pair[0] + pair[1])), cycle, run
    )
    assert list(ours) == load(ours, mode="thread") == list(theirs.as_numpy_iterator())


@pytest.mark.parametrize(
    ("boundaries", "sizes"), [([5], [2, 3]), ([1, 4, 9, 30], [1, 7, 4, 3, 2]), ([], [6])]
)
def test_bucket(boundaries, sizes):
    lengths = np.random.default_rng(0).integers(0, 14, 100)
    theirs = tf.data.Dataset.from_tensor_slices(lengths).map(lambda n: {"n": n, "x": tf.range(n)})
    theirs = theirs.bucket_by_sequence_length(
        lambda e: tf.shape(e["x"])[0], boundaries, sizes, padding_values=np.int64(-1)
    )
    ours = hr.arrays(lengths).map(lambda n: {"n": n, "x": np.arange(n)})
    ours = ours.bucket(lambda e: len(e["x"]), boundaries, sizes, pad=-1)
    expected = list(theirs.as_numpy_iterator())
    assert_same(list(ours), expected)
    assert_same(load(ours, mode="thread"), expected)
