"""`cache(path)`: what it stores, when it is rebuilt, and builders that die or race."""

import collections
import dataclasses
import datetime
import decimal
import enum
import json
import os
import pickle
import shutil
import signal
import struct
import sys
import zlib
from pathlib import Path
from zoneinfo import ZoneInfo

import dateutil.tz
import numpy as np
import pandas as pd
import pytest
from pipelines import Opaque, Pair, Step, odd_values, record
from support import (
    Log,
    assert_same,
    full_text,
    load,
    run_script,
    start_script,
    until_error,
    wait_until,
)

import headrace as hr
import headrace.cache.memory  # before a test takes pickle away


class Colour(enum.Enum):
    RED = "red"


def storable_values():
    others = Opaque | np.ma.MaskedArray | collections.defaultdict
    values = [value for value in odd_values() if not isinstance(value, others)]
    now = datetime.datetime(2020, 1, 2, 3, 4, 5, 6, datetime.UTC)
    return [
        *values,
        *(now, now.date(), now.time(), datetime.timedelta(-1, 2, 3), decimal.Decimal("1.10")),
        "\ud800é\0",
        float("inf"),
        -0.0,
        Colour.RED,
        Path("a/b"),
        range(3),
        np.str_(""),
    ]


def version_of(folder):
    """Differs after each build."""
    return (folder / "data.cache").read_bytes()[:64]


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def is_reused(folder, dataset):
    before = version_of(folder)
    assert_same(list(dataset.cache(folder)), list(dataset))
    return version_of(folder) == before


ELEMENTS = {
    "alike": lambda: [{"x": np.full((2, 3), i, "f2"), "y": (i, i / 2)} for i in range(300)],
    "alike, in classes": lambda: [Pair(Step(np.ones(2), 0.5), np.int8(i)) for i in range(9)],
    "alike at first": lambda: [*range(600), "text", 2.5],
    "ragged": lambda: [record(i) | {"tokens": np.arange(i)} for i in range(50)],
    "odd": storable_values,
    "none": list,
}


@pytest.mark.parametrize("kind", ELEMENTS)
def test_elements_come_back_as_they_were_without_pickle(kind, tmp_path, monkeypatch):
    elements = ELEMENTS[kind]()
    expected = list(hr.source(elements).random_map(lambda x, rng: (x, rng.random())))
    for name in ("loads", "load", "dumps", "Unpickler", "Pickler"):
        monkeypatch.setattr(pickle, name, None)
    versions = set()
    for _ in range(2):
        cached = hr.source(ELEMENTS[kind]()).cache(tmp_path)
        assert_same(list(cached.random_map(lambda x, rng: (x, rng.random()))), expected)
        assert_same(list(cached[::-1]), elements[::-1])
        versions.add(version_of(tmp_path))
    assert len(versions) == 1


def test_it_is_built_once_by_the_workers_and_then_only_read(tmp_path, executor):
    log = Log(tmp_path / "log")

    def logged(i):
        log.add(os.getpid())
        return record(i)

    def pipeline():
        return hr.range(30).map(logged).filter(bool).cache(tmp_path / "a/b").shuffle()

    expected = list(hr.range(30).map(record).shuffle())
    assert not pipeline()._node.inputs[0].prepass._path.parent.exists()
    for _ in range(2):
        assert_same(load(pipeline(), **executor), expected)
    assert len(log.lines()) == 30
    assert (str(os.getpid()) in log.lines()) == (executor != {"workers": 2})


def test_arrays_are_read_only_views_of_the_file(tmp_path):
    for sizes in ([4, 4], [4, 5]):
        cached = hr.source(sizes).map(np.ones).cache(tmp_path)
        assert not cached[1].flags.writeable
        assert np.shares_memory(cached[1], cached[1])


def test_what_would_need_pickle_is_refused(tmp_path):
    with pytest.raises(hr.DataError, match=r"got Opaque.*Convert it") as caught:
        len(hr.source([1, "a", {"x": Opaque(1)}]).cache(tmp_path))
    assert "element 2" in full_text(caught.value)
    assert not list(tmp_path.iterdir())


def test_a_failed_element_leaves_no_cache(tmp_path):
    with pytest.raises(ZeroDivisionError):
        list(hr.range(9).map(lambda i: 1 / (5 - i)).cache(tmp_path))
    assert not list(tmp_path.iterdir())


def test_bad_paths(tmp_path):
    (tmp_path / "file").touch()
    for path, error in [
        (3, TypeError),
        ("", ValueError),
        ("s3://bucket/cache", ValueError),
        (tmp_path / "file", NotADirectoryError),
    ]:
        with pytest.raises(error, match="cache expected"):
            hr.range(3).cache(path)


def scaled_by(factor):
    return lambda x: x * np.sum(factor)


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def scale(self, x):
        return x * self.factor


def through(get):
    return hr.range(5).map(lambda x: x * get())


CHANGES = {
    "length": lambda n: hr.range(n),
    "argument": lambda n: hr.range(9).batch(n),
    "contents of a list": lambda n: hr.source([{"a": [1, n]}]),
    "contents of an array": lambda n: hr.arrays(np.array([[1, 0], [n, 0]])[:, 0]),
    "closure": lambda n: hr.range(5).map(scaled_by(n)),
    "captured array": lambda n: hr.range(5).map(scaled_by(np.array([1, n]))),
    "default": lambda n: hr.range(5).map(lambda x, n=n: x * n),
    "attribute": lambda n: hr.range(5).map(Scaler(n).scale),
    "shared": lambda n: through(hr.Shared(n).get),
    "per_worker": lambda n: through(hr.per_worker(lambda: n)),
    "indexed filter": lambda n: hr.range(9).filter(lambda x: x % n, indexed=True),
    "behind a cache": lambda n: hr.range(5).map(scaled_by(n)).cache(),
    "pinned epoch": lambda n: hr.range(9).shuffle().epoch(n),
    "weights": lambda n: hr.mix([hr.range(2), hr.range(5, 7)], [1, n]).take(20),
    "steps": lambda n: hr.steps([hr.Episode({"a": range(5)})], {"a": [0, n]}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_the_pipeline_rebuilds_it(change, tmp_path):
    len(CHANGES[change](2).cache(tmp_path))
    used_before = CHANGES[change](2)
    list(used_before)
    assert is_reused(tmp_path, used_before)
    assert not is_reused(tmp_path, CHANGES[change](3))
    assert names_in(tmp_path) == ["data.cache"]


def test_a_function_that_keeps_a_memo_finds_its_cache(tmp_path):
    calls = []
    dataset = hr.range(5).map(lambda x: calls.append(x) or x)
    for _ in range(2):
        assert list(dataset.cache(tmp_path)) == calls == list(range(5))


PROGRAM = """
import dataclasses, functools, re, threading
import helpers
WORDS, LOCK, PATTERN = {"a", "b", "c", ("d", 1)}, threading.Lock(), re.compile("x+")
OFFSET = 100
@dataclasses.dataclass
class Sample:
    value: int
    def doubled(self):
        return Sample(2 * self.value)
@functools.lru_cache
def inner(x):
    import late
    with LOCK:
        return helpers.shift(x) + late.BASE + OFFSET + len(WORDS) + len(PATTERN.pattern)
def outer(x):
    print("made", end=" ")
    return [Sample(inner(y)).doubled() for y in [x]]
print(hr.range(1).map(outer).cache("cache")[0][0].value)
"""


def test_a_change_in_code_rebuilds_it_and_a_new_process_does_not(tmp_path):
    texts = {
        "script": PROGRAM,
        "helpers.py": "def shift(x):\n    return x + 10\n",
        "late.py": "BASE = 1000\n",
    }

    def run(name="script", old="", new=""):
        texts[name] = texts[name].replace(old, new)
        for module in ("helpers.py", "late.py"):
            (tmp_path / module).write_text(texts[module])
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", "PYTHONHASHSEED": "random"}
        return run_script(tmp_path, texts["script"], env=environment).strip()

    assert run() == "made 2232"
    assert run("script", "def outer(x):", "\n# A comment.\ndef outer(x):") == "2232"
    assert run("script", "OFFSET = 100", "OFFSET = 200") == "made 2432"
    assert run("script", "2 * self", "1 * self") == "made 1216"
    assert run("helpers.py", "10", "20") == "made 1226"
    assert run("late.py", "1000", "2000") == "made 2226"


@pytest.mark.parametrize("source", [hr.files, lambda path: hr.source([path])])
def test_a_changed_file_in_a_list_of_paths_rebuilds_it(source, tmp_path):
    path, folder = tmp_path / "input.txt", tmp_path / "cache"
    for number, text in enumerate(["old", "new"]):
        path.write_text(text)
        os.utime(path, (number, number))
        assert list(source(path).map(lambda p: Path(p).read_text()).cache(folder)) == [text]
        assert is_reused(folder, source(path).map(lambda p: Path(p).read_text()))


def test_ranks_share_a_folder(tmp_path):
    for rank in (0, 1, 0):
        assert list(hr.range(4).shard(rank, 2).map(abs).cache(tmp_path)) == [rank, rank + 2]
    assert names_in(tmp_path) == ["shard-0-of-2.cache", "shard-1-of-2.cache"]


def test_a_running_job_outlives_its_file(tmp_path):
    cached = hr.range(9).map(record).cache(tmp_path / "cache")
    copy = pickle.dumps(cached._node) if len(cached) else None
    assert len(copy) < 2000
    assert pickle.loads(copy).length() == 9
    shutil.rmtree(tmp_path / "cache")
    assert_same(load(cached, workers=1), list(map(record, range(9))))
    with pytest.raises(hr.DataError, match="removed or replaced"):
        pickle.loads(copy)


def test_a_cut_or_damaged_file_is_rebuilt(tmp_path):
    dataset, path = hr.range(9).map(record), tmp_path / "data.cache"
    len(dataset.cache(tmp_path))
    whole = path.read_bytes()
    index = json.loads(whole[struct.unpack_from("<Q", whole, 40)[0] :])["index"][0]
    flipped = [
        whole[:i] + bytes([whole[i] ^ 2]) + whole[i + 1 :] for i in (0, 16, 41, 56, index, -9)
    ]
    for damaged in (b"", whole[:30], whole[:-1], whole + b" ", *flipped):
        path.write_bytes(damaged)
        assert not is_reused(tmp_path, dataset)


def test_a_damaged_element_is_an_error_at_its_place(tmp_path):
    """Where there are no checksums, as in format version 1."""
    dataset, path = hr.range(3).map(record), tmp_path / "data.cache"
    len(dataset.cache(tmp_path))
    start, _, end = path.read_bytes().rpartition(b'"<f4"')
    data = bytearray(start + b'"|O8"' + end)
    data[16], data[56:64] = 1, bytes(8)
    path.write_bytes(data)
    before, error = until_error(dataset.cache(tmp_path))
    assert len(before) == 2
    assert isinstance(error, hr.DataError)
    assert f"{path} is damaged at byte" in str(error)


@pytest.mark.parametrize("ragged", [0, 1])
@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
def test_a_flipped_bit_fails_the_elements_near_it(ragged, order, tmp_path, executor):
    dataset = hr.range(200).map(lambda i: np.full(6000 + ragged * i, i, np.uint8))
    path = tmp_path / "data.cache"
    len(dataset.cache(tmp_path))
    data = bytearray(path.read_bytes())
    data[data.index(bytes([180]) * 6000) + 10] ^= 64
    path.write_bytes(data)
    _, error = until_error(dataset.cache(tmp_path)[order])
    assert isinstance(error, hr.DataError)
    assert f"{path} is damaged at byte" in str(error) and "checksum. Delete it" in str(error)
    rest = load(dataset.cache(tmp_path)[order].skip_errors(4), **executor)
    assert all((each == each[0]).all() for each in rest)
    assert 180 in set(range(200)) - {each[0] for each in rest} <= set(range(177, 184))


def test_times_keep_their_zone_and_their_fold(tmp_path):
    oslo, hour = ZoneInfo("Europe/Oslo"), datetime.timedelta(hours=1)
    zones = None, datetime.UTC, oslo, datetime.timezone(-hour), datetime.timezone(hour, "CET")
    twice = datetime.datetime(2020, 10, 25, 2, 30)  # in Oslo
    moments = [twice.replace(tzinfo=zone, fold=fold) for zone in zones for fold in (0, 1)]
    moments += [datetime.time(8, tzinfo=oslo), datetime.datetime(2020, 3, 29, 2, 30, tzinfo=oslo)]
    assert list(map(repr, hr.source(moments).cache(tmp_path))) == list(map(repr, moments))
    nameless = twice.replace(tzinfo=dateutil.tz.tzstr("EST5EDT"))
    with pytest.raises(hr.DataError, match="time zone by its name"):
        len(hr.source([nameless]).cache(tmp_path))


@dataclasses.dataclass
class Photo:
    path: Path


class Folder:
    def __init__(self, paths):
        self.samples = [(path, 0) for path in paths]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index][0]


def looked_up(table):
    return hr.range(len(table)).map(lambda i: table[i])


NAMING = {
    "pairs": lambda paths: hr.source([(path, "cat") for path in paths]).map(lambda x: x[0]),
    "a tuple of one": lambda paths: hr.source(((0, paths[-1]),)).map(lambda x: x[1]),
    "dicts": lambda paths: hr.source([{"in": [p]} for p in paths]).map(lambda x: x["in"][0]),
    "dataclasses": lambda paths: hr.source([Photo(Path(p)) for p in paths]).map(lambda x: x.path),
    "a first that is missing": lambda paths: hr.source(["no/file", *paths]).skip(1),
    "a column": lambda paths: hr.arrays({"path": paths}).map(lambda x: x["path"]),
    "an array": lambda paths: hr.source(np.array(paths)),
    "a dataset's own list": lambda paths: hr.source(Folder(paths)),
    "a captured list": looked_up,
    "a captured dict": lambda paths: looked_up(dict(enumerate(paths))),
    "a captured series": lambda paths: looked_up(pd.Series(paths)),
}


@pytest.mark.parametrize("naming", NAMING)
def test_a_changed_file_that_the_data_names_rebuilds_it(naming, tmp_path):
    paths, folder = [str(tmp_path / f"{n}.txt") for n in range(70)], tmp_path / "cache"
    for path in paths:
        Path(path).write_text("old")

    def texts():
        return NAMING[naming](paths).map(lambda path: Path(path).read_text())

    assert list(texts().cache(folder))[-1] == "old"
    assert is_reused(folder, texts())
    Path(paths[-1]).write_text("newer")
    assert list(texts().cache(folder))[-1] == "newer"


class Stored:
    def __init__(self, path):
        self.path = path

    def __call__(self, index):
        return np.load(self.path)[index]


@pytest.mark.parametrize("reading", [Stored, lambda path: lambda i: np.load(path)[i]])
@pytest.mark.parametrize("spelled", [str, Path])
def test_a_changed_data_file_that_a_function_holds_rebuilds_it(reading, spelled, tmp_path):
    dataset = hr.range(1).map(reading(spelled(tmp_path / "a.npy")))
    for values in [1], [2, 2]:
        np.save(tmp_path / "a.npy", values)
        assert list(dataset.cache(tmp_path)) == values[:1]
        assert is_reused(tmp_path, dataset)


def test_a_log_among_the_settings_does_not_rebuild_it(tmp_path):
    log = tmp_path / "train.log"
    log.touch()
    settings = {"log": str(log), "scale": 2}
    dataset = hr.range(3).map(lambda i: i * settings["scale"] * bool(log))
    len(dataset.cache(tmp_path))
    log.write_text("epoch 1")
    assert is_reused(tmp_path, dataset)


@pytest.mark.parametrize("named", [["planted", "Pair"], ["subprocess", "Popen"]])
def test_what_a_file_names_is_neither_imported_nor_called(named, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    dataset, path = hr.source([Pair(1, "a")]), tmp_path / "data.cache"
    len(dataset.cache(tmp_path))
    data = bytearray(path.read_bytes())
    [offset] = struct.unpack_from("<Q", data, 40)
    summary = data[offset:] = json.dumps(json.loads(data[offset:]) | {"classes": [named]}).encode()
    struct.pack_into("<I", data, 20, zlib.crc32(summary))
    struct.pack_into("<Q", data, 48, len(summary))
    path.write_bytes(data)
    assert not is_reused(tmp_path, dataset)
    assert "planted" not in sys.modules


BUILDER = """
from pathlib import Path
def make(i):
    if i == 150:
        Path(f"halfway-{os.getpid()}").touch()
        while not Path("go").exists():
            time.sleep(0.01)
    return np.full(10_000 + i, i)
cached = hr.range(200).map(make).cache("cache")
with cached.map(lambda x: (len(x), x[-1])).prefetch(workers=int(os.environ["WORKERS"])) as loader:
    assert list(loader) == [(10_000 + i, i) for i in range(200)]
"""


def builder_options(workers):
    return {"env": {**os.environ, "WORKERS": str(workers)}}


def test_a_killed_builder_leaves_nothing_that_is_served_or_stays(tmp_path):
    with start_script(tmp_path, BUILDER, **builder_options(0)) as builder:
        wait_until(lambda: list(tmp_path.glob("halfway-*")))
        builder.send_signal(signal.SIGKILL)
    [draft] = (tmp_path / "cache").iterdir()
    assert draft.suffix == ".draft"
    assert draft.stat().st_size > 1_000_000
    (tmp_path / "go").touch()
    run_script(tmp_path, BUILDER, **builder_options(0))
    assert names_in(tmp_path / "cache") == ["data.cache"]


def test_a_full_disk_leaves_nothing(tmp_path):
    (tmp_path / "go").touch()
    limited = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000,) * 2)\n"
    with start_script(tmp_path, limited + BUILDER, **builder_options(0)) as builder:
        _, errors = builder.communicate()
    assert builder.returncode == 1
    assert "OSError" in errors
    assert "Make room there" in errors
    assert not names_in(tmp_path / "cache")
    run_script(tmp_path, BUILDER, **builder_options(0))


def test_two_ranks_that_build_at_once_both_succeed(tmp_path):
    with start_script(tmp_path, BUILDER, **builder_options(1)) as first:
        wait_until(lambda: list(tmp_path.glob("halfway-*")))
        with start_script(tmp_path, BUILDER, **builder_options(1)) as second:
            try:
                wait_until(lambda: len(list(tmp_path.glob("halfway-*"))) == 2)
                wait_until(lambda: len(list(tmp_path.glob("cache/*.draft"))) == 2)
            finally:
                (tmp_path / "go").touch()
            assert [each.communicate() for each in (first, second)] == [("", "")] * 2
    assert first.returncode == second.returncode == 0
    assert names_in(tmp_path / "cache") == ["data.cache"]
    before = version_of(tmp_path / "cache")
    run_script(tmp_path, BUILDER, **builder_options(0))
    assert version_of(tmp_path / "cache") == before
