"""`headrace inspect` on each format. The line that it prints is always run."""

import bz2
import dataclasses
import enum
import gzip
import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from command import datasets, inspected, layouts, loaded, run
from remote_servers import serving
from table_files import write_array_record
from tar_files import tar_bytes
from tfds_files import FIXTURES, SAMPLES, by_path, needs_samples, picture
from tfrecord_writer import example, sequence_example, write_tfrecord

import headrace as hr
from headrace.cli.inspecting import reading

sys.path.append(str(Path(__file__).parent / "episodes"))
import hdf5_files
import lerobot_files
import zarr_files


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_examples_get_their_features(compression, tmp_path):
    records = [
        {"x": [1.0, 2.0], "id": [i], "name": [b"caf\xc3\xa9"], "image": [picture(i)]}
        | {"tokens": list(range(i + 1))}
        | ({"rare": [0.5]} if i == 2 else {})
        for i in range(4)
    ]
    write_tfrecord(tmp_path / "data", list(map(example, records)), compression)
    summary, dataset = inspected(tmp_path / "data")
    assert (summary["format"], summary["count"]) == ("TFRecord", 4)
    assert summary["compression"] == (compression and compression.upper())
    assert layouts(summary["fields"]) == {
        "id": ("int64",),
        "image": ("bytes",),
        "name": ("str",),
        "rare": ("float32", None),
        "tokens": ("int64", None),
        "x": ("float32", 2),
    }
    rows = list(dataset)
    assert [row["rare"].tolist() for row in rows] == [[], [], [0.5], []]
    assert (rows[3]["id"], rows[3]["name"], rows[3]["image"]) == (3, "café", picture(3))
    shown = run(tmp_path / "data").out
    for words in ("a JPEG of (8, 8, 3)", "missing in 3 of 4", "'café'", "[1, 2]"):
        assert words in shown


def test_sequence_examples(tmp_path):
    lists = {"one": [[1], [2]], "wide": [[1.0, 2.0]], "ragged": [[1], [2, 3]], "n": [[b"a"]]}
    write_tfrecord(tmp_path / "data", [sequence_example({"n": [7]}, lists)])
    summary, dataset = inspected(tmp_path / "data")
    assert layouts(summary["fields"]) == {
        "feature_lists/n": ("str", None),
        "n": ("int64",),
        "one": ("int64", None),
        "ragged": ("int64", None, None),
        "wide": ("float32", None, 2),
    }
    assert [step.tolist() for step in dataset[0]["ragged"]] == [[1], [2, 3]]


def test_records_that_features_cannot_describe(tmp_path):
    write_tfrecord(tmp_path / "mixed", [example({"a": [1]}), example({"a": [1.5]})])
    summary, dataset = inspected(tmp_path / "mixed")
    assert layouts(summary["fields"]) == {"a": ("float32 or int64",)}
    assert [row["a"].item() for row in dataset] == [1, 1.5]

    write_tfrecord(tmp_path / "raw", [b"\xff\xfe", b"plain"])
    assert list(inspected(tmp_path / "raw")[1]) == [b"\xff\xfe", b"plain"]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_large_data_is_not_all_read(compression, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MOST_EXAMINED", 3)
    monkeypatch.setattr(reading, "COUNTING_SECONDS", 0)
    path = tmp_path / "data"
    write_tfrecord(path, [example({"a": [i]}) for i in range(9)], compression)
    summary, _ = inspected(path)
    assert (summary["examined"], summary["count"]) == (3, None if compression else 9)
    assert "from the first 3 records" in run(path).out
    assert ("over 3; --verify counts them" in run(path).out) == bool(compression)
    assert datasets(path, "--verify")[0]["count"] == 9


def test_tfds_and_rlds():
    summary, dataset = inspected(FIXTURES / "splits", "--verify")
    assert (summary["format"], summary["splits"]["train"]) == ("TFDS", len(dataset))
    assert set(summary["splits"]) == {"train", "dev-2"}
    assert summary["count"] == len(hr.tfds(FIXTURES / "splits", "all"))

    summary, dataset = inspected(FIXTURES / "kinds/1.0.0/dataset_info.json")
    assert all(field["sample"] for field in summary["fields"])
    assert set(layouts(summary["fields"])) == set(dict(by_path(dataset[0])))

    summary, episodes = inspected(FIXTURES / "episodes")
    assert (summary["format"], summary["count"]) == ("RLDS", len(episodes))
    assert summary["steps"]["total"] == sum(map(len, episodes))
    assert tuple(layouts(summary["fields"])) == episodes[0].paths
    assert summary["meta"]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot(version, tmp_path):
    lerobot_files.write_dataset(tmp_path, version, [9, 7])
    summary, episodes = inspected(tmp_path, "--verify")
    assert (summary["format"], summary["details"]["version"]) == ("LeRobot", version)
    assert summary["steps"] == {"total": 16, "shortest": 7, "longest": 9}
    frame = episodes[0]["observation.images.top"][0]
    assert layouts(summary["fields"])["observation.images.top"] == ("uint8", *frame.shape)


def test_hdf5(tmp_path):
    import h5py

    with h5py.File(tmp_path / "lift", "w", userblock_size=1024) as file:
        for number in range(3):
            file[f"data/demo_{number}/actions"] = np.zeros((4 + number, 7))
        file["mask/train"] = [b"demo_0", b"demo_2"]
    summary, episodes = inspected(tmp_path / "lift", "--verify")
    assert (summary["count"], summary["splits"], len(episodes)) == (3, {"train": 2}, 3)
    assert layouts(summary["fields"]) == {"actions": ("float64", 7)}

    (tmp_path / "aloha").mkdir()
    for number in (0, 1, 10):
        hdf5_files.write_aloha(tmp_path / f"aloha/episode_{number}.hdf5", 5)
    summary, episodes = inspected(tmp_path / "aloha", "--verify")
    assert (summary["files"], summary["steps"]["total"], len(episodes)) == (3, 15, 3)


def test_zarr_in_a_folder_or_a_zip(tmp_path):
    zarr_files.write_buffer(tmp_path / "task/push", [4, 6])
    zarr_files.write_zipped_buffer(tmp_path / "cup", [4, 6])
    for path in ("task/push", "task/push/.zgroup", "task", "cup"):
        summary, episodes = inspected(tmp_path / path, "--verify")
        assert (summary["format"], summary["steps"]["total"]) == ("Zarr episodes", 10)
        assert layouts(summary["fields"])["img"] == ("uint8", 32, 48, 3)
        assert list(map(len, episodes)) == [4, 6]


def test_parquet_array_record_and_tar_by_content(tmp_path):
    path = tmp_path / "data.csv"
    pq.write_table(pa.table({"v": [[1.0], [2.0, 3.0]], "s": [{"a": "x"}, None]}), path)
    summary, dataset = inspected(path, "--verify")
    assert (summary["format"], summary["count"], len(dataset)) == ("Parquet", 2, 2)
    assert layouts(summary["fields"]) == {"v": ("float64", None), "s/a": ("str",)}

    write_array_record(path := tmp_path / "a", [b"one", b"two"])
    summary, dataset = inspected(path, "--verify")
    assert (summary["format"], list(dataset)) == ("ArrayRecord", [b"one", b"two"])

    tar = tar_bytes([("a.jpg", picture(1)), ("a.cls", b"3"), ("b.cls", b"4")])
    for compress in (bytes, bz2.compress):
        (path := tmp_path / "b").write_bytes(compress(tar))
        summary, dataset = inspected(path, "--verify")
        assert (summary["format"], [row["cls"] for row in dataset]) == ("WebDataset", [3, 4])
        assert layouts(summary["fields"])["jpg"] == ("bytes",)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("name", "contents", "kind", "first"),
    [
        ("a", b'{"a": 1}\n\n{"a": 2}', "JSON Lines", {"a": 1}),
        ("a", b'\xef\xbb\xbf["x"]\r\n', "JSON Lines", ["x"]),
        ("a", b'{"a": "%s"}\n' % (b"x" * 99_000), "JSON Lines", {"a": "x" * 99_000}),
        ("a.jsonl", b"1\n2\n", "JSON Lines", 1),
        ("a", b'a,b\n1,"x,\ny"\n2,z\n', "CSV", {"a": 1, "b": "x,\ny"}),
        ("a", "a\tb\n1\té\n".encode("utf-16"), "CSV", {"a": 1, "b": "é"}),
        ("a", "a;town\r\n1,5;Zürich\r\n".encode("cp1252"), "CSV", {"a": 1.5, "town": "Zürich"}),
        ("a", b"1,2.5\n3,4.5\n", "CSV", {"column_0": 1, "column_1": 2.5}),
        ("a.csv", b"a\n1\n", "CSV", {"a": 1}),
        ("a", b"1\n2\n", "text", "1"),
        ("a", b"[INFO] up\n[INFO] down\n", "text", "[INFO] up"),
        ("a", b"Well, it rains.\nYes, it does.\n", "text", "Well, it rains."),
        ("a", "日本語\n中文\n".encode(), "text", "日本語"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_kinds_of_text(name, contents, kind, first, compress, tmp_path):
    (tmp_path / name).write_bytes(compress(contents))
    summary, dataset = inspected(tmp_path / name, "--verify")
    rows = list(dataset)
    assert (summary["format"], summary["count"], rows[0]) == (kind, len(rows), first)


class Colour(enum.Enum):
    RED = "r"


@dataclasses.dataclass
class Sample:
    x: np.ndarray
    colour: Colour | None


@pytest.mark.parametrize(
    ("make", "fields"),
    [
        (lambda i: {"x": np.zeros(3, "float32"), "y": i}, {"x": ("float32", 3), "y": ("int",)}),
        (lambda i: (i, "a" * i), {"0": ("int",), "1": ("str",)}),
        (
            lambda i: Sample(np.zeros(i), Colour.RED if i else None),
            {"x": ("float64", None), "colour": ("Enumeration",)},
        ),
        (lambda i: hr.Episode({"a": np.zeros((2, 5))}), {"a": ("float64", 5)}),
    ],
)
def test_caches(make, fields, tmp_path):
    pipeline = hr.range(3).map(make)
    assert len(pipeline.cache(tmp_path)) == 3
    built = (tmp_path / "data.cache").stat().st_ino
    summary, dataset = inspected(tmp_path, "--verify", pipeline=pipeline)
    assert (summary["format"], summary["count"], len(dataset)) == ("Headrace cache", 3, 3)
    assert layouts(summary["fields"]) == fields
    assert (tmp_path / "data.cache").stat().st_ino == built


def write_numbers(path, *numbers):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_tfrecord(path, [example({"n": [number]}) for number in numbers])


def test_a_partitioned_table_is_one_dataset(tmp_path):
    pq.write_to_dataset(pa.table({"x": [1, 2], "label": ["cat", "dog"]}), tmp_path, ["label"])
    _, rows = inspected(tmp_path)
    assert list(rows) == [{"x": 1, "label": "cat"}, {"x": 2, "label": "dog"}]


def test_a_folder_is_sorted_into_datasets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(
        ["train-0-of-2", "train-1-of-2", "test-1", "test-2", "test-extra", "y=1/p-0", "y=2/p-0"]
    ):
        write_numbers(Path("data", name), number)
    Path("data/README.md").write_text("About\n")
    Path("data/logo.png").write_bytes(picture(0, kind="PNG"))
    Path("data/loop").symlink_to(".")
    found = {each["path"]: [row["n"] for row in loaded(each["load"])] for each in datasets("data")}
    assert found == {
        "data/test-[0-9]*": [2, 3],
        "data/test-extra": [4],
        "data/train-*-of-2": [0, 1],
        "data/y=*/p-0": [5, 6],
    }
    assert "4 datasets" in run("data").out
    assert "Left out 2 files, such as data/README.md" in run("data").out
    assert inspected("data/test-*")[0]["count"] == 3
    assert inspected("data/test-1", "data/test-2")[0]["count"] == 2


def test_a_pattern_may_match_several_formats_and_a_path_counts_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text("x,y\n1,2\n3,4\n")
    pq.write_table(pa.table({"x": [1]}), "b.parquet")
    for paths in (["*"], [".", tmp_path], ["b.parquet", "a.csv", "./a.csv"]):
        assert [(each["format"], each["count"]) for each in datasets(*paths)] == [
            ("CSV", 2),
            ("Parquet", 1),
        ]


def test_many_files_of_one_kind_are_one_dataset(tmp_path):
    for letter in "abcdefghijklmnopqrstuvwxyzABCDEF":
        (tmp_path / f"{letter}{letter.isupper()}.txt").write_text("line\n")
    summary, dataset = inspected(tmp_path)
    assert (summary["path"], len(dataset)) == (str(tmp_path / "*.txt"), 32)


@pytest.mark.parametrize(
    "name",
    ["it's", 'a "b"', "'\"", "a\\n", "[x]*?", "{a,b}", "a\nb", "\x1b[31m", "é\udcff", "~", "-x"],
)
def test_odd_names_are_quoted(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in (1, 2):
        write_numbers(Path(name, f"{name}-{number}"), number)
    assert [row["n"] for row in inspected("--", name)[1]] == [1, 2]
    assert [row["n"] for row in inspected("--", f"{name}/{name}-2")[1]] == [2]


def test_escapes_and_markup_in_data_stay_text(tmp_path):
    key = '[bold]"\x1b]0;title\x07\u202e'
    write_tfrecord(tmp_path / "a", [example({key: [b"[/red]\x1b[2J"]})])
    assert inspected(tmp_path / "a")[1][0] == {key: b"[/red]\x1b[2J"}
    assert '[bold]"\\x1b]0;title\\x07\\u202e' in run(tmp_path / "a").out
    (tmp_path / "b").write_text(json.dumps({key: "[/red]\x9b2J\ud800"}))
    assert "[/red]\\x9b2J\\ud800" in run(tmp_path / "b").out


def test_urls(tmp_path):
    write_numbers(tmp_path / "a.tfrecord", 1, 2)
    with serving(tmp_path) as server:
        summary, dataset = inspected(f"{server.url}/a.tfrecord", "--verify")
        assert (summary["count"], dataset[1]["n"]) == (2, 2)
        assert run(f"{server.url}/b.tfrecord").code == 2
    with serving(FIXTURES) as server:
        summary, dataset = inspected(f"{server.url}/episodes/1.0.0")
        assert (summary["format"], summary["count"]) == ("RLDS", len(dataset))


@needs_samples
def test_the_samples(monkeypatch):
    monkeypatch.setattr(reading, "EXAMINING_SECONDS", 60)
    found = datasets(SAMPLES, code=1)
    assert len(found) > 40
    faulty = [each["format"] for each in found if each["faults"]]
    assert faulty == ["TFDS", "LeRobot"]  # one has no features.json, and the other lacks videos
    for each in found:
        if each["format"] == "RLDS":
            assert len(loaded(each["load"])) == each["splits"]["train"] == 25
        elif each["format"] != "TFDS" and each["count"] is not None:
            assert sum(1 for _ in loaded(each["load"])) == each["count"], each["path"]
