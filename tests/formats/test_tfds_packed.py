"""TFDS directories in ArrayRecord and Parquet form read as the same ones in TFRecord form do."""

import pickle

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import assert_same, load, until_error
from table_files import write_array_record
from tfds_files import FIXTURES, copied, edit_json, shards_in, write_robot

import headrace as hr


@pytest.fixture(params=["array_record", "parquet"])
def convert(request):
    def convert(directory, change=list):
        for shard in shards_in(directory):
            payloads = change(hr.tfrecord(shard, raw=True))
            path = shard.with_name(shard.name.replace(".tfrecord", f".{request.param}"))
            if request.param == "parquet":
                pq.write_table(pa.table({"data": pa.array(payloads, "binary")}), path, 2)
            else:
                write_array_record(path, payloads)
            shard.unlink()
        edit_json(directory / "dataset_info.json", lambda i: i.update(fileFormat=request.param))
        return directory

    return convert


def test_every_kind_of_feature(convert, tmp_path):
    expected = list(hr.tfds(FIXTURES / "kinds"))
    records = hr.tfds(convert(copied("kinds", tmp_path)))
    assert_same(list(records), expected)
    assert_same(list(records[::-1]), expected[::-1])


def test_episodes(convert, executor, tmp_path):
    def samples(directory):
        steps = hr.steps(hr.rlds(directory), {"image": [-1, 0], "action": range(2)})
        return steps.shuffle().batch(4)

    lengths = [3, 1, 4], [], [2, 5]
    framed = write_robot(tmp_path / "framed", *lengths)
    packed = convert(write_robot(tmp_path / "packed", *lengths))
    assert_same(load(samples(packed), **executor), list(samples(framed)))
    assert_same(pickle.loads(pickle.dumps(list(hr.rlds(packed)))), list(hr.rlds(framed)))


def test_a_url_reads_like_a_path(convert, tmp_path):
    directory = convert(write_robot(tmp_path, [3, 1, 4], [2, 5]))
    for path in directory.iterdir():
        fsspec.filesystem("memory").pipe(str(path), path.read_bytes())
    for read in (
        hr.tfds,
        hr.rlds,
        lambda place: hr.tfds(place).shuffle(buffer=2),
        lambda place: hr.steps(hr.rlds(place)).shuffle(buffer=4),
    ):
        assert_same(list(read(f"memory://{directory}")), list(read(directory)))


def test_a_wrong_count_and_a_bad_record_are_named(convert, tmp_path):
    short = convert(write_robot(tmp_path / "short", [1, 2, 3]), lambda records: list(records)[1:])
    with pytest.raises(hr.DataError, match="3 records, but it has 2"):
        hr.tfds(short)[0]
    bad = convert(write_robot(tmp_path / "bad", [1, 2]), lambda records: [records[0], b"\xff"])
    before, error = until_error(hr.rlds(bad))
    assert len(before) == 1
    assert str(error).endswith("00000-of-00001, record 1.")


@pytest.mark.parametrize("convert", ["parquet"], indirect=True)
def test_a_shard_that_tfds_wrote_short_is_explained(convert, tmp_path):
    short = convert(write_robot(tmp_path, [0] * 101), lambda records: list(records)[:100])
    with pytest.raises(hr.DataError, match=r"101 records, but it has 100. TFDS .* loses records"):
        hr.tfds(short)[0]
