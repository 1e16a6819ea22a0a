"""hr.text and hr.jsonl, and what hr.csv shares with them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random

import fsspec
import pytest
from support import SLOW, load, until_error
from tfds_files import SAMPLES, needs_samples

import headrace as hr
from headrace.formats.lines import files, nodes, scanning

VALUES = [{"id": "007", "text": "Zoë \u2028 裁 \u0a0d\u0d0a"}, [1, 2.5], None, "x"]
JSON = "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in VALUES)


def saved(folder, data, name="data"):
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder / name


@pytest.fixture
def small_windows(monkeypatch):
    """So that a few lines meet every kind of boundary."""
    windows = scanning.TextLayout.windows
    monkeypatch.setattr(scanning.TextLayout, "windows", lambda *a: windows(*a[:3], 7))
    monkeypatch.setattr(nodes, "PIECE_BYTES", 16)
    monkeypatch.setattr(files, "_BYTES_PER_LANDMARK", 8)


def check_every_way(make, expected):
    assert list(iter(make())) == expected
    assert load(make(), mode="thread", workers=2) == expected
    assert sorted(map(repr, make().shuffle(buffer=1))) == sorted(map(repr, expected))
    dataset = make()
    if isinstance(dataset, hr.Indexed):
        assert (len(dataset), list(dataset), list(dataset[::-1])) == (
            len(expected),
            expected,
            expected[::-1],
        )


@needs_samples
def test_the_samples():
    paths = sorted(SAMPLES.rglob("*.jsonl"))
    expected = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    assert list(hr.jsonl(paths)) == expected


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize(
    "data",
    [
        JSON.encode("utf-8-sig"),
        JSON.encode("utf-16"),
        ("\ufeff" + JSON.replace("\n", "\r\n")).encode("utf-16-be"),
        JSON.encode("utf-32"),
        JSON.replace("\n", "\r").encode(),
        ("\n" + JSON.replace("\n", " \r\n\r\n \t\n") + " ").encode(),
        JSON.rstrip().encode(),
        JSON.replace("\n[", "\n\ufeff[").encode(),
    ],
    ids=range(8),
)
def test_json_lines_as_people_save_them(data, compress, tmp_path, small_windows):
    path = saved(tmp_path, compress(data))
    assert isinstance(hr.jsonl(path), hr.Indexed) == (compress is bytes)
    check_every_way(lambda: hr.jsonl(path), VALUES)


@pytest.mark.parametrize(
    ("data", "lines"),
    [
        ("", []),
        ("\ufeff", []),
        ("\n", [""]),
        ("a\n\n b \n\n", ["a", "", " b ", ""]),
        ("a\r\nb\nc", ["a", "b", "c"]),
        ("a\rb\r\r", ["a", "b", ""]),
        ("a\rb\x0c\x85\u2028\nc\r", ["a\rb\x0c\x85\u2028", "c\r"]),
        ("x^ is no zlib\n", ["x^ is no zlib"]),
    ],
)
def test_lines_of_text(data, lines, tmp_path, small_windows):
    path = saved(tmp_path, data)
    check_every_way(lambda: hr.text([path, path]), lines * 2)


@pytest.mark.parametrize("seed", range(100 if SLOW else 12))
def test_random_csv_reads_as_pythons_csv_wrote_it(seed, tmp_path, small_windows):
    rng = random.Random(seed)
    delimiter, ending = rng.choice(",;\t"), rng.choice(["\n", "\r\n", "\r"])
    pieces = ["a", "é", " ", '"', ",", ";", "\n", "\r\n", "\t", "\ufeff"]
    rows = [
        {
            "a": "".join(rng.choices(pieces, k=rng.randrange(5))),
            "b": f"x{i}",
            "c": rng.choice(pieces),
        }
        for i in range(20)
    ]
    text = io.StringIO()
    for row in [dict(zip("abc", "abc", strict=True)), *rows]:
        csv.writer(text, delimiter=delimiter).writerow(row.values())
        text.seek(text.tell() - 2)
        text.write(ending)
        text.truncate()
    path = saved(tmp_path, text.getvalue().encode(rng.choice(["utf-8", "utf-16"])))
    check_every_way(lambda: hr.csv(path), rows)


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_bad_line_is_named_and_can_be_skipped(ending, compress, tmp_path, small_windows):
    text = ending.join(["1", "", "22", "333", "{'a': 1}", "4444", "", "5 5", "6"])
    path = saved(tmp_path, compress(text.encode()))
    before, error = until_error(iter(hr.jsonl(path)))
    assert (before, type(error)) == ([1, 22, 333], hr.DataError)
    assert f"{path}, line 5: expected one JSON value" in str(error)
    assert list(hr.jsonl(path).skip_errors(2)) == [1, 22, 333, 4444, 6]
    if compress is bytes:
        with pytest.raises(hr.DataError, match="line 8"):
            hr.jsonl(path)[5]
        assert sorted(hr.jsonl(path).shuffle().skip_errors(2)) == [1, 6, 22, 333, 4444]


@pytest.mark.parametrize(
    ("data", "says"),
    [
        ('[{"a": 1}, {"a": 2}]\n', "line 1: .*one array"),
        ('[\n  {"a": 1},\n  {"a": 2}\n]\n', "line 1: .*JSON document"),
        ('```json\n{"a": 1}\n```', "line 1: .*code fences"),
        ("[" * 100_000, "nested deeper"),
        ('1\n"Zoë"\n'.encode("cp1252"), "line 2: expected utf-8 text.*encoding='cp1252'"),
        ('{"a": 1}\n'.encode("utf-16-le"), "encoding='utf-16-le'"),
        (b"PK\x03\x04\x00\xff", "ZIP archive"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=range(8),
)
def test_what_is_not_json_lines(data, says, tmp_path):
    with pytest.raises(hr.DataError, match=says):
        list(hr.jsonl(saved(tmp_path, data)))


def test_a_fields_numbers_have_one_type(tmp_path):
    first = {"id": 1, "x": 1, "box": [[0, 1]], "at": [{"y": 2}], "ok": True, "big": 2**53 + 1}
    second = {"id": 2, "x": 2.5, "box": [[0.5]], "at": [{"y": 1e9}], "ok": 0.5, "big": 0.5}
    paths = [saved(tmp_path, json.dumps(each), str(each["id"])) for each in (first, second)]
    widened = first | {"x": 1.0, "box": [[0.0, 1.0]], "at": [{"y": 2.0}]}
    assert repr(list(hr.jsonl(paths))) == repr([widened, second])
    assert repr(load(hr.jsonl(paths), workers=1)) == repr([widened, second])
    assert repr(list(hr.jsonl(paths, floats=False))) == repr([first, second])


@pytest.mark.parametrize("width", [1, 100])
def test_numbers_in_lists_have_one_type(width, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SAMPLE_BYTES", 1)
    more = dict.fromkeys(map(str, range(width)), 0)
    rows = [{"n": [1], "x": [0.5]} | more, {"n": [2, 3.0], "x": [1, 2.5]}, {"n": [], "x": []}]
    path = saved(tmp_path, "\n".join(map(json.dumps, rows)))
    assert repr(list(hr.jsonl(path))[1]) == "{'n': [2, 3], 'x': [1.0, 2.5]}"


def test_a_late_fraction_among_integers_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SAMPLE_BYTES", 20)
    path = saved(tmp_path, "".join(f'{{"a": {{"x": {x}}}}}\n' for x in [1, 2, 3, 4.0, 5.5]))
    before, error = until_error(iter(hr.jsonl(path).map(lambda row: row["a"]["x"])))
    assert repr(before) == "[1, 2, 3, 4]"
    assert "line 5: expected integers in the field 'a/x'" in str(error)
    assert repr([row["a"]["x"] for row in hr.jsonl(path, floats=["a/x"])][3::-3]) == "[4.0, 1.0]"
    with pytest.raises(TypeError, match="list of paths"):
        hr.jsonl(path, floats="a/x")


def test_other_encodings(tmp_path):
    assert list(hr.text(saved(tmp_path, "表\nソ".encode("cp932")), encoding="cp932")) == [
        "表",
        "ソ",
    ]
    with pytest.raises(ValueError, match="extends ASCII"):
        hr.text(tmp_path / "data", encoding="cp037")


def test_a_cut_stream_gives_whole_lines_and_then_an_error(tmp_path):
    lines = [str(i) * 9 for i in range(30_000)]
    saved(tmp_path, gzip.compress("\n".join(lines).encode())[:-999], "0")
    saved(tmp_path, "last", "1")
    before, error = until_error(hr.text(tmp_path / "*"))
    assert "cut short" in str(error)
    assert len(before) > 29_000
    assert list(hr.text(tmp_path / "*").skip_errors(1)) == [*lines[: len(before)], "last"]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_an_absurd_line_meets_the_limit(compress, tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "MAX_RECORD_BYTES", 1 << 20)
    path = saved(tmp_path, compress(b"a\n" + b"x" * (3 << 20)))
    before, error = until_error(iter(hr.text(path)))
    assert before == ["a"]
    assert "line 2: expected a record of at most" in str(error)


@pytest.mark.parametrize("settings", [{"workers": 0}, {"mode": "thread", "workers": 2}])
def test_a_big_file_is_neither_indexed_first_nor_read_again_to_resume(
    settings, tmp_path, monkeypatch
):
    path = saved(tmp_path, "".join(f"{i:0999}\n" for i in range(20_000)))
    offsets, windows = [], scanning.TextLayout.windows

    def noting(*arguments):
        for window in windows(*arguments):
            offsets.append(window.offset)
            yield window

    monkeypatch.setattr(scanning.TextLayout, "windows", noting)
    with hr.text(path).prefetch(100, **settings) as loader:
        assert next(int(line) for line in loader if int(line) == 9000)
        state = loader.state_dict()
    assert max(offsets) < 15_000_000
    offsets.clear()
    with hr.text(path).prefetch(100, **settings) as loader:
        loader.load_state_dict(state)
        assert int(next(iter(loader))) == 9001
    assert min(offsets) > 8_000_000


def test_one_file_is_read_by_all_workers_and_permuted_in_pieces(tmp_path):
    lines = hr.text(saved(tmp_path, "".join(f"{i:0999}\n" for i in range(20_000))))
    assert len(set(load(lines.map(lambda _: os.getpid()), workers=2))) == 2
    numbers = list(lines.map(int).shuffle(buffer=1))
    assert sorted(numbers) == list(range(20_000)) != numbers


def test_a_state_knows_the_files_and_a_change_is_noticed(tmp_path):
    lines = hr.text(saved(tmp_path, "a\n"))
    state = lines.prefetch(workers=0).state_dict()
    with pytest.raises(hr.StateError, match="bytes"):
        hr.text(saved(tmp_path, "a\nb\n")).prefetch(workers=0).load_state_dict(state)
    with pytest.raises(hr.DataError, match="has changed"):
        list(iter(lines))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_url_reads_like_a_path(compress, tmp_path, small_windows):
    fsspec.filesystem("memory").pipe(str(tmp_path / "a"), compress(JSON.encode()))
    check_every_way(lambda: hr.jsonl(f"memory://{tmp_path}/a"), VALUES)
