"""`write_tfrecord`, with TensorFlow as the reader."""

import random
from pathlib import Path

import numpy as np
import pytest
from support import start_script

import headrace as hr

NUMBERS = hr.range(10).map(lambda n: {"n": n})


def numbers_in(paths):
    return [record["n"] for record in hr.tfrecord(paths, {"n": hr.Feature("int64")})]


@pytest.mark.parametrize(("name", "compression"), [("data", ""), ("data.gz", "GZIP")])
@pytest.mark.framework
def test_tensorflow_reads_what_is_written(tmp_path, name, compression):
    import tensorflow as tf

    rng = random.Random(0)
    integers = [rng.choice([-1, 1]) * rng.getrandbits(rng.randrange(64)) for _ in range(300)]
    cases = {
        "few": ([0, -1, 2**63 - 1, -(2**63)], None),
        "many": (integers, None),
        "zeros": (np.zeros(40, np.int8), [0] * 40),
        "narrow": (np.full(40, -3, np.int8), [-3] * 40),
        "unsigned": (np.uint64(2**64 - 1), [-1]),
        "mixed": ([np.uint64(2**60 + 1), np.int64(-1)], [2**60 + 1, -1]),
        "large": ([2.0**40, 2**24 + 0.5, 0.1], [2.0**40, 2.0**24, float(np.float32(0.1))]),
        "flag": (True, [1]),
        "floats": (np.arange(6.0).reshape(2, 3).T, [0, 3, 1, 4, 2, 5]),
        "infinite": (-np.inf, [-np.inf]),
        "text": ("café", ["café".encode()]),
        "bytes": ([b"a\0", b"", "b" * 200], [b"a\0", b"", b"b" * 200]),
        "texts": (np.array([["a"], ["bc"]]), [b"a", b"bc"]),
        "empty": (np.empty(0, np.float32), []),
        "nothing": ([], []),
    }
    element = {"outer": {name: value for name, (value, _) in cases.items()}}
    paths = hr.write_tfrecord([element, b"raw"], tmp_path / "new" / name)
    first, second = tf.data.TFRecordDataset(paths, compression).as_numpy_iterator()
    assert second == b"raw"
    features = tf.train.Example.FromString(first).features.feature
    assert len(features) == len(cases)
    for name, (value, expected) in cases.items():
        feature = features[f"outer/{name}"]
        stored = getattr(feature, feature.WhichOneof("kind") or "int64_list").value
        assert list(stored) == (value if expected is None else expected), name


@pytest.mark.parametrize("kind", ["indexed", "stream", "loader", "generator"])
@pytest.mark.parametrize("shards", [3, 12])
def test_shards_hold_equal_runs_in_order(tmp_path, kind, shards):
    with NUMBERS.filter(bool).prefetch(mode="thread", workers=2) as loader:
        given = {"indexed": NUMBERS, "stream": NUMBERS.filter(bool), "loader": loader}
        paths = hr.write_tfrecord(given.get(kind, iter(NUMBERS)), tmp_path / "x", shards=shards)
    assert paths == sorted(map(str, tmp_path.iterdir()))
    assert Path(paths[1]).name == f"x-00001-of-{shards:05}"
    assert numbers_in(f"{tmp_path}/x-*") == list(range(10))
    assert np.ptp([len(numbers_in(path)) for path in paths]) == 1


@pytest.mark.parametrize(
    ("element", "words"),
    [
        ((1, 2), "expected a dict or bytes, but got tuple"),
        ({1: 2}, "expected text as the name"),
        ({"a": None}, "'a' cannot be stored.*got None"),
        ({"a": 2**64}, "at most 64 bits"),
        ({"a": [-1, 2**63]}, "at most 64 bits"),
        ({"a": [1, "b"]}, "but got int"),
        ({"a": [[1], [2, 3]]}, "differ in length"),
        ({"a": 1e300}, "too large"),
        ({"a": 1.7e9 + np.arange(3)}, r"round 1700000001.0 to 1700000000.0.*np.float32"),
        ({"a": [2**24 + 1, 0.5]}, "round 16777217.0 to 16777216.0"),
        ({"a": np.ma.masked_equal([1, -999], -999)}, "no masks"),
        ({"a": 1j}, "cannot hold complex128"),
        ({"a": "\ud800"}, "cannot be stored"),
        ({"a/b": 1, "a": {"b": 2}}, "two fields have the path 'a/b'"),
    ],
)
def test_a_bad_element_leaves_the_old_files_as_they_were(tmp_path, element, words):
    paths = hr.write_tfrecord(NUMBERS, tmp_path / "x", shards=2)
    with pytest.raises(hr.DataError, match=f"Element 3 cannot be written: .*{words}"):
        hr.write_tfrecord([{"n": 7}] * 3 + [element], tmp_path / "x", shards=2)
    assert sorted(map(str, tmp_path.iterdir())) == paths
    assert numbers_in(paths) == list(range(10))


def test_a_killed_writer_leaves_nothing_that_a_pattern_matches(tmp_path):
    code = """
        def record(n):
            if n == 9:
                os.kill(os.getpid(), signal.SIGKILL)
            return {"n": n}
        hr.write_tfrecord(hr.range(10).map(record), "out/x", shards=2)
    """
    start_script(tmp_path, code).communicate()
    with pytest.raises(FileNotFoundError):
        hr.files(tmp_path / "out" / "*")
    assert numbers_in(hr.write_tfrecord(NUMBERS, tmp_path / "out/x", shards=2)) == list(range(10))


def test_bad_arguments(tmp_path):
    hr.write_tfrecord(NUMBERS, tmp_path / "x", shards=2)
    for dataset, path, shards, error, words in [
        (NUMBERS, tmp_path / "x", 3, FileExistsError, "another number of shards"),
        (NUMBERS, tmp_path, 1, IsADirectoryError, "is a folder"),
        (NUMBERS, tmp_path / "y", 0, ValueError, "1 or more"),
        (NUMBERS, "memory://x", 1, ValueError, "local files"),
        (NUMBERS.repeat(), tmp_path / "y", 1, ValueError, "with an end"),
        ("x", NUMBERS, 1, TypeError, "a dataset and then a path"),
    ]:
        with pytest.raises(error, match=words):
            hr.write_tfrecord(dataset, path, shards=shards)
