"""What stacking makes of mappings, optional fields, masks, large integers and `StringDType`."""

import collections
import json
import types

import numpy as np
import pytest
from support import assert_same, load

import headrace as hr
from headrace.operators.shuffling.weighing import weight

BIG = 2**63 + 1

STACKINGS = {
    "batch": lambda rows: rows.batch(2),
    "window": lambda rows: rows.window(2, 1, drop_remainder=True),
    "bucket": lambda rows: rows.bucket(lambda _: 1, [5], [2, 2]),
}


@pytest.fixture(params=STACKINGS)
def stacked(request):
    def stack(rows):
        [result] = STACKINGS[request.param](hr.source(rows))
        return result

    return stack


def objects(*items):
    return np.fromiter(items, object)


class Encoding(collections.UserDict):
    pass


class Named(collections.UserDict):
    def __init__(self, fields):
        super().__init__(fields)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (Encoding, Encoding),
        (Named, dict),
        (types.MappingProxyType, dict),
        (collections.ChainMap, dict),
    ],
)
def test_any_mapping_is_stacked_by_field(make, kind, stacked):
    batch = stacked([{"in": make({"ids": [i, i], "text": "ab"[i]})} for i in range(2)])["in"]
    assert type(batch) is kind
    assert_same(dict(batch), {"ids": np.array([[0, 0], [1, 1]]), "text": objects("a", "b")})


def test_mappings_go_through_workers_padding_masks_and_batched_functions(executor):
    rows = hr.range(3).map(lambda i: Encoding(ids=[7] * (i + 1)))
    first, last = load(rows.batch(2, pad=0, mask="valid"), **executor)
    assert type(first) is Encoding and first["ids"].tolist() == [[7, 0], [7, 7]]
    assert last["valid"].tolist() == [True, False]
    doubled = hr.range(4).map(lambda i: Encoding(ids=2 * i), batched=True)
    again = load(doubled.window(2).unbatch().batch(4), **executor)
    assert [batch["ids"].tolist() for batch in again] == [[0, 2, 4, 6]]


def test_a_mapping_weighs_what_it_did_when_it_was_a_leaf():
    """Stored states of `shuffle(buffer="1GB")` depend on it."""
    assert weight(Encoding(ids=[1, 2])) == 128 + 128 + 2 * 32


def test_an_absent_field_is_none(stacked):
    rows = [{"id": 1, "tags": [3], "by": None}, {"id": 2, "score": 0.5, "by": {"age": {"is": 9}}}]
    fields = {"id": np.array([1, 2]), "tags": objects([3], None)}
    fields |= {"by": {"age": {"is": objects(None, 9)}}, "score": objects(None, 0.5)}
    assert_same(stacked(rows), fields)
    assert_same(stacked(rows[::-1])["by"], {"age": {"is": objects(9, None)}})


def test_a_null_is_as_an_absent_field(stacked):
    rows = [{"n": 1, "ids": None, "by": {"age": 9}}, {"n": None, "ids": [3], "by": None}]
    fields = {"n": objects(1, None), "ids": objects(None, [3]), "by": {"age": objects(9, None)}}
    assert_same(stacked(rows), fields)


def test_json_lines_with_optional_fields(tmp_path, executor):
    rows = [{"text": "a", "meta": {"w": 1}}, {"text": "b", "meta": {"w": 2, "link": "z"}}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    meta = {"w": np.array([1, 2]), "link": objects(None, "z")}
    for stack in STACKINGS.values():
        got = load(stack(hr.jsonl(tmp_path / "a.jsonl")), **executor)
        assert_same(got, [{"text": objects("a", "b"), "meta": meta}])


@pytest.mark.parametrize(
    "rows",
    [
        [{"id": 1, "image": np.zeros(2)}, {"id": 2, "img": np.zeros(2)}],
        [{"text": "a"}, {"content": "b"}],
        [{"id": np.int64(1)}, {"id": None}],
        [{"id": 1}, None],
        [None, {"id": 1}],
        [{"a": (1, 2)}, {"a": (1,)}],
        [{"a": 1}, {"a": {"b": 1}}],
        [{"a": {"b": 1}}, {"a": 1}],
    ],
)
def test_elements_of_two_kinds_are_still_refused(rows, stacked):
    with pytest.raises(hr.DataError, match="alike"):
        stacked(rows)


def test_a_batched_function_adds_no_field_of_a_neighbour():
    rows = [{"id": 1, "a": "x"}, {"id": 2, "b": "y"}]
    assert list(hr.source(rows).map(lambda rows: rows, batched=True)) == rows


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([np.ma.array([1, -9], mask=[0, 1]), np.array([2, 3])], [[1, None], [2, 3]]),
        ([[np.ma.array([-9], mask=[1])], [np.array([2])]], [[[None]], [[2]]]),
        ([np.ma.masked, np.int64(4)], [None, 4]),
    ],
)
def test_masks_are_kept(rows, expected, stacked):
    batch = stacked(rows)
    assert batch.tolist() == expected and batch.dtype == np.int64


def test_masks_are_kept_by_workers_padding_and_batched_functions(executor):
    rows = hr.range(1, 3).map(lambda n: np.ma.masked_equal(np.arange(n + 1), 1))
    [batch] = load(rows.batch(2, pad=7), **executor)
    assert batch.tolist() == [[0, None, 7], [0, None, 2]] and batch.fill_value == 1
    sums = rows.batch(2, pad=0).unbatch().map(lambda x: x.sum(axis=1), batched=True)
    assert load(sums, **executor) == [0, 2]


@pytest.mark.parametrize(
    ("rows", "dtype"),
    [
        ([BIG, 1], np.uint64),
        ([[BIG], [1]], np.uint64),
        ([[BIG, 1], [2, 3]], np.uint64),
        ([np.uint64([2**60 + 1]), np.int64([-1])], np.int64),
        ([np.uint64([1]), np.int64([1])], np.int64),
        ([[BIG], [-1]], object),
        ([[2**70 + 1], [1]], object),
        ([2**53 + 1, 0.5], object),
        ([[2**53 + 1, 0.5], [1, 2]], object),
        ([np.int64([2**53 + 1]), np.float32([0.5])], object),
        ([[1e300, 1], [2**53, 2]], np.float64),
    ],
)
def test_no_integer_is_rounded(rows, dtype, stacked):
    batch = stacked(rows)
    assert batch.dtype == dtype
    assert batch.tolist() == [row.tolist() if hasattr(row, "tolist") else row for row in rows]


def test_padding_arrays_and_pack_round_no_integer_and_drop_no_mask():
    assert hr.source([[BIG], [1, 2]]).batch(2, pad=0)[0].tolist() == [[BIG, 0], [1, 2]]
    assert hr.arrays([[BIG], [1]])[0].tolist() == [BIG]
    [row] = hr.source([{"ids": [BIG, 1]}]).pack(2)
    assert row["ids"].tolist() == [BIG, 1]
    with pytest.raises(hr.DataError, match="would round"):
        list(hr.source([{"ids": [BIG]}, {"ids": [1]}]).pack(2))
    with pytest.raises(hr.DataError, match="would lose the mask"):
        list(hr.source([{"ids": np.ma.masked_equal([1, 2], 1)}]).pack(2))


@pytest.mark.skipif(not hasattr(np.dtypes, "StringDType"), reason="it is new in NumPy 2")
def test_string_dtype_goes_through_windows(executor):
    words = np.array([[f"{i}" * 30, "b"] for i in range(6)], np.dtypes.StringDType())
    expected = [words[i : i + 3 : 2] for i in (0, 2)]
    for rows in hr.arrays(words), hr.generate(lambda: [words]).unbatch(), hr.source(list(words)):
        windows = rows.window(2, 2, 2, drop_remainder=True)
        assert_same(load(windows, **executor), expected)
        assert_same(load(windows.batch(2).cache(), **executor)[0][1], expected[1])
