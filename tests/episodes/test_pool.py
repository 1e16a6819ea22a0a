"""Steps under `shuffle(buffer=...)`: their order, and what an epoch fetches from a server."""

import hdf5_files
import lerobot_files
import numpy as np
import pytest
from remote_servers import serving
from support import assert_same, load
from tfds_files import group, sequence, tensor, write_dataset

import headrace as hr
from headrace.episodes.sampling import pool
from headrace.storage.network import remote


@pytest.fixture
def scratch(tmp_path):
    with serving(tmp_path) as server:
        yield server


def toys(count=80):
    lengths = [n % 7 * 3 for n in range(count)]
    return [
        hr.Episode({"n": np.full(size, n), "t": np.arange(size)}) for n, size in enumerate(lengths)
    ]


def pairs(dataset):
    return [(int(step["n"]), int(step["t"])) for step in dataset]


def test_each_step_comes_once_from_a_bounded_pool_in_a_new_order():
    steps = hr.steps(toys(), where=lambda episode: episode["t"] != 1)
    orders = [pairs(steps.shuffle(seed, buffer=1).epoch(k)) for seed in (0, 1) for k in (0, 1)]
    assert all(sorted(order) == pairs(steps) for order in orders)
    assert len({tuple(t for n, t in order if n == 6) for order in orders}) == 4
    assert len({tuple(n for n, _ in order) for order in orders}) == 4
    numbers = [n for n, _ in orders[0]]
    most_open = max(len({*numbers[: i + 1]} & {*numbers[i:]}) for i in range(len(numbers)))
    assert pool.POOLED_EPISODES - 4 < most_open <= pool.POOLED_EPISODES


@pytest.mark.parametrize("saver", [{"workers": 0}, {"mode": "thread", "workers": 3}])
def test_a_state_restores_while_episodes_come_and_go(saver):
    def dataset():
        return hr.steps(toys()).shuffle(buffer=7)

    expected = pairs(dataset())
    with dataset().prefetch(**saver) as loader:
        states = [loader.state_dict() for _ in loader]
    with dataset().prefetch(mode="thread", workers=2) as loader:
        for taken in range(1, len(expected), 53):
            loader.load_state_dict(states[taken - 1])
            assert pairs(loader) == expected[taken:]


@pytest.mark.parametrize("shuffle", [lambda d: d, lambda d: d.shuffle(buffer=3)])
def test_a_state_knows_the_offsets(shuffle):
    saver, other = (shuffle(hr.steps(toys(5), {"t": [0, last]})) for last in (1, 2))
    with pytest.raises(hr.StateError, match="offsets"):
        other.prefetch(workers=0).load_state_dict(saver.prefetch(workers=0).state_dict())


def test_columns_over_the_limit_are_read_as_they_are_needed(scratch, monkeypatch):
    monkeypatch.setattr(pool, "HELD_BYTES", 100_000)
    large_robot(scratch.folder)
    samples = hr.steps(hr.rlds(f"{scratch.url}/robot", "train[:1]"), {"a": [0], "b": [0]})
    for values, _ in samples.shuffle(buffer=1).take(3):
        assert values["a"].sum() == values["b"].sum() == 500
        [[held]] = remote._held._files.values()
        assert sum(stop - start for start, stop, _ in held) == 80_000


def large_robot(folder):
    features = group(steps=sequence(group(a=tensor("float32", 500), b=tensor("float32", 500))))
    payloads = folder / "payloads"
    values = np.ones((40, 500), "f4")
    hr.write_tfrecord([{"steps": {"a": values, "b": values}}], payloads)
    [payload] = hr.tfrecord(payloads, raw=True)
    directory = write_dataset(folder / "robot", features, [b""] * 6, [b""] * 6)
    for shard in directory.glob("*.tfrecord-*"):
        hr.write_tfrecord([payload] * 6, shard)
    return sum(shard.stat().st_size for shard in directory.glob("*.tfrecord-*"))


def test_an_epoch_of_steps_fetches_the_columns_that_it_needs_once(scratch):
    size = large_robot(scratch.folder)
    list(hr.tfds(f"{scratch.url}/robot").shuffle(buffer=4))
    assert size <= scratch.sent < 1.05 * size
    samples = hr.steps(hr.rlds(f"{scratch.url}/robot"), {"a": range(-2, 9)})
    scratch.sent = 0
    assert len(samples) == 480
    assert size <= scratch.sent < 1.05 * size  # the index
    scratch.sent = scratch.requests = 0
    assert len(load(samples.shuffle(buffer=16), mode="thread", workers=2)) == 480
    assert (scratch.requests, scratch.sent) == (12, 12 * 40 * 500 * 4)
    assert not remote._held._files


@pytest.mark.parametrize("storage", hdf5_files.STORAGES)
def test_an_epoch_of_hdf5_steps_takes_few_requests(storage, scratch):
    hdf5_files.write_robomimic(scratch.folder / "data.hdf5", [100] * 4, storage)
    samples = hr.steps(hr.hdf5_episodes(f"{scratch.url}/data.hdf5"), {"obs": [-1, 0]})
    len(samples)
    scratch.sent = scratch.requests = 0
    assert len(list(samples.shuffle(buffer=16))) == 400
    assert scratch.sent < 1.2 * (scratch.folder / "data.hdf5").stat().st_size
    assert scratch.requests < 40


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_an_epoch_of_video_steps_takes_few_requests(version, scratch):
    root = lerobot_files.write_dataset(scratch.folder / "robot", version, [30] * 4)
    offsets = {lerobot_files.CAMERA: [-1, 0]}
    samples = hr.steps(hr.lerobot(f"{scratch.url}/robot"), offsets).shuffle(buffer=16)
    sent = {}
    scratch.fault = lambda name, _: sent.__setitem__(name, sent.get(name, 0) + 1)
    assert_same(list(samples), list(hr.steps(hr.lerobot(root), offsets).shuffle(buffer=16)))
    assert sum(count for name, count in sent.items() if name.endswith(".mp4")) < 16
    assert sum(sent.values()) < 40


@pytest.mark.long
def test_an_epoch_of_lerobot_steps_fetches_shared_files_about_once(scratch):
    pytest.importorskip("av", "17", "an older PyAV does not tell where in a file the frames lie")
    root = lerobot_files.write_dataset(scratch.folder / "robot", "v3.0", [120] * 4)
    steps = hr.steps(hr.lerobot(f"{scratch.url}/robot")).shuffle(buffer=16)
    assert sum(1 for _ in steps) == 480
    assert scratch.sent < 1.15 * sum(path.stat().st_size for path in root.rglob("*.*"))
