"""HDF5 episodes in each layout and kind of storage hold what was written."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
from hdf5_files import (
    STORAGES,
    decode,
    edit,
    encode,
    frames,
    padded,
    write_aloha,
    write_flat,
    write_robomimic,
)
from support import assert_same, load, run_script

import headrace as hr
from headrace.episodes.arrays import columns
from headrace.episodes.hdf5 import files

LENGTHS = [9, 1, 0, 14, 2, 3, 2, 2, 2, 2, 5, 6]
TOP = "observations/images/top"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.hdf5"


def write(folder, layout, storage):
    if layout == "robomimic":
        return write_robomimic(folder / "a.hdf5", LENGTHS, storage)
    if layout == "flat":
        return write_flat(folder / "a.hdf5", [n for n in LENGTHS if n], storage)
    return [write_aloha(folder / f"{i:02}.hdf5", n, storage, i) for i, n in enumerate(LENGTHS)]


def assert_holds(episodes, expected):
    got = [{path: np.asarray(each[path]) for path in each.paths} for each in episodes]
    assert_same(got, expected)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("layout", ["robomimic", "aloha", "flat"])
@pytest.mark.parametrize("large", [False, True])
def test_each_episode_has_its_own_steps(tmp_path, layout, storage, large, monkeypatch):
    if large:
        monkeypatch.setattr(columns, "_LARGE_COLUMN_BYTES", 0)
    expected = write(tmp_path, layout, storage)
    episodes = hr.hdf5_episodes(tmp_path / "*.hdf5")
    assert isinstance(episodes, hr.Indexed)
    assert_holds(episodes, expected)
    rng = np.random.default_rng(0)
    for episode, wanted in zip(episodes, expected, strict=True):
        if len(episode):
            steps = rng.integers(0, len(episode), (3, 4))
            values, _ = episode.at(steps, episode.paths)
            assert_same(values, {name: column[steps] for name, column in wanted.items()})
            assert not any(each.flags.writeable for each in values.values())


def test_samples_are_those_of_episodes_in_memory(tmp_path, executor):
    expected = []
    for layout, storage in ("aloha", "a row to a chunk"), ("flat", "gzip"), ("robomimic", "gzip"):
        (tmp_path / layout).mkdir()
        expected += write(tmp_path / layout, layout, storage)

    def samples(episodes):
        windows = hr.steps(episodes[:12], {TOP: [-1, 0], "action": range(4)}).shuffle().batch(8)
        stitched = hr.steps(episodes.map(lambda each: hr.stitch([each[::-2], each[:2]])))
        return hr.concat([windows, stitched.shuffle(), hr.steps(episodes.cache()).shuffle()])

    in_memory = load(samples(hr.source(list(map(hr.Episode, expected)))), workers=0)
    assert_same(load(samples(hr.hdf5_episodes(tmp_path / "*/*.hdf5")), **executor), in_memory)


def test_statistics(path):
    actions = np.concatenate([each["actions"] for each in write_robomimic(path, LENGTHS)])
    stats = hr.statistics(hr.hdf5_episodes(path), ["actions"], workers=2)["actions"]
    assert np.allclose([stats.mean, stats.std], [actions.mean(0), actions.std(0)])


def test_episodes_travel_as_references(path):
    write_robomimic(path, [200, 2])
    episodes = hr.hdf5_episodes(path)
    assert_same(load(episodes, workers=2), list(episodes))
    long = episodes[0]
    list(long)
    assert len(pickle.dumps(long)) < 2000


def test_meta_has_the_attributes_and_the_other_datasets(path):
    write_robomimic(path, [2])
    other = {"camera/matrix": np.eye(3), "task": "lift ☕", "nothing": h5py.Empty("f")}
    edit(path, {f"data/demo_0/{name}": value for name, value in other.items()})
    expected = {
        "file": str(path),
        "episode": "demo_0",
        "env_args": '{"env_name": "Lift"}',
        "num_samples": 2,
        "camera": {"matrix": np.eye(3)},
        "nothing": None,
        "task": "lift ☕",
    }
    assert_same(hr.hdf5_episodes(path)[0].meta, expected)


def test_a_split_of_robomimic(path):
    expected = write_robomimic(path, LENGTHS)
    edit(path, {"mask/train": np.array([b"demo_10", b"demo_3"]), "mask/valid": np.array([], "S")})
    assert_holds(hr.hdf5_episodes(path, split="train"), [expected[3], expected[10]])
    assert len(hr.hdf5_episodes(path, split="valid")) == 0


def test_flat_files_as_they_come(path):
    write_flat(path, [7, 3])
    flags = (np.arange(10) == 6)[:, None]
    edit(path, {"timeouts": None, "terminals": flags, "metadata/weights": np.ones(10)})
    episodes = hr.hdf5_episodes(path)
    assert list(map(len, episodes)) == [7, 3]
    meta = {"file": str(path), "episode": 1, "metadata": {"weights": np.ones(10)}}
    assert_same(episodes[1].meta, meta)
    assert list(map(len, hr.hdf5_episodes(path, max_steps=3))) == [3, 3, 1, 3]
    edit(path, {"actions": np.zeros((0, 2)), "terminals": np.zeros(0, bool)})
    assert list(hr.hdf5_episodes(path)) == []


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_compressed_aloha_reads_like_uncompressed(path, kind):
    original = write_aloha(path, 3)[TOP]
    stored = [encode(each[..., ::-1], kind) for each in original]  # as cv2.imencode takes it
    edit(path, {TOP: padded(stored), "compress_len": np.ones((3, 3))})
    episode = hr.hdf5_episodes(path)[0]
    assert "compress_len" not in episode
    assert list(episode[TOP].encoded) == stored
    assert np.abs(episode[TOP][[2, 0, 2]].astype(int) - original[[2, 0, 2]]).mean() < 15


@pytest.mark.parametrize("holder", ["padded", "ragged", "strings", "opaque"])
def test_encoded_images_in_any_holder(path, holder):
    write_aloha(path, 3)
    stored = [encode(each, "PNG") for each in frames(np.random.default_rng(0), 3)]
    ragged = np.fromiter((np.frombuffer(each, "u1") for each in stored), object)
    values = {
        "padded": padded(stored),
        "ragged": ragged.astype(h5py.vlen_dtype("u1")),
        "strings": np.array(stored),
        "opaque": np.array(stored).view(f"V{max(map(len, stored))}"),
    }
    edit(path, {TOP: values[holder]})
    assert_same(hr.hdf5_episodes(path)[0][TOP][:], np.stack(list(map(decode, stored))))


def test_other_kinds_of_column(path):
    write_aloha(path, 2)
    ragged = np.fromiter([np.arange(3), np.arange(1)], object).astype(h5py.vlen_dtype(int))
    given = {
        "big": np.array([1.5, 2.5], ">f4"),
        "fixed": np.array(["é".encode(), b"bc"]),
        "half": np.float16([1, 2]),
        "mask": np.ones((2, 100), np.uint8),
        "mode": np.array([0, 1], h5py.enum_dtype({"off": 0, "on": 1}, "i1")),
        "none": np.zeros((2, 0)),
        "pose": np.array([(1, 2.5), (3, 4.5)], [("id", "i4"), ("x", "f8")]),
        "ragged": ragged,
        "text": np.array(["ü", ""], h5py.string_dtype()),
    }
    edit(path, given | {"alias": h5py.SoftLink("/observations"), "same": h5py.SoftLink("./half")})
    with h5py.File(path, "a") as file:
        file.create_dataset("unwritten", (2, 3), "i2", fillvalue=7)
        file.create_dataset("sparse", (2, 64, 64), "u1", chunks=(1, 64, 64))[1] = 5
    episode = hr.hdf5_episodes(path)[0]
    expected = given | {
        "big": np.float32([1.5, 2.5]),
        "fixed": np.array(["é", "bc"], object),
        "same": given["half"],
        "alias/qpos": episode["observations/qpos"],
        "unwritten": np.full((2, 3), 7, "i2"),
        "sparse": np.uint8([0, 5]).repeat(64 * 64).reshape(2, 64, 64),
    }
    assert_same({name: episode[name][:] for name in expected}, expected)
    values, _ = hr.steps([episode], dict.fromkeys(expected, (1, 0)))[0]
    assert_same(values, {name: column[::-1] for name, column in expected.items()})


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("options", [{"userblock_size": 512}, {"libver": "latest"}], ids=str)
def test_other_kinds_of_file(path, storage, options):
    expected = write_aloha(path, 5, storage, **options) | {"unwritten": np.zeros(5)}
    with h5py.File(path, "a") as file:
        file.create_dataset("unwritten", (5,), float)
    assert_holds(hr.hdf5_episodes(path), [expected])


def test_threads_and_forks_share_few_open_files(tmp_path):
    count = files.OPEN_FILES + 8
    expected = [write_aloha(tmp_path / f"{n:02}.h5", 3, "gzip", n)[TOP] for n in range(count)]
    episodes = list(hr.hdf5_episodes(tmp_path / "*.h5"))

    def is_right(n):
        return np.array_equal(episodes[n % count][TOP][:], expected[n % count])

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(is_right, range(0, 35 * count, 7)))
    opened = [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]
    assert 0 < len(opened) <= files.OPEN_FILES
    if not (child := os.fork()):
        try:
            os._exit(not all(map(is_right, range(count))))
        finally:
            os._exit(2)
    assert all(map(is_right, range(count)))
    assert os.waitpid(child, 0)[1] == 0


def test_the_extra_is_named_when_missing(path):
    write_aloha(path, 2, "gzip")
    output = run_script(
        path.parent,
        """
        sys.modules["h5py"] = None
        try:
            hr.hdf5_episodes("a.hdf5")
        except ModuleNotFoundError as error:
            print(error)
        del sys.modules["h5py"]
        step = hr.hdf5_episodes("a.hdf5")[0][0]  # and the process ends cleanly with a file open
        """,
    )
    assert 'pip install "h5py>=3.11" (or in a clone of Headrace: pip install ".[hdf5]")' in output


@pytest.mark.skipif("HEADRACE_SAMPLES" not in os.environ, reason="needs HEADRACE_SAMPLES")
def test_a_real_flat_file():
    path = Path(os.environ["HEADRACE_SAMPLES"], "hdf5/guda/trajectories.hdf5")
    with h5py.File(path) as file:
        expected = [{k: v[n : n + 2000] for k, v in file.items()} for n in range(0, 20_000, 2000)]
    assert_holds(hr.hdf5_episodes(path), expected)
