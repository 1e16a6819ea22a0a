"""Zarr episodes hold what was written, in each format, container and kind of chunk."""

import json
import os
import pickle
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numcodecs
import numpy as np
import pytest
import zarr
from hdf5_files import decode, encode, frames, padded
from remote_servers import serving
from resuming import check_every_step, states_and_elements
from support import assert_same, load, run_script
from zarr_files import IS_ZARR_2, ZSTD, group, pack, put, write_buffer, write_zipped_buffer

import headrace as hr
from headrace.episodes.arrays import columns
from headrace.episodes.zarr import blosc

LENGTHS = [9, 1, 14, 2]
needs_zarr_3 = pytest.mark.skipif(IS_ZARR_2, reason="needs zarr 3")


def halves(shape):
    return (4, *(-(-n // 2) for n in shape[1:]))


FORMAT_2 = {
    "lz4": lambda shape: {"chunks": 4},
    "zstd, in one chunk": lambda shape: {"compressor": ZSTD},
    "a row to a chunk": lambda shape: {"chunks": 1},
    "uncompressed": lambda shape: {"chunks": 5, "compressor": None},
    "gzip, in folders": lambda shape: {
        "chunks": 7,
        "compressor": numcodecs.GZip(),
        "separator": "/",
    },
    "chunks that cut rows": lambda shape: {"chunks": halves(shape)},
    "in Fortran's order": lambda shape: {"chunks": 4, "order": "F"},
    "filtered": lambda shape: {"chunks": 4, "filters": [numcodecs.Shuffle(1)]},
}
FORMAT_3 = {
    "zstd": lambda shape: {"chunks": 4},
    "blosc": lambda shape: {"chunks": 4, "compressors": zarr.codecs.BloscCodec()},
    "with checksums": lambda shape: {
        "chunks": halves(shape),
        "compressors": zarr.codecs.Crc32cCodec(),
    },
    "big-endian": lambda shape: {"chunks": 4, "serializer": zarr.codecs.BytesCodec(endian="big")},
    "sharded": lambda shape: {"chunks": 2, "shards": (8, *shape[1:])},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.zarr"


def assert_holds(episodes, expected):
    got = [{path: np.asarray(each[path]) for path in each.paths} for each in episodes]
    assert_same(got, expected)


@pytest.mark.parametrize(
    ("zarr_format", "storage"),
    [(2, name) for name in FORMAT_2]
    + [pytest.param(3, name, marks=needs_zarr_3) for name in FORMAT_3],
)
def test_each_episode_has_its_own_steps(path, zarr_format, storage, monkeypatch):
    options = (FORMAT_2 if zarr_format == 2 else FORMAT_3)[storage]
    expected, rng = write_buffer(path, LENGTHS, zarr_format, options), np.random.default_rng(0)
    stored = pack(path, path.with_name("stored.zip"))
    deflated = pack(path, path.with_name("deflated.zip"), "a.zarr/", zipfile.ZIP_DEFLATED)
    for store in (path, stored, deflated):
        episodes = hr.zarr_episodes(store)
        for episode, wanted in zip(episodes, expected, strict=True):
            steps = rng.integers(0, len(episode), (3, 4))
            values, _ = episode.at(steps, episode.paths)
            assert_same(values, {name: column[steps] for name, column in wanted.items()})
        assert_holds(episodes, expected)
        monkeypatch.setattr(columns, "_LARGE_COLUMN_BYTES", 0)


@pytest.mark.parametrize("name", numcodecs.blosc.list_compressors())
@pytest.mark.parametrize("shuffle", [0, 1, 2])
@pytest.mark.parametrize("values", ["smooth", "noise", "patchy"])
def test_the_blocks_of_a_blosc_chunk_make_up_the_chunk(name, shuffle, values, monkeypatch):
    monkeypatch.setattr(numcodecs.blosc, "use_threads", True)  # they store blocks out of order
    noise = np.random.default_rng(0).integers(0, 2**16, 150_011, np.uint16)
    kept = {"smooth": 0, "noise": 1, "patchy": np.arange(len(noise)) // 40_000 % 2}[values]
    data = np.where(kept, noise, np.arange(len(noise)) // 50).astype(np.uint16)
    chunk = numcodecs.Blosc(name, 1, shuffle, 32_768).encode(data)
    header = blosc.header_of(chunk)
    count = -(-header.size // header.block_size)
    assert count > 2
    assert b"".join(blosc.decode_block(chunk, header, n) for n in range(count)) == data.tobytes()


def test_a_frame_of_a_large_chunk_costs_only_its_blocks(path, monkeypatch):
    expected = write_buffer(path, [400, 300], options=lambda shape: {"compressor": ZSTD})
    frames, decoded, decode_block = hr.zarr_episodes(path)[1]["img"], [], blosc.decode_block
    monkeypatch.setattr(blosc, "decode_block", lambda *a: decoded.append(a[2]) or decode_block(*a))
    assert_same(frames[100], expected[1]["img"][100])
    assert 1 <= len(decoded) <= 2
    assert_same(frames[::-1], expected[1]["img"][::-1])


@pytest.mark.parametrize(
    ("codec", "settings"),
    [
        ("jpegxl", {"level": 99, "lossless": False, "planar": None, "numthreads": 1}),
        ("jpeg2k", {"level": 50, "tile": None, "verbose": 0}),
    ],
)
def test_image_codecs_need_no_registering(path, codec, settings):
    """As UMI and Diffusion Policy write frames: one to a chunk, under imagecodecs' names."""
    imagecodecs = pytest.importorskip("imagecodecs")
    pixels = np.concatenate([each["img"] for each in write_buffer(path, [2, 1])])
    put(group(path), "data/img", pixels, 1, None)
    file = path / "data/img/.zarray"
    compressor = {"id": f"imagecodecs_{codec}", **settings}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"compressor": compressor}))
    stored = [getattr(imagecodecs, f"{codec}_encode")(each, settings["level"]) for each in pixels]
    for number, data in enumerate(stored):
        file.with_name(f"{number}.0.0.0").write_bytes(data)
    expected = list(map(getattr(imagecodecs, f"{codec}_decode"), stored))
    steps = hr.steps(hr.zarr_episodes(pack(path, path.with_name("a.zarr.zip"))))
    assert_same([step["img"] for step in load(steps, workers=1)], expected)
    assert np.abs(np.int16(expected) - pixels).mean() < 15
    file.with_name("1.0.0.0").write_bytes(stored[1][:-200])
    with pytest.raises(hr.DataError, match=r"step 1, field 'img'.*1\.0\.0\.0' cannot be decoded"):
        hr.zarr_episodes(path)[0]["img"][1]


def samples(episodes):
    windows = hr.steps(episodes, {"img": [-1, 0], "action": range(4)})
    return hr.concat([windows.shuffle().batch(8), hr.steps(episodes.cache()).shuffle(1)[:5]])


def test_samples_are_those_of_episodes_in_memory(path, executor):
    expected = write_buffer(path, LENGTHS) + write_zipped_buffer(
        path.with_name("b.zip"), [3], seed=1
    )
    in_memory = load(samples(hr.source(list(map(hr.Episode, expected)))), workers=0)
    assert_same(load(samples(hr.zarr_episodes(path.parent / "*")), **executor), in_memory)


@pytest.mark.parametrize("buffer", [None, 5])
def test_a_loader_resumes_at_every_step(path, buffer):
    write_buffer(path, LENGTHS)
    batches = hr.steps(hr.zarr_episodes(path), {"img": [-1, 0]}).shuffle(buffer=buffer).batch(4)
    with batches.prefetch(mode="thread", workers=2) as loader:
        states, elements = states_and_elements(loader)
    with batches.prefetch(workers=0) as loader:
        check_every_step(loader, states[:-1], elements)


def test_threads_and_forks_read_through_zarr(path):
    [expected] = write_buffer(path, [60], options=FORMAT_2["chunks that cut rows"])
    frames = hr.zarr_episodes(path)[0]["img"]

    def is_right(step):
        return np.array_equal(frames[step], expected["img"][step])

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(is_right, range(0, 60, 3)))
    if not (child := os.fork()):
        try:
            os._exit(not all(map(is_right, range(60))))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_an_episode_travels_with_the_places_of_its_own_chunks_only(path):
    expected = write_buffer(
        path, [150, 2], options=lambda shape: {"chunks": 1 if shape[2:] else 50}
    )
    data = pickle.dumps(hr.zarr_episodes(path)[1])
    assert len(data) < 4000
    assert_holds([pickle.loads(data)], expected[1:])


def test_meta_has_the_attributes_and_the_other_arrays(path):
    write_buffer(path, [2, 3])
    root = group(path)
    root.attrs["task"] = "push ☕"
    root["data/action"].attrs["unit"] = "m"
    for name, value in {"meta/seeds": [5, 6], "meta/rate": 10.0, "data/robot/mass": 3}.items():
        put(root, name, value)
    put(root, "cameras/names", np.array(["top", "wrist"]))
    expected = {
        "file": str(path),
        "episode": 1,
        "attributes": {"action": {"unit": "m"}},
        "task": "push ☕",
        "robot": {"mass": 3},
        "cameras": {"names": np.array(["top", "wrist"], object)},
        "rate": 10.0,
        "seeds": np.array([5, 6]),
    }
    assert_same(hr.zarr_episodes(path)[1].meta, expected)


def test_other_kinds_of_column(path):
    write_buffer(path, [1, 2])
    root, pixels = group(path), frames(np.random.default_rng(0), 3)
    stored, words = [encode(each, "PNG") for each in pixels], np.array(["", "ü", "go"], object)
    given = {
        "big": np.array([1.5, 2.5, 3.5], ">f4"),
        "bytes": np.array([each.encode() for each in words]),
        "padded": padded(stored),
        "unicode": words.astype("U"),
    }
    for name, values in given.items():
        put(root, f"data/{name}", values, 2)
    put(root, "data/text", words, 2, dtype=str)
    blobs = bytes if IS_ZARR_2 else zarr.dtype.VariableLengthBytes()
    put(root, "data/files", np.array(stored, object), 2, dtype=blobs)
    expected = {"big": np.float32([2.5, 3.5])}
    expected |= dict.fromkeys(["bytes", "unicode", "text"], words[1:])
    expected |= dict.fromkeys(["padded", "files"], np.stack(list(map(decode, stored[1:]))))
    episode = hr.zarr_episodes(path)[1]
    assert_same({name: episode[name][:] for name in expected}, expected)
    assert list(episode["files"].encoded) == stored[1:]
    assert_same(hr.zarr_episodes(path, bgr=True)[1]["files"][:], pixels[1:, ..., ::-1])


def test_the_layouts_of_hdf5_are_read_too(path):
    root = group(path)
    for number in (10, 9):
        put(root, f"episode_{number}/actions", np.full(2, number))
        put(root, f"episode_{number}/obs", np.arange(3.0), 2)
        root[f"episode_{number}"].attrs["seed"] = number
    episodes = hr.zarr_episodes(path)
    states = {"obs": np.array([0.0, 1]), "next_obs": np.array([1.0, 2])}
    assert_holds(episodes, [{"actions": np.full(2, number), **states} for number in (9, 10)])
    assert episodes[1].meta == {"file": str(path), "episode": "episode_10", "seed": 10}


def test_patterns_match_folders_and_zips(tmp_path):
    for number in (9, 10):
        write_buffer(tmp_path / f"{number}.zarr", [number])
    write_zipped_buffer(tmp_path / "[8].zarr.zip", [8])
    for paths, lengths in [
        (tmp_path / "{9..10}.zarr", [9, 10]),
        (tmp_path / "*.zarr", [10, 9]),
        (f"{tmp_path}/*.zarr*", [10, 9, 8]),
        ([f"{tmp_path}/9.zarr/", tmp_path / "[8].zarr.zip"], [9, 8]),
        (f"local://{tmp_path}/*.zarr", [10, 9]),
        (f"local://{tmp_path}/9.zarr/", [9]),
    ]:
        assert list(map(len, hr.zarr_episodes(paths))) == lengths


@pytest.mark.parametrize("name", ["a.zarr", "a.zip"])
def test_an_epoch_of_remote_steps_fetches_about_the_store(path, name):
    write_buffer(path, [40] * 3, options=lambda shape: {"chunks": 1 if shape[2:] else 120})
    size = pack(path, path.with_name("a.zip")).stat().st_size
    with serving(path.parent) as server:
        samples = hr.steps(hr.zarr_episodes(f"{server.url}/{name}"), {"img": [-1, 0], "action": 0})
        len(samples)
        server.sent = server.requests = 0
        assert len(list(samples.shuffle(buffer=16))) == 120
        assert server.sent < 1.2 * size
        assert server.requests < (20 if name == "a.zip" else 130)


def test_all_frames_of_a_remote_episode_are_fetched_at_once(path):
    [expected] = write_buffer(path, [12], options=lambda shape: {"chunks": 1 if shape[2:] else 12})
    with serving(path.parent) as server:
        episode = hr.zarr_episodes(f"{server.url}/a.zarr")[0]
        server.fault = lambda *_: "delay"
        assert_same(episode["img"][:], expected["img"])
        assert server.most_waiting > 1


def test_a_signed_url_of_a_zip(path):
    expected = write_zipped_buffer(path.with_name("a.zip"), [2])
    with serving(path.parent) as server:
        server.fault = lambda name, _: None if name == "a.zip" else 403
        assert_holds(hr.zarr_episodes(f"{server.url}/a.zip?signature=1"), expected)


@pytest.mark.parametrize("protocol", ["", "local://"])
def test_a_cache_is_rebuilt_when_one_chunk_changes(path, protocol):
    write_buffer(path, [9])
    for value in (1, 2):
        group(path)["data/action"][8] = value
        actions = hr.zarr_episodes(f"{protocol}{path}").cache(path.with_name("cache"))[0]["action"]
        assert actions[8, 0] == value


def test_zips_as_people_make_them(path):
    expected = write_buffer(path, [2, 3])
    packed = pack(path, path.with_name("a.zip"), "runs/a.zarr/")
    with zipfile.ZipFile(packed, "a") as archive:
        archive.writestr("__MACOSX/runs/a.zarr/._.zgroup", b"\0\5\26\7")
        archive.writestr("runs/a.zarr/data/.DS_Store", b"\0")
        archive.writestr("README.txt", "Two episodes.")
    assert_holds(hr.zarr_episodes(packed), expected)

    with zipfile.ZipFile(packed, "a") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr("runs/a.zarr/meta/episode_ends/0", np.int64([4, 5]).tobytes())
    assert list(map(len, hr.zarr_episodes(packed))) == [4, 1]

    (path / ".zgroup").unlink()  # as `zip -r a.zip *` leaves it out
    assert_holds(hr.zarr_episodes(pack(path, path.with_name("b.zip"))), expected)


def test_a_buffer_with_no_episodes_yet(path):
    put(group(path), "meta/episode_ends", np.zeros(0, np.int64))
    group(path).require_group("data")
    assert list(hr.zarr_episodes(path)) == []


def test_a_moved_store_resumes(path):
    write_buffer(path, LENGTHS)
    loader = hr.zarr_episodes(path).map(len).prefetch(workers=0)
    states, _ = states_and_elements(loader, 2)
    loader = hr.zarr_episodes(shutil.move(path, path.with_name("b"))).map(len).prefetch(workers=0)
    loader.load_state_dict(states[2])
    assert list(loader) == LENGTHS[2:]


def test_the_libraries_are_named_when_missing(path):
    write_buffer(path, [2])
    file = path / "data/img/.zarray"
    file.write_text(file.read_text().replace('"blosc"', '"imagecodecs_jpegxl"'))
    output = run_script(
        path.parent,
        """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # numcodecs 0.15 gives one at exit
        sys.modules["zarr"] = sys.modules["imagecodecs"] = None
        for _ in range(2):
            try:
                hr.zarr_episodes("a.zarr")[0][0]
            except (ModuleNotFoundError, hr.DataError) as error:
                print(error)
            del sys.modules["zarr"]
        """,
    )
    assert 'pip install ".[zarr]"' in output
    assert "pip install imagecodecs" in output
