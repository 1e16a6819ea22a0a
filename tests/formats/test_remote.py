"""Every reader on URLs: against moto's S3 server, and an HTTP server that misbehaves."""

import email.utils
import gc
import gzip
import json
import os
import pickle
import random
import sys
import time
import traceback
import uuid
from pathlib import Path

import numpy as np
import pytest
from remote_servers import serving
from support import assert_same, load, run_script, until_error
from tar_files import numbered, tar_bytes
from tfds_files import write_robot

import headrace as hr
from headrace.storage import Unreachable, locate
from headrace.storage.network import remote, servers, stores

sys.path.append(str(Path(__file__).parents[1] / "episodes"))
import hdf5_files
import lerobot_files
import zarr_files

SECRET = "sEcReT-0123456789"
READERS = {
    "tfrecord": (hr.tfrecord, "records-{00000..00001}-of-00002"),
    "compressed": (hr.tfrecord, "records.gz"),
    "webdataset": (hr.webdataset, "shard-*.tar"),
    "tfds": (hr.tfds, "robot"),
    "rlds": (hr.rlds, "robot/1.0.0"),
    "lerobot 2": (hr.lerobot, "v2"),
    "lerobot 3": (hr.lerobot, "v3"),
    "hdf5": (hr.hdf5_episodes, "{aloha,robomimic}.hdf5"),
    "zarr": (hr.zarr_episodes, "push.zarr"),
    "zarr, zipped": (hr.zarr_episodes, "push.zarr.zip"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("served"), np.random.default_rng(0)
    records = [{"id": n, "data": rng.bytes(20_000)} for n in range(60)]
    hr.write_tfrecord(records, folder / "records", shards=2)
    hr.write_tfrecord(records, folder / "records.gz")
    for n in range(2):
        members = numbered(range(30 * n, 30 * n + 30), 40_000)
        (folder / f"shard-{n}.tar").write_bytes(tar_bytes(members))
    write_robot(folder / "robot" / "1.0.0", [40, 30, 50], [60, 45])
    lerobot_files.write_dataset(folder / "v2", "v2.1", [5, 4])
    lerobot_files.write_dataset(folder / "v3", "v3.0", [5, 4, 6])
    hdf5_files.write_aloha(folder / "aloha.hdf5", 6)
    hdf5_files.write_robomimic(folder / "robomimic.hdf5", [5, 7], "gzip")
    zarr_files.write_buffer(folder / "push.zarr", [5, 7])
    zarr_files.write_zipped_buffer(folder / "push.zarr.zip", [5, 7])
    return folder


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(stores, "FIRST_PAUSE_SECONDS", 0.001)


@pytest.fixture
def server(folder):
    with serving(folder) as server:
        yield server


@pytest.fixture
def scratch(tmp_path):
    with serving(tmp_path) as server:
        yield server


@pytest.fixture(scope="module")
def s3(folder):
    """The options for a bucket named data, which holds `folder`."""
    import s3fs
    from moto.server import ThreadedMotoServer

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        moto.start()
        endpoint = f"http://127.0.0.1:{moto.get_host_and_port()[1]}"
        options = {"key": "dummy", "secret": SECRET, "endpoint_url": endpoint}
        system = s3fs.S3FileSystem(**options)
        system.mkdir("data")
        system.put(f"{folder}/", "data/", recursive=True)
        yield options
        moto.stop()


def comparable(elements):
    def plain(element):
        if isinstance(element, hr.Episode):
            return [{k: v for k, v in element.meta.items() if k != "file"}, *element]
        return {key: value for key, value in element.items() if key != "__url__"}

    return list(map(plain, elements))


def assert_reads_as_local(reader, folder, url, **options):
    read, name = READERS[reader]
    for way in (lambda d: d, lambda d: d.shuffle(buffer=3), lambda d: d.shuffle()):
        local = read(f"{folder}/{name}")
        assert_same(comparable(way(read(f"{url}/{name}", **options))), comparable(way(local)))
        if not isinstance(local, hr.Indexed):
            break


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.framework
def test_a_bucket_reads_as_a_folder_does(reader, folder, s3):
    assert_reads_as_local(reader, folder, "s3://data", storage_options=s3)


@pytest.mark.parametrize("reader", READERS)
def test_a_server_that_fails_a_third_of_its_replies_reads_the_same(reader, folder, server):
    faults = [503, 500, 429, "cut", "hang up", "short", "another range", "no length"]
    rng, failed = random.Random(0), {}

    def fault(name, _):
        """Never so often in a row that the attempts run out. Listings are fsspec's business."""
        failed[name] = failed.get(name, 0) + 1 if rng.random() < 1 / 3 else 0
        return rng.choice(faults) if 0 < failed[name] < 3 and (folder / name).is_file() else None

    server.fault = fault
    assert_reads_as_local(reader, folder, server.url)


@pytest.mark.parametrize("reader", ["webdataset", "rlds"])
def test_a_server_without_ranges_sends_each_file_once(reader, folder, server):
    server.serves_ranges = False
    assert_reads_as_local(reader, folder, server.url)
    assert server.requests < 40


@pytest.mark.framework
def test_cut_replies_of_a_bucket_are_asked_for_again(folder, s3):
    with serving(folder.parent) as server:  # which is enough of S3 to read a file by its name
        url, options = f"s3://{folder.name}/records.gz", s3 | {"endpoint_url": server.url}
        records = hr.tfrecord(url, storage_options=options)
        faults = iter(["cut", "short", "cut", None, "short", "cut"])
        server.fault = lambda *_: next(faults, None)
        assert_same(list(records), list(hr.tfrecord(folder / "records.gz")))


@pytest.mark.framework
def test_a_script_that_stops_early_exits_quietly(server, s3, tmp_path):
    code = f"""
        records = hr.tfrecord("{server.url}/records.gz").shuffle(buffer=3)
        steps = hr.steps(hr.hdf5_episodes("s3://data/*.hdf5", storage_options={s3}))
        both = hr.zip([records, steps.shuffle(1, buffer=3)], strict=False)
        print(len(next(iter(both))), len(next(iter(both.prefetch(workers=1)))))
    """
    assert run_script(tmp_path, code) == "2 2\n"


def test_listings_that_fail_or_do_not_exist_lose_no_files(folder, server):
    pattern = f"{server.url}/v*/meta/info.*"
    failures = iter(["hang up"] * 3)
    server.fault = lambda name, _: next(failures, None) if name.startswith("v3") else None
    assert list(hr.files(pattern)) == [f"{server.url}/v{n}/meta/info.json" for n in (2, 3)]
    server.fault = lambda name, _: 404 if (folder / name).is_dir() else None
    assert len(hr.lerobot(f"{server.url}/v3")) == 3


@pytest.mark.framework
def test_workers_read_a_bucket(folder, s3):
    def samples(directory, **options):
        return hr.steps(hr.rlds(directory, **options), {"image": [-1, 0]}).shuffle(buffer=9)

    got = load(samples("s3://data/robot", storage_options=s3), workers=2)
    assert_same(got, list(samples(folder / "robot")))


@pytest.mark.framework
def test_patterns_in_a_bucket(s3):
    def names(pattern):
        return [url.removeprefix("s3://data/") for url in hr.files(pattern, storage_options=s3)]

    assert names("s3://data/shard-?.tar") == names("s3://data/shard-{0..1}.tar")
    assert names(["s3://data/**/tasks.*", "s3://data/records.gz"]) == [
        "v2/meta/tasks.jsonl",
        "v3/meta/tasks.parquet",
        "records.gz",
    ]
    with pytest.raises(FileNotFoundError, match=r"No file matches 's3://data/\*.csv'.*holds aloha"):
        names("s3://data/*.csv")
    with pytest.raises(FileNotFoundError, match=r"shard-2.tar', which is part of"):
        names("s3://data/shard-{0..99999999999}.tar")
    with pytest.raises(IsADirectoryError, match=r"such as s3://data/v2/\*"):
        names("s3://data/v2")
    with pytest.raises(FileNotFoundError, match="No file matches"):
        names("s3://absent/*")
    with pytest.raises(TypeError, match="storage_options to be a dict"):
        hr.files("s3://data/*", storage_options="anon")


@pytest.mark.parametrize("fault", ["cut", "short", "hang up", 503])
@pytest.mark.parametrize("reader", READERS)
def test_a_download_that_keeps_failing_is_neither_an_end_nor_damage(reader, fault, server):
    read, name = READERS[reader]
    dataset = read(f"{server.url}/{name}")
    server.fault, before = lambda *_: fault, server.requests
    with pytest.raises(Unreachable, match=r"127.0.0.1.* could not be read in 7 attempts"):
        comparable(dataset)
    assert server.requests - before < (200 if reader == "zarr" else 100)  # it has many files


def test_a_video_that_stops_coming_is_not_taken_for_a_shorter_one(server):
    episode = hr.lerobot(f"{server.url}/v3")[2]
    server.fault = lambda name, _: "cut" if name.endswith(".mp4") else None
    with pytest.raises(Unreachable, match=r"\.mp4 could not be read"):
        episode[lerobot_files.CAMERA][5]


def test_garbage_of_h5py_does_not_stop_the_threads_that_it_waits_for(folder, server, monkeypatch):
    monkeypatch.setattr(servers, "SILENT_SECONDS", 0.5)
    episodes = hr.hdf5_episodes(f"{server.url}/aloha.hdf5")
    files = [hdf5_files.h5py.File(folder / "aloha.hdf5") for _ in range(20)]

    def make_garbage(*_):
        cycle = [files.pop()]
        cycle.append(cycle)
        del cycle
        assert [[] for _ in range(5000)]

    server.fault = make_garbage
    assert len(episodes) == 1
    assert gc.isenabled()


def test_pauses_grow_and_lasting_faults_are_not_retried(server, monkeypatch):
    pauses = []
    monkeypatch.setattr(stores.time, "sleep", pauses.append)
    for status, error, attempts in (403, PermissionError, 1), (404, FileNotFoundError, 1):
        server.fault, server.requests = lambda *_, status=status: status, 0
        with pytest.raises(error):
            hr.files(f"{server.url}/records.gz")
        assert (server.requests, pauses) == (attempts, [])
    server.fault, server.requests = lambda *_: 503, 0
    with pytest.raises(Unreachable, match="503"):
        hr.files(f"{server.url}/records.gz")
    assert (server.requests, len(pauses), pauses) == (7, 6, sorted(pauses))


class Clock:
    """In place of `time`, so that a pause takes none."""

    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.mark.parametrize("form", ["seconds", "date", "RateLimit"])
@pytest.mark.parametrize("status", [429, 503])
def test_a_pause_that_the_server_asks_for_is_kept(form, status, server, monkeypatch):
    monkeypatch.setattr(stores, "time", clock := Clock())
    monkeypatch.setattr(stores, "_closed_until", {})
    headers = {
        "seconds": {"Retry-After": "300"},
        "date": {"Retry-After": email.utils.formatdate(time.time() + 300, usegmt=True)},
        "RateLimit": {"RateLimit": '"api";r=0;t=300'},
    }[form]
    server.fault = lambda name, number: (status, headers) if clock.now < 200 else None
    assert locate(f"{server.url}/records.gz").find()
    assert server.requests == 2 and 200 < clock.now < 301


def test_a_pause_of_hours_is_an_error_at_once(server):
    server.fault = lambda name, number: (429, {"Retry-After": "7200"})
    with pytest.raises(Unreachable, match="pause of 7,200 seconds"):
        locate(f"{server.url}/records.gz").find()
    assert server.requests == 1


def test_a_silent_server_is_asked_again(server, monkeypatch):
    monkeypatch.setattr(servers, "SILENT_SECONDS", 0.3)
    server.fault = lambda _, number: "silence" if number == 3 else None
    assert len(list(hr.tfrecord(f"{server.url}/records.gz"))) == 60


def test_a_reply_of_unknown_length_is_refused(server):
    server.serves_ranges, server.fault = False, lambda *_: "no length"
    with pytest.raises(Unreachable, match="a cut download would look complete"):
        hr.tfrecord(f"{server.url}/records.gz")


def test_ranges_are_fetched_ahead_of_need(folder, server, monkeypatch):
    monkeypatch.setattr(remote, "PIECE_BYTES", 100_000)
    server.fault = lambda *_: "delay"
    with locate(f"{server.url}/shard-0.tar").open() as file:
        assert file.stream().read(2_000_000) == (folder / "shard-0.tar").read_bytes()
    assert 2 < server.most_waiting <= 1 + remote.PIECES_AHEAD


def test_any_mix_of_reads_gives_the_bytes_of_the_file(folder, server, monkeypatch):
    monkeypatch.setattr(remote, "PIECE_BYTES", 50_000)
    data, rng = (folder / "records.gz").read_bytes(), random.Random(1)
    with locate(f"{server.url}/records.gz").open() as file:
        for _ in range(60):
            at = rng.randrange(len(data) + 9)
            ranges = [(at + rng.randrange(90_000), rng.randrange(70_000)) for _ in range(3)]
            expected = [data[offset : offset + count] for offset, count in ranges]
            if rng.random() < 0.4:
                file.read_ahead(at, at + rng.randrange(300_000))
            assert [file.read(*each) for each in ranges] == expected
            assert file.read_ranges(ranges) == expected


@pytest.mark.parametrize("place", ["http", "s3", "memory"])
@pytest.mark.parametrize("size", [10, 60_000, 90_000])
@pytest.mark.framework
def test_a_file_that_is_replaced_is_an_error(place, size, scratch, s3):
    import fsspec

    name = uuid.uuid4().hex
    url = {"http": scratch.url, "s3": "s3://data", "memory": "memory://"}[place] + f"/{name}"
    options = s3 if place == "s3" else {}

    def put(data):
        target = scratch.folder / name if place == "http" else url
        with fsspec.open(target, "wb", **options) as file:
            file.write(data)

    put(b"a" * 60_000)
    with locate(url, options).open() as file:
        assert file.read(0, 2) == b"aa"
        put(b"b" * size)
        with pytest.raises(hr.DataError, match="has changed since it was first read"):
            file.read(50_000, 2)


def test_an_empty_file_and_one_that_was_uploaded_cut(scratch, folder):
    (scratch.folder / "empty").touch()
    assert list(hr.tfrecord(f"{scratch.url}/empty")) == []
    (scratch.folder / "cut").write_bytes(gzip.compress(tar_bytes(numbered(range(9))))[:-9])
    assert "cut short" in str(until_error(hr.webdataset(f"{scratch.url}/cut"))[1])


def test_a_damaged_record_of_a_remote_shard_fails_alone(scratch):
    directory = write_robot(scratch.folder / "robot", [2, 3, 4], [1])
    shard = min(directory.glob("*.tfrecord-*"))
    data = bytearray(shard.read_bytes())
    data[len(data) // 3] ^= 1
    shard.write_bytes(data)
    records = hr.tfds(f"{scratch.url}/robot").shuffle(buffer=2).skip_errors(1)
    assert sorted(record["id"] for record in records) == [0, 2, 3]
    episodes = hr.rlds(f"{scratch.url}/robot").skip_errors(1)
    assert list(map(len, episodes)) == [2, 4, 1]


@pytest.mark.parametrize("way", ["query", "password", "header"])
def test_credentials_are_used_and_never_shown(way, server, tmp_path, monkeypatch):
    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path))
    server.token = "Basic" if way == "password" else SECRET
    url = server.url.replace("//", f"//me:{SECRET}@") if way == "password" else server.url
    query = f"?signature={SECRET}" * (way == "query")
    options = {"headers": {"Authorization": f"Bearer {SECRET}"}} if way == "header" else None
    samples = hr.webdataset(f"{url}/shard-0.tar{query}", storage_options=options)
    episodes = hr.rlds(f"{url}/robot/1.0.0{query}", storage_options=options)
    shown = [samples[0], samples, len(episodes[0]), episodes[0], *tmp_path.rglob("*")]
    shown += [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    shown += [json.dumps(each.prefetch(workers=0).state_dict()) for each in (samples, episodes)]
    for fault in (403, 404, 400, 503, "hang up"):
        server.fault = lambda *_, fault=fault: fault
        for attempt in (
            lambda: samples[20],
            lambda: hr.files(f"{url}/shard-{{0..1}}.tar{query}", storage_options=options),
            lambda: hr.lerobot(f"{url}/v2{query}", storage_options=options),
        ):
            with pytest.raises((OSError, hr.HeadraceError), match=r"127\.0\.0\.1") as caught:
                attempt()
            shown += [traceback.format_exception(caught.value), pickle.dumps(caught.value)]
    assert SECRET not in repr(shown)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:se/c+ret@bucket/x", "s3://bucket/x"),
        ("zip://a*::https://me:p@ss@host:80/x?sig=1", "zip://a*::https://host:80/x"),
        ("http://host:80/data@v1/x", None),
        ("abfs://container@account/x?", None),
    ],
)
def test_what_counts_as_a_secret(url, shown):
    assert stores.without_secrets(url) == (shown or url)


@pytest.mark.framework
def test_a_state_moves_between_a_bucket_and_a_folder(folder, s3):
    expected = list(hr.steps(hr.rlds(folder / "robot")).shuffle(buffer=5))
    saver = hr.steps(hr.rlds("s3://data/robot", storage_options=s3)).shuffle(buffer=5)
    with saver.prefetch(workers=0) as loader:
        taken = [step for _, step in zip(range(70), loader, strict=False)]
        state = loader.state_dict()
    with hr.steps(hr.rlds(folder / "robot")).shuffle(buffer=5).prefetch(workers=0) as loader:
        loader.load_state_dict(state)
        assert_same(taken + list(loader), expected)


@pytest.mark.parametrize("reader", ["tfrecord", "compressed", "webdataset"])
@pytest.mark.parametrize("shuffled", [False, True])
def test_an_epoch_of_records_fetches_them_once(reader, shuffled, folder, server):
    read, name = READERS[reader]
    dataset = read(f"{server.url}/{name}")
    dataset = dataset.shuffle(buffer=9) if shuffled else dataset
    with dataset.prefetch(mode="thread", workers=2) as loader:
        assert sum(1 for _ in loader) == 60  # `list` would ask for the length, which takes a pass
    size = sum(Path(path).stat().st_size for path in hr.files(f"{folder}/{name}"))
    assert size <= server.sent < 1.1 * size
    assert server.requests < 20


def test_a_local_cache_serves_a_bucket(s3, tmp_path, monkeypatch):
    def records():
        return list(
            iter(hr.tfrecord("s3://data/records-*", storage_options=s3, local_cache=tmp_path))
        )

    expected = records()
    monkeypatch.setattr(servers.S3Store, "_fetch", None)
    assert_same(records(), expected)
    assert len(expected) == 60
    assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.glob("*/*"))
