import gzip
import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from tfrecord_checks import new_run, node_of, outcomes, read_every_way, splits_of
from tfrecord_writer import example, frame, write_tfrecord

import headrace as hr
from headrace.formats.records import index

FEATURES = {"n": hr.Feature("int64"), "x": hr.Feature("float32", (2,))}


@pytest.fixture
def shards(tmp_path):
    """Files of 0, 40, 0, 1, 25 and 0 records, numbered throughout."""
    numbers = iter(range(66))
    for shard, count in enumerate([0, 40, 0, 1, 25, 0]):
        rows = [{"n": next(numbers), "x": [0.5, float(shard)]} for _ in range(count)]
        write_tfrecord(tmp_path / f"part-{shard}", map(example, rows))
    return tmp_path / "part-*"


@pytest.fixture
def big(tmp_path):
    """3 MB of records of many sizes."""
    payloads = [random.Random(size).randbytes(size) for size in (0, 10, 100, 500, 5000)]
    order = random.Random(0).choices(range(5), [5, 5, 5, 5, 1], k=8000)
    frames = [frame(payload) for payload in payloads]
    (tmp_path / "big").write_bytes(b"".join(frames[i] for i in order))
    return tmp_path / "big", [payloads[i] for i in order]


def test_plain_files_are_indexed(shards):
    assert [row["n"] for row in read_every_way(hr.tfrecord(shards, FEATURES))] == list(range(66))
    dataset = hr.tfrecord(shards, FEATURES)
    assert len(dataset) == 66
    assert dataset[40]["x"].tolist() == [0.5, 3]
    assert dataset[-1]["n"] == 65
    assert sorted(row["n"] for row in dataset.shuffle()) == list(range(66))


def test_records_larger_than_a_read_or_a_block(tmp_path):
    payloads = [b"a", bytes(200_000), b"b", bytes(1_100_000), b"c"]
    data = b"".join(map(frame, payloads))
    (tmp_path / "plain").write_bytes(data)
    (tmp_path / "gzip").write_bytes(gzip.compress(data))
    assert read_every_way(hr.tfrecord(tmp_path / "plain", raw=True)) == payloads
    assert list(hr.tfrecord(tmp_path / "gzip", raw=True)) == payloads


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
@pytest.mark.parametrize("payloads", [[], [b""], [b"a", b"b"]])
def test_compression_is_told_by_content(tmp_path, compression, payloads):
    dataset = hr.tfrecord(write_tfrecord(tmp_path / "data.gz", payloads, compression), raw=True)
    assert list(dataset) == payloads
    assert isinstance(dataset, hr.Indexed) == (compression is None)


@pytest.mark.parametrize("length", [0x8B1F, 0x088B1F, 0x9C78, 0x0178])
def test_a_length_that_looks_like_a_signature(tmp_path, length):
    dataset = hr.tfrecord(write_tfrecord(tmp_path / "data", [bytes(length)]), raw=True)
    assert dataset[0] == bytes(length)


def test_gzip_members_may_end_anywhere(tmp_path):
    data = frame(b"one") + frame(b"two")
    members = [data[:5], b"", data[5:30], data[30:]]
    (tmp_path / "data").write_bytes(b"".join(map(gzip.compress, members)))
    assert list(hr.tfrecord(tmp_path / "data", raw=True)) == [b"one", b"two"]


def test_files_read_one_by_one_have_keys_by_file(tmp_path):
    expected = [(0, b"a"), (1, b"b"), (2 << 40, b"c")]
    for compressions in ([None, None, None], [None, "zlib", "gzip"]):
        for name, payloads, kind in zip(
            "012", [[b"a", b"b"], [], [b"c"]], compressions, strict=True
        ):
            write_tfrecord(tmp_path / name, payloads, kind)
        node = node_of(hr.tfrecord(tmp_path / "*", raw=True))
        node = pickle.loads(pickle.dumps(node.pieces if node.output.indexed else node))
        assert outcomes(node.stream(new_run())) == expected


def test_a_buffered_shuffle_permutes_the_files(tmp_path):
    for name in "abcdef":
        write_tfrecord(tmp_path / name, [name.encode()] * 2)
    records = list(hr.tfrecord(tmp_path / "*", raw=True).shuffle(buffer=1))
    assert records[::2] == records[1::2]
    assert records != sorted(records) == list(hr.tfrecord(tmp_path / "*", raw=True))


def test_blocks_end_near_their_size(big, tmp_path):
    node = node_of(hr.tfrecord(big[0], raw=True))
    run = new_run(block_bytes=100_000)
    shuffled = np.random.default_rng(0).permutation(8000)
    for blocks in node.stream(run), node.read(shuffled, run):
        sizes = [sum(map(len, block.rows())) for block in blocks]
        assert max(sizes) < 110_000
        assert sum(sizes) / len(sizes) > 40_000

    empty = write_tfrecord(tmp_path / "empty", [b""] * 100)
    node = node_of(hr.tfrecord(empty, {"x": hr.Feature("float32", (10_000,), default=0)}))
    assert max(len(block) for block in node.stream(run)) == 3


def test_later_passes_cut_a_file_without_scanning_it(big, monkeypatch):
    path, payloads = big
    node = node_of(hr.tfrecord(path, raw=True))

    def check(count):
        units = splits_of(node, count)
        assert all(count / 2 <= size <= count for _, size in units[:-1])
        found = [pair for unit, _ in units for pair in outcomes(node.read_split(unit, new_run()))]
        assert found == list(enumerate(payloads))

    for count in (700, 20, 300):
        check(count)
    monkeypatch.delattr(index, "Reader")
    check(1000)


def test_what_passes_remember_is_bounded(shards, monkeypatch):
    monkeypatch.setattr(index, "_LANDMARK_MEMORY", 1200)
    monkeypatch.setattr(index, "_LANDMARKS", index._Landmarks())
    node = node_of(hr.tfrecord(shards, FEATURES))
    for _ in range(3):
        assert [size for _, size in splits_of(node, 100)] == [40, 1, 25]
        assert len(index._LANDMARKS._files) == 2


def test_nodes_splitters_and_units_travel(shards):
    def copied(value):
        return pickle.loads(pickle.dumps(value))

    node = node_of(hr.tfrecord(shards, FEATURES))
    splitter = node.splitter()
    splitter.take(30)
    unit, size, _ = copied(splitter).take(30)
    assert size == 10
    for _ in ("without the index", "with it"):
        found = outcomes(copied(node).read_split(copied(unit), new_run()))
        assert [(key, row["n"]) for key, row in found] == [(n, n) for n in range(30, 40)]
        node.length()
    assert not copied(node).sequential


def test_threads_share_a_node(big):
    path, payloads = big
    node = node_of(hr.tfrecord(path, raw=True))

    def read(seed):
        order = np.random.default_rng(seed).permutation(8000)
        blocks = node.read(order, new_run()) if seed % 2 else node.stream(new_run())
        return sorted(outcomes(blocks))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, range(4))) == [list(enumerate(payloads))] * 4


def test_no_file_stays_open(shards, tmp_path):
    def open_here():
        return [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]

    dataset = hr.tfrecord(shards, FEATURES)
    blocks = node_of(dataset).stream(new_run(block_bytes=1))
    next(blocks)
    assert len(open_here()) == 1
    blocks.close()
    read_every_way(dataset)
    assert not open_here()


@pytest.mark.parametrize(
    "payloads", [[b"a"], [b"z"] * 9, [b"a"] * 10], ids=["cut", "same", "grown"]
)
def test_a_changed_file_is_an_error(tmp_path, payloads):
    path = write_tfrecord(tmp_path / "data", [b"a"] * 9)
    os.utime(path, (0, 0))
    indexed, scanned = (node_of(hr.tfrecord(path, raw=True)) for _ in range(2))
    indexed.length()
    splitter = scanned.splitter()
    unit = splitter.take(2).contents
    halfway = scanned.stream(new_run(block_bytes=1))
    next(halfway)

    write_tfrecord(path, payloads)
    for attempt in [
        lambda: list(indexed.stream(new_run())),
        lambda: list(indexed.read_split(range(3), new_run())),
        lambda: list(indexed.read(np.array([5, 0]), new_run())),
        lambda: list(scanned.read_split(unit, new_run())),
        lambda: splitter.take(2),
        lambda: next(halfway),
    ]:
        with pytest.raises(hr.DataError, match=f"{path} has changed"):
            attempt()
