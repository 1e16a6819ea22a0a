"""`local_cache=`, against servers on loopback that count the bytes they send."""

import errno
import fcntl
import os
import random
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import remote_servers
import table_files
from remote_servers import serving
from resuming import states_and_elements
from support import assert_same, load, start_script, wait_until
from tar_files import numbered, tar_bytes
from tfds_files import write_robot

import headrace as hr
from headrace.cache.fingerprints import fingerprint
from headrace.storage import Stamp, remote_options, resolve
from headrace.storage.network.local_cache import space
from headrace.storage.network.local_cache.cache import FOLDER, LocalCache
from headrace.storage.network.local_cache.chunks import CHUNK_BYTES, PAGE_BYTES
from headrace.storage.network.local_cache.names import name_of

sys.path.append(str(Path(__file__).parents[1] / "episodes"))
import hdf5_files
import lerobot_files
import zarr_files

FIXTURE = Path(__file__).parents[1] / "fixtures" / "local-cache-v1"
SECRET = "sEcReT-0123456789"
READERS = {
    hr.tfrecord: "records",
    hr.webdataset: "shard.tar",
    hr.tfds: "robot",
    hr.rlds: "robot",
    hr.lerobot: "v3",
    hr.hdf5_episodes: "robomimic.hdf5",
    hr.zarr_episodes: "push.zarr",
    hr.parquet: "*.parquet",
    hr.array_record: "*.array_record",
    hr.csv: "*.csv",
    hr.jsonl: "*.jsonl",
    hr.text: "*.jsonl",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("served"), np.random.default_rng(0)
    hr.write_tfrecord([{"id": n, "data": rng.bytes(20_000)} for n in range(60)], folder / "records")
    (folder / "shard.tar").write_bytes(tar_bytes(numbered(range(30), 4000)))
    write_robot(folder / "robot", [4, 3], [6])
    lerobot_files.write_dataset(folder / "v3", "v3.0", [5, 4])
    hdf5_files.write_robomimic(folder / "robomimic.hdf5", [5, 7])
    zarr_files.write_buffer(folder / "push.zarr", [5, 7])
    for write in "parquets", "array_records", "csvs", "jsonls":
        getattr(table_files, write)(folder)
    (folder / "large").write_bytes(rng.bytes(CHUNK_BYTES + 300_001))
    for n in range(8):
        (folder / f"small-{n}").write_bytes(rng.bytes(200_000))
    return folder


@pytest.fixture
def server(folder):
    with serving(folder) as server:
        yield server


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def read(server, name, cache, start=0, stop=None, size="1GB", options=None):
    """Checks the bytes of one range of a file, and tells how many the server sent for them."""
    [ref] = resolve(f"{server.url}/{name}", remote_options(options, cache, size))
    expected, before = (server.folder / name.partition("?")[0]).read_bytes(), server.sent
    stop = len(expected) if stop is None else stop
    with ref.open() as file:
        assert file.read_ranges([(start, stop - start)]) == [expected[start:stop]]
    return server.sent - before


def chunks(cache):
    return sorted((cache / FOLDER).glob("*.chunk"))


def taken(cache):
    return sum(space.in_blocks(path.stat().st_size) for path in chunks(cache))


def plain(dataset):
    return [list(each) if isinstance(each, hr.Episode) else each for each in iter(dataset)]


@pytest.mark.parametrize("reader", READERS, ids=lambda reader: reader.__name__)
def test_a_second_run_fetches_no_data(reader, server, cache, monkeypatch):
    url, ranges = f"{server.url}/{READERS[reader]}", []
    cached, uncached = reader(url, local_cache=cache), reader(url)
    assert fingerprint(cached._node)[:2] == fingerprint(uncached._node)[:2]
    expected = plain(cached)
    assert_same(expected, plain(uncached))
    send = remote_servers._Handler._send

    def noting(self, path, fault):
        ranges.append(self.headers["Range"])
        send(self, path, fault)

    monkeypatch.setattr(remote_servers._Handler, "_send", noting)
    assert_same(plain(reader(url, local_cache=cache)), expected)
    assert set(ranges) - {None} == {"bytes=0-0"}  # which asks for a file's version


def test_workers_share_it_and_states_do_not_show_it(server, cache):
    def shuffled(**options):
        return hr.tfrecord(f"{server.url}/records", **options).shuffle().batch(20)

    with shuffled().prefetch(workers=0) as loader:
        expected = states_and_elements(loader)
    with shuffled(local_cache=cache).prefetch(workers=2, mode="process") as loader:
        assert_same(states_and_elements(loader), expected)
        requests = server.requests
        assert len(list(loader)) == 3
        assert server.requests == requests


def test_a_range_fetches_only_the_pages_that_are_missing(server, cache):
    assert read(server, "large", cache, 100_000, 100_100) == PAGE_BYTES
    assert read(server, "large", cache, 99_000, 120_000) == PAGE_BYTES
    assert read(server, "large", cache, CHUNK_BYTES - 1, CHUNK_BYTES + 1) == 2 * PAGE_BYTES
    assert taken(cache) < 6 * PAGE_BYTES
    size = (server.folder / "large").stat().st_size
    assert read(server, "large", cache) <= size
    assert read(server, "large", cache) == 0
    assert taken(cache) < size + PAGE_BYTES


def test_any_ranges_give_the_files_bytes(folder, cache):
    data, rng = (folder / "large").read_bytes(), random.Random(0)
    kept = LocalCache.checked(cache, "3MB")
    for _ in range(300):
        start = rng.choice([rng.randrange(len(data)), CHUNK_BYTES - rng.randrange(50_000)])
        stop = min(len(data), start + rng.choice([1, PAGE_BYTES, rng.randrange(1, 400_000)]))
        got = kept.read("0" * 32, len(data), start, stop, lambda a, b: data[a:b])
        assert got == data[start:stop]
    assert 0 < taken(cache) <= 3e6


def test_a_replaced_file_is_fetched_anew_and_never_mixed_with_the_old(tmp_path, cache):
    path = tmp_path / "file"
    path.write_bytes(b"a" * 100_000)
    with serving(tmp_path) as server:
        [old] = resolve(f"{server.url}/file", remote_options(None, cache, "1GB"))
        assert old.open().read(0, 5) == b"aaaaa"
        path.write_bytes(b"b" * 100_000)
        os.utime(path, ns=(1, 1))
        assert read(server, "file", cache) == 100_000
        assert old.open().read(0, 5) == b"aaaaa"
        with pytest.raises(hr.DataError, match="has changed since it was first read"):
            old.open().read(50_000, 5)


class _WithoutVersions(remote_servers._Handler):
    def send_header(self, name, value):
        if name != "ETag":
            super().send_header(name, value)


def test_a_file_with_no_version_is_not_kept(folder, cache):
    with (
        serving(folder, _WithoutVersions) as server,
        pytest.warns(UserWarning, match="small-0 is not kept .* no ETag") as caught,
    ):
        assert [read(server, "small-0", cache) for _ in range(2)] == [200_000] * 2
    assert len(caught) == 1
    assert not cache.exists()


def test_a_server_with_no_ranges_sends_its_file_once(server, cache):
    server.serves_ranges = False
    assert [read(server, "small-0", cache) for _ in range(2)] == [200_000, 0]


def test_the_least_recently_used_go_and_the_users_files_stay(server, cache):
    own = [cache / "notes.chunk", cache / f"{'a' * 32}-0.chunk", cache / FOLDER / "notes.txt"]
    (cache / FOLDER).mkdir(parents=True)
    for path in own:
        path.write_bytes(bytes(1_000_000))
        os.utime(path, (0, 0))
    for n in 0, 1, 2, 0, 3:
        read(server, f"small-{n}", cache, size="700kB")
        assert taken(cache) <= 700_000
        for path in chunks(cache):  # The file system's clock is coarse.
            os.utime(path, (0, path.stat().st_mtime - 1))
    fetched = [read(server, f"small-{n}", cache, size="700kB") for n in (0, 2, 3, 1)]
    assert fetched == [0, 0, 0, 200_000]
    assert read(server, "large", cache, size="700kB") > CHUNK_BYTES
    assert taken(cache) <= 700_000
    assert [path.stat().st_size for path in own] == [1_000_000] * 3


DAMAGE = {
    "a byte": lambda data, other: data[:50_000] + bytes([data[50_000] ^ 1]) + data[50_001:],
    "the table": lambda data, other: b"\xff" * 20 + data[20:],
    "entries swapped": lambda data, other: data[8:16] + data[:8] + data[16:],
    "cut": lambda data, other: data[:70_000],
    "cut in the table": lambda data, other: data[:11],
    "zeros": lambda data, other: bytes(len(data)),
    "another file's": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_costs_one_fetch(damage, server, cache):
    read(server, "small-1", cache)
    [other] = chunks(cache)
    read(server, "small-0", cache)
    [path] = set(chunks(cache)) - {other}
    path.write_bytes(DAMAGE[damage](path.read_bytes(), other.read_bytes()))
    (cache / FOLDER / space.LEDGER).write_bytes(bytes(12))
    assert 0 < read(server, "small-0", cache) <= 200_000
    assert read(server, "small-0", cache) == 0
    with space.turn_to_write(cache / FOLDER) as ledger:
        assert ledger._used == taken(cache)


def test_the_folder_may_be_deleted_at_any_time(server, cache):
    read(server, "small-0", cache)
    shutil.rmtree(cache)
    assert [read(server, "small-0", cache) for _ in range(2)] == [200_000, 0]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_writes_still_serves_what_it_has(code, server, cache, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    read(server, "small-0", cache)
    monkeypatch.setattr(os, "pwrite", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    with pytest.warns(UserWarning, match=f"cannot be written to: {os.strerror(code)}") as caught:
        assert [read(server, f"small-{n}", cache) for n in (1, 1, 0)] == [200_000, 200_000, 0]
    assert len(caught) == 1


def test_on_a_small_disk_it_makes_room_and_leaves_some_free(server, cache, monkeypatch):
    others = 9_000_000

    def disk(_):
        return SimpleNamespace(f_frsize=1, f_blocks=10**7, f_bavail=10**7 - others - taken(cache))

    monkeypatch.setattr(os, "fstatvfs", disk)
    for n in range(4):
        assert [read(server, f"small-{n}", cache) for _ in range(2)] == [200_000, 0]
        assert taken(cache) <= 500_000
    others = 9_500_000
    with pytest.warns(UserWarning, match="Its disk is nearly full"):
        read(server, "small-4", cache)


def test_a_writer_that_is_stopped_holds_up_no_reader(server, cache, monkeypatch):
    monkeypatch.setattr(space, "WAIT_SECONDS", 0.05)
    read(server, "small-0", cache)
    with (cache / FOLDER / space.LEDGER).open() as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        with pytest.warns(UserWarning, match="keeps it locked"):
            assert [read(server, f"small-{n}", cache) for n in (0, 1)] == [0, 200_000]
    assert [read(server, "small-1", cache) for _ in range(2)] == [200_000, 0]


def test_ranks_at_once_and_kills_leave_it_sound_and_within_its_bound(server, cache, tmp_path):
    code = f"""
        import itertools, os, random
        from pathlib import Path
        from headrace.storage import remote_options, resolve
        options = remote_options(None, {str(cache)!r}, "1MB")
        refs = resolve("{server.url}/small-{{0..7}}", options)
        files = [Path({str(server.folder)!r}, ref.name).read_bytes() for ref in refs]
        for count in itertools.count():
            n, start = random.randrange(8), random.randrange(200_000)
            assert refs[n].open().read(start, 60_000) == files[n][start : start + 60_000]
            if count == 60:
                Path({str(tmp_path)!r}, f"ready-{{os.getpid()}}").touch()
    """
    ranks = []
    try:
        for n in range(3):
            (tmp_path / str(n)).mkdir()
            ranks.append(start_script(tmp_path / str(n), code))
        wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 3)
        for rank in ranks:  # The others have to go on.
            requests = server.requests
            wait_until(lambda: server.requests > requests + 20)  # noqa: B023
            assert rank.poll() is None
            rank.kill()
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    with space.turn_to_write(cache / FOLDER) as ledger:
        assert 0 < taken(cache) <= ledger._used <= 1_000_000
    assert sum(read(server, f"small-{n}", cache) for n in range(8)) > 0
    assert sum(read(server, f"small-{n}", cache) for n in range(8)) == 0


def test_a_kill_between_the_pages_and_their_table_loses_only_those(server, cache, tmp_path):
    code = f"""
        import os
        from headrace.storage.network.local_cache import chunks
        write = chunks._write_all
        chunks._write_all = lambda *arguments: (write(*arguments), os.kill(os.getpid(), 9))
        hr.tfrecord("{server.url}/records", local_cache={str(cache)!r})
    """
    killed = start_script(tmp_path, code)
    killed.communicate()
    assert (killed.returncode, taken(cache) > PAGE_BYTES) == (-9, True)
    assert [read(server, "records", cache, 0, 9) for _ in range(2)] == [PAGE_BYTES, 0]


def test_credentials_are_not_kept_and_may_be_renewed(server, cache):
    for secret, fetched in (SECRET, 200_000), (SECRET[::-1], 0):
        server.token = secret
        options = {"headers": {"Authorization": secret}}
        assert read(server, f"small-0?Expires=1&Signature={secret}", cache) == fetched
        assert read(server, "small-1", cache, options=options) == fetched
    for path in (cache / FOLDER).iterdir():
        assert SECRET.encode() not in bytes(path) + path.read_bytes()


def test_files_that_could_differ_have_other_names():
    stamp = Stamp(5, 7)
    names = [
        name_of("https://a/get?id=1", {}, stamp),
        name_of("https://a/get?id=2", {}, stamp),
        name_of("https://a/get?id=3&sig=x&se=1", {}, stamp),
        name_of("https://a/get?id=3&se=1", {}, stamp),
        name_of("sftp://ann:x@a/f", {}, stamp),
        name_of("sftp://bob:x@a/f", {}, stamp),
        name_of("s3://a/f", {}, stamp),
        name_of("s3://a/f", {}, Stamp(5, 8)),
        name_of("s3://a/f", {"client_kwargs": {"endpoint_url": "http://b"}}, stamp),
    ]
    assert len(set(names)) == len(names)
    assert name_of("sftp://ann:y@a/f", {}, stamp) == names[4]
    assert name_of("s3://a/f", {"key": "k", "secret": "s"}, stamp) == names[6]


def fill_as_the_fixture(cache, fetch):
    name = name_of("s3://bucket/file", {"endpoint_url": "https://example.com"}, Stamp(16_484, 7))
    kept = LocalCache.checked(cache, "1MB")
    return [kept.read(name, 16_484, *span, fetch) for span in [(16_400, 16_484), (3, 9)]]


def test_a_folder_of_format_version_1_is_read_and_written_alike(cache, tmp_path):
    data = bytes(range(251)) * 66
    shutil.copytree(FIXTURE, cache)
    assert fill_as_the_fixture(cache, None) == [data[16_400:16_484], data[3:9]]
    fill_as_the_fixture(tmp_path / "new", lambda start, stop: data[start:stop])
    new, old = (
        {path.name: path.read_bytes() for path in (each / FOLDER).iterdir()}
        for each in (tmp_path / "new", FIXTURE)
    )
    assert new == old


def test_local_files_are_not_copied(folder, cache):
    assert len(load(hr.tfrecord(folder / "records", local_cache=cache), workers=0)) == 60
    assert not cache.exists()


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"local_cache": True}, TypeError, "path of a folder as local_cache"),
        ({"local_cache": ""}, ValueError, "an empty string"),
        ({"local_cache": "s3://bucket"}, ValueError, "local folder .* but got a URL"),
        ({"local_cache": __file__}, NotADirectoryError, "is a file"),
        ({"local_cache": "c", "local_cache_size": "9"}, ValueError, "unit.* as local_cache_size"),
        ({"local_cache": "c", "local_cache_size": 0}, ValueError, "1 or more as local_cache_size"),
    ],
)
def test_bad_arguments(folder, options, error, says):
    with pytest.raises(error, match=says):
        hr.tfrecord(folder / "records", **options)
