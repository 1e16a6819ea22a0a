"""hr.parquet, with pyarrow as the oracle."""

import datetime
import decimal
import math
import os
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from support import assert_same, load, until_error
from tfds_files import SAMPLES, needs_samples

import headrace as hr
from headrace.formats.tables import parquet, parquet_files


def write(path, columns, rows=4, **options):
    pq.write_table(pa.table(columns), path, row_group_size=rows, **options)
    return path


def plain(value):
    """As `to_pylist` has it, but with NaN and null as one."""
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(each) for each in value]
    if isinstance(value, np.datetime64 | datetime.datetime):
        nanoseconds = getattr(value, "value", None) or np.datetime64(value, "ns")
        return None if value != value else int(np.int64(nanoseconds))
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and math.isnan(value) else value


@needs_samples
@pytest.mark.parametrize("path", sorted(SAMPLES.glob("parquet/*/*")), ids=lambda path: path.name)
def test_samples_read_as_pyarrow_reads_them(path):
    expected = plain(pq.read_table(path).to_pylist())
    assert plain(list(hr.parquet(path))) == expected
    assert plain(list(hr.parquet(path)[::-1])) == expected[::-1]


def test_a_value_does_not_depend_on_its_neighbours(tmp_path):
    f32 = pa.float32()
    columns = {
        "int": pa.array([1, 2, 2**60 + 1, None], "int64"),
        "float": pa.array([1, 2, 3, None], f32),
        "flag": [True, False, True, None],
        "text": ["007", "007", "", None],
        "list": pa.array([[1, 2], [3, 4], [], None], pa.list_(pa.int16())),
        "holes": [[1], [2], [None, 3], [4]],
        "matrix": pa.array([[[1, 2]] * 3] * 4, pa.list_(pa.list_(f32, 2), 3)),
        "ragged": [[[1.0], [2.0]], [[3.0], [4.0]], [[5.0], []], []],
        "words": [["a"], ["b"], [], ["c", None]],
        "struct": [{"a": 1, "b": {"c": "x"}}] * 3 + [None],
        "day": [datetime.date(2024, 2, 1)] * 4,
        "money": [decimal.Decimal("1.10")] * 4,
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((4, 2, 2), "u1")),
    }
    whole = list(hr.parquet(write(tmp_path / "whole", columns)))
    for rows in 1, 2:
        cut = hr.parquet(write(tmp_path / f"{rows}", columns, rows))
        assert repr(list(cut)) == repr(whole) == repr(list(cut[::-1])[::-1])
    assert_same(whole[2]["int"], np.int64(2**60 + 1))
    assert_same(whole[0]["list"], np.array([1, 2], "i2"))
    assert_same(whole[0]["matrix"], np.array([[1, 2]] * 3, "f4"))
    assert_same(whole[0]["tensor"], np.ones((2, 2), "u1"))
    assert_same(whole[0]["struct"], {"a": np.int64(1), "b": {"c": "x"}})
    assert_same(whole[0]["day"], np.datetime64("2024-02-01"))
    assert [whole[3][name] for name in ("int", "flag", "text", "list", "struct")] == [None] * 5
    assert np.isnan(whole[3]["float"])


def test_filled_columns_have_one_type_in_all_batches(tmp_path):
    columns = {"n": pa.array([1, 2, 3, None], "int8"), "s": ["a", "a", "a", None]}
    path = write(tmp_path / "a", columns | {"tags": [[1], [2], [3], None]}, 2)
    for fill, dtype, last in (-1, "i1", -1), (np.nan, "f8", np.nan):
        got = [batch["n"] for batch in hr.parquet(path, ["n"], fill=fill).batch(2)]
        assert_same(got, [np.array([1, 2], dtype), np.array([3, last], dtype)])
    assert plain(hr.parquet(path, fill={"s": "", "tags": []})[3]) == {
        "n": None,
        "s": "",
        "tags": [],
    }
    with pytest.raises(ValueError, match="fits int8 for the column 'n'"):
        hr.parquet(path, fill=999)
    with pytest.raises(hr.DataError, match="no column 'm'"):
        hr.parquet(path, fill={"m": 0})
    with pytest.raises(hr.DataError, match=r"row group 0: .*would round"):
        hr.parquet(write(tmp_path / "b", {"id": [2**60 + 1]}), fill=np.nan)[0]


def test_a_shard_of_nulls_or_of_no_rows_agrees_with_the_others(tmp_path):
    full = {"x": [0.5], "ids": [[1]], "s": ["a"], "at": [{"n": 1}]}
    blank = {"x": [None], "ids": [[]], "s": [None], "at": [{"n": None}]}
    paths = [write(tmp_path / str(n), each) for n, each in enumerate([blank, full, {"y": []}])]
    expected = {"x": np.float64("nan"), "ids": np.array([], "i8"), "s": None, "at": {"n": None}}
    assert repr(list(hr.parquet(paths))) == repr([expected, hr.parquet(paths[1])[0]])
    assert repr(hr.parquet(paths[1::-1])[1]) == repr(expected)


def test_rows_are_the_users_own(tmp_path):
    rows = hr.parquet(write(tmp_path / "a", {"x": [[1], [2]], "y": [[1], []], "z": [["a"], []]}))
    first = rows[0]
    first["x"][0] = first["y"][0] = first["z"][0] = 9
    next(iter(rows.map(lambda batch: batch["x"].fill(7) or batch["x"], batched=True)[:1]), None)
    assert plain(rows[0]) == {"x": [1], "y": [1], "z": ["a"]}


def test_columns_come_in_the_order_asked(tmp_path):
    path = write(tmp_path / "a", {"a": [1], "a.b": [2], "c": [{"d": 3}]})
    assert plain(list(hr.parquet(path, ["c", "a.b"])[0].items())) == [["c", {"d": 3}], ["a.b", 2]]
    with pytest.raises(hr.DataError, match=r"no column 'e'. It has \['a', 'a.b', 'c'\]"):
        hr.parquet(path, ["e"])
    with pytest.raises(TypeError, match=r"columns=\['a'\]"):
        hr.parquet(path, "a")


def test_files_must_agree_in_what_is_read(tmp_path):
    write(tmp_path / "0", {"id": [1], "name": ["a"], "x": [1]})
    write(tmp_path / "1", {"x": [0.5], "name": pa.array(["b"], "large_string"), "id": [2]})
    (tmp_path / "_SUCCESS").touch()
    with pytest.raises(hr.DataError, match=r"'x' is int64 in .*0 and double in .*1"):
        next(iter(hr.parquet(tmp_path / "*")))
    rows = hr.parquet(tmp_path / "*", ["id", "name"])
    assert list(rows) == [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}]


def test_a_cut_or_foreign_file_is_named(tmp_path):
    path = write(tmp_path / "a", {"id": range(100)})
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(hr.DataError, match=r"a cannot be read as Parquet.*Download it again"):
        hr.parquet(path)
    path.write_text("id,name\n1,a\n")
    with pytest.raises(hr.DataError, match="It looks like text"):
        hr.parquet(path)


def test_a_damaged_row_group_fails_at_its_place(tmp_path, executor):
    path = write(tmp_path / "a", {"id": range(12)}, write_page_checksum=True, use_dictionary=False)
    chunk = pq.read_metadata(path).row_group(1).column(0)
    data = bytearray(path.read_bytes())
    data[chunk.data_page_offset + chunk.total_compressed_size - 1] ^= 1
    path.write_bytes(data)
    before, error = until_error(hr.parquet(path))
    assert len(before) == 4
    assert f"row group 1 at byte offset {chunk.data_page_offset}" in str(error)
    kept = load(hr.parquet(path).skip_errors(4), **executor)
    assert [row["id"] for row in kept] == [0, 1, 2, 3, 8, 9, 10, 11]


def test_text_that_is_not_utf8_fails_alone(tmp_path):
    text = pa.array([b"a", b"\xff", b"a", b"a"]).view(pa.string())
    before, error = until_error(hr.parquet(write(tmp_path / "a", {"text": text})))
    assert (before, type(error)) == ([{"text": "a"}], hr.DataError)
    assert "a, row 1" in str(error)


def test_bombs_are_refused_or_stay_small(tmp_path, monkeypatch):
    long = pa.DictionaryArray.from_arrays(np.zeros(100_000, "i4"), ["x" * 100_000])
    rows = hr.parquet(write(tmp_path / "a", {"text": long}, 10**6, store_schema=False))
    assert rows[0]["text"] is rows[99_999]["text"]
    monkeypatch.setattr(parquet_files, "MAX_GROUP_BYTES", 50_000)
    with pytest.raises(hr.DataError, match="once decoded, but the limit is 50,000"):
        hr.parquet(write(tmp_path / "b", {"x": np.zeros(10_000)}, 10**6))[0]


def test_row_groups_are_permuted_and_each_is_decoded_once(tmp_path, monkeypatch):
    path, decoded = write(tmp_path / "a", {"id": range(40)}), []
    monkeypatch.setattr(
        parquet, "read_group", lambda *a: decoded.append(a[2]) or parquet_files.read_group(*a)
    )
    ids = [row["id"] for row in hr.parquet(path).shuffle(buffer=1)]
    assert ids == [4 * group + row for group in decoded for row in range(4)]
    assert sorted(decoded) == list(range(10)) != decoded


def test_a_full_shuffle_of_too_much_warns(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "SCATTERED_BYTES", 100)
    with pytest.warns(UserWarning, match=r"shuffle\(buffer="):
        rows = list(hr.parquet(write(tmp_path / "a", {"id": range(40)})).shuffle())
    assert sorted(row["id"] for row in rows) == list(range(40))


def test_a_state_knows_the_columns_and_a_changed_file_is_noticed(tmp_path):
    path = write(tmp_path / "a", {"a": [1], "b": [2]})
    rows = hr.parquet(path, ["a"])
    state = rows.prefetch(workers=0).state_dict()
    with pytest.raises(hr.StateError, match="columns"):
        hr.parquet(path, ["b"]).prefetch(workers=0).load_state_dict(state)
    write(path, {"a": [1, 2], "b": [2, 3]})
    with pytest.raises(hr.DataError, match="has changed"):
        rows[0]


def test_a_url_reads_like_a_path(tmp_path):
    path = write(tmp_path / "a", {"id": range(40), "text": list(map(str, range(40)))})
    fsspec.filesystem("memory").pipe(str(path), path.read_bytes())
    assert_same(list(hr.parquet(f"memory://{path}")), list(hr.parquet(path)))


def test_workers_share_out_large_row_groups(tmp_path, monkeypatch):
    ids, decoded = np.arange(1_200_000), []
    path = write(tmp_path / "a", {"id": ids}, 300_000, use_dictionary=False)
    monkeypatch.setattr(parquet, "RECENT_BYTES", 0)
    monkeypatch.setattr(
        parquet, "read_group", lambda *a: decoded.append(a[2]) or parquet_files.read_group(*a)
    )
    batches = load(hr.parquet(path).batch(7000), mode="thread", workers=3)
    assert_same(np.concatenate([batch["id"] for batch in batches]), ids)
    assert sorted(decoded) == [0, 1, 2, 3]


def test_no_damage_to_a_footer_ends_the_process_or_raises_another_error(tmp_path):
    data = write(
        tmp_path / "a", {"x": [[1], []], "s": ["a", None]}, store_schema=False
    ).read_bytes()
    footer = int.from_bytes(data[-8:-4], "little") + 8
    refused = 0
    for at in range(len(data) - footer, len(data)):
        for bit in 2, 16:
            path = tmp_path / f"{at}-{bit}"
            path.write_bytes(data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :])
            try:
                list(hr.parquet(path))
            except hr.DataError:
                refused += 1
    assert refused > footer / 2


def test_a_code_outside_its_dictionary_is_damage(tmp_path):
    path = write(tmp_path / "a", {"s": list("abc") + ["c"] * 97}, 100, compression="none")
    chunk, data = pq.read_metadata(path).row_group(0).column(0), bytearray(path.read_bytes())
    data[chunk.dictionary_page_offset + chunk.total_compressed_size - 1] = 3
    path.write_bytes(data)
    with pytest.raises(hr.DataError, match="dictionary"):
        hr.parquet(path)[99]


def test_large_row_groups_keep_their_length_and_are_shuffled_on_workers(tmp_path):
    pq.write_table(pa.table({"x": np.arange(1_000_000)}), tmp_path / "a.parquet")
    rows = hr.parquet(tmp_path / "a.parquet")
    with rows.batch(200_000).prefetch(workers=2, memory="50MB") as loader:
        assert len(loader) == 5
        assert [batch["x"][0] for batch in loader] == list(range(0, 1_000_000, 200_000))
    pids = rows.shuffle().take(99).map(lambda _: os.getpid()).batch(9)
    with pids.prefetch(workers=2, memory="50MB") as loader:
        assert set(np.concatenate(list(loader))) <= set(loader.stats().worker_pids)


@pytest.fixture
def partitioned(tmp_path):
    """As Spark leaves it, below a folder whose name is no column."""
    root = tmp_path / "lr=0.1" / "_runs" / "table"
    columns = {"x": [1, 2, 3, 4], "label": ["a b/c", "é", None, "é"], "month": [1, 12, 1, None]}
    pq.write_to_dataset(pa.table(columns), root, ["label", "month"])
    (root / "_temporary/0").mkdir(parents=True)
    write(root / "_temporary/0/part-0.parquet", {"x": [99]})
    for name in "_SUCCESS", "._SUCCESS.crc", "_committed_7", "label=%C3%A9/_started_7":
        (root / name).touch()
    return root


@pytest.mark.parametrize("form", ["{}", "{}/", "{}/**/*", "{}/**/*.parquet", "local://{}", "."])
def test_a_partitioned_folder_reads_as_in_pyarrow(form, partitioned, monkeypatch):
    monkeypatch.chdir(partitioned)
    expected = ds.dataset(partitioned, partitioning="hive").to_table().to_pylist()
    assert len(expected) == 4 and list(expected[0]) == ["x", "label", "month"]
    rows = hr.parquet(form.format(partitioned))
    assert list(rows) == expected and list(rows[::-1]) == expected[::-1]
    assert list(rows[0]) == list(expected[0])


def test_partitions_can_be_chosen_filled_and_read_by_workers(partitioned):
    rows = hr.parquet(partitioned, ["month"], fill=0)
    [batch] = load(rows.shuffle(buffer=2).batch(4), workers=1)
    assert list(batch) == ["month"] and batch["month"].dtype == np.int32
    assert sorted(batch["month"]) == [0, 1, 1, 12]


def test_which_folders_are_columns(partitioned, monkeypatch):
    monkeypatch.chdir(partitioned)
    files = sorted(map(str, Path().glob("label=a*/*/*.parquet")))
    for paths in files, files[0], "label=a%20b%2Fc":
        assert list(hr.parquet(paths)) == pq.read_table(paths).to_pylist()
    assert hr.parquet(["label=a%20b%2Fc"])[0] == {"x": 1, "label": "a b/c", "month": 1}


def test_a_files_own_column_goes_before_its_folders_name(tmp_path):
    (tmp_path / "day=01").mkdir()
    write(tmp_path / "day=01/a.parquet", {"day": ["first"]})
    assert list(hr.parquet(tmp_path)) == [{"day": "first"}]


def test_folders_that_differ_only_in_leading_zeros_stay_apart(tmp_path):
    for name in "01234", "1234":
        (tmp_path / f"zip={name}").mkdir()
        write(tmp_path / f"zip={name}/a.parquet", {"x": [1]})
    assert [row["zip"] for row in hr.parquet(tmp_path)] == ["01234", "1234"]


def test_a_delta_table_is_not_read_with_its_deleted_rows(tmp_path):
    write(tmp_path / "part-0.parquet", {"x": [1]})
    (tmp_path / "_delta_log").mkdir()
    (tmp_path / "_delta_log/0.json").write_text("{}")
    with pytest.raises(hr.DataError, match=r"Delta Lake.*file_uris"):
        hr.parquet(tmp_path)


def test_a_folder_hides_names_with_an_underscore_but_a_pattern_does_not(tmp_path):
    (tmp_path / "_old").mkdir()
    write(tmp_path / "_old/a.parquet", {"x": [1]})
    write(tmp_path / "a.parquet", {"x": [2]})
    assert list(hr.parquet(tmp_path)) == pq.read_table(tmp_path).to_pylist() == [{"x": 2}]
    assert list(hr.parquet(tmp_path / "**/*.parquet")) == [{"x": 1}, {"x": 2}]
