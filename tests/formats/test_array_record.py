"""hr.array_record, with the array-record package as writer and oracle."""

import random

import fsspec
import pytest
from support import load, until_error
from table_files import write_array_record
from tfds_files import SAMPLES, needs_samples

import headrace as hr
from headrace.formats.records import array_record
from headrace.storage.network.stores import RemoteStore

RECORDS = [random.Random(i).randbytes(i * 37 % 3000) for i in range(300)]


def url_of(path):
    fsspec.filesystem("memory").pipe(str(path), path.read_bytes())
    return f"memory://{path}"


@needs_samples
def test_the_samples():
    assert list(hr.array_record(SAMPLES / "array_record/grain/*")) == [b"%d" % i for i in range(10)]


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        "group_size:1",
        "group_size:7,brotli",
        "group_size:1000,snappy",
        "group_size:2,uncompressed,pad_to_block_boundary:true",
        "group_size:5,transpose",
    ],
)
def test_every_way_of_writing(options, remote, tmp_path):
    path = write_array_record(tmp_path / "a", RECORDS, options)
    records = hr.array_record(url_of(path) if remote else path)
    assert list(records) == RECORDS
    assert list(records[[299, 3, 3, 150]]) == [RECORDS[i] for i in (299, 3, 3, 150)]


def test_an_index_of_many_blocks(tmp_path):
    written = [b"%d" % i for i in range(20_000)]
    records = hr.array_record(
        write_array_record(tmp_path / "a", written, "group_size:1,uncompressed")
    )
    assert list(records[::999]) == written[::999]


def test_pieces_of_one_remote_file_are_permuted_and_fetched_once(tmp_path, monkeypatch):
    path, fetched, fetch = write_array_record(tmp_path / "a", RECORDS), [], RemoteStore.fetch
    monkeypatch.setattr(array_record, "PIECE_BYTES", 50_000)
    monkeypatch.setattr(RemoteStore, "fetch", lambda *a: fetched.append(a[-1] - a[-2]) or fetch(*a))
    records = list(hr.array_record(url_of(path)).shuffle(buffer=1))
    assert records != RECORDS
    assert sorted(records) == sorted(RECORDS)
    assert 0 < sum(fetched) < 1.1 * path.stat().st_size


def test_a_damaged_record_fails_at_its_place(tmp_path, executor):
    path = write_array_record(tmp_path / "a", RECORDS, "group_size:1,uncompressed")
    path.write_bytes(path.read_bytes().replace(RECORDS[20], RECORDS[20][::-1]))
    before, error = until_error(hr.array_record(path))
    assert (before, type(error)) == (RECORDS[:20], hr.DataError)
    assert "a, record 20 in the chunk at byte offset" in str(error)
    assert load(hr.array_record(path).skip_errors(1), **executor) == RECORDS[:20] + RECORDS[21:]


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda data: data[:-1], "cut"),
        (lambda data: data[: -(1 << 16)], "index at its end"),
        (lambda data: b"", "empty"),
        (lambda data: b"PAR1" + data, "looks like a Parquet file"),
    ],
)
def test_a_cut_or_foreign_file_is_never_an_empty_one(change, says, tmp_path):
    path = write_array_record(tmp_path / "a", RECORDS)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(hr.DataError, match=says):
        len(hr.array_record(path))


def test_a_chunk_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(array_record, "MAX_CHUNK_BYTES", 1000)
    with pytest.raises(hr.DataError, match="5,000 bytes, over 1,000"):
        hr.array_record(write_array_record(tmp_path / "a", [bytes(5000)]))[0]
