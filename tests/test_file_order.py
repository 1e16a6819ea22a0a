"""A window is not slid over files whose unpadded numbers are sorted as text."""

import gzip
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tar_files import tar_bytes

import headrace as hr


def write_text(path, day):
    path.write_text(f"{day}\n")


READERS = {
    "tfrecord": (
        lambda path, day: hr.write_tfrecord([{"day": day}], path),
        lambda paths: hr.tfrecord(paths).map(lambda row: row["day"][0]),
    ),
    "parquet": (
        lambda path, day: pq.write_table(pa.table({"day": [day]}), path),
        lambda paths: hr.parquet(paths).map(lambda row: row["day"]),
    ),
    "webdataset": (
        lambda path, day: path.write_bytes(tar_bytes([("a.cls", b"%d" % day)])),
        lambda paths: hr.webdataset(paths).map(lambda row: row["cls"]),
    ),
    "jsonl": (write_text, hr.jsonl),
    "compressed": (lambda path, day: path.write_bytes(gzip.compress(b"%d" % day)), hr.jsonl),
    "cached": (write_text, lambda paths: hr.jsonl(paths).cache()),
    "files": (write_text, lambda paths: hr.files(paths).flat_map(hr.jsonl)),
    "a list": (
        write_text,
        lambda paths: hr.source(list(map(Path, hr.files(paths)))).flat_map(hr.jsonl),
    ),
}


@pytest.mark.parametrize("reader", READERS)
def test_the_error_shows_a_brace_range_that_works(reader, tmp_path):
    write, read = READERS[reader]
    for day in range(1, 13):
        write(tmp_path / f"day_{day}.data", day)
    days = read(tmp_path / "day_*.data")
    assert list(days)[:3] == [1, 10, 11]
    with pytest.raises(hr.PipelineError, match=r"day_12.data comes before \S*day_2.data") as error:
        days.window(2, 1)
    pattern = re.search("brace range '(.*)'", str(error.value))[1]
    assert pattern == str(tmp_path / "day_{1..12}.data")
    assert [list(w) for w in read(pattern).window(6)] == [[*range(1, 7)], [*range(7, 13)]]


def test_numbers_with_gaps_or_in_folders_are_told_to_sort(tmp_path):
    for day in (2, 5, 10):
        (tmp_path / f"day={day}").mkdir()
        write_text(tmp_path / f"day={day}/part-0.txt", day)
    with pytest.raises(hr.PipelineError, match="Give a list in order") as error:
        hr.jsonl(tmp_path / "*/*.txt").window(3)
    advice = re.search(r"sorted\(.*\]\)", str(error.value))[0]
    paths = eval(advice, {"re": re, "paths": hr.files(tmp_path / "*/*.txt")})
    assert hr.jsonl(paths).window(3)[0].tolist() == [2, 5, 10]


def test_windows_that_cannot_jump_are_allowed(tmp_path):
    for day in (8, 9, 10):
        write_text(tmp_path / f"day_{day}", day)
        write_text(tmp_path / f"padded_{day:02}", day)
    days = hr.jsonl(tmp_path / "day_*")
    assert [list(w) for w in days.window(2, key=int)] == [[10], [8], [9]]
    assert len(days.window(1)) == 3
    assert len(days.shuffle().window(3)) == len(list(days.shuffle(buffer=2).window(3))) == 1
    assert hr.jsonl(tmp_path / "padded_*").window(3)[0].tolist() == [8, 9, 10]
    backwards = [tmp_path / f"day_{day}" for day in (10, 9, 8)]
    assert hr.jsonl(backwards).window(3)[0].tolist() == [10, 9, 8]
