import pickle

import numpy as np
import pytest
from tfrecord_checks import plain, read_every_way, streamed
from tfrecord_writer import example, sequence_example, write_tfrecord

import headrace as hr
from headrace import Feature


@pytest.fixture
def read(tmp_path):
    def read(payloads, features=None):
        return read_every_way(hr.tfrecord(write_tfrecord(tmp_path / "data", payloads), features))

    return read


def objects(values):
    return np.array(values, object)


def floats(values):
    return np.array(values, np.float32)


def ints(values):
    return np.array(values, np.int64)


@pytest.mark.parametrize(
    ("feature", "stored", "expected"),
    [
        (Feature("float32"), 1.5, np.float32(1.5)),
        (Feature(float, (2, 1)), [1.5, -2.0], np.array([[1.5], [-2.0]])),
        (Feature("float16", 3), [65519.0, np.inf, 1e-9], np.float16([65504, np.inf, 0])),
        (Feature("int64", [2]), [-(2**63), 2**63 - 1], ints([-(2**63), 2**63 - 1])),
        (Feature("int8", (2,)), [-128, 127], np.int8([-128, 127])),
        (Feature(np.uint32), 2**32 - 1, np.uint32(2**32 - 1)),
        (Feature("uint64"), 2**64 - 1, np.uint64(2**64 - 1)),
        (Feature(bool, (2,)), [0, 1], np.array([False, True])),
        (Feature("int64", (0,)), ints([]), ints([])),
        (Feature("bytes"), b"a\0\0", b"a\0\0"),
        (Feature(str), "é", "é"),
        (Feature("bytes", (1, 2)), [b"", b"b\0"], objects([[b"", b"b\0"]])),
        (Feature("str", (None,)), ["a", "🌊"], objects(["a", "🌊"])),
        (Feature("int16", (None, 2)), [1, 2, 3, 4], np.int16([[1, 2], [3, 4]])),
        (Feature("int64", (2, None)), [1, 2, 3, 4, 5, 6], ints([[1, 2, 3], [4, 5, 6]])),
        (Feature("int64", (2, None)), None, ints([[], []])),
        (Feature("float64", (2,), 0.1), None, np.array([0.1, 0.1])),
        (Feature("int8", (2, 2), default=[1, 2]), None, np.int8([[1, 2], [1, 2]])),
        (Feature("bytes", default="none"), None, b"none"),
        (Feature("str", (2,), default=""), None, objects(["", ""])),
    ],
    ids=repr,
)
def test_dtypes_and_shapes(read, feature, stored, expected):
    copied = pickle.loads(pickle.dumps(feature))
    rows = read([example({"other": 1, "x": stored})] * 3, {"x": copied})
    assert plain(rows) == plain([{"x": expected}] * 3)
    assert not isinstance(expected, np.ndarray) or rows[0]["x"].flags.writeable


@pytest.mark.parametrize(
    ("feature", "steps", "expected"),
    [
        (Feature("int64", (None,)), [1, 2, 3], ints([1, 2, 3])),
        (Feature("int64", (2, 2)), [[1, 2], [3, 4]], ints([[1, 2], [3, 4]])),
        (Feature("float32", (None, 2)), [], floats([]).reshape(0, 2)),
        (Feature("str", (None,)), ["a", "b"], objects(["a", "b"])),
        (Feature("int64", (None, None)), [[1], None, [2, 3]], [ints([1]), ints([]), ints([2, 3])]),
        (Feature("int64", (1, None, 2)), [[1, 2]], [ints([[1, 2]])]),
        (Feature("int64", (None, None)), [], []),
    ],
    ids=repr,
)
def test_feature_lists(read, feature, steps, expected):
    payload = sequence_example({"id": 7}, {"x": steps})
    rows = read([payload] * 3, {"x": feature, "id": Feature("int64")})
    assert plain(rows) == plain([{"x": expected, "id": np.int64(7)}] * 3)


def test_without_features_every_key_comes_flat_and_sorted(read):
    payload = sequence_example({"s": "a", "n": None, "f": [[1.0], [2.0]]}, {"i": [[1, 2], None]})
    row, empty = read([payload, b""])
    expected = {
        "f": floats([1, 2]),
        "n": np.array([], bool),
        "s": objects([b"a"]),
        "i": [ints([1, 2]), ints([])],
    }
    assert plain(row) == plain(expected)
    assert list(row) == list(expected)
    assert empty == {}


def test_a_feature_and_a_feature_list_can_share_a_key(read):
    payloads = [sequence_example({"x": [1]}, {"x": [2, 3]})]
    assert plain(read(payloads)) == plain(
        [{"x": ints([1]), "feature_lists/x": [ints([2]), ints([3])]}]
    )
    features = dict.fromkeys(["x", "feature_lists/x"], Feature("int64", (None,)))
    assert plain(read(payloads, features)) == plain(
        [{"x": ints([1]), "feature_lists/x": ints([2, 3])}]
    )


@pytest.mark.parametrize(
    ("feature", "payload", "words"),
    [
        (Feature("int64"), example({"labels": 1}), "is missing.*Did you mean 'labels'.*default"),
        (Feature("int64"), b"", "is missing: the record has no features"),
        (Feature("int64"), example({"label": None}), "holds nothing.*default"),
        (Feature("int64", default=0), example({"label": ints([])}), "1 value for.*holds 0"),
        (Feature("int64", (3,)), example({"label": [1, 2]}), r"3 values.*holds 2.*shape \(2,\)"),
        (Feature("int64", (None, 2)), example({"label": 1}), "multiple of 2 values.*holds 1"),
        (Feature("int64"), example({"label": 1.0}), "int64 values.*float values.*'float32'"),
        (Feature("str", (None,)), example({"label": ints([])}), "bytes values.*int64 values"),
        (Feature("uint8"), example({"label": 256}), "fit uint8, but holds 256"),
        (Feature("uint32"), example({"label": -1}), "fit uint32, but holds -1"),
        (Feature("bool"), example({"label": 2}), "fit bool, but holds 2"),
        (Feature("float16"), example({"label": -65520.0}), "fit float16, but holds -65520"),
        (Feature("str"), example({"label": b"\xff"}), "UTF-8.*'bytes'"),
        (Feature("int64", (None, None)), example({"label": 1}), "should be a feature list"),
        (Feature("int64"), sequence_example({}, {"label": [1]}), r"list of 1 steps.*\(None,\)"),
        (Feature("int64", (3,)), sequence_example({}, {"label": [1, 2]}), "3 steps.*list of 2"),
        (
            Feature("int64", (None,)),
            sequence_example({}, {"label": [1, [2, 3]]}),
            r"step 1 of feature 'label' should hold 1 value.*holds 2.*\(None, None\)",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mismatch_names_the_feature_and_the_fix(tmp_path, feature, payload, words):
    path = write_tfrecord(tmp_path / "data", [payload])
    with pytest.raises(hr.DataError, match=words) as raised:
        list(hr.tfrecord(path, {"label": feature}))
    assert f"{path}, record 0 at byte offset 0" in str(raised.value)
    assert "feature 'label'" in str(raised.value)


def test_records_of_one_size_need_not_have_one_layout(read):
    rows = [{"a": [1, 2], "b": [3]}, {"b": [1, 2], "a": [3]}, {"b": [300], "a": [4]}]
    rows = [row for row in rows for _ in range(4)]
    payloads = [example(row) for row in rows]
    assert len(set(map(len, payloads))) == 1
    expected = plain([{key: ints(values) for key, values in row.items()} for row in rows])
    assert plain(read(payloads)) == expected
    assert plain(read(payloads, dict.fromkeys("ab", Feature("int64", (None,))))) == expected


@pytest.mark.parametrize("odd", [(), (0,), (1,), (2,), (3,), (30, 31, 33), (99,)], ids=str)
@pytest.mark.parametrize("how", ["too large", "reordered", "two for one"])
def test_odd_records_within_a_run_of_like_ones(read, odd, how):
    rows = [{"x": [n / 4, -n / 4], "n": [130 + n]} for n in range(100)]
    stored = list(rows)
    for n in odd:
        stored[n] = {
            "too large": rows[n] | {"n": [300]},
            "reordered": dict(reversed(rows[n].items())),
            "two for one": rows[n] | {"n": [1, 2]},
        }[how]
    payloads = list(map(example, stored))
    assert len(set(map(len, payloads))) == 1
    found = read(payloads, {"x": Feature("float32", (2,)), "n": Feature("uint8")})
    for n, (got, row) in enumerate(zip(found, rows, strict=True)):
        if n in odd and how != "reordered":
            assert f"record {n} at" in str(got)
        else:
            assert plain(got) == plain({"x": floats(row["x"]), "n": np.uint8(130 + n)})


def test_a_refused_record_leaves_no_trace_in_its_neighbours(read):
    features = {
        "text": Feature("str", (None,)),
        "filled": Feature("int8", default=5),
        "steps": Feature("int64", (None, None)),
        "last": Feature("uint8"),
    }
    payloads = [
        sequence_example({"text": ["t"] * (n + 1), "last": last}, {"steps": [[n]] * n})
        for n, last in enumerate([0, 300, 2, 3])
    ]
    rows = read(payloads, features)
    assert f"byte offset {16 + len(payloads[0])}" in str(rows.pop(1))
    expected = [
        {
            "text": objects(["t"] * (n + 1)),
            "filled": np.int8(5),
            "steps": [ints([n])] * n,
            "last": np.uint8(n),
        }
        for n in (0, 2, 3)
    ]
    assert plain(rows) == plain(expected)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (["string"], TypeError, "'bytes' or 'str'"),
        ([None], TypeError, "dtype"),
        (["complex64"], TypeError, "dtype"),
        (["int64", (-1,)], ValueError, "Write None"),
        (["int64", None], TypeError, r"\(None,\)"),
        (["int64", (1.5,)], TypeError, "shape"),
        (["int64", (2, None, None)], ValueError, "cannot be worked out"),
        (["int64", (None, 0)], ValueError, "cannot be worked out"),
        (["int64", (2**20, 2**20)], ValueError, "more values than"),
        (["int64", (None,), 0], ValueError, "takes no default"),
        (["int64", (2,), [1, 2, 3]], ValueError, r"shape \(3,\)"),
        (["uint8", (), -1], ValueError, "does not fit"),
        (["int64", (), 0.5], ValueError, "does not fit"),
        (["int64", (), np.nan], ValueError, "does not fit"),
        (["bool", (), 2], ValueError, "does not fit"),
        (["float16", (), 1e6], ValueError, "does not fit"),
        (["float32", (), "1"], ValueError, "does not fit"),
        (["str", (), 0], ValueError, "does not fit"),
    ],
)
def test_impossible_features_are_refused_at_once(arguments, error, words):
    with pytest.raises(error, match=words):
        Feature(*arguments)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"features": ["x"]}, TypeError, "is a dict such as"),
        ({"features": {"x": "float32"}}, TypeError, "maps 'x' to a str"),
        ({"features": {}}, ValueError, "omit it"),
        ({"features": {"x": Feature("int64")}, "raw": True}, ValueError, "takes no features"),
    ],
)
def test_misused_arguments(tmp_path, options, error, words):
    with pytest.raises(error, match=words):
        hr.tfrecord(write_tfrecord(tmp_path / "data", []), **options)


@pytest.mark.parametrize("dtype", ["float32", "int64", "bytes"])
@pytest.mark.framework
def test_specs_agree_with_tensorflow(tmp_path, dtype):
    tf = pytest.importorskip("tensorflow")
    stored = [None, ints([]), floats([]), objects([])]
    stored += [[value] * count for value in (7, 0.5, b"v\0") for count in (1, 2, 4)]
    payloads = [example({}), *(example({"x": values}) for values in stored)]
    path = write_tfrecord(tmp_path / "data", payloads)
    theirs, fill = (tf.string, b"fill") if dtype == "bytes" else (tf.as_dtype(dtype), 3)
    pairs = [
        (Feature(dtype), tf.io.FixedLenFeature((), theirs)),
        (Feature(dtype, (2, 2)), tf.io.FixedLenFeature((2, 2), theirs)),
        (Feature(dtype, (), fill), tf.io.FixedLenFeature((), theirs, fill)),
        (Feature(dtype, (2,), fill), tf.io.FixedLenFeature((2,), theirs, [fill] * 2)),
        (Feature(dtype, (None,)), tf.io.RaggedFeature(theirs)),
        (Feature(dtype, (None, 2)), tf.io.FixedLenSequenceFeature((2,), theirs, True)),
    ]
    for feature, spec in pairs:
        for payload, row in zip(payloads, streamed(hr.tfrecord(path, {"x": feature})), strict=True):
            try:
                expected = tf.io.parse_single_example(payload, {"x": spec})["x"].numpy()
            except tf.errors.InvalidArgumentError:
                assert isinstance(row, hr.DataError), (feature, payload)
            else:
                assert plain(row) == plain({"x": expected}), (feature, payload)


@pytest.mark.framework
def test_feature_lists_agree_with_tensorflow(tmp_path):
    tf = pytest.importorskip("tensorflow")
    lists = [[], [[1, 2]], [[1, 2], [3, 4]], [[1, 2], [3]], [[1.0, 2.0]], [[1, 2], ints([])]]
    payloads = [sequence_example({}, {})] + [sequence_example({}, {"x": x}) for x in lists]
    path = write_tfrecord(tmp_path / "data", payloads)
    pairs = [
        (Feature("int64", (None, 2)), tf.io.FixedLenSequenceFeature((2,), tf.int64, True)),
        (Feature("int64", (None, None)), tf.io.RaggedFeature(tf.int64)),
    ]
    for feature, spec in pairs:
        for payload, row in zip(payloads, streamed(hr.tfrecord(path, {"x": feature})), strict=True):
            try:
                _, parsed = tf.io.parse_single_sequence_example(payload, None, {"x": spec})
            except tf.errors.InvalidArgumentError:
                assert isinstance(row, hr.DataError), (feature, payload)
            else:
                assert [s.tolist() for s in row["x"]] == [s.numpy().tolist() for s in parsed["x"]]


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
@pytest.mark.framework
def test_files_that_tensorflow_wrote(tmp_path, compression):
    tf = pytest.importorskip("tensorflow")
    payloads = [np.random.default_rng(size).bytes(size) for size in (0, 1, 500, 300_000)]
    with tf.io.TFRecordWriter(str(tmp_path / "data"), compression) as writer:
        for payload in payloads:
            writer.write(payload)
    assert list(hr.tfrecord(tmp_path / "data", raw=True)) == payloads
