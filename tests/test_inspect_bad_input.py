"""`headrace inspect` on what is unknown, missing or damaged."""

import gzip
import json
import os
import random
import subprocess
import sys

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from command import datasets, run
from table_files import write_array_record
from tar_files import tar_bytes
from tfds_files import copied, picture, shards_in
from tfrecord_writer import example, write_tfrecord

import headrace as hr
from headrace.cli.inspecting import finding

MARK = b"some bytes to find again"


def assert_refused(done, code, words):
    assert (done.code, done.out, done.err.count("\n")) == (code, "", 1), done
    assert words in done.err


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[data.rindex(at) if isinstance(at, bytes) else at] ^= 0x41
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"", "is empty"),
        (picture(0, kind="PNG"), "looks like a PNG image"),
        (gzip.compress(picture(0)), "a JPEG image once decompressed"),
        (random.Random(0).randbytes(999), "starts with the bytes"),
        (json.dumps([{"a": 1}, {"a": 2}], indent=2).encode(), "is one JSON document"),
        (b"<!DOCTYPE html>\n<p>Not found</p>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unknown_file(contents, words, tmp_path):
    (tmp_path / "data").write_bytes(contents)
    assert_refused(run(tmp_path / "data"), 3, words)
    (tmp_path / "README.md").write_text("About\n")
    assert_refused(run(tmp_path), 3, "Found no dataset")


def test_wrong_paths(tmp_path, monkeypatch):
    assert_refused(run(tmp_path), 3, "no files")
    assert_refused(run(tmp_path / "a\x1b[2J\n"), 2, "No file matches")
    assert_refused(run(""), 2, "empty")
    assert_refused(run(), 2, "PATH")
    assert_refused(run(tmp_path, "--verfy"), 2, "--verfy")
    os.mkfifo(tmp_path / "pipe")
    assert_refused(run(tmp_path / "pipe"), 2, "is a pipe")
    document = json.loads(run("--json", tmp_path / "none").out)
    assert (document["exit_code"], document["error"][:15]) == (2, "No file matches")
    for name in "abc":
        (tmp_path / name).write_text("line\n")
    monkeypatch.setattr(finding, "MOST_DATASETS", 2)
    assert_refused(run(tmp_path), 2, "the limit is 2")


def test_a_missing_library(tmp_path, monkeypatch):
    h5py.File(tmp_path / "data", "w").close()
    assert_refused(run(tmp_path / "data"), 1, str(tmp_path / "data"))
    code = (
        "import sys; sys.modules['h5py'] = None; from headrace.cli.main import main; exit(main())"
    )
    command = [sys.executable, "-c", code, "inspect", tmp_path / "data"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (4, "", 1)
    assert 'pip install ".[hdf5]"' in done.stderr


def test_verify_names_every_damaged_shard(tmp_path):
    for number in range(4):
        write_tfrecord(tmp_path / f"part-{number}", [example({"a": [MARK]})] * 3)
    assert "no faults" in run(tmp_path, "--verify").out
    flip(tmp_path / "part-0", 0)
    flip(tmp_path / "part-2", MARK)
    (tmp_path / "part-3").write_bytes((tmp_path / "part-3").read_bytes()[:-1])
    [summary] = datasets(tmp_path, "--verify", code=1)
    assert (summary["files"], summary["fault_count"], summary["verified"]) == (4, 3, None)
    places = "part-0, record 0", "part-2, record 2", "part-3, record 2"
    for fault, place in zip(summary["faults"], places, strict=True):
        assert f"{place} at byte offset" in fault
    assert "no faults" not in run(tmp_path, "--verify").out


def test_verify_does_not_trust_the_index_of_rlds(tmp_path):
    folder = copied("episodes", tmp_path)
    assert run(folder).code == 0
    shard = shards_in(folder)[1]
    stat = shard.stat()
    flip(shard, stat.st_size // 2)
    os.utime(shard, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    [summary] = datasets(folder, "--verify", code=1)
    assert "checksum" in summary["faults"][0]
    shard.unlink()
    [summary] = datasets(folder, code=1)
    assert shard.name in summary["faults"][0]
    assert summary["fields"]


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        for name, data in ("demo_0", bytes(len(MARK))), ("demo_1", MARK):
            values = np.frombuffer(data, np.uint8)
            file.create_dataset(f"data/{name}/actions", data=values, fletcher32=True)


def write_parquet(path):
    options = {"compression": None, "write_statistics": False, "write_page_checksum": True}
    pq.write_table(pa.table({"a": [MARK]}), path, **options)


def write_cache(path):
    len(hr.source([MARK]).cache(path.parent))
    (path.parent / "data.cache").rename(path)


WRITERS = {
    "a.h5": (write_hdf5, MARK),
    "a.parquet": (write_parquet, MARK),
    "a.array_record": (lambda path: write_array_record(path, [MARK], "uncompressed"), MARK),
    "a.tar": (lambda path: path.write_bytes(tar_bytes([("a.x", b""), ("b.x", b"")])), b"b.x"),
    "a.gz": (lambda path: path.write_bytes(gzip.compress(b"line\n" * 99)), -6),
    "a.jsonl": (lambda path: path.write_text("{}\n{}\n{}\n"), -2),
    "a.tfrecord": (lambda path: write_tfrecord(path, [example({"a": [MARK]})] * 2), 0),
    "a.cache": (write_cache, -3),
}


@pytest.mark.parametrize("name", WRITERS)
def test_verify_finds_a_changed_byte(name, tmp_path):
    write, place = WRITERS[name]
    write(tmp_path / name)
    assert run(tmp_path, "--verify").code == 0
    flip(tmp_path / name, place)
    os.utime(tmp_path / name, (1, 1))  # a coarse clock could leave what was read looking current
    done = run(tmp_path, "--verify")
    assert done.code == 1, done
    assert "no faults" not in done.out


@pytest.mark.parametrize("name", WRITERS)
def test_no_damage_gives_a_traceback(name, tmp_path):
    WRITERS[name][0](tmp_path / name)
    sound, rng = (tmp_path / name).read_bytes(), random.Random(name)
    for trial in range(16):
        data = bytearray(sound[: rng.randrange(1, len(sound))] if trial % 2 else sound)
        data[rng.randrange(min(len(data), 600))] ^= 0xFF
        (path := tmp_path / f"{trial}{name}").write_bytes(data)
        assert run(path, "--verify").code in (0, 1, 3)


def test_one_unreadable_file_does_not_hide_the_others(tmp_path):
    (tmp_path / "bad.gz").write_bytes(gzip.compress(b"line\n")[:11])
    (tmp_path / "good.jsonl").write_text("{}\n")
    bad, good = datasets(tmp_path, code=1)
    assert (bad["format"], good["count"]) == ("unreadable", 1)
    assert_refused(run(tmp_path / "bad.gz"), 1, "cut short")


def test_a_closed_pipe_and_an_ascii_terminal(tmp_path):
    (tmp_path / "é").write_text("é\n")
    command = [sys.executable, "-m", "headrace", "inspect", tmp_path / "é"]
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, capture_output=True, env=ascii_only)
    assert (done.returncode, done.stderr) == (0, b"")
    assert b'/\\xe9")' in done.stdout
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
